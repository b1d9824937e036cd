"""`faceage export`: a model directory with a model card and an ONNX graph. It needs no MLflow or pickle."""

import logging
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from onnxscript import optimizer
from torch import Tensor, nn

from ..age_groups import ADULT_AGE, format_age_group
from ..data.ingest.sources import SOURCES
from ..generation.synthetic_image import SYNTHETIC_XMP
from ..generation.trained_generator import TrainedGenerator
from ..imaging.head_mask import BACKGROUND_VALUE, compute_head_distance_map
from ..storage.files import read_json, require_empty_directory, write_json
from ..storage.model_directory import METRICS_FILE
from ..storage.model_uri import open_model_directory
from ..templates import render_template

ONNX_FILE = "generator.onnx"


class OnnxGenerator(nn.Module):
    """The graph to export. ONNX cannot raise an error, so an unsupported age becomes the nearest one."""

    head_mask: Tensor
    ranges: Tensor

    def __init__(self, generator: TrainedGenerator) -> None:
        super().__init__()
        self.generator = generator
        self.network = generator.assemble_network()
        self.register_buffer("ranges", torch.tensor(generator.ranges).float())
        head_mask = compute_head_distance_map(generator.spec.crop) <= 1
        self.register_buffer("head_mask", torch.from_numpy(head_mask))

    def forward(self, images: Tensor, ages: Tensor) -> Tensor:
        """Return the aligned `images` (NCHW, -1 to 1) at `ages` in years. Under 18 only the head remains."""
        clamped = ages[:, None].maximum(self.ranges[:, 0]).minimum(self.ranges[:, 1])
        nearest = clamped.gather(1, (clamped - ages[:, None]).abs().argmin(1, keepdim=True))[:, 0]
        aged = self.network(images, self.generator.encode_ages(nearest)).images
        is_visible = self.head_mask | (nearest >= ADULT_AGE)[:, None, None, None]
        return torch.where(is_visible, aged, BACKGROUND_VALUE / 127.5 - 1)


def export_model(model: str, output_directory: Path) -> None:
    """Write `model`, a directory or an MLflow URI, to `output_directory`, which must be empty or absent."""
    require_empty_directory(output_directory)
    with open_model_directory(model) as directory, tempfile.TemporaryDirectory() as temp_directory:
        generator = TrainedGenerator.load(directory, optimize=False)
        temp_path = Path(temp_directory)
        generator.save(temp_path)
        metrics = _find_test_metrics(directory)
        if metrics:
            write_json(temp_path / METRICS_FILE, metrics)
        (temp_path / "README.md").write_text(_render_model_card(generator, metrics), "utf-8")
        write_onnx(generator, temp_path / ONNX_FILE)
        shutil.copytree(temp_path, output_directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
        # copytree also copied the temporary directory's private mode.
        shutil.copymode(output_directory.absolute().parent, output_directory)


def _find_test_metrics(model_directory: Path) -> dict | None:
    """Look where an MLflow model, an export and the `evaluate` stage store the metrics, in that order."""
    directories = model_directory.parent, model_directory, model_directory.parent.with_name("evaluate")
    paths = (directory / METRICS_FILE for directory in directories)
    candidates = (read_json(path) for path in paths if path.is_file())
    return next((metrics for metrics in candidates if "test" in metrics), None)


def write_onnx(generator: TrainedGenerator, path: Path) -> None:
    """Write `generator` to `path` as an ONNX graph with a dynamic batch size."""
    size = generator.spec.crop.size
    batch = torch.export.Dim("batch")
    example = torch.zeros(2, 3, size, size), torch.full((2,), float(generator.get_typical_age(0)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            OnnxGenerator(generator).eval(),
            example,
            input_names=["images", "ages"],
            output_names=["aged"],
            dynamic_shapes=({0: batch}, {0: batch}),
            optimize=False,  # Its pattern rewriting is quadratic in the graph's size, and runtimes repeat it.
            verbose=False,
        )
    assert program
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props["output_xmp"] = SYNTHETIC_XMP.decode()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with local paths.
    program.save(path, external_data=False)


def _render_model_card(generator: TrainedGenerator, metrics: dict | None) -> str:
    return render_template(
        "inference/card.md",
        generator=generator,
        ages=", ".join(map(format_age_group, generator.ranges)),
        landmarks=generator.spec.crop.landmarks.round(2).tolist(),
        sources=[_describe_source(generator, key) for key in generator.trained_on],
        metrics=metrics,
    )


def _describe_source(generator: TrainedGenerator, key: str) -> dict[str, object]:
    """Return the model card's row for the training source `key`. The user's text is escaped for Markdown."""
    reader = SOURCES.get(key)
    defaults = (
        {"name": reader.name, "terms": reader.terms} if reader else {"name": key, "terms": "not stated"}
    )
    cells = {column: generator.sources.get(key, {}).get(column) or text for column, text in defaults.items()}
    escaped = {
        column: re.sub(r"[\\|<>\[\]`*]", r"\\\g<0>", " ".join(text.split())) for column, text in cells.items()
    }
    return {**escaped, "face_count": generator.trained_on[key]}
