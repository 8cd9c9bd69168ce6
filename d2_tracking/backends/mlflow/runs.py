"""Finding the MLflow run, or creating it exactly once."""

from importlib.util import find_spec
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import ViewType

from ...journal.folder import RunFolder
from ..base import Gone, Target, Unavailable
from . import location, names, preferences
from .errors import translated

_KEY_TAG = "d2_tracking.key"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # The UI has other pages for LLM work.


def connect(target: Target) -> tuple[str, MlflowClient]:
    """Sets the target's id and URL. Returns the tracking URI that holds the run, and a client for it."""
    location.recall(target)
    failures: list[Exception] = []
    for uri in location.stores(target):
        try:
            with translated(uri):
                return uri, _connect(target, uri)
        except (Gone, Unavailable) as failure:
            failures.append(failure)
    raise failures[0]


def _connect(target: Target, uri: str) -> MlflowClient:
    if target.id and location.is_missing(uri):
        raise Gone(f"the store {location.public(uri)} was deleted, or is on another machine")
    if not target.id:
        # Saved first: if the server is down now, `sync` must still know where the run was meant to go.
        location.remember(target, uri=location.public(uri), experiment=location.experiment(target, uri))
        _check_experiment(target.memory["experiment"], uri)
    if location.is_database(uri) and not all(map(find_spec, ("sqlalchemy", "alembic"))):
        raise Unavailable(
            f"mlflow-skinny cannot open the store {location.public(uri)} by itself. "
            "Run `pip install mlflow`, or set MLFLOW_TRACKING_URI to a server"
        )
    client = MlflowClient(uri)
    info = (client.get_run(target.id) if target.id else _create(client, target, uri)).info
    if info.lifecycle_stage != "active":
        raise Gone(f"the run was deleted from {location.public(uri)}")
    target.id, target.url = info.run_id, location.run_url(uri, info.experiment_id, info.run_id)
    location.remember(target, uri=location.public(uri))
    return client


def _check_experiment(experiment: dict[str, str], uri: str) -> None:
    if not location.is_legal(experiment, uri):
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
    tags = (
        preferences.context_tags() | {names.key(tag): "true" for tag in target.tags} | {_KEY_TAG: target.key}
    )
    segments = RunFolder(target.directory).segments()
    started = int(segments[0].start.time * 1000) if segments else None
    return client.create_run(experiment, started, tags, names.value(target.name, 250))


def _experiment_id(client: MlflowClient, target: Target, uri: str) -> str:
    wanted = target.memory["experiment"]
    name = names.value(wanted.get("name", ""), 250)
    found = client.get_experiment_by_name(name) if name else client.get_experiment(wanted["id"])
    if found is None:
        # Without a server, MLflow would put the files under the directory that `sync` happens to run in.
        files = location.job_directory(target) / "mlruns" / names.path(name)
        return str(
            client.create_experiment(name, files.as_uri() if location.is_database(uri) else None, _KIND)
        )
    if found.lifecycle_stage != "active":
        raise Unavailable(
            f"the experiment {found.name!r} is deleted, and its name cannot be reused. Restore it with "
            f"`mlflow experiments restore -x {found.experiment_id}`, or choose another project"
        )
    return str(found.experiment_id)
