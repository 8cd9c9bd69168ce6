"""Finds a run in MLflow, or creates it exactly once.

MLflow applies some of the user's settings only in `mlflow.start_run`, which `MlflowClient` goes around. This
module applies them instead.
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

_KEY_TAG = "d2_tracking.key"  # Holds `Target.key`.
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # The UI has other pages for LLM work.

_SYSTEM_METRICS = "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"
_OFF = ("false", "0")


def connect(target: Target) -> tuple[str, MlflowClient]:
    """Find or create the run, and set the target's id and URL. Return its tracking URI and a client for that.

    If no store works, the error is that of the likeliest.
    """
    store.recall(target)
    failures: list[Exception] = []
    for uri in store.candidate_uris(target):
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
    run = client.get_run(target.id) if target.id else _create(client, target, uri)
    info = run.info
    if info.lifecycle_stage != "active":
        raise Gone(f"the run was deleted from {public_uri}")
    url = store.run_url(uri, info.experiment_id, info.run_id)
    target.id = info.run_id
    target.url = url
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
    """Create the run, unless an earlier request whose reply was lost has done so. Return the run."""
    experiment = _experiment_id(client, target, uri)
    earlier = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{target.key}'", ViewType.ALL, 1)
    if earlier:
        return earlier[0]
    tags = _context_tags() | {legal_key(tag): "true" for tag in target.tags} | {_KEY_TAG: target.key}
    segments = RunFolder(target.directory).segments()
    started = int(segments[0].start.time * 1000) if segments else None
    return client.create_run(experiment, started, tags, legal_value(target.name, 250))


def _experiment_id(client: MlflowClient, target: Target, uri: str) -> str:
    """Return the id of the run's experiment, and create the experiment if need be."""
    wanted = target.memory["experiment"]
    name = legal_value(wanted.get("name", ""), 250)
    experiment = client.get_experiment_by_name(name) if name else client.get_experiment(wanted["id"])
    if experiment is None:
        artifact_location = None
        if store.is_database(uri):
            # Without a server, MLflow would put the files under the directory that `sync` happens to run in.
            artifact_location = (store.job_directory(target) / "mlruns" / legal_path(name)).as_uri()
        return str(client.create_experiment(name, artifact_location, _KIND))
    if experiment.lifecycle_stage != "active":
        raise Unavailable(
            f"the experiment {experiment.name!r} is deleted, and its name cannot be reused. Restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`, or choose another project"
        )
    return str(experiment.experiment_id)


def request_seconds() -> float:
    """Return for how long one call may take. The SDK's own retries are off unless the user asks for them."""
    with suppress(ValueError):
        names = "MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT"
        seconds = max(float(os.environ.get(name) or 60) for name in names)
        return seconds * (1 + int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES") or 0))
    return 60  # A variable is not a number. The SDK's own error will name it.


def restore_workspace(target: Target) -> None:
    """Make a later `sync` look in the workspace that training had chosen, unless it chooses one itself."""
    workspace = target.extra.get("MLFLOW_WORKSPACE")
    if workspace:
        os.environ.setdefault("MLFLOW_WORKSPACE", workspace)


def wants_machine_statistics(target: Target) -> bool:
    """Return False if this process or the job has switched off MLflow's system metrics."""
    environments = os.environ, target.extra
    return not any(variables.get(_SYSTEM_METRICS, "").lower() in _OFF for variables in environments)


def _context_tags() -> dict[str, str]:
    """Return a new run's tags from the user's name, `MLFLOW_RUN_CONTEXT` and installed context providers."""
    # The source that MLflow finds is the uploader's. The job's own follows with its origin.
    tags = {key: value for key, value in resolve_tags().items() if not key.startswith("mlflow.source.")}
    with suppress(ValueError, AttributeError):  # As in MLflow, a malformed context is left out.
        context = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT", "{}"))
        tags.update(context.items())
    return {key: str(value) for key, value in tags.items()}
