import pytest

import faceage
from tests.helpers import build_untrained_generator


@pytest.fixture(scope="session")
def models_directory(demo_dataset):
    """A directory that holds a fast ACGAN in `acgan` and a fast CycleGAN in `cyclegan`."""
    for model in ("acgan", "cyclegan"):
        build_untrained_generator(demo_dataset, model, "fast").save(demo_dataset / "stored" / model)
    return demo_dataset / "stored"


@pytest.fixture(scope="session")
def model(models_directory):
    return faceage.load(models_directory / "acgan")
