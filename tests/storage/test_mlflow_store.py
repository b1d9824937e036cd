from pathlib import Path

import pytest
from mlflow import MlflowClient

from faceage.storage.mlflow_store import get_store_uri, upgrade_store
from tests.helpers import write_files

FORMAT_1_MODEL = {
    "code/faceage/startup.py": "old",
    "code/faceage/spread.py": "old",
    "artifacts/model/weights.safetensors": "weights",
    "mlflow_model.py": "script",
}


def test_moved_store_keeps_its_models_and_writes_nothing_to_its_old_path(tmp_path, monkeypatch):
    old_directory = write_files(tmp_path / "old", {"a.txt": "content"})
    new_directory = tmp_path / "mes études"
    monkeypatch.chdir(old_directory)
    client = MlflowClient(get_store_uri(old_directory), get_store_uri(old_directory))
    experiment_id = client.create_experiment("e")
    old_run_id = client.create_run(experiment_id).info.run_id
    model = client.create_logged_model(experiment_id, "m", old_run_id)
    client.log_model_artifact(model.model_id, "a.txt")
    client.create_registered_model("m")
    client.create_model_version("m", model.artifact_location, old_run_id)

    old_directory.rename(new_directory)
    upgrade_store(new_directory)
    client = MlflowClient(get_store_uri(new_directory), get_store_uri(new_directory))
    assert Path(client.get_model_version_download_uri("m", "1"), "a.txt").read_text() == "content"
    for run_id in (old_run_id, client.create_run(experiment_id).info.run_id):
        client.log_artifact(run_id, "a.txt")
    assert client.get_logged_model(model.model_id).artifact_location.startswith(str(new_directory))
    assert not old_directory.exists()
    assert len(list(new_directory.glob("mlruns/**/a.txt"))) == 3


@pytest.mark.parametrize("interrupted_rename", [None, "faceage", ".faceage.new"])
def test_upgrade_replaces_only_format_1_bundled_code(tmp_path, monkeypatch, interrupted_rename):
    old_model = write_files(tmp_path / "mlruns/1/models/m-1/artifacts", FORMAT_1_MODEL)
    new_model = write_files(tmp_path / "mlruns/1/models/m-2/artifacts", {"code/faceage/errors.py": "newer"})
    rename = Path.rename

    def rename_or_interrupt(path, target):
        if path.name == interrupted_rename:
            raise KeyboardInterrupt
        return rename(path, target)

    if interrupted_rename:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "rename", rename_or_interrupt)
            upgrade_store(tmp_path)
    upgrade_store(tmp_path)

    assert [path.name for path in (old_model / "code").iterdir()] == ["faceage"]
    names = {path.name for path in (old_model / "code" / "faceage").iterdir()}
    assert "runtime" in names and not names & {"startup.py", "spread.py", "flows"}
    assert (old_model / "artifacts/model/weights.safetensors").read_text() == "weights"
    assert (old_model / "mlflow_model.py").read_text() == "script"
    assert (new_model / "code/faceage/errors.py").read_text() == "newer"
