"""The MLflow backend. It finds or creates the run, and sends metrics, parameters, tags and the status.

Files are left to `Artifacts`. MLflow applies some of the user's settings only in `mlflow.start_run`, which
`MlflowClient` goes around, so this module applies them.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import RunTag, ViewType
from mlflow.tracking.context.registry import resolve_tags

from ...journal.folder import RunFolder
from ...journal.records import Artifact, Checkpoint, Config, Entry, Image, Origin, Status
from .. import display
from ..base import Backend, Gone, Refused, Target, Unavailable
from . import batches, store
from .artifacts import Artifacts
from .batches import legal_key, legal_path, legal_value
from .store import translated

_STATUSES = {"running": "RUNNING", "completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_REASON_TAG = "d2_tracking.reason"
# The most that a server accepts in one request.
_MOST_METRICS = 1000
_MOST_PARAMETERS = 100
_KEY_TAG = "d2_tracking.key"  # Holds `Target.key`.
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # The UI has other pages for LLM work.

_SYSTEM_METRICS = "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"
_OFF = ("false", "0")


class MLflowBackend(Backend):
    """Delivers one run to one MLflow run, on a server or in a local store."""

    batch_points = 5000  # Several requests' worth, so that few requests are only partly full.

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._folder = RunFolder(target.directory)
        self.request_seconds = _request_seconds()
        _restore_workspace(target)

    def open(self) -> None:
        self._uri, self._client = _find_or_create(self.target)
        self._id = str(self.target.id)
        self._artifacts = Artifacts(self._client, self._uri, self.target)

    def send(self, entries: Sequence[Entry]) -> None:
        with_machine = _wants_machine_statistics(self.target)
        with translated(self._uri, refusable=True):
            for metrics in batches.split(batches.metrics(entries, with_machine), _MOST_METRICS):
                self._client.log_batch(self._id, metrics=metrics, synchronous=True)
            for entry in entries:
                if isinstance(entry.record, Config):
                    self._log_parameters(entry.record, entry.segment)
                elif isinstance(entry.record, Origin):
                    self._set_origin_tags(entry.record)

    def upload_document(self, entry: Entry) -> None:
        self._artifacts.document(entry)

    def upload(self, entry: Entry, file: Path) -> None:
        if isinstance(entry.record, Image):
            self._artifacts.image(entry.record, file.read_bytes())
        elif isinstance(entry.record, Checkpoint):
            self._artifacts.checkpoint(entry.record, file)
        elif isinstance(entry.record, Artifact):
            self._artifacts.file(entry.record, file)

    def set_status(self, status: Status, reason: str) -> None:
        reason = f"{display.reason_line(reason)}\n\n{display.reason_details(reason)}".strip()
        reason = legal_value(reason, batches.LONGEST_TAG)
        with translated(self._uri):
            run = self._client.get_run(self._id)
            if run.data.tags.get(_REASON_TAG, "") != reason:
                self._client.set_tag(self._id, _REASON_TAG, reason, synchronous=True)
            if self.target.adopted:
                return
            if status == "running":
                self._client.update_run(self._id, _STATUSES[status])
            else:
                self._client.set_terminated(self._id, _STATUSES[status], self._end_time())

    def _log_parameters(self, config: Config, segment: int) -> None:
        """Log a config's values as parameters.

        Those that the server refuses, as beyond a quota, are counted. They are still in the config's file.
        """
        existing = self._client.get_run(self._id).data.params
        for batch in batches.split(batches.parameters(config, segment, existing), _MOST_PARAMETERS):
            try:
                with translated(self._uri, refusable=True):
                    self._client.log_batch(self._id, params=batch, synchronous=True)
            except Refused as refusal:
                self.target.refuse(str(refusal), len(batch))

    def _set_origin_tags(self, origin: Origin) -> None:
        """Tag the run with its source, and with where this attempt ran."""
        existing = self._client.get_run(self._id).data.tags
        environment = batches.environment_tags(origin)
        tags = batches.source_tags(origin, existing) | environment
        self._client.log_batch(self._id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
        if not environment:
            return
        for key in existing.keys() - environment.keys():
            if key.startswith(batches.ENVIRONMENT):  # Left by an earlier attempt, such as its scheduler job.
                self._client.delete_tag(self._id, key)

    def _end_time(self) -> int | None:
        """Return when training ended, in milliseconds, however much later it is delivered or evaluated.

        None, if the journal has no end, makes MLflow take the present time.
        """
        segments = {segment.number: segment for segment in self._folder.segments()}
        if not segments:
            return None
        end = segments[self._folder.run_status().segment].end()
        return int(end.time * 1000) if end else None


def _find_or_create(target: Target) -> tuple[str, MlflowClient]:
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


def _request_seconds() -> float:
    """Return for how long one call may take. The SDK's own retries are off unless the user asks for them."""
    with suppress(ValueError):
        names = "MLFLOW_HTTP_REQUEST_TIMEOUT", "MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT"
        seconds = max(float(os.environ.get(name) or 60) for name in names)
        return seconds * (1 + int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES") or 0))
    return 60  # A variable is not a number. The SDK's own error will name it.


def _restore_workspace(target: Target) -> None:
    """Make a later `sync` look in the workspace that training had chosen, unless it chooses one itself."""
    workspace = target.extra.get("MLFLOW_WORKSPACE")
    if workspace:
        os.environ.setdefault("MLFLOW_WORKSPACE", workspace)


def _wants_machine_statistics(target: Target) -> bool:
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
