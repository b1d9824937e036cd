"""Face verification: whether two images show one person, at known false-accept rates."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..imaging.crop_spec import CropSpec
from ..imaging.decoding import ImageArray
from ..settings import IdentitySettings
from ..vision.face_embedding import embed_faces, load_embedder
from .cloud_apis import FacePlusPlus, encode_for_upload

FALSE_ACCEPT_RATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
HEADLINE_RATE = 1e-3
# With fewer false accepts, the 95 % interval of a measured rate is wider than a third of it on each side.
MIN_FALSE_ACCEPTS = 30


def get_verified_column(rate: float) -> str:
    """Return the metric name for the false-accept `rate`, such as `verified_at_1e-3`."""
    return f"verified_at_{rate:.0e}".replace("e-0", "e-")


def compute_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 1 - distance² / 2 for all pairs of rows. For unit embeddings, that is the cosine similarity."""
    return 1 + first @ second.T - ((first**2).sum(1)[:, None] + (second**2).sum(1)) / 2


def compute_far_thresholds(embeddings: np.ndarray, person_ids: np.ndarray) -> dict[float, float]:
    """Return the similarity threshold for each false-accept rate that has enough impostor pairs.

    An impostor pair is two rows of `embeddings` whose `person_ids` differ.
    """
    impostor_scores = compute_similarities(embeddings, embeddings)[np.triu(person_ids[:, None] != person_ids)]
    rates = (rate for rate in FALSE_ACCEPT_RATES if len(impostor_scores) * rate >= MIN_FALSE_ACCEPTS)
    return {rate: float(np.quantile(impostor_scores, 1 - rate, method="higher")) for rate in rates}


class NetworkVerifier:
    """Verifies with the embeddings of `identity.network`, at thresholds calibrated on real faces."""

    def __init__(self, settings: IdentitySettings, device: str) -> None:
        load_embedder(settings, device)
        self.settings = settings
        self.device = device
        caveat = "" if settings.is_face_network else ", which is not a face verifier"
        self.description = settings.network + caveat

    def encode_faces(self, images: ImageArray, crop: CropSpec) -> np.ndarray:
        """Return an embedding for each of `images`, which have the framing `crop`."""
        return embed_faces(self.settings, images, crop, self.device)

    def calibrate_thresholds(self, identities: np.ndarray, person_ids: np.ndarray) -> list[float]:
        """Set the thresholds from real faces' `identities`, and return their false-accept rates."""
        self.thresholds = compute_far_thresholds(identities, person_ids)
        return list(self.thresholds)

    def compare_faces(self, first: np.ndarray, second: np.ndarray) -> pd.DataFrame:
        """Return `similarity` and each `verified_at_<rate>` for the corresponding rows of two encodings."""
        similarities = compute_similarities(first, second).diagonal()
        decisions = {
            get_verified_column(rate): similarities > threshold for rate, threshold in self.thresholds.items()
        }
        return pd.DataFrame({"similarity": similarities, **decisions})


class FacePlusPlusVerifier:
    """Verifies with Face++, at the thresholds in each response. The methods are `NetworkVerifier`'s."""

    description = "the cloud API facepp, at its own thresholds"
    rates = (1e-3, 1e-4, 1e-5)

    def __init__(self, api_cache_directory: Path) -> None:
        self.api = FacePlusPlus(api_cache_directory)

    def encode_faces(self, images: ImageArray, crop: CropSpec) -> np.ndarray:
        """Return the JPEG to upload for each of `images`."""
        return np.array([encode_for_upload(image) for image in images], object)

    def calibrate_thresholds(self, identities: np.ndarray, person_ids: np.ndarray) -> list[float]:
        """Return the API's fixed false-accept rates."""
        return list(self.rates)

    def compare_faces(self, first: np.ndarray, second: np.ndarray) -> pd.DataFrame:
        """Return `similarity` and each `verified_at_<rate>` for the corresponding JPEGs of two arrays."""
        return pd.DataFrame(
            {"similarity": confidence}
            | {get_verified_column(rate): confidence > thresholds.get(rate, np.inf) for rate in self.rates}
            for confidence, thresholds in map(self.api.compare_faces, first, second)
        )


Verifier = NetworkVerifier | FacePlusPlusVerifier
