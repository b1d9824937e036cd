"""The MLflow model server, started by its command."""

import base64
import io
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import mlflow
import psutil
import pytest
from PIL import Image

import faceage
from faceage.flows.processes import start_process_group
from faceage.inference.mlflow_packaging import log_model
from tests.helpers import compute_mean_difference, draw_jpeg, is_synthetic, wait_until, write_files


@contextmanager
def start_server(command, directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with start_process_group([*map(str, command), "--port", str(port)], directory) as process:

        def get_listening_addresses():
            assert process.poll() is None
            parent = psutil.Process(process.pid)
            processes = [parent, *parent.children(recursive=True)]
            return {
                connection.laddr
                for member in processes
                for connection in member.net_connections()
                if connection.status == "LISTEN"
            }

        wait_until(get_listening_addresses)
        assert get_listening_addresses() == {("127.0.0.1", port)}
        yield f"http://127.0.0.1:{port}"


def test_mlflow_server_rejects_bad_requests_and_serves_concurrent_clients(
    models_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(write_files(tmp_path, {"photo.jpg": draw_jpeg()}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    run = mlflow.MlflowClient().create_run(mlflow.set_experiment("served").experiment_id)
    uri = log_model(models_directory / "acgan", "acgan", run.info.run_id, {}).model_uri

    with start_server(
        ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local"], tmp_path
    ) as address:

        def post_request(image, age=60, source_age=None, **params):
            row = {
                "image": base64.b64encode(image).decode() if isinstance(image, bytes) else image,
                "age": age,
            }
            if source_age is not None:
                row["source_age"] = source_age
            body = {"dataframe_records": [row], "params": params}
            return httpx.post(f"{address}/invocations", json=body, timeout=120, trust_env=False)

        error_responses = {
            "unreadable": post_request(b"photo.jpg"),
            "18-80": post_request(draw_jpeg(), 8),
            "source age": post_request(draw_jpeg(), source_age=500),
            "no face 2": post_request(draw_jpeg(), face="2"),
            "face must be": post_request(draw_jpeg(), face="remaining_files"),
            "image": post_request(str(tmp_path / "photo.jpg")),
            "age": post_request(draw_jpeg(), "old"),
        }
        assert {
            cause: (response.status_code, cause in response.text)
            for cause, response in error_responses.items()
        } == dict.fromkeys(error_responses, (400, True))
        unchanged = post_request(draw_jpeg(), 40, source_age=40).json()["predictions"][0]["image"]
        with ThreadPoolExecutor(8) as clients:
            responses = list(clients.map(post_request, [draw_jpeg(number % 2) for number in range(32)]))
    images = [base64.b64decode(response.json()["predictions"][0]["image"]) for response in responses]
    unchanged_image = Image.open(io.BytesIO(base64.b64decode(unchanged)))
    assert compute_mean_difference(unchanged_image, Image.open(io.BytesIO(draw_jpeg()))) < 0.5
    assert images == images[:2] * 16 and images[0] != images[1]
    assert is_synthetic(images[0]) and Image.open(io.BytesIO(images[0])).size == (250, 250)


def test_missing_alias_or_version_lists_the_existing_versions(tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    client = mlflow.MlflowClient()
    client.create_registered_model("acgan-a")
    for _ in range(2):
        client.create_model_version("acgan-a", str(tmp_path))
    expected_messages = {
        "models:/acgan-a@champion": "no alias champion. Its versions are 1, 2.* promote models:/acgan-a/2",
        "models:/acgan-a/7": "no version 7. Its versions are 1, 2",
        "models:/acgan-b/1": "MLflow cannot retrieve",
    }
    for uri, message in expected_messages.items():
        with pytest.raises(faceage.FaceageError, match=message):
            faceage.load(uri)
