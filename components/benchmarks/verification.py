"""`faceage bench identity`: how often the verifier accepts real photos of one person at different ages."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..age_groups import ADULT_AGE
from ..data.measure.feature_store import FeatureStore
from ..data.schema import read_faces
from ..errors import FaceageError
from ..evaluation.verifiers import compute_far_thresholds, compute_similarities, get_verified_column

MAX_FACE_COUNT = 4000


def benchmark_verification(ingest_directory: Path, measure_directory: Path) -> dict[str, float]:
    """Return the genuine pair count and the true-accept rates, for all ages and for adults.

    It uses the labels in `ingest_directory`, since cleaning removes the hardest pairs, and the embeddings
    in `measure_directory`.
    """
    store = FeatureStore(measure_directory)
    photos = read_faces(ingest_directory).to_pandas().dropna(subset="person").drop_duplicates("digest")
    faces = photos.merge(store.table.query("face == 0"), on="digest").sort_values("person")[:MAX_FACE_COUNT]
    faces, embeddings = store.read_vectors("identity", faces, np.float16)
    if faces.empty:
        raise FaceageError(
            "This needs a dataset that has person labels, and identity.network set to a face network."
        )

    metrics: dict[str, float] = {}
    for name, is_selected in (("all", faces["age_min"] >= 0), ("adult", faces["age_min"] >= ADULT_AGE)):
        vectors = embeddings[is_selected.to_numpy()].astype(np.float32)
        ages = faces["age_min"][is_selected].to_numpy()
        people = pd.factorize(faces["person"][is_selected])[0]
        genuine_scores = compute_similarities(vectors, vectors)[
            np.triu((people[:, None] == people) & (ages[:, None] != ages))
        ]
        metrics[f"{name}_pairs"] = len(genuine_scores)
        for rate, threshold in compute_far_thresholds(vectors, people).items() if len(genuine_scores) else ():
            metrics[f"{name}_{get_verified_column(rate)}"] = round(
                float((genuine_scores > threshold).mean()), 3
            )
    return metrics
