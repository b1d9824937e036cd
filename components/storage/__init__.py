"""Files, stored models and the local MLflow store."""
