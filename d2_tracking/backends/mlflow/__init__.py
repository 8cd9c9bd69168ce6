"""Delivery to MLflow: to a tracking server or a local store, through `MlflowClient`."""

import os

# These are set before the SDK is imported. Only an uploader imports this package, so the user's own calls
# keep their settings.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The default backs off for four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")

from .backend import MLflowBackend

__all__ = ["MLflowBackend"]
