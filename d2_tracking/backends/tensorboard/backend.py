import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from ...journal import records as r
from ..base import Backend, Target
from . import summaries
from .event_file import EventFile, series_of

_LOG = "run/log"
_LONGEST_LOG_ENTRY = 1 << 17


class TensorBoardBackend(Backend):
    batch_points = 5000
    _file: EventFile

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._lock = threading.Lock()
        self._iteration = 0  # For records that have none of their own.

    def open(self) -> None:
        directory = self.target.directory / "tensorboard"
        with self._lock:
            self._file = EventFile(directory, fresh=self.target.id is None)
        self._iteration = max((event.step for event in self._file.last.values()), default=0)
        self.target.id, self.target.url = self.target.run_id, str(directory)

    def send(self, entries: Sequence[r.Entry]) -> None:
        events = []
        with self._lock:
            for entry in entries:
                record = entry.record
                if isinstance(record, r.Start):
                    self._begin(entry.segment, record)
                elif isinstance(record, r.Log):
                    self._log(entry, record)
                elif isinstance(record, r.Event):
                    self._iteration = max(self._iteration, record.iteration)
                step = record.iteration if isinstance(record, r.Event) else self._iteration
                events += [_event(record, step, value) for value in summaries.values(record)]
            self._file.add(events)

    def upload(self, entry: r.Entry, file: Path) -> None:
        record = entry.record
        if isinstance(record, r.Image):
            event = _event(record, record.iteration, summaries.image(record, file.read_bytes()))
            with self._lock:
                self._file.add([event])

    def set_status(self, status: r.Status, reason: str) -> None:
        """TensorBoard has no status. `Run.status` has it."""

    def _begin(self, segment: int, start: r.Start) -> None:
        rewind = start.rewind
        if rewind is None:
            return
        self._iteration = start.iteration
        # Only once: by the time a `Start` is sent again, the segment's own images may be in the file.
        if segment > self.target.memory.get("rewound", 0):
            self._file.remove(lambda event: event.step >= rewind and not series_of(event)[0].startswith(_LOG))
            self.target.memory["rewound"] = segment
            self.target.save()

    def _log(self, entry: r.Entry, record: r.Log) -> None:
        """The default loader keeps one entry for each step, so that entry gathers the step's lines."""
        tag = f"{_LOG} {entry.segment}"
        step, text = record.iteration, record.text
        if last := self._file.last.get((tag, "tensor")):
            if _holds(last, entry):
                return
            earlier = last.summary.value[0].tensor.string_val[0].decode()
            if last.step >= step and len(earlier) < _LONGEST_LOG_ENTRY:
                text = "\n".join([*earlier.split("\n")[1:-1], text])
            step = max(step, last.step)
        value = summaries.text(tag, summaries.verbatim(text))
        value.node_name = str(entry.offset)  # TensorBoard has no use for this field any more.
        self._file.append(_event(record, step, value))


def _holds(log: Any, entry: r.Entry) -> bool:
    """Return whether a log's last event has come as far as the entry. Older files tell that by time alone."""
    offset = log.summary.value[0].node_name
    return bool(int(offset) >= entry.offset if offset else log.wall_time >= entry.record.time)


def _event(record: r.Record, step: int, value: Any) -> Any:
    return Event(wall_time=record.time, step=step, summary={"value": [value]})
