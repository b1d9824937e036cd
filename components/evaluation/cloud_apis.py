"""Clients for Face++ and AWS Rekognition, which the papers use. They upload faces, so they are opt-in."""

import base64
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import httpx
import numpy as np

from ..errors import FaceageError
from ..imaging.crop_spec import encode_crop
from ..imaging.decoding import ImageArray
from ..storage.files import hash_bytes, read_json, write_json

# Face++ requires a face of at least 150 px, in a file of at most 2 MB. Rekognition's limits are looser.
UPLOAD_SIZE = 384
MAX_ATTEMPTS = 8
INITIAL_BACKOFF_SECONDS = 0.5
NO_FACE_AGES = [np.nan] * 3


def encode_for_upload(image: ImageArray) -> bytes:
    """Return the square `image` as a JPEG of `UPLOAD_SIZE` pixels."""
    resized = cv2.resize(image, (UPLOAD_SIZE, UPLOAD_SIZE), interpolation=cv2.INTER_CUBIC)
    return encode_crop(np.asarray(resized))


def _get_cached_response(cache_path: Path, send_request: Callable[[], Any]) -> Any:
    """Return the JSON in `cache_path`. On a cache miss, first store the result of `send_request` there."""
    if not cache_path.exists():
        write_json(cache_path, send_request())
    return read_json(cache_path)


class FacePlusPlus:
    """A Face++ client that caches its responses under `api_cache_directory`."""

    def __init__(self, api_cache_directory: Path) -> None:
        self._credentials = {
            name: os.environ.get(f"FACEPP_{name.upper()}", "") for name in ("api_key", "api_secret")
        }
        if not all(self._credentials.values()):
            raise FaceageError("Face++ needs FACEPP_API_KEY and FACEPP_API_SECRET in the environment.")
        self.base_url = os.environ.get("FACEPP_URL", "https://api-us.faceplusplus.com").rstrip("/")
        self.cache_directory = api_cache_directory / "facepp"

    def estimate_ages(self, images: ImageArray) -> np.ndarray:
        """Return an (N, 3) array that repeats the age of each image's largest face, or NaN."""
        ages = []
        for image in images:
            fields = {"image_base64": _encode_base64(encode_for_upload(image)), "return_attributes": "age"}
            faces = self._call_endpoint("detect", fields)["faces"]
            face = max(faces, key=lambda face: face["face_rectangle"]["width"], default=None)
            ages.append([face["attributes"]["age"]["value"]] * 3 if face else NO_FACE_AGES)
        return np.array(ages, float)

    def compare_faces(self, first_jpeg: bytes, second_jpeg: bytes) -> tuple[float, dict[float, float]]:
        """Return the confidence, and its threshold by false-accept rate. With no face: NaN and none."""
        first, second = map(_encode_base64, (first_jpeg, second_jpeg))
        fields = {"image_base64_1": first, "image_base64_2": second}
        swapped_fields = {"image_base64_1": second, "image_base64_2": first}
        if self._get_cache_path("compare", swapped_fields).exists():  # Pay once for each unordered pair.
            fields = swapped_fields
        response = self._call_endpoint("compare", fields)
        thresholds = {float(rate): value for rate, value in response.get("thresholds", {}).items()}
        return response.get("confidence", np.nan), thresholds

    def _get_cache_path(self, endpoint: str, fields: dict[str, str]) -> Path:
        return self.cache_directory / f"{hash_bytes(repr((endpoint, fields)).encode())}.json"

    def _call_endpoint(self, endpoint: str, fields: dict[str, str]) -> dict:
        cache_path = self._get_cache_path(endpoint, fields)
        return _get_cached_response(cache_path, lambda: self._post_with_retries(endpoint, fields))

    def _post_with_retries(self, endpoint: str, fields: dict[str, str]) -> dict:
        url = f"{self.base_url}/facepp/v3/{endpoint}"
        for attempt in range(MAX_ATTEMPTS):
            try:
                response = httpx.post(url, data=fields | self._credentials, timeout=60)
                if response.is_success:
                    return response.json()
                message = f"{response.status_code} {response.text[:200]}"
                if not response.is_server_error and "CONCURRENCY_LIMIT_EXCEEDED" not in message:
                    break
            except httpx.TransportError as error:
                message = repr(error)
            time.sleep(INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 4))
        for secret in self._credentials.values():
            message = message.replace(secret, "***")
        raise FaceageError(
            f"Face++ failed: {message}. Check FACEPP_API_KEY, FACEPP_API_SECRET and FACEPP_URL, "
            "and run again. The responses so far are cached."
        )


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Rekognition:
    """An AWS Rekognition client that caches its responses under `api_cache_directory`."""

    def __init__(self, api_cache_directory: Path) -> None:
        # Without this, boto3 queries the cloud metadata address when it finds no credentials.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        self.cache_directory = api_cache_directory / "rekognition"
        try:
            import boto3
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError as error:
            raise FaceageError('Rekognition needs boto3. Run: pip install "faceage[aws]"') from error
        self._error_types = (BotoCoreError, ClientError)
        config = Config(retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS})
        self._get_client = cache(lambda: boto3.Session().client("rekognition", config=config))

    def estimate_ages(self, images: ImageArray) -> np.ndarray:
        """Return an (N, 3) array of the low, middle and high age of each image's largest face, or NaN."""
        return np.array([self._estimate_age_range(encode_for_upload(image)) for image in images], float)

    def _estimate_age_range(self, jpeg: bytes) -> list[float]:
        cache_path = self.cache_directory / f"{hash_bytes(jpeg)}.json"
        faces = _get_cached_response(cache_path, lambda: self._detect_faces(jpeg))
        if not faces:
            return NO_FACE_AGES
        age_range = max(faces, key=lambda face: face["BoundingBox"]["Width"])["AgeRange"]
        return [age_range["Low"], (age_range["Low"] + age_range["High"]) / 2, age_range["High"]]

    def _detect_faces(self, jpeg: bytes) -> list[dict]:
        try:
            response = self._get_client().detect_faces(Image={"Bytes": jpeg}, Attributes=["AGE_RANGE"])
        except self._error_types as error:
            raise FaceageError(f"Rekognition failed: {error}. Check your AWS keys and region.") from error
        return response["FaceDetails"]
