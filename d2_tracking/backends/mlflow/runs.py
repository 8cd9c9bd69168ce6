"""Finding the MLflow run, or creating it exactly once.

That includes the user's settings which MLflow applies in `mlflow.start_run` alone, since `MlflowClient` goes
around it.
"""

import json
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.tracking.context.registry import resolve_tags

from ...journal.folder import RunFolder
from ..base import Gone, Target, Unavailable
from . import store
from .batches import legal_key, legal_path, legal_value
from .store import translated

_KEY_TAG = "d2_tracking.key"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # The UI has other pages for LLM work.

_SYSTEM_METRICS = "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"
_OFF = ("false", "0")


def connect(target: Target) -> tuple[str, MlflowClient]:
    """Sets the target's id and URL. Returns the tracking URI that holds the run, and a client for it."""
    store.recall(target)
    failures: list[Exception] = []
    for uri in store.stores(target):
        try:
            with translated(uri):
                return uri, _connect(target, uri)
        except (Gone, Unavailable) as failure:
            failures.append(failure)
    raise failures[0]


def _connect(target: Target, uri: str) -> MlflowClient:
    public_uri = store.public(uri)
    if target.id and store.is_missing(uri):
        raise Gone(f"the store {public_uri} was deleted, or is on another machine")
    if not target.id:
        # Saved first: if the server is down now, `sync` must still know where the run was meant to go.
        store.remember(target, uri=public_uri, experiment=store.experiment(target, uri))
        _check_experiment(target.memory["experiment"], uri)
    if store.is_database(uri) and not all(map(find_spec, ("sqlalchemy", "alembic"))):
        raise Unavailable(
            f"mlflow-skinny cannot open the store {public_uri} by itself. "
            "Run `pip install mlflow`, or set MLFLOW_TRACKING_URI to a server"
        )
    client = MlflowClient(uri)
    info = (client.get_run(target.id) if target.id else _create(client, target, uri)).info
    if info.lifecycle_stage != "active":
        raise Gone(f"the run was deleted from {public_uri}")
    target.id, target.url = info.run_id, store.run_url(uri, info.experiment_id, info.run_id)
    store.remember(target, uri=public_uri)
    return client


def _check_experiment(experiment: dict[str, str], uri: str) -> None:
    if not store.is_legal(experiment, uri):
        name = experiment["name"]
        raise Unavailable(
            f"Databricks needs a workspace path for an experiment, which {name!r} is not. "
            f"Give a project such as '/Users/YOUR_LOGIN/{name}', or set MLFLOW_EXPERIMENT_NAME to one, "
            "also for `d2-tracking sync`"
        )


def _create(client: MlflowClient, target: Target, uri: str) -> Any:
    experiment = _experiment_id(client, target, uri)
    if earlier := client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{target.key}'", ViewType.ALL, 1):
        return earlier[0]
    tags = _context_tags() | {legal_key(tag): "true" for tag in target.tags} | {_KEY_TAG: target.key}
    segments = RunFolder(target.directory).segments()
    started = int(segments[0].start.time * 1000) if segments else None
    return client.create_run(experiment, started, tags, legal_value(target.name, 250))


def _experiment_id(client: MlflowClient, target: Target, uri: str) -> str:
    wanted = target.memory["experiment"]
    name = legal_value(wanted.get("name", ""), 250)
    found = client.get_experiment_by_name(name) if name else client.get_experiment(wanted["id"])
    if found is None:
        # Without a server, MLflow would put the files under the directory that `sync` happens to run in.
        files = store.job_directory(target) / "mlruns" / legal_path(name)
        return str(client.create_experiment(name, files.as_uri() if store.is_database(uri) else None, _KIND))
    if found.lifecycle_stage != "active":
        raise Unavailable(
            f"the experiment {found.name!r} is deleted, and its name cannot be reused. Restore it with "
            f"`mlflow experiments restore -x {found.experiment_id}`, or choose another project"
        )
    return str(found.experiment_id)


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


def _context_tags() -> dict[str, str]:
    """Return a new run's tags from the user's name, `MLFLOW_RUN_CONTEXT` and installed context providers."""
    # The source that MLflow finds is the uploader's. The job's own follows with its origin.
    found = {key: str(value) for key, value in resolve_tags().items() if not key.startswith("mlflow.source.")}
    with suppress(ValueError, AttributeError):  # As in MLflow, a malformed context is left out.
        found |= {k: str(v) for k, v in json.loads(os.environ.get("MLFLOW_RUN_CONTEXT", "{}")).items()}
    return found
