import os
from dataclasses import replace

import pytest

from faceage.errors import FaceageError
from faceage.flows import stages
from faceage.flows.stage_context import StageContext
from faceage.flows.work_directory import prepare_gan_training
from faceage.storage.history import append_history
from tests.helpers import TINY, write_files


def prepare_training(workspace, model="acgan", shard=b"faces", **sections):
    directory = write_files(
        workspace.get_dataset_directory("mine"), {"shard/0.parquet": shard, "judge/w": "w"}
    )
    workspace.write_settings("mine", replace(TINY, **sections))
    context = StageContext(workspace, "train", "mine", model)
    return prepare_gan_training(
        context, shard_directory=directory / "shard", estimator_directory=directory / "judge"
    )


def test_stage_publishes_nothing_if_its_settings_change_while_it_runs(workspace, monkeypatch):
    changed = replace(TINY, split=replace(TINY.split, seed=1))
    monkeypatch.setitem(stages.STAGE_FUNCTIONS, "split", lambda _: workspace.write_settings("mine", changed))
    workspace.write_settings("mine", TINY)
    with pytest.raises(FaceageError, match="changed while split ran"):
        stages.run_stage(workspace, "split", "mine", "")
    assert not (workspace.get_dataset_directory("mine") / "split").exists()


def test_work_directory_depends_only_on_the_training_settings_and_data(workspace):
    directory, _ = prepare_training(workspace)
    unrelated = {"compute": replace(TINY.compute, workers=2), "judge": replace(TINY.judge, steps=1)}
    assert prepare_training(workspace, **unrelated)[0] == directory
    assert prepare_training(workspace, shard=b"other")[0] != directory
    assert prepare_training(workspace, acgan=replace(TINY.acgan, seed=1))[0] != directory
    assert directory.exists()


@pytest.mark.parametrize(
    ("model", "steps", "is_resumed"), [("acgan", 30, True), ("acgan", 10, False), ("cyclegan", 30, False)]
)
def test_longer_run_resumes_unless_the_schedule_depends_on_steps(workspace, model, steps, is_resumed):
    first_directory, first_provenance = prepare_training(workspace, model)
    append_history(first_directory, 20, {})
    changes = {model: replace(getattr(TINY, model), steps=steps)}
    directory, provenance = prepare_training(workspace, model, **changes)
    assert (directory == first_directory) == is_resumed
    assert provenance.key != first_provenance.key


def test_provenance_has_the_age_groups_and_names_the_changed_settings(workspace):
    _, provenance = prepare_training(workspace)
    assert provenance.name.startswith("paper steps=20 ")
    assert " align.size=48 " in provenance.name
    assert provenance.settings["bucket.acgan"] == TINY.bucket.acgan
    assert not any("cyclegan" in name for name in provenance.settings)


@pytest.mark.parametrize("stage", ["judge", "train"])
def test_training_keeps_compiled_kernels_in_the_workspace(workspace, monkeypatch, stage):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(FileNotFoundError, match=r"settings\.yaml"):
        stages.STAGE_FUNCTIONS[stage](StageContext(workspace, stage, "mine", "acgan"))
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(workspace.state_directory / "kernels")


def test_align_fails_at_once_if_no_pipeline_has_photos_in_every_age_group(workspace):
    write_files(workspace.get_raw_directory("mine"), ["20_P_0001.jpg"])
    workspace.add_pipeline("mine", "acgan")
    workspace.write_settings("mine", TINY)
    stages.run_stage(workspace, "ingest", "mine", "")
    with pytest.raises(FaceageError, match=r"bucket\.acgan"):
        stages.run_stage(workspace, "align", "mine", "")


def test_links_stage_adds_new_photos_to_a_joined_dataset(workspace, run_cli, tmp_path):
    directories = [write_files(tmp_path / str(age), [f"{age}_P_0001.jpg"]) for age in (30, 40)]
    run_cli("add", "mine", *directories)
    write_files(directories[0], ["31_P_0001.jpg"])
    assert run_cli("stage", "links") == ""
    assert len(list(workspace.get_raw_directory("mine").rglob("*.jpg"))) == 3
