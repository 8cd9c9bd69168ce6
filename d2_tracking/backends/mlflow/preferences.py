"""The user's settings that MLflow applies in `mlflow.start_run` alone, which `MlflowClient` goes around."""

import json
import os
from contextlib import suppress

from mlflow.tracking.context.registry import resolve_tags

from ..base import Target

_SYSTEM_METRICS = "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"
_OFF = ("false", "0")


def request_seconds() -> float:
    """Return for how long one call may take. The SDK's own retries are off unless the user asks for them."""
    with suppress(ValueError):
        names = "MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT"
        seconds = max(float(os.environ.get(name) or 60) for name in names)
        return seconds * (1 + int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES") or 0))
    return 60  # The SDK names the variable that is wrong.


def restore_workspace(target: Target) -> None:
    """Make a later `sync` look in the workspace that training had chosen, unless it chooses one itself."""
    if workspace := target.extra.get("MLFLOW_WORKSPACE"):
        os.environ.setdefault("MLFLOW_WORKSPACE", workspace)


def wants_machine_statistics(target: Target) -> bool:
    return not any(found.get(_SYSTEM_METRICS, "").lower() in _OFF for found in (os.environ, target.extra))


def context_tags() -> dict[str, str]:
    """Return a new run's tags from the user's name, `MLFLOW_RUN_CONTEXT` and installed context providers."""
    # The source that MLflow finds is the uploader's. The job's own follows with its origin.
    found = {key: str(value) for key, value in resolve_tags().items() if not key.startswith("mlflow.source.")}
    with suppress(ValueError, AttributeError):  # As in MLflow, a malformed context is left out.
        found |= {k: str(v) for k, v in json.loads(os.environ.get("MLFLOW_RUN_CONTEXT", "{}")).items()}
    return found
