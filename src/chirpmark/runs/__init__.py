"""The run directory format and MLflow tracking."""
