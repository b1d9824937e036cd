"""Logging a model directory as an MLflow pyfunc model that bundles the faceage code."""

import io
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from ..imaging.matting import MATTING_FILE
from ..imaging.procedural_faces import draw_face
from ..storage.files import write_json
from ..storage.mlflow_store import copy_package
from ..storage.model_directory import METRICS_FILE, read_model_metadata
from .pyfunc import NETWORK_ARTIFACT

REQUIREMENTS = (
    *("av", "facenet-pytorch", "mlflow", "numpy", "opencv-python-headless", "pandas", "pillow"),
    *("pillow-heif", "pyarrow", "pydantic", "safetensors", "timm", "torch", "torchvision"),
)
IMAGE_COLUMN = ColSpec("binary", "image")


def log_model(directory: Path, name: str, run_id: str, metrics: dict) -> ModelInfo:
    """Log the model in `directory` and its `metrics` to the run `run_id` as `name`, and return its info."""
    photo = io.BytesIO()
    draw_face(person=0, age=25).save(photo, "JPEG")
    example: dict[str, list] = {"image": [photo.getvalue()]}
    groups = read_model_metadata(directory).get("groups")
    if groups:
        example["age"] = [groups[-1][0]]
        options = ParamSchema([ParamSpec("face", "string", "largest"), ParamSpec("crop", "boolean", False)])
        signature = ModelSignature(
            Schema([IMAGE_COLUMN, ColSpec("long", "age"), ColSpec("long", "source_age", required=False)]),
            Schema([IMAGE_COLUMN]),
            options,
        )
    else:
        signature = ModelSignature(Schema([IMAGE_COLUMN]), Schema([ColSpec("double", "age")]))

    packages = REQUIREMENTS + (("onnxruntime",) if (directory / MATTING_FILE).exists() else ())
    pins = [f"{package}=={version(package).partition('+')[0]}" for package in packages]
    with tempfile.TemporaryDirectory() as temp_directory, mlflow.start_run(run_id):
        # faceage is not on PyPI, so it cannot be listed as a requirement.
        code_directory = Path(temp_directory, "faceage")
        copy_package(code_directory)
        metrics_path = Path(temp_directory, METRICS_FILE)
        write_json(metrics_path, metrics)
        return mlflow.pyfunc.log_model(
            name=name,
            python_model=str(Path(__file__).with_name("mlflow_model.py")),
            artifacts={NETWORK_ARTIFACT: str(directory), "metrics": str(metrics_path)},
            code_paths=[str(code_directory)],
            signature=signature,
            input_example=pd.DataFrame(example),
            pip_requirements=[*pins, "tifffile"],
        )
