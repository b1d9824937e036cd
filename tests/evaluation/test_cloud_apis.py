"""The cloud API clients, against a loopback server that returns the documented responses."""

import base64
import io
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from faceage.data.crop_dataset import CropDataset
from faceage.errors import FaceageError
from faceage.evaluation import cloud_apis
from faceage.evaluation.api_usage import log_api_calls
from faceage.evaluation.cloud_apis import FacePlusPlus, Rekognition
from faceage.evaluation.evaluators import Evaluators, check_evaluators
from faceage.evaluation.generator_method import GeneratorMethod
from faceage.evaluation.results import evaluate_methods
from faceage.evaluation.scoring import score_methods
from faceage.evaluation.verifiers import FacePlusPlusVerifier
from tests.helpers import TINY, build_untrained_generator

IMAGES = np.arange(2, dtype=np.uint8)[:, None, None, None] * np.full((32, 32, 3), 200, np.uint8)


@pytest.fixture
def mock_api(monkeypatch):
    """A server that returns its `responses` in order, and records its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"])).decode()))
            status, response = server.responses.pop(0)
            body = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        base_url = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "FACEPP_URL": base_url,
            "FACEPP_API_KEY": "the-key",
            "FACEPP_API_SECRET": "the-secret",
            "AWS_ENDPOINT_URL_REKOGNITION": base_url,
            "AWS_ACCESS_KEY_ID": "the-key",
            "AWS_SECRET_ACCESS_KEY": "the-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(cloud_apis, "INITIAL_BACKOFF_SECONDS", 0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def build_facepp_face(width, age):
    return {"face_rectangle": {"width": width}, "attributes": {"age": {"value": age}}}


def test_facepp_retries_selects_largest_face_and_caches(mock_api, tmp_path):
    mock_api.responses = [
        (403, {"error_message": "CONCURRENCY_LIMIT_EXCEEDED"}),
        (500, {"error_message": "INTERNAL_ERROR"}),
        (200, {"faces": [build_facepp_face(20, 9), build_facepp_face(200, 41)]}),
        (200, {"faces": []}),
    ]
    for _ in range(2):
        np.testing.assert_array_equal(FacePlusPlus(tmp_path).estimate_ages(IMAGES)[:, 1], [41, np.nan])
    assert [path for path, _ in mock_api.requests] == ["/facepp/v3/detect"] * 4

    fields = parse_qs(mock_api.requests[0][1])
    assert (fields["api_key"], fields["return_attributes"]) == (["the-key"], ["age"])
    assert Image.open(io.BytesIO(base64.b64decode(fields["image_base64"][0]))).size == (384, 384)
    assert not any("the-" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_facepp_verifies_at_response_thresholds(mock_api, tmp_path):
    mock_api.responses = [
        (200, {"confidence": 70, "thresholds": {"1e-3": 65.3, "1e-4": 71.8, "1e-5": 76.5}}),
        (200, {}),
    ]
    verifier = FacePlusPlusVerifier(tmp_path)
    identities = verifier.encode_faces(IMAGES, None)
    decisions = verifier.compare_faces(identities, identities)
    assert decisions.filter(like="verified").to_numpy().tolist() == [[True, False, False], [False] * 3]
    assert set(parse_qs(mock_api.requests[0][1])) == {
        "api_key",
        "api_secret",
        "image_base64_1",
        "image_base64_2",
    }


def test_facepp_authentication_error_is_not_retried_and_redacts_keys(mock_api, tmp_path):
    mock_api.responses = [(401, {"error_message": "AUTHENTICATION_ERROR the-key the-secret"})]
    with pytest.raises(FaceageError, match=r"401.*AUTHENTICATION_ERROR \*\*\* \*\*\*"):
        FacePlusPlus(tmp_path).estimate_ages(IMAGES)
    assert len(mock_api.requests) == 1


def test_rekognition_returns_ranges_retries_and_caches(mock_api, tmp_path):
    face = {"BoundingBox": {"Width": 0.5}, "AgeRange": {"Low": 6, "High": 12}}
    mock_api.responses = [
        (400, {"__type": "ThrottlingException"}),
        (200, {"FaceDetails": [face]}),
        (200, {"FaceDetails": []}),
    ]
    for _ in range(2):
        np.testing.assert_array_equal(Rekognition(tmp_path).estimate_ages(IMAGES), [[6, 9, 12], [np.nan] * 3])
    assert len(mock_api.requests) == 3 and json.loads(mock_api.requests[0][1])["Attributes"] == ["AGE_RANGE"]

    mock_api.responses = [(400, {"__type": "AccessDeniedException"})]
    with pytest.raises(FaceageError, match="AccessDeniedException"):
        Rekognition(tmp_path).estimate_ages(IMAGES + 9)


def test_private_photos_are_not_uploaded(mock_api, demo_dataset, tmp_path):
    mock_api.responses = [(200, {"faces": [build_facepp_face(200, 41)]})] * 9
    faces = CropDataset(demo_dataset / "acgan" / "test")
    private = pa.array([row > 0 for row in range(len(faces))])
    faces.labels = faces.labels.drop_columns("private").append_column("private", private)
    evaluators = Evaluators.load(
        replace(TINY, evaluate=replace(TINY.evaluate, judge="facepp")), tmp_path, tmp_path
    )
    assert score_methods(evaluators, faces, {}, faces_per_group=9).real["age"].tolist() == [41]
    assert len(mock_api.requests) == 1


def test_facepp_is_paid_once_for_each_unordered_pair(mock_api, tmp_path):
    mock_api.responses = [(200, {"confidence": 70})]
    api = FacePlusPlus(tmp_path)
    assert api.compare_faces(b"first", b"second") == api.compare_faces(b"second", b"first")
    assert len(mock_api.requests) == 1


def test_expired_credentials_fail_check_that_passed_before(mock_api, tmp_path):
    mock_api.responses = [(200, {"faces": []}), (401, {"error_message": "AUTHENTICATION_ERROR"})]
    settings = replace(TINY, evaluate=replace(TINY.evaluate, judge="facepp"))
    check_evaluators(settings, tmp_path)
    with pytest.raises(FaceageError, match="AUTHENTICATION_ERROR"):
        check_evaluators(settings, tmp_path)


def test_logged_call_count_bounds_requests(mock_api, demo_dataset, tmp_path, capsys):
    mock_api.responses = [(200, {"faces": [build_facepp_face(200, 41)], "confidence": 70})] * 200
    evaluate = replace(TINY.evaluate, judge="facepp", verifier="facepp", faces_per_group=1)
    faces = CropDataset(demo_dataset / "acgan" / "test")
    log_api_calls(evaluate, [faces])
    # 4 real faces, 2 inputs at 4 groups, 4 curves of 14 ages and their own age, and 2 inputs with 8 pairs.
    assert "up to 88 paid" in capsys.readouterr().err

    evaluators = Evaluators.load(replace(TINY, evaluate=evaluate), tmp_path, tmp_path)
    method = GeneratorMethod(build_untrained_generator(demo_dataset, "acgan", "fast"), faces)
    evaluate_methods(evaluate, evaluators, faces, {"model": method})
    assert 70 < len(mock_api.requests) <= 88
