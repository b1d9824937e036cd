"""The only writers to MLflow runs and the model registry."""
