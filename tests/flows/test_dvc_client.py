import os
from dataclasses import replace

import pytest
from dvc.repo import Repo
from dvc.repo.reproduce import plan_repro

from faceage.errors import FaceageError
from faceage.flows import dvc_client, stages
from faceage.flows.params import dump_yaml, resolve_settings
from faceage.flows.workspace_setup import upgrade_workspace
from tests.helpers import TINY, draw_jpeg, write_files

ALL_STAGES = ["settings", "networks", *stages.STAGE_FUNCTIONS, "register"]


@pytest.fixture(autouse=True)
def enter_workspace_root(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)


def write_graph(workspace, **stage):
    workspace.graph_path.write_text(dump_yaml({"stages": {"only": stage}}))


def test_flows_and_dvc_repro_check_the_networks_before_ingest(workspace):
    workspace.add_pipeline("mine", "cyclegan")
    workspace.add_pipeline("other", "acgan")
    names = dvc_client.list_upstream_stages(workspace, "networks@cyclegan-mine", "register@cyclegan-mine")
    assert [name.partition("@")[0] for name in names] == ALL_STAGES
    with Repo() as repo:
        plan = [stage.name for stage in plan_repro(repo.index.graph, repo.stage.collect("dvc.yaml"))]
    assert plan[0] == "links"
    assert plan.index("networks@cyclegan-mine") < plan.index("ingest@mine")
    assert plan.index("networks@acgan-other") < plan.index("ingest@other")


def test_committed_overrides_are_the_params_of_a_revision_until_the_next_repro(workspace, monkeypatch):
    workspace.add_pipeline("mine", "acgan")
    settings = resolve_settings(workspace.params_path, "mine")
    workspace.write_settings("mine", settings)
    dvc_client.commit_stage(workspace, "settings@mine")
    assert dvc_client.find_changed_stages(workspace, ["settings@mine"]) == set()

    workspace.write_settings("mine", replace(settings, acgan=replace(settings.acgan, steps=7)))
    dvc_client.commit_stage(workspace, "settings@mine", ["--set", "acgan.steps=7"])
    assert "cmd: faceage stage settings mine --set acgan.steps=7" in (workspace.root / "dvc.lock").read_text()
    assert dvc_client.find_changed_stages(workspace, ["settings@mine"]) == {"settings@mine"}
    for name, value in {"NAME": "test", "EMAIL": "test@example.org"}.items():
        monkeypatch.setenv(f"GIT_AUTHOR_{name}", value)
        monkeypatch.setenv(f"GIT_COMMITTER_{name}", value)
    with Repo() as repo:
        repo.scm.add_commit(["dvc.yaml", "dvc.lock", "params.yaml", "pipelines.yaml", ".dvc/config"], "Run")
        params = repo.params.show(revs=["HEAD"])["HEAD"]["data"]["data/mine/settings.yaml"]["data"]
    assert params["acgan"]["steps"] == 7


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("1 / 0", "^only raised ZeroDivisionError: division by zero$"),
        ("exit('Error: First line.' + chr(10) + 'Second line.')", "^First line.\nSecond line.$"),
    ],
)
def test_failed_stage_reports_its_cause(workspace, script, expected):
    write_graph(workspace, cmd=f'python -c "{script}"')
    with pytest.raises(FaceageError, match=expected):
        dvc_client.reproduce_stage(workspace, "only", lambda line: None)


def test_output_truncated_in_place_is_detected_and_restored(workspace):
    write_graph(workspace, cmd="mkdir shard && echo faces > shard/0", deps=["params.yaml"], outs=["shard"])
    with Repo() as repo:
        repo.reproduce("dvc.yaml")
    os.truncate(workspace.root / "shard" / "0", 2)
    assert dvc_client.find_changed_stages(workspace, ["only"]) == {"only"}
    with Repo() as repo:
        repo.reproduce("dvc.yaml")
    assert (workspace.root / "shard" / "0").read_text() == "faces\n"


@pytest.mark.parametrize("remote", [None, "store"])
def test_push_skips_the_crops_of_a_dataset_with_private_photos(workspace, tmp_path, remote):
    config = f"[core]\nanalytics = false\nremote = store\n['remote \"store\"']\nurl = {tmp_path / 'store'}\n"
    (workspace.root / ".dvc" / "config").write_text(config)
    upgrade_workspace(workspace)
    for dataset, file_name in {"cafe": "happy_F-AA-01.jpg", "public": "30_P_0001.jpg"}.items():
        write_files(workspace.get_raw_directory(dataset), {file_name: draw_jpeg()})
        workspace.add_pipeline(dataset, "acgan")
        workspace.write_settings(dataset, TINY)
        stages.run_stage(workspace, "ingest", dataset, "")
        outputs = {f"{name}/0": f"{dataset} {name}" for name in ("align", "split", "acgan/shard")}
        write_files(workspace.get_dataset_directory(dataset), outputs)
        dvc_client.commit_stage(workspace, f"align@{dataset}")
        dvc_client.commit_stage(workspace, f"shard@acgan-{dataset}")
    with Repo() as repo:
        repo.push(remote=remote, run_cache=True)
    objects = (tmp_path / "store" / "files").glob("*/*/*")
    pushed = {path.read_text() for path in objects if path.suffix != ".dir"}
    assert pushed == {"public align", "public acgan/shard"}
    assert dvc_client.find_changed_stages(workspace, ["align@cafe", "shard@acgan-cafe"]) == set()
