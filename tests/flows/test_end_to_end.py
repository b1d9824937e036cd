"""One workspace, used through every entry point, with the real Prefect server, DVC, Ray and MLflow.

The tests run in order, and each depends on the state that the previous ones left.
"""

import io
import ipaddress
import os
import re
import signal
import socket
import stat
import subprocess
import sysconfig
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from moto.server import ThreadedMotoServer
from PIL import Image
from playwright.sync_api import expect

from faceage.data.demo import write_demo_dataset
from faceage.flows.addresses import get_mlflow_start_url
from faceage.flows.params import dump_yaml
from faceage.flows.processes import start_process_group
from faceage.flows.stages import STAGE_FUNCTIONS
from faceage.flows.workspace import Workspace
from faceage.flows.workspace_setup import create_workspace
from faceage.settings import JudgeSettings
from faceage.storage.files import read_json
from tests.helpers import (
    MANUAL_RECIPE,
    TINY,
    draw_jpeg,
    have_all_exited,
    is_synthetic,
    wait_until,
    write_files,
)

pytestmark = pytest.mark.xdist_group("end to end")

SETTINGS = replace(
    TINY,
    judge=JudgeSettings("test_resnet", pretrained=False, steps=20, batch_size=16),
    evaluate=replace(TINY.evaluate, min_age_separation=0, curve_faces_per_group=2),
    compute=replace(TINY.compute, workers=2),
)
REGISTRY_LOOKUP_SCRIPT = """
import contextlib, os, faceage, mlflow, pytest
with contextlib.chdir(".."), pytest.raises(faceage.FaceageError, match="registry"):
    faceage.load("models:/acgan-cacd/1")
with contextlib.chdir("data"):
    assert faceage.load("models:/acgan-cacd/1").ranges and not os.path.exists("mlflow.db")
assert not mlflow.is_tracking_uri_set()
"""
PREDICTION_SCRIPT = """
import mlflow, pandas, pathlib, pytest
photo = pathlib.Path("photo.jpg").read_bytes()
model = mlflow.pyfunc.load_model("models:/acgan-cacd/1")
outputs = model.predict(pandas.DataFrame({"image": [photo, photo], "age": [25, 60]}))["image"]
assert outputs[0] != outputs[1]
pathlib.Path("aged.png").write_bytes(outputs[1])
with pytest.raises(mlflow.MlflowException, match="Row 0: unreadable"):
    model.predict(pandas.DataFrame({"image": [b"photo.jpg"], "age": [60]}))
estimator = mlflow.pyfunc.load_model("models:/age-judge-cacd@champion")
assert 0 < estimator.predict(pandas.DataFrame({"image": [photo]}))["age"][0] < 100
"""
GIT_COMMIT = "git add . && git commit -m Results"
ALL_STAGES = ["settings", "networks", *STAGE_FUNCTIONS, "register"]
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PREFECT", "MLFLOW", "RAY", "FACEPP")) and not name.lower().endswith("_proxy")
}
ENVIRONMENT |= {"GIT_AUTHOR_NAME": "test", "GIT_COMMITTER_NAME": "test", "EMAIL": "test@example.org"}
ENVIRONMENT["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    new_workspace = create_workspace(tmp_path_factory.mktemp("flows") / "mes études")
    new_workspace.params_path.write_text(dump_yaml(asdict(SETTINGS)))
    write_demo_dataset(new_workspace.get_raw_directory("cacd"), people=20)
    return new_workspace


@pytest.fixture(scope="module")
def proxy():
    """A proxy that fails and records every request. `command_prefix` runs a command behind it."""

    class Handler(BaseHTTPRequestHandler):
        def log_request(self, *_):
            server.request_lines.append(self.requestline)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_lines = []
        url = f"http://127.0.0.1:{server.server_port}"
        variables = [f"{name}={url}" for name in ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy")]
        server.command_prefix = ["env", "-u", "NO_PROXY", "-u", "no_proxy", *variables]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def up_process(workspace, proxy):
    log_path = workspace.root.parent / "up.log"
    command = [*proxy.command_prefix, "faceage", "up"]
    with (
        log_path.open("w") as log,
        start_process_group(command, workspace.root, stdout=log, stderr=log) as process,
    ):
        wait_until(lambda: "Ready" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        yield process


def run_command(workspace, *command, expect_success=True):
    environment = ENVIRONMENT | {"PREFECT_HOME": str(workspace.root.parent / "prefect-home")}
    result = subprocess.run(
        command, cwd=workspace.root, env=environment, text=True, capture_output=True, timeout=600
    )
    assert (result.returncode == 0) == expect_success, result.stdout + result.stderr
    return result.stderr + result.stdout


def get_server_url(workspace, server_name):
    return f"http://127.0.0.1:{read_json(workspace.state_directory / 'ports.json')[server_name]}"


def query_prefect(workspace, resource, **query):
    url = f"{get_server_url(workspace, 'prefect')}/api/{resource}/filter"
    return httpx.post(url, json=query, trust_env=False).json()


def find_flow_runs(workspace, state_name):
    return query_prefect(workspace, "flow_runs", flow_runs={"state": {"name": {"any_": [state_name]}}})


def run_deployment(workspace, name, *options, command_prefix=(), on_poll=lambda: None):
    """Return the finished flow run, and the state name of each of its tasks."""
    output = run_command(workspace, *command_prefix, "prefect", "deployment", "run", name, *options)
    run_filter = {"id": {"any_": [re.search(r"UUID: (\S+)", output)[1]]}}

    def has_ended():
        on_poll()
        return query_prefect(workspace, "flow_runs", flow_runs=run_filter)[0]["end_time"]

    def list_task_states():
        tasks = query_prefect(workspace, "task_runs", flow_runs=run_filter, sort="EXPECTED_START_TIME_ASC")
        return {task["name"].partition("@")[0]: task["state_name"] for task in tasks}

    wait_until(has_ended, 500)
    (flow_run,) = query_prefect(workspace, "flow_runs", flow_runs=run_filter)
    if flow_run["state_name"] == "Completed":  # Task runs are recorded asynchronously.
        wait_until(lambda: list_task_states().get("register") == "Completed", 30)
    return flow_run, list_task_states()


def run_dvc_repro(workspace):
    """Return the names of the datasets' and pipelines' stages that ran."""
    return re.findall(r"Running stage '(\w+)@", run_command(workspace, "dvc", "repro"))


def get_mlflow_client(workspace):
    return MlflowClient(workspace.tracking_uri, workspace.tracking_uri)


def list_mlflow_runs(workspace, experiment_name, query=""):
    client = get_mlflow_client(workspace)
    return client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id], query)


def list_versions(workspace, model_name):
    versions = get_mlflow_client(workspace).search_model_versions(f"name = '{model_name}'")
    return sorted(versions, key=lambda version: version.version)


def read_registered_uri(workspace):
    return read_json(workspace.get_registration_path("cacd", "acgan"))["uri"]


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def start_training(workspace, seed):
    """Start a `faceage run` that has to train."""
    return start_process_group(
        ["faceage", "run", "cacd", "--set", f"acgan.seed={seed}", "--set", "acgan.steps=1000000"],
        workspace.root,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # A background job ignores SIGINT.
    )


def test_deployment_runs_one_task_per_stage_and_uses_only_loopback(workspace, up_process, proxy):
    listeners = set()

    def record_listeners():
        for process in psutil.Process(up_process.pid).children(recursive=True):
            with suppress(psutil.Error):
                for connection in process.net_connections():
                    if connection.status == "LISTEN":
                        listeners.add((process.name(), connection.laddr.ip))

    up_log = (workspace.root.parent / "up.log").read_text()
    bypass = re.search(r"In another terminal: (no_proxy=\S+) prefect deployment run", up_log)[1]
    flow_run, task_states = run_deployment(
        workspace,
        "acgan-pipeline/cacd",
        command_prefix=[*proxy.command_prefix, bypass],
        on_poll=record_listeners,
    )
    assert flow_run["state"]["message"].startswith(
        "Registered models:/acgan-cacd/1, which is not the champion"
    )
    assert list(task_states.items()) == [(stage, "Completed") for stage in ALL_STAGES]
    assert {"raylet", "gcs_server"} <= {name for name, _ in listeners}
    assert [listener for listener in listeners if not is_loopback(listener[1])] == []
    assert proxy.request_lines == []
    messages = [record["message"] for record in query_prefect(workspace, "logs")]
    assert [message for message in messages if re.search(r"Traceback|Warning|WARNING|leaked", message)] == []


def test_dvc_then_reruns_only_the_idempotent_registration(workspace):
    assert run_dvc_repro(workspace) == ["register"]
    assert len(list_versions(workspace, "acgan-cacd")) == len(list_versions(workspace, "age-judge-cacd")) == 1


def test_mlflow_run_has_settings_curves_pictures_metrics_and_hashes(workspace, up_process):
    client = get_mlflow_client(workspace)
    (run,) = list_mlflow_runs(workspace, "acgan-cacd")
    run_id = run.info.run_id
    assert (run.info.status, run_id) == ("FINISHED", list_versions(workspace, "acgan-cacd")[0].run_id)
    assert run.info.run_name.startswith("paper steps=20 batch_size=4 ")
    assert (run.data.params["acgan.steps"], run.data.params["align.size"]) == ("20", "48")
    assert "51, 120" in run.data.params["bucket.acgan"]
    assert run.data.tags["evaluate.inception"] == "none"
    assert [point.step for point in client.get_metric_history(run_id, "train/identity")] == [10, 20]
    assert len(client.get_metric_history(run_id, "train/validation_mask_mean")) == 10
    assert {"judge/mean_absolute_error", "test/moves/14-30 to 51-up/judged_age"} <= set(run.data.metrics)
    assert len(run.data.tags["data_hash"]) == len(run.data.tags["code_hash"]) == 32
    assert len(client.list_artifacts(run_id, "samples")) == 10
    paths = {item.path for name in ("evaluation", "data") for item in client.list_artifacts(run_id, name)}
    assert {"evaluation/grids", "evaluation/results.csv", "data/report.html"} <= paths
    # Only root could register again over a read-only copy.
    (report_path,) = workspace.root.glob(f"mlruns/*/{run_id}/artifacts/evaluation/report.html")
    assert report_path.stat().st_mode & stat.S_IWUSR
    (link,) = query_prefect(workspace, "artifacts", artifacts={"type": {"any_": ["markdown"]}}, limit=1)
    assert run_id in link["data"]


def test_registered_model_ages_a_photo_in_a_new_process(workspace):
    (workspace.root / "photo.jpg").write_bytes(draw_jpeg())
    run_command(workspace, "python", "-c", REGISTRY_LOOKUP_SCRIPT + PREDICTION_SCRIPT)
    output = (workspace.root / "aged.png").read_bytes()
    assert Image.open(io.BytesIO(output)).size == Image.open(io.BytesIO(draw_jpeg())).size
    assert is_synthetic(output)


def test_training_setting_reruns_no_data_stage_and_prefect_reuses_dvc_outputs(workspace, up_process):
    run_command(workspace, "sh", "-c", GIT_COMMIT)
    settings = replace(SETTINGS, acgan=replace(SETTINGS.acgan, steps=10), compute=TINY.compute)
    workspace.params_path.write_text(dump_yaml(asdict(settings)))
    assert run_dvc_repro(workspace) == ["settings", "networks", "train", "evaluate", "register"]
    flow_run, task_states = run_deployment(workspace, "acgan-pipeline/cacd", "--flow-run-name", "My run")
    assert flow_run["name"] == "My run"
    assert task_states == dict.fromkeys(ALL_STAGES, "Cached") | {"register": "Completed"}
    assert len(list_versions(workspace, "acgan-cacd")) == 2


def test_dvc_compares_and_plots_the_two_runs(workspace):
    assert "age_error" in run_command(workspace, "dvc", "metrics", "diff", "--all")
    run_command(workspace, "dvc", "plots", "diff")
    page_text = (workspace.root / "dvc_plots" / "index.html").read_text()
    assert all(text in page_text for text in ("judged_age", "validation_age_error", "older.png", "HEAD"))


def test_registered_estimator_runs_and_another_dataset_can_be_the_test_set(workspace):
    command = "faceage estimate photo.jpg --model models:/age-judge-cacd@champion"
    assert re.search(r"path,age\nphoto.jpg,\d+\.\d\n", run_command(workspace, *command.split()))

    photos = {
        f"{person:03}A{age}.JPG": draw_jpeg(person, age) for person in range(900, 904) for age in (20, 35, 60)
    }
    write_files(workspace.root.parent / "other", photos)
    run_command(workspace, "faceage", "evaluate", "cacd", "--on", "../other", "--out", "../report")
    assert "acgan-cacd on other" in (workspace.root.parent / "report" / "report.html").read_text()
    assert "model,14-30,51+,all,4," in (workspace.root.parent / "report" / "results.csv").read_text()


def test_missing_network_stops_the_run_before_the_first_stage(workspace):
    options = "--set", "align.size=64", "--set", "evaluate.judge=missing-model"
    output = run_command(workspace, "faceage", "run", "cacd", *options, expect_success=False)
    assert "Error: missing-model" in output
    assert "ingest@" not in output and "align@" not in output


def test_missing_api_key_stops_the_run_before_training(workspace):
    options = "--set", "evaluate.judge=facepp", "--set", "acgan.seed=1"
    output = run_command(workspace, "faceage", "run", "cacd", *options, expect_success=False)
    assert "FACEPP_API_KEY" in output and "acgan: steps" not in output


def test_override_applies_to_one_run_and_reuses_cached_outputs(workspace, proxy):
    params = workspace.params_path.read_text()
    output = run_command(
        workspace, *proxy.command_prefix, "faceage", "run", "cacd", "--set", "acgan.steps=20"
    )
    assert "'train@acgan-cacd' is cached" in output
    summary = output.splitlines()[-5:]
    assert summary[0] == "Registered models:/acgan-cacd/1, which is not the champion."
    assert Path(summary[1].removeprefix("Evaluation:").strip()).is_file()
    assert workspace.params_path.read_text() == params
    assert proxy.request_lines == []
    assert run_dvc_repro(workspace) == ["networks", "register"]
    assert read_registered_uri(workspace) == "models:/acgan-cacd/2"


@pytest.mark.slow
def test_ablation_extends_a_shorter_run_and_logs_its_table(workspace):
    output = run_command(workspace, "faceage", "ablate", "cacd", "--only", "paper", "--set", "acgan.steps=30")
    assert "acgan: steps 20 to 30" in output
    (run,) = list_mlflow_runs(workspace, "ablations-cacd", "attributes.run_name = 'ablations'")
    client = get_mlflow_client(workspace)
    table_path = client.download_artifacts(run.info.run_id, "ablations.csv", str(workspace.root.parent))
    table = Path(table_path).read_text()
    # If the best snapshot is among the first 20 steps, its weights already have a version.
    assert f"\npaper,{read_registered_uri(workspace)}," in table and "\nreturn the input," in table


@pytest.mark.slow
def test_sweep_trains_one_trial_on_each_free_gpu_and_reuses_finished_trials(workspace, tmp_path):
    # torch finds no GPU behind this mock, so each trial uses the CPU.
    script = r'case "$1" in --query-gpu=*) printf "0, a\n1, b\n2, c\n";; *) echo b;; esac'
    (write_files(tmp_path, {"nvidia-smi": f"#!/bin/sh\n{script}\n"}) / "nvidia-smi").chmod(0o755)
    command = "faceage sweep cacd --set acgan.steps=10,12,20"
    output = run_command(workspace, "env", f"PATH={tmp_path}:{ENVIRONMENT['PATH']}", *command.split())
    # The new trial trains on the second free GPU, and its `train` stage has no step left.
    assert re.findall(r"' - (.*acgan: steps \d+ to \d+)", output) == [
        "acgan.steps=12 on GPU 2: acgan: steps 0 to 12",
        "acgan: steps 12 to 12",
    ]
    assert re.search(r"acgan.steps=10 +models:/acgan-cacd/2 ", output)
    assert re.search(r"acgan.steps=20 +models:/acgan-cacd/1 ", output)
    assert "return the input" in output


def test_cancelling_a_training_run_leaves_no_process_and_no_running_run(workspace, up_process):
    server_processes = set(psutil.Process(up_process.pid).children(recursive=True))
    run_processes = set()

    def cancel_when_training():
        checkpoints = workspace.state_directory.glob("work/cacd/acgan/train/*/checkpoints/*.pt")
        if not run_processes and any(path.stem.isdecimal() and int(path.stem) > 30 for path in checkpoints):
            run_processes.update(
                set(psutil.Process(up_process.pid).children(recursive=True)) - server_processes
            )
            assert "raylet" in {process.name() for process in run_processes}
            (running,) = find_flow_runs(workspace, "Running")
            # The link to MLflow exists while the run trains.
            run_filter = {"flow_run_id": {"any_": [running["id"]]}}
            wait_until(lambda: query_prefect(workspace, "artifacts", artifacts=run_filter), 60)
            run_command(workspace, "prefect", "flow-run", "cancel", running["id"])

    overrides = 'overrides=["acgan.steps=1000000", "compute.checkpoint_seconds=0"]'
    flow_run, _ = run_deployment(
        workspace, "acgan-pipeline/cacd", "--param", overrides, on_poll=cancel_when_training
    )
    assert flow_run["state_name"] == "Cancelled"
    wait_until(lambda: have_all_exited(run_processes), 30)
    assert list_mlflow_runs(workspace, "acgan-cacd", "attributes.status = 'RUNNING'") == []


@pytest.mark.slow
def test_clone_pulls_the_outputs_from_s3_and_recomputes_nothing(workspace, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    httpx.put(f"{endpoint}/bucket", trust_env=False).raise_for_status()
    for name, value in {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setitem(ENVIRONMENT, f"AWS_{name}", value)
    script = f"""dvc repro && dvc remote add --default store s3://bucket/faceage &&
        dvc remote modify store endpointurl {endpoint} && dvc push && {GIT_COMMIT} &&
        git clone . ../clone && cd ../clone && faceage init && dvc pull && faceage add cacd "$0" """
    run_command(workspace, "sh", "-c", script, workspace.get_raw_directory("cacd"))
    server.stop()
    clone = Workspace(workspace.root.parent / "clone")
    assert run_dvc_repro(clone) == ["register"]
    assert len(list_versions(clone, "acgan-cacd")) == 1


@pytest.mark.slow
def test_temporary_dvc_experiment_uses_the_photos_and_the_registry_of_the_workspace(workspace):
    clone = Workspace(workspace.root.parent / "clone")  # DVC needs an ASCII path, and ASCII Git remotes.
    run_command(clone, "git", "remote", "remove", "origin")
    command = "dvc exp run --temp --name fewer-faces -S evaluate.faces_per_group=2"
    output = run_command(clone, *command.split())
    assert re.findall(r"Running stage '(\w+)@", output) == ["settings", "networks", "evaluate", "register"]
    assert "fewer-faces" in run_command(clone, "dvc", "exp", "list")
    (run,) = list_mlflow_runs(clone, "acgan-cacd", "tags.`evaluate.faces_per_group` = '2'")
    assert run.info.run_id == list_versions(clone, "acgan-cacd")[0].run_id


@pytest.mark.slow
def test_queued_dvc_experiment_registers_its_model_in_the_workspace(workspace):
    clone = Workspace(workspace.root.parent / "clone")
    # --run-all starts the queue, as `dvc queue start` does, and also waits for it.
    script = "dvc exp run --queue --name queued -S evaluate.faces_per_group=3 && dvc exp run --run-all"
    run_command(clone, "sh", "-c", script)
    assert "queued" in run_command(clone, "dvc", "exp", "list")
    (run,) = list_mlflow_runs(clone, "acgan-cacd", "tags.`evaluate.faces_per_group` = '3'")
    assert run.info.run_id == list_versions(clone, "acgan-cacd")[0].run_id


def test_killed_run_is_marked_crashed_by_the_next_run(workspace, up_process):
    with start_training(workspace, seed=3) as process:
        next(line for line in process.stdout if "networks@" in line)
        process.kill()
    (killed_run,) = find_flow_runs(workspace, "Running")

    flow_run, task_states = run_deployment(workspace, "acgan-pipeline/morph")
    assert (flow_run["state_name"], task_states) == ("Failed", {})
    assert "uncw.edu" in flow_run["state"]["message"]  # It says where to get the missing dataset.
    assert [run["id"] for run in find_flow_runs(workspace, "Crashed")] == [killed_run["id"]]


def test_stage_error_reaches_the_user_once_without_a_traceback(workspace):
    options = "--set", "bucket.acgan=[[14,30],[99,120]]"
    output = run_command(workspace, "faceage", "run", "cacd", *options, expect_success=False)
    (error_line,) = [line for line in output.splitlines() if "99+" in line]
    assert error_line.startswith("Error: ")
    assert "Traceback" not in output


@pytest.mark.browser
def test_both_uis_show_the_run_and_contact_no_other_host(workspace, up_process, page):
    registration = read_json(workspace.get_registration_path("cacd", "acgan"))
    flow_run = next(run for run in find_flow_runs(workspace, "Completed") if run["deployment_id"])
    artifacts = "".join(artifact["data"] for artifact in query_prefect(workspace, "artifacts"))
    page.goto(f"{get_server_url(workspace, 'prefect')}/runs/flow-run/{flow_run['id']}")
    expect(page.get_by_text(flow_run["name"]).first).to_be_visible()
    page.goto(
        f"{get_server_url(workspace, 'prefect')}/deployments/deployment/{flow_run['deployment_id']}/run"
    )
    expect(page.get_by_role("button", name="Add item")).to_be_visible()  # The list editor of `overrides`.
    page.goto(get_mlflow_start_url(workspace))
    expect(page.get_by_text("paper steps=20").first).to_be_visible()
    run_path = f"#/experiments/{registration['experiment_id']}/runs/{registration['run_id']}"
    page.goto(f"{get_server_url(workspace, 'mlflow')}/{run_path}")
    expect(page.get_by_text("judge/mean_absolute_error").first).to_be_visible()
    page.goto(re.search(r"data report\]\((.*)\)", artifacts)[1])
    expect(page.frame_locator("iframe").get_by_text(re.compile(r"\d+ of 168 photos kept"))).to_be_visible()


def test_added_dataset_gets_deployments_and_sigint_leaves_no_process(workspace, up_process, proxy):
    def count_deployments():
        return [deployment["name"] for deployment in query_prefect(workspace, "deployments")].count("later")

    run_command(workspace, "faceage", "add", "later", workspace.get_raw_directory("cacd"))
    wait_until(lambda: count_deployments() == 4, 30)

    descendants = psutil.Process(up_process.pid).children(recursive=True)
    up_process.send_signal(signal.SIGINT)
    assert up_process.wait(60) == 0
    assert psutil.wait_procs(descendants, 10)[1] == []
    up_log = (workspace.root.parent / "up.log").read_text()
    assert "uncw.edu" in up_log and "FailedRun" not in up_log
    assert proxy.request_lines == []
    settings = run_command(workspace, "prefect", "config", "view").upper()
    assert "PREFECT_API_URL" not in settings
    assert "ANALYTICS_ENABLED='FALSE'" in settings and "EPHEMERAL_ENABLED='FALSE'" in settings


def test_configured_prefect_server_that_is_down_is_an_error(workspace, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setitem(
            ENVIRONMENT, "PREFECT_API_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}/api"
        )
        output = run_command(workspace, "faceage", "run", "cacd", expect_success=False)
    assert output.startswith("Error: The Prefect server does not respond")


@pytest.mark.slow
def test_sigint_ends_a_serverless_run_and_its_mlflow_run(workspace):
    with start_training(workspace, seed=2) as process:
        next(line for line in process.stdout if "MLflow run: " in line)
        wait_until(lambda: "raylet" in {child.name() for child in psutil.Process(process.pid).children(True)})
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
        assert process.returncode
        wait_until(lambda: have_all_exited(descendants), 20)
    (run,) = list_mlflow_runs(workspace, "acgan-cacd", "params.`acgan.seed` = '2'")
    assert run.info.status == "KILLED"


@pytest.mark.slow
def test_custom_recipe_is_tracked_registered_and_loaded_only_with_consent(workspace):
    recipe_path = write_files(workspace.root, {"recipes/residual.py": MANUAL_RECIPE}) / "recipes/residual.py"
    section = {"recipe": "recipes/residual.py:ResidualGan", "steps": 10, "width": 4}
    workspace.params_path.write_text(dump_yaml(asdict(SETTINGS) | {"acgan": section, "compute": {}}))
    run_command(workspace, "faceage", "run", "cacd")
    (run,) = list_mlflow_runs(workspace, "acgan-cacd", "params.`acgan.options.width` = '4'")
    assert "acgan.source" not in run.data.params and "source=" not in run.info.run_name

    (workspace.root / "photo.jpg").write_bytes(draw_jpeg())
    script = f"""
import mlflow, os, pandas, pathlib, pytest
with pytest.raises(Exception, match="FACEAGE_TRUST_CODE"):
    mlflow.pyfunc.load_model("{read_registered_uri(workspace)}")
os.environ["FACEAGE_TRUST_CODE"] = "1"
model = mlflow.pyfunc.load_model("{read_registered_uri(workspace)}")
photo = pathlib.Path("photo.jpg").read_bytes()
assert model.predict(pandas.DataFrame(dict(image=[photo], age=[60])))["image"][0]
"""
    run_command(workspace, "env", "-u", "FACEAGE_TRUST_CODE", "python", "-c", script)

    recipe_path.write_text(f"{MANUAL_RECIPE}# Edited\n")
    run_command(workspace, "dvc", "repro", "settings@cacd")
    assert "train@acgan-cacd" in run_command(workspace, "dvc", "status")


@pytest.mark.traced
def test_serverless_run_contacts_only_loopback(workspace):
    trace_path = workspace.root.parent / "trace"
    script = (
        'ip link set lo up && strace -f --seccomp-bpf -qq -e trace=connect,bind,sendto,sendmmsg -o "$0" '
        "faceage run cacd --model cyclegan --set compute.workers=2"
    )
    output = run_command(workspace, "unshare", "--net", "sh", "-c", script, trace_path)
    assert "Registered models:/cyclegan-cacd/1" in output
    hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace_path.read_text(errors="replace")))
    assert hosts
    assert [host for host in hosts if not is_loopback(host)] == []
