"""The MLflow backend. It sends metrics, parameters, tags and the status, and leaves files to `Artifacts`."""

from collections.abc import Sequence
from pathlib import Path

from mlflow.entities import RunTag

from ...journal.folder import RunFolder
from ...journal.records import Artifact, Checkpoint, Config, Entry, Image, Origin, Status
from .. import display
from ..base import Backend, Refused, Target
from . import batches, runs
from .artifacts import Artifacts
from .batches import legal_value
from .runs import request_seconds, restore_workspace, wants_machine_statistics
from .store import translated

_STATUSES = {"running": "RUNNING", "completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_REASON_TAG = "d2_tracking.reason"
# The most that a server accepts in one request.
_MOST_METRICS = 1000
_MOST_PARAMETERS = 100


class MLflowBackend(Backend):
    """Delivers one run to one MLflow run, on a server or in a local store."""

    batch_points = 5000  # Several requests' worth, so that few requests are only partly full.

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._folder = RunFolder(target.directory)
        self.request_seconds = request_seconds()
        restore_workspace(target)

    def open(self) -> None:
        self._uri, self._client = runs.connect(self.target)
        self._id = str(self.target.id)
        self._artifacts = Artifacts(self._client, self._uri, self.target)

    def send(self, entries: Sequence[Entry]) -> None:
        with_machine = wants_machine_statistics(self.target)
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
