"""The `report` stage: a self-contained HTML page on which of a dataset's photos are kept, and why."""

import base64
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..age_groups import format_age_group
from ..errors import RejectionReason
from ..imaging.decoding import make_thumbnail
from ..settings import BucketSettings
from ..templates import render_template
from .bucket import assign_groups, format_age_label
from .crop_dataset import CropDataset
from .schema import SPLITS, read_faces
from .split import DROPPED_FILE

SAMPLE_SIZE = 12
BAR_YEARS = 2
AGE_BANDS = {"0-3": 3, "4-13": 13, "14-30": 30, "31-50": 50, "51-70": 70, "71+": np.inf}
MAX_SUBGROUP_COUNT = 12


def write_data_report(
    buckets: BucketSettings,
    dataset: str,
    *,
    align_directory: Path,
    clean_directory: Path,
    split_directory: Path,
    output_directory: Path,
) -> None:
    """Write `report.html` for `dataset` to `output_directory`, with the age groups of `buckets`."""
    kept = read_faces(split_directory)
    kept_photos = kept.to_pandas()
    clean_rejections = read_faces(clean_directory).filter(pc.field("rejected").is_valid())
    split_rejections = pq.read_table(split_directory / DROPPED_FILE)
    photos = pd.concat(
        [kept_photos, clean_rejections.to_pandas(), split_rejections.to_pandas()], ignore_index=True
    )
    crops = CropDataset(align_directory)
    reasons = [reason.value for reason in RejectionReason if (photos["rejected"] == reason).any()]
    labeled_photos = photos[photos["digest"].notna() & (photos["rejected"] != RejectionReason.IMPOSSIBLE_AGE)]
    sections = {
        "split": {name: kept_photos[kept_photos["split"] == name] for name in SPLITS},
        "age group": {
            f"{model} {format_age_group(group)}": kept_photos[assign_groups(kept, [group]) == 0]
            for model, groups in vars(buckets).items()
            for group in groups
        },
        "rejection reason": {reason: photos[photos["rejected"] == reason] for reason in reasons},
    }
    page = render_template(
        "data/report.html",
        dataset=dataset,
        ingested=len(photos),
        kept=kept.num_rows,
        funnel=_compute_funnel(photos, reasons),
        bars=_compute_age_histogram(labeled_photos),
        splits=SPLITS,
        groups={model: _count_faces_by_group(kept, groups) for model, groups in vars(buckets).items()},
        rates=_compute_drop_rates(labeled_photos, reasons),
        contact_sheets={
            section: {
                title: _build_contact_sheet(rows, crops) for title, rows in subsets.items() if len(rows)
            }
            for section, subsets in sections.items()
        },
    )
    (output_directory / "report.html").write_text(page, "utf-8")


def _compute_funnel(photos: pd.DataFrame, reasons: list[str]) -> list[tuple[str, int, int]]:
    dropped = photos["rejected"].value_counts()[reasons]
    return list(zip(reasons, dropped, len(photos) - dropped.cumsum(), strict=True))


def _compute_age_histogram(photos: pd.DataFrame) -> list[tuple[int, int, int]]:
    """Return each bar's lowest age, and its counts of kept and dropped photos."""
    bars = ((photos["age_min"] + photos["age_max"]) // 2 // BAR_YEARS).astype(int)
    kept, total = (np.bincount(bars, weights).astype(int) for weights in (photos["rejected"].isna(), None))
    return list(zip(range(0, len(total) * BAR_YEARS, BAR_YEARS), kept, total - kept, strict=True))


def _count_faces_by_group(kept: pa.Table, groups: tuple) -> dict[str, list[int]]:
    assigned = assign_groups(kept, groups)
    splits = kept["split"].to_numpy()
    return {
        format_age_group(group): [int(((assigned == index) & (splits == name)).sum()) for name in SPLITS]
        for index, group in enumerate(groups)
    }


def _compute_drop_rates(photos: pd.DataFrame, reasons: list[str]) -> pd.DataFrame:
    """Return, for each subgroup of `photos`, its size and the percentage dropped for each of `reasons`."""
    bands = pd.cut(photos["age_min"], [-1, *AGE_BANDS.values()], labels=list(AGE_BANDS))
    dropped = pd.DataFrame({reason: photos["rejected"] == reason for reason in reasons}, index=photos.index)
    dropped = dropped.loc[:, dropped.any()] * 100
    rows = {"all": [len(photos), *dropped.mean()]}
    for label, values in {"age": bands, **photos[["sex", "ethnicity", "source"]]}.items():
        sizes = values.value_counts(sort=False).loc[lambda sizes: sizes > 0]
        if len(sizes) > 1:
            for value in sizes.nlargest(MAX_SUBGROUP_COUNT).sort_index().index:
                rows[f"{label}: {value}"] = [sizes[value], *dropped[values == value].mean()]
    return pd.DataFrame.from_dict(rows, orient="index", columns=["photos", *dropped])


def _build_contact_sheet(photos: pd.DataFrame, crops: CropDataset) -> list[dict]:
    """Return the captions and thumbnails of a random sample of `photos`. Private photos have no image."""
    sample = photos.sample(min(SAMPLE_SIZE, len(photos)), random_state=0)
    public_photos = sample[sample["digest"].notna() & ~sample["private"]]
    rows = crops.find_row_indices(pa.Table.from_pandas(public_photos[["digest", "face"]]))
    jpegs = {
        index: jpeg
        for index, row in zip(public_photos.index, rows, strict=True)
        if (jpeg := crops.read_jpeg(row))
    }
    return [
        {
            "path": photo.path,
            "age": ""
            if pd.isna(photo.age_min) or pd.isna(photo.age_max)
            else format_age_label(int(photo.age_min), int(photo.age_max)),
            "detail": "" if pd.isna(photo.detail) else photo.detail,
            "jpeg": base64.b64encode(make_thumbnail(jpegs[photo.Index])).decode()
            if photo.Index in jpegs
            else None,
        }
        for photo in sample.itertuples()
    ]
