"""An import path of the script that MLflow models of format 1 store."""

from .storage.model_directory import read_model_metadata as read_description

__all__ = ["read_description"]
