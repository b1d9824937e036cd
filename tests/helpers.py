import io
import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from faceage.data.align.stage import align_dataset
from faceage.data.clean.stage import clean_dataset
from faceage.data.crop_dataset import read_dataset_spec
from faceage.data.ingest.stage import ingest_dataset
from faceage.data.measure.stage import measure_faces
from faceage.data.split import split_dataset
from faceage.generation.trained_generator import TrainedGenerator
from faceage.imaging.procedural_faces import draw_face
from faceage.models import get_gan_class
from faceage.settings import (
    AlignSettings,
    CleanSettings,
    EvaluateSettings,
    IdentitySettings,
    MeasureSettings,
    PaperAcganSettings,
    PaperCycleganSettings,
    Settings,
)

SMALL = {"steps": 20, "generator_width": 4, "discriminator_width": 4, "blocks": 1}
TINY = Settings(
    align=AlignSettings(size=48),
    identity=IdentitySettings("none"),
    measure=MeasureSettings("none"),
    clean=CleanSettings(duplicate_similarity=1),
    evaluate=EvaluateSettings(inception="none"),
    acgan=PaperAcganSettings(batch_size=4, **SMALL),
    cyclegan=PaperCycleganSettings(batch_size=2, pool_size=5, **SMALL),
)
FAST = {
    model: replace(getattr(Settings(), model), batch_size=2, pretrained=False, **SMALL)
    for model in ("acgan", "cyclegan")
}
MODELS_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MANUAL_RECIPE = re.search(r"```python\n(.*?)```", MODELS_PAGE.read_text("utf-8"), re.DOTALL)[1]
RECIPES = [(model, recipe) for model in FAST for recipe in ("paper", "fast")]


def get_tiny_settings(model, recipe):
    return getattr(TINY, model) if recipe == "paper" else FAST[model]


def encode_image(image, format="JPEG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def draw_jpeg(person=0, age=30, photo=0):
    return encode_image(draw_face(person, age, photo), quality=92)


def write_files(root, files):
    """`files` maps names to text or bytes, or lists names that each get a distinct small image."""
    if not isinstance(files, dict):
        files = dict.fromkeys(files)
    for index, (name, content) in enumerate(files.items()):
        if content is None:
            content = encode_image(Image.new("RGB", (24 + index, 24)))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def have_all_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))


def make_directory(path):
    path.mkdir(parents=True, exist_ok=True)
    return path


def run_data_stages(raw_directory, root, until_clean=False, **changes):
    settings = replace(TINY, **changes)
    ingest_directory, align_directory, measure_directory, clean_directory = (
        make_directory(root / name) for name in ("ingest", "align", "measure", "clean")
    )
    ingest_dataset(settings.ingest, raw_directory=raw_directory, output_directory=ingest_directory)
    align_dataset(
        settings.align,
        settings.compute,
        raw_directory=raw_directory,
        ingest_directory=ingest_directory,
        work_directory=root / "align-work",
        output_directory=align_directory,
    )
    measure_faces(
        settings.measure,
        settings.identity,
        settings.compute,
        ingest_directory=ingest_directory,
        align_directory=align_directory,
        work_directory=make_directory(root / "measure-work"),
        output_directory=measure_directory,
    )
    clean_dataset(
        settings.clean,
        ingest_directory=ingest_directory,
        align_directory=align_directory,
        measure_directory=measure_directory,
        output_directory=clean_directory,
    )
    if not until_clean:
        split_dataset(
            settings.split, clean_directory=clean_directory, output_directory=make_directory(root / "split")
        )


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def compute_phase_losses(model, batch):
    """Return each phase's `LossOutput` at step 0, with no update."""
    outputs = []
    for phase in model.get_phases():
        outputs.append(phase.compute_loss(batch, torch.tensor(0.0), outputs[-1].carry if outputs else ()))
    return outputs


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def build_untrained_generator(demo_dataset, model, recipe="paper"):
    """A generator that changes faces, though not by aging them."""
    spec, settings = read_dataset_spec(demo_dataset / model / "test"), get_tiny_settings(model, recipe)
    torch.manual_seed(0)
    generator = get_gan_class(settings).build_generator(settings, 48, spec.groups).eval()
    if recipe == "fast":
        torch.nn.init.normal_(generator.edit_predictor.appearance_weights, std=0.3)
        torch.nn.init.normal_(generator.edit_predictor.flow_weights, std=0.1)
    ages = tuple((age_min + min(age_max, 80)) // 2 for age_min, age_max in spec.groups)
    return TrainedGenerator(model, settings, spec, generator, ages, {"cacd": 100})


def build_identity_generator(demo_dataset):
    generator = build_untrained_generator(demo_dataset, "acgan")
    torch.nn.init.constant_(generator.network.output.bias, 1e4)  # A mask of 1 everywhere.
    return generator


def is_synthetic(image_bytes):
    xmp = Image.open(io.BytesIO(image_bytes)).info["xmp"]
    return bool(re.search(rb"digitalsourcetype/(compositeWithT|t)rainedAlgorithmicMedia", xmp))
