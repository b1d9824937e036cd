"""Applying a trained model: the Python API, the commands, the web page and the MLflow model."""
