"""What the pipeline derives from the labels that `ingest` has read."""

import logging
from pathlib import Path

from ..errors import FaceageError
from .stage_context import StageContext

logger = logging.getLogger(__name__)


def protect_private_crops(context: StageContext, ingest_directory: Path) -> None:
    """List the dataset as private if `ingest_directory` has a photo that may not be shared."""
    from ..data.schema import read_faces

    is_marked = context.dataset in context.workspace.read_pipelines().private
    if not is_marked and any(read_faces(ingest_directory)["private"].to_pylist()):
        context.workspace.mark_private(context.dataset)
        logger.info("%s has photos that may not be shared. `dvc push` skips its crops.", context.dataset)


def check_any_model_fits(context: StageContext) -> None:
    """Raise `FaceageError` if every pipeline of the dataset has an age group without photos."""
    from ..data.bucket import check_age_groups

    errors = []
    for pipeline in context.workspace.read_pipelines().pipelines.values():
        if pipeline["dataset"] == context.dataset:
            groups = getattr(context.settings.bucket, pipeline["model"])
            try:
                return check_age_groups(context.get_dataset_output("ingest"), pipeline["model"], groups)
            except FaceageError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return None
