"""An import path of the script that MLflow models of format 1 store."""

from ..vision.face_aligner import align_photos

__all__ = ["align_photos"]
