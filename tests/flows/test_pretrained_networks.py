import subprocess
import sys
from dataclasses import replace

import pytest
from huggingface_hub import constants

from faceage.errors import FaceageError
from faceage.flows.pretrained_networks import STAGES_WITH_NETWORKS, check_pretrained_networks
from faceage.models.fast.encoder import PRETRAINED
from faceage.settings import (
    AlignSettings,
    FastGanSettings,
    HeadsSettings,
    IdentitySettings,
    JudgeSettings,
    MeasureSettings,
)
from tests.helpers import TINY, write_files

NO_NETWORKS = replace(TINY, judge=JudgeSettings(pretrained=False))


@pytest.fixture(autouse=True)
def offline_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "stages", "expected"),
    [
        ({"measure": MeasureSettings("test_resnet.r160_in1k")}, ["measure"], "test_resnet"),
        ({"identity": IdentitySettings("timm/test_vit.r160_in1k")}, ["measure", "evaluate"], "test_vit"),
        ({"identity": IdentitySettings(weights="missing.pt")}, ["measure", "evaluate"], "VGGFace2"),
        ({"heads": HeadsSettings("missing.onnx")}, ["shard"], "missing.onnx"),
        ({"judge": JudgeSettings("test_resnet")}, ["judge"], "test_resnet"),
        ({"cyclegan": FastGanSettings()}, ["train"], PRETRAINED),
        ({"cyclegan": FastGanSettings(start_from="missing")}, ["train"], "missing"),
        ({"evaluate": replace(TINY.evaluate, inception="test_resnet")}, ["evaluate"], "test_resnet"),
        ({"evaluate": replace(TINY.evaluate, judge="missing")}, ["evaluate"], "missing"),
    ],
)
def test_missing_network_fails_only_if_its_stage_will_run(changes, stages, expected):
    settings = replace(NO_NETWORKS, **changes)
    check_pretrained_networks(settings, "cyclegan", set(STAGES_WITH_NETWORKS) - set(stages))
    for stage in stages:
        with pytest.raises(FaceageError, match=expected):
            check_pretrained_networks(settings, "cyclegan", [stage])


def test_hair_backbone_is_needed_only_for_whole_adult_heads(tmp_path):
    files = {"refs/main": "revision", "snapshots/revision/model.safetensors": "weights"}
    write_files(tmp_path / f"models--timm--{PRETRAINED}", files)
    settings = replace(NO_NETWORKS, acgan=FastGanSettings(), cyclegan=FastGanSettings())
    check_pretrained_networks(settings, "cyclegan", ["train"])
    for changes in ({"acgan": FastGanSettings(hair=False)}, {"align": AlignSettings(margin=0.2)}):
        check_pretrained_networks(replace(settings, **changes), "acgan", ["train"])
    with pytest.raises(FaceageError, match="dinov2"):
        check_pretrained_networks(settings, "acgan", ["train"])


def test_hair_backbone_is_needed_only_if_the_start_model_has_no_hair_model(tmp_path):
    write_files(tmp_path / "start", {"model.json": "{}"})
    settings = replace(NO_NETWORKS, acgan=FastGanSettings(start_from=str(tmp_path / "start")))
    with pytest.raises(FaceageError, match="dinov2"):
        check_pretrained_networks(settings, "acgan", ["train"])
    write_files(tmp_path / "start", {"hair.safetensors": "weights"})
    check_pretrained_networks(settings, "acgan", ["train"])


def test_cached_timm_network_is_checked_without_importing_torch(tmp_path, monkeypatch):
    files = {"refs/main": "revision", "snapshots/revision/model.safetensors": "weights"}
    write_files(tmp_path / "models--timm--resnet18.tv_in1k", files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = """
import sys
from faceage.flows.pretrained_networks import check_pretrained_networks
from faceage.settings import Settings
check_pretrained_networks(Settings(), "acgan", ["judge"])
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
