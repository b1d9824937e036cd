import re
import shutil

import pytest
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

import faceage.flows  # noqa: F401 - turns the libraries' telemetry off
from faceage.data.demo import write_demo_dataset
from faceage.data.shard.stage import shard_dataset
from faceage.runtime.environment import configure_logging
from faceage.settings import BucketSettings, JudgeSettings
from faceage.training.train_age_estimator import train_age_estimator
from tests.helpers import TINY, make_directory, run_data_stages

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
configure_logging()


@pytest.fixture(scope="session")
def demo_dataset(tmp_path_factory):
    """The data stages' outputs for a small demo dataset, in directories named after the stages."""
    root = tmp_path_factory.mktemp("drawn")
    write_demo_dataset(root / "raw", people=20)
    run_data_stages(root / "raw", root)
    for model, groups in vars(BucketSettings()).items():
        shard_dataset(
            groups,
            TINY.heads,
            align_directory=root / "align",
            split_directory=root / "split",
            output_directory=root / model,
        )
    return root


@pytest.fixture(scope="session")
def estimator_directory(demo_dataset):
    root = make_directory(demo_dataset / "judge")
    settings = JudgeSettings("test_resnet", pretrained=False, steps=200, batch_size=32, learning_rate=4e-3)
    train_age_estimator(
        settings,
        TINY.compute,
        align_directory=demo_dataset / "align",
        split_directory=demo_dataset / "split",
        work_directory=make_directory(demo_dataset / "judge-work"),
        output_directory=root,
    )
    return root


@pytest.fixture
def page():
    """A browser page that is refused every host but this machine, and fails the test if it asks for one."""
    outside = []
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        opened.route(
            re.compile(r"^https?://(?!127\.0\.0\.1)"),
            lambda route: outside.append(route.request.url) or route.abort(),
        )
        expect.set_options(timeout=60_000)
        yield opened
    assert outside == []
