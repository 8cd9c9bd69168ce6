"""The TensorBoard backend, which turns each record into events and writes them to the run's event file."""

import re
import threading
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import PIL.Image
from tensorboard.compat.proto.event_pb2 import Event

from ...journal import records as r
from ..base import Backend, Refused, Target
from ..display import SharedNames
from . import summaries
from .event_file import EventFile, series_of
from .summaries import HPARAMS_SERIES, updated_hparams

_LOG = "run/log"
_LONGEST_LOG_ENTRY = 1 << 17


class TensorBoardBackend(Backend):
    """Writes one run into an event file in the run's own folder."""

    batch_points = 5000
    _file: EventFile

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._lock = threading.Lock()  # `upload` is called on other threads than `send`.
        self._iteration = 0  # The step for records that have no iteration of their own.
        self._names = SharedNames(target.memory, own=("run/config", "run/origin", "run/end"))

    def open(self) -> None:
        directory = self.target.directory / "tensorboard"
        with self._lock:
            self._file = EventFile(directory, fresh=self.target.id is None)
        self._iteration = max((event.step for event in self._file.last.values()), default=0)
        self.target.id = self.target.run_id
        self.target.url = str(directory)

    def send(self, entries: Sequence[r.Entry]) -> None:
        events: list[Any] = []
        with self._lock:
            for entry in entries:
                record = self._names.apart(entry.record)
                if isinstance(record, r.Start):
                    self._rewind(entry.segment, record)
                elif isinstance(record, r.Log):
                    self._append_log(entry, record)
                elif isinstance(record, r.Config | r.Origin):
                    self._set_hparams(record)
                step = self._iteration
                if isinstance(record, r.IterationRecord):
                    step = record.iteration
                    self._iteration = max(self._iteration, step)
                events += [_event(record, step, value) for value in self._values(record)]
            self._file.add(events)

    def upload(self, entry: r.Entry, file: Path) -> None:
        with self._lock:
            record = self._names.apart(entry.record)
        if isinstance(record, r.Image):
            value = summaries.image(record.name, file.read_bytes(), record.width, record.height)
        elif isinstance(record, r.Artifact):  # TensorBoard stores no files, so it says where this one is.
            note = f"{file.name}, {record.size:,} bytes, is kept at\n{file}"
            value = summaries.text(f"{record.name} (file)", note)
        else:
            return
        with self._lock:
            self._file.add([_event(record, record.iteration, value)])

    def set_status(self, status: r.Status, reason: str) -> None:
        """Do nothing, since TensorBoard has no status. Users find it in `Run.status`."""

    def _values(self, record: r.Record) -> Iterator[Any]:
        """Yield a record's summary values, and count as refused what cannot be shown."""
        yield from summaries.values(record)
        if isinstance(record, r.Table):
            hidden = len(record.rows) - summaries.rows_shown(record)
            if hidden:
                self.target.refuse("rows of a table that is too large for TensorBoard to show", hidden)
        elif isinstance(record, r.Confusion):
            yield from self._picture(record)

    def _rewind(self, segment: int, start: r.Start) -> None:
        """Remove the events that a resume has abandoned."""
        rewind = start.rewind
        if rewind is None:
            return
        self._iteration = start.iteration
        # Only once: by the time a `Start` is sent again, the segment's own images may be in the file.
        if segment > self.target.memory.get("rewound", 0):
            self._file.remove(lambda event: event.step >= rewind and not _outlasts_a_resume(event))
            self.target.memory["rewound"] = segment
            self.target.save()

    def _set_hparams(self, record: r.Config | r.Origin) -> None:
        """Replace the HParams event if it has changed, since TensorBoard reads only a file's first."""
        last = self._file.last.get(HPARAMS_SERIES)
        earlier = last.summary.value[0] if last else None
        value = updated_hparams(earlier, record)
        if value:
            self._file.remove(lambda event: series_of(event) == HPARAMS_SERIES)
            self._file.append(_event(record, 0, value))

    def _picture(self, record: r.Confusion) -> Iterator[Any]:
        """Yield a confusion matrix's picture, if it can be drawn. TensorBoard's tables have no colours."""
        try:
            from ..pictures import draw

            png = draw(record)
        except ImportError:  # detectron2 requires matplotlib, but `sync` may run without either.
            self.target.refuse("picture of a confusion matrix, which needs matplotlib", 1)
        except Refused as refusal:
            self.target.refuse(str(refusal), 1)
        else:
            width, height = PIL.Image.open(BytesIO(png)).size
            yield summaries.image(f"{record.name} (shares)", png, width, height)

    def _append_log(self, entry: r.Entry, record: r.Log) -> None:
        """Append lines to the segment's log.

        The default loader keeps only the last event of a step, so an event repeats its step's earlier lines.
        """
        tag = f"{_LOG} {entry.segment}"
        step = record.iteration
        text = record.text
        last = self._file.last.get((tag, "tensor"))
        if last:
            if _is_in_log(entry, last):
                return
            earlier = last.summary.value[0].tensor.string_val[0].decode()
            if last.step >= step and len(earlier) < _LONGEST_LOG_ENTRY:
                earlier_lines = earlier.split("\n")[1:-1]  # Without the code fence.
                text = "\n".join([*earlier_lines, text])
            step = max(step, last.step)
        value = summaries.text(tag, text)
        value.node_name = str(entry.offset)  # For `_is_in_log`. TensorBoard ignores this field.
        self._file.append(_event(record, step, value))


def _outlasts_a_resume(event: Any) -> bool:
    """Return whether an event holds the hyperparameters or the log, which no resume abandons."""
    series = series_of(event)
    return series == HPARAMS_SERIES or bool(re.fullmatch(rf"{_LOG}( \d+)?", series[0]))


def _is_in_log(entry: r.Entry, last_event: Any) -> bool:
    """Return whether an entry has been written already, given the last event of its segment's log."""
    offset = last_event.summary.value[0].node_name
    if offset:
        return int(offset) >= entry.offset
    return bool(last_event.wall_time >= entry.record.time)  # The files of earlier releases have no offsets.


def _event(record: r.Record, step: int, value: Any) -> Any:
    return Event(wall_time=record.time, step=step, summary={"value": [value]})
