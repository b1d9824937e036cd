"""The `split` stage: assigns each kept face to train, validation or test, with each person in one split."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import FaceageError, RejectionReason
from ..settings import SplitSettings
from ..storage.files import hash_bytes
from .schema import AGE_OUTLIER_COLUMN, SPLITS, read_faces, write_dropped_csv, write_faces

TEST_SOURCE_COLUMN = "is_test_source"  # True for the faces of `split.test_source`.
DROPPED_FILE = "dropped.parquet"

logger = logging.getLogger(__name__)


def split_dataset(settings: SplitSettings, *, clean_directory: Path, output_directory: Path) -> None:
    """Write the faces that `clean_directory` keeps to `output_directory`, with a `split` column.

    Training faces that are age outliers, or show a person of a published validation or test split, are
    written to `DROPPED_FILE` and `dropped.csv` instead.
    """
    table = read_faces(clean_directory).filter(pc.field("rejected").is_null())
    faces = table.to_pandas()
    units = get_split_units(faces) if settings.by == "person" else faces["digest"]
    is_test_source = faces["source"] == settings.test_source
    if is_test_source.all():
        is_test_source[:] = False
    if is_test_source.any() and (faces["source"] == "imdb-wiki").any() and faces["person_name"].isna().all():
        logger.warning(
            "split: without imdb.mat or wiki.mat, IMDB-WIKI has no names, "
            f"so people of {settings.test_source} may be trained on."
        )
    published = _get_published_splits(faces, settings).mask(is_test_source)

    # A unit that is published in several splits belongs to the last of them in `SPLITS`.
    published_units = {unit: split for split in SPLITS for unit in units[published == split]}
    test_units = set(units[is_test_source])
    splits = pd.Series(assign_splits(units.tolist(), settings, test_units, published_units))
    splits = splits.mask(published.isin(SPLITS[1:]), published)

    is_held_out = units.map(published_units).isin(SPLITS[1:]) | units.isin(test_units)
    is_leak = (published == "train") & is_held_out
    is_outlier = (splits == "train") & faces[AGE_OUTLIER_COLUMN].notna()
    is_dropped = (is_leak | is_outlier).to_numpy()
    dropped = faces.assign(
        rejected=np.where(is_leak, RejectionReason.HELD_OUT_PERSON, RejectionReason.WRONG_AGE),
        detail=(faces["person"].fillna("") + " is in " + splits).where(is_leak, faces[AGE_OUTLIER_COLUMN]),
    )[is_dropped]
    if not (splits[~is_dropped] == "train").any():
        raise FaceageError("No training face is left. Add photos, or set split.keep_published to false.")

    pq.write_table(
        pa.Table.from_pandas(dropped, table.schema).replace_schema_metadata(), output_directory / DROPPED_FILE
    )
    write_dropped_csv(output_directory, dropped)
    table = table.append_column("split", pa.array(splits.tolist()))
    table = table.append_column(TEST_SOURCE_COLUMN, pa.array(is_test_source))
    write_faces(output_directory, table.filter(~is_dropped))
    logger.info("split: " + ", ".join(f"{(splits[~is_dropped] == name).sum():,} {name}" for name in SPLITS))
    for reason, count in dropped["rejected"].value_counts().items():
        logger.info(f"split: dropped {count:,} from train: {reason}")


def assign_splits(
    units: Sequence[str],
    settings: SplitSettings,
    test_units: Set[str] = frozenset(),
    published_units: Mapping[str, str] | None = None,
) -> list[str]:
    """Return the split of each of `units`, which identify people or photos.

    Units are ordered by a hash, so adding photos moves only the few at a boundary. `test_units` are in test.
    `published_units` keep their split, except that a split which is not published is cut from their train.
    """
    published_units = published_units or {}
    splits = {unit: split for unit, split in published_units.items() if split != "train"}
    published_splits = set(splits.values())
    splits |= dict.fromkeys(test_units, "test")
    order = sorted(
        set(units) - splits.keys(), key=lambda unit: hash_bytes(f"{settings.seed}/{unit}".encode())
    )
    test_count = max(1, round(settings.test * len(order)))
    validation_count = max(1, round(settings.validation * len(order)))
    for split, selected in (("test", order[:test_count]), ("validation", order[-validation_count:])):
        for unit in selected:
            if unit not in published_units or split not in published_splits:
                splits[unit] = split
    result = [splits.get(unit, "train") for unit in units]
    if set(result) | published_splits != set(SPLITS):
        raise FaceageError(
            f"Too few people or photos ({len(order)}) are left to fill train, validation and test. "
            "Add more, or set split.by to photo."
        )
    return result


def get_split_units(faces: pd.DataFrame) -> pd.Series:
    """Return a key for each of `faces` that is equal for one person in all sources, or else its digest."""
    named_faces = faces[["person", "person_name"]].dropna().drop_duplicates()
    # One ID can have several spellings of its name, and one name can have several IDs.
    graph = nx.from_edgelist(named_faces.map(normalize_person).itertuples(index=False))
    keys = {node: min(component) for component in nx.connected_components(graph) for node in component}
    people = faces["person"].dropna().map(normalize_person)
    return people.map(lambda person: keys.get(person, person)).reindex(faces.index).fillna(faces["digest"])


def normalize_person(person: str) -> str:
    """Return `person` without case, accents or punctuation, so that `Will_Smith` equals `WillSmith`.

    Merging two people by mistake only puts them in the same split.
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", person)).casefold()


def _get_published_splits(faces: pd.DataFrame, settings: SplitSettings) -> pd.Series:
    """Return the `published_split` column, or only nulls if it is disabled or leaves nothing to train on."""
    published = faces["published_split"]
    if settings.keep_published:
        if not published.isin(SPLITS[1:]).all():
            return published
        logger.warning("split: the label tables assign no photo to train, so their split is not used.")
    return pd.Series(None, faces.index, "str")
