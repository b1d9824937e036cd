"""The age curve (estimated against requested age), own-age drift, and the change outside the head."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from ..data.crop_dataset import CropDataset
from ..imaging.decoding import ImageArray
from ..imaging.head_mask import compute_head_distance_map
from .age_backends import AgeBackend
from .generator_method import GeneratorMethod
from .metrics import ALL, compute_means
from .scoring import BATCH_SIZE, INPUT

AGE_STEP = 5
CURVE_AGES = range(AGE_STEP, 81, AGE_STEP)
MIN_REAL_FACES = 3  # A requested age with fewer real faces has no `real_age`, and so no error.
OWN_AGE = "own age"


def score_age_curves(
    age_backend: AgeBackend, methods: Mapping[str, GeneratorMethod], inputs: pd.DataFrame, real: pd.DataFrame
) -> pd.DataFrame:
    """Return per-face metrics of `methods` and of `INPUT`: one row for each input and requested age.

    `real` is `EvaluationScores.real`, and `inputs` are some of its rows.
    """
    if not methods or inputs.empty:
        return pd.DataFrame()
    inputs = inputs.assign(label_age=(inputs["age_min"] + inputs["age_max"]) // 2)
    method_rows = [
        rows.assign(system=name)
        for name, method in methods.items()
        for rows in (
            *_score_requested_ages(age_backend, method, inputs),
            *_score_own_ages(age_backend, method, inputs),
        )
    ]
    if not method_rows:
        return pd.DataFrame()
    outputs = pd.concat(method_rows, ignore_index=True)
    baseline = outputs.drop_duplicates(["row", "condition"])
    baseline = baseline.assign(system=INPUT, curve_age=baseline["age"])
    if "background_change" in baseline:
        baseline["background_change"] *= 0
    outputs = pd.concat([outputs, baseline], ignore_index=True)

    is_own_age = outputs["condition"] == OWN_AGE
    outputs = outputs.join(_summarize_real_faces(real), on="requested_age")
    outputs["curve_error"] = (outputs["curve_age"] - outputs["real_age"]).abs().mask(is_own_age)
    outputs["own_age_drift"] = (outputs["curve_age"] - outputs["age"]).abs().where(is_own_age)
    # The metrics of transitions share a table with these rows, so their columns must not appear here.
    return outputs.drop(columns="detected").assign(subgroup=ALL)


def summarize_age_curves(curve_metrics: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each method and requested age in `curve_metrics`, from `score_age_curves`."""
    if curve_metrics.empty:
        return pd.DataFrame()
    curve_metrics = curve_metrics[curve_metrics["condition"] != OWN_AGE].rename(
        columns={"curve_age": "judged_age"}
    )
    return pd.DataFrame(
        {
            "requested_age": age,
            "system": method,
            "real_faces": rows["real_faces"].iloc[0],
            "real_age": rows["real_age"].iloc[0],
        }
        | compute_means(rows, ("judged_age", "curve_error", "background_change"))
        for (method, age), rows in curve_metrics.groupby(["system", "requested_age"], sort=False)
    )


def _score_requested_ages(
    age_backend: AgeBackend, method: GeneratorMethod, inputs: pd.DataFrame
) -> Iterator[pd.DataFrame]:
    is_background = compute_head_distance_map(method.faces.spec.crop) > 1
    for offset in range(0, len(inputs), BATCH_SIZE):
        batch = inputs[offset : offset + BATCH_SIZE]
        backgrounds = method.faces.load_images(batch["row"])[:, is_background].astype(np.int16)
        generate = method.encode_rows(batch["row"].to_numpy())
        for age in filter(method.supports_age, CURVE_AGES):
            images = generate(age)
            rows = _estimate_ages(age_backend, method.faces, batch, images)
            changes = np.abs(images[:, is_background] - backgrounds).mean((1, 2))
            yield rows.assign(condition=f"age {age}", requested_age=age, background_change=changes)


def _score_own_ages(
    age_backend: AgeBackend, method: GeneratorMethod, inputs: pd.DataFrame
) -> Iterator[pd.DataFrame]:
    for age, batch in inputs.groupby("label_age"):
        if method.supports_age(age):
            images = method.encode_rows(batch["row"].to_numpy())(age)
            yield _estimate_ages(age_backend, method.faces, batch, images).assign(
                condition=OWN_AGE, requested_age=age
            )


def _estimate_ages(
    age_backend: AgeBackend, faces: CropDataset, inputs: pd.DataFrame, outputs: ImageArray
) -> pd.DataFrame:
    """Return `inputs` with the age of their `outputs` in `curve_age`. With no face, it is the input's."""
    ages = age_backend.predict_age_quantiles(outputs, faces.spec.crop)[:, 1]
    return inputs.assign(curve_age=np.where(np.isnan(ages), inputs["age"], ages))


def _summarize_real_faces(real: pd.DataFrame) -> pd.DataFrame:
    """Return, for each of `CURVE_AGES`, the count and mean estimate of the faces labeled nearest to it."""
    label_ages = (real["age_min"] + real["age_max"]) / 2
    estimates = real["age"].groupby(((label_ages / AGE_STEP).round() * AGE_STEP).astype(int))
    counts = estimates.count().reindex(CURVE_AGES, fill_value=0)
    return pd.DataFrame(
        {
            "real_faces": counts,
            "real_age": estimates.mean().reindex(CURVE_AGES).where(counts >= MIN_REAL_FACES),
        }
    )
