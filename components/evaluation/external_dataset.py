"""`faceage evaluate`: the evaluation report on another dataset, or with other methods' outputs."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from ..data.align.stage import align_dataset
from ..data.clean.stage import clean_dataset
from ..data.crop_dataset import CropDataset
from ..data.ingest.file_walker import iter_disk_files
from ..data.ingest.stage import ingest_dataset
from ..data.measure.stage import measure_faces
from ..data.schema import read_faces
from ..data.shard.stage import add_group_column, write_shards
from ..errors import FaceageError
from ..generation.trained_generator import TrainedGenerator
from ..imaging.decoding import ImageArray
from ..imaging.head_mask import BACKGROUND_VALUE
from ..runtime.devices import select_device
from ..settings import AlignSettings, IdentitySettings, IngestSettings, MeasureSettings, Settings
from ..vision.face_aligner import align_photos
from .api_usage import log_api_calls
from .evaluators import Evaluators
from .generator_method import GeneratorMethod
from .metrics import compute_estimator_error
from .report import write_report
from .results import evaluate_methods
from .scoring import INPUT, MODEL, REAL, AgingMethod
from .tables import write_csv_table


class PrecomputedOutputs:
    """An `AgingMethod` that reads images named `<input's stem or digest>_<age>.<ext>` from `directory`.

    The inputs are `faces`. `generator` supplies the age groups and the preprocessing.
    """

    def __init__(self, directory: Path, faces: CropDataset, generator: TrainedGenerator) -> None:
        self.generator = generator
        labels = faces.labels.to_pandas()
        unique_stems = labels["path"].map(lambda path: Path(path).stem).drop_duplicates(keep=False)
        rows_by_name = {
            name: row for names in (unique_stems, labels["digest"]) for row, name in names.items()
        }
        self.paths: dict[tuple[int, int], Path] = {}  # By input row and target group.
        for name, location in iter_disk_files(directory):
            match = re.fullmatch(r"(.+)_(\d{1,3})", Path(name).stem)
            if match and match[1] in rows_by_name:
                key = (rows_by_name[match[1]], generator.get_group_index(int(match[2])))
                if self.paths.setdefault(key, Path(location)) != Path(location):
                    raise FaceageError(
                        f"{location} and {self.paths[key]} have the same input and target age group. "
                        "Remove one of them."
                    )
        if not self.paths:
            raise FaceageError(
                f"{directory} has no file named <stem>_<age>.<ext> after a test photo. "
                "Run without --beside, and take the stems from inputs.csv."
            )
        self.source_groups = labels["group"]
        self.input_rows = {row for row, _ in self.paths}
        self.transitions = {(self.source_groups[row], target) for row, target in self.paths}

    def __call__(self, rows: np.ndarray, target: int) -> ImageArray | None:
        """Return the aligned outputs for `rows` at the group `target`, or None if it has no files."""
        if (self.source_groups[rows[0]], target) not in self.transitions:
            return None
        crop = self.generator.spec.crop
        # A missing or faceless output stays blank, and so counts as a failure.
        images = np.full((len(rows), crop.size, crop.size, 3), BACKGROUND_VALUE, np.uint8)
        files = [self.paths[row, target].read_bytes() if (row, target) in self.paths else b"" for row in rows]
        for index, aligned_faces in enumerate(align_photos(files, crop)):
            if isinstance(aligned_faces, list):
                images[index] = self.generator.preprocess_crop(aligned_faces[0].image)
        return images


def evaluate_on_dataset(
    settings: Settings,
    title: str,
    evaluators: Evaluators,
    *,
    generator_directory: Path,
    shard_directory: Path,
    raw_directory: Path | None,
    precomputed_directories: Mapping[str, Path],
    output_directory: Path,
) -> None:
    """Write the report `title` on the generator in `generator_directory` to `output_directory`.

    The test faces are all of the dataset in `raw_directory` or, if that is None, the test split in
    `shard_directory`. `precomputed_directories` holds other methods' outputs, by method name.
    """
    if reserved_names := {MODEL, INPUT, REAL} & set(precomputed_directories):
        raise FaceageError(
            f"The report already has a method named {reserved_names.pop()}. Choose another name."
        )
    generator = TrainedGenerator.load(
        generator_directory / "model", select_device(settings.compute), precision=settings.compute.precision
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        if raw_directory:
            faces = _build_test_set(settings, raw_directory, generator, Path(temp_directory))
        else:
            faces = CropDataset(shard_directory / "test")
        precomputed = {
            name: PrecomputedOutputs(directory, faces, generator)
            for name, directory in precomputed_directories.items()
        }
        row_sets = [method.input_rows for method in precomputed.values()]
        methods: dict[str, AgingMethod] = {MODEL: GeneratorMethod(generator, faces), **precomputed}
        log_api_calls(settings.evaluate, [faces], len(methods))
        results = evaluate_methods(
            settings.evaluate,
            evaluators,
            faces,
            methods,
            reference_faces=None if raw_directory else CropDataset(shard_directory / "train"),
            input_rows=set.intersection(*row_sets) if row_sets else None,
        )
        if results.scores.outputs.empty:
            raise FaceageError(
                "No test face that every method has is in the model's youngest or oldest age group. "
                "Add photos of those ages."
            )
        write_report(
            settings,
            title,
            evaluators,
            results,
            generator,
            generator_directory=generator_directory,
            estimator_metrics=compute_estimator_error(results.scores),
            failed_checks=None,
            output_directory=output_directory,
        )
    inputs = results.scores.outputs.drop_duplicates("row")[["path", "digest", "age_min", "age_max"]]
    write_csv_table(inputs, output_directory / "inputs.csv")


def _build_test_set(
    settings: Settings, raw_directory: Path, generator: TrainedGenerator, temp_directory: Path
) -> CropDataset:
    """Return a whole dataset in `generator`'s framing, cleaned by the rules that need no neural network."""
    spec = generator.spec
    directories = [temp_directory / name for name in ("ingest", "align", "measure", "clean", "work", "test")]
    for directory in directories:
        directory.mkdir()
    ingest_directory, align_directory, measure_directory, clean_directory, work_directory, test_directory = (
        directories
    )
    ingest_dataset(IngestSettings(), raw_directory=raw_directory, output_directory=ingest_directory)
    align_dataset(
        AlignSettings(spec.crop.size, spec.crop.margin),
        settings.compute,
        raw_directory=raw_directory,
        ingest_directory=ingest_directory,
        work_directory=work_directory,
        output_directory=align_directory,
    )
    measure_faces(
        MeasureSettings("none"),
        IdentitySettings("none"),
        settings.compute,
        ingest_directory=ingest_directory,
        align_directory=align_directory,
        work_directory=work_directory,
        output_directory=measure_directory,
    )
    clean_dataset(
        settings.clean,
        ingest_directory=ingest_directory,
        align_directory=align_directory,
        measure_directory=measure_directory,
        output_directory=clean_directory,
    )
    kept_faces = read_faces(clean_directory).filter(pc.field("rejected").is_null())
    grouped_faces = add_group_column(kept_faces, spec.groups)
    write_shards(grouped_faces, CropDataset(align_directory), spec, generator.matting, test_directory)
    return CropDataset(test_directory)
