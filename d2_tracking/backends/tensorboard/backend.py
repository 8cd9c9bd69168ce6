"""Routes each record to its place in TensorBoard."""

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
        self._lock = threading.Lock()
        self._iteration = 0  # For records that have none of their own.
        self._names = SharedNames(target.memory, own=("run/config", "run/origin", "run/end"))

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
                record = self._names.apart(entry.record)
                if isinstance(record, r.Start):
                    self._begin(entry.segment, record)
                elif isinstance(record, r.Log):
                    self._log(entry, record)
                elif isinstance(record, r.Config | r.Origin):
                    self._set_parameters(record)
                elif isinstance(record, r.IterationRecord):
                    self._iteration = max(self._iteration, record.iteration)
                step = record.iteration if isinstance(record, r.IterationRecord) else self._iteration
                events += [_event(record, step, value) for value in summaries.values(record)]
                if isinstance(record, r.Table) and (cut := len(record.rows) - summaries.rows_shown(record)):
                    self.target.refuse("rows of a table that is too large for TensorBoard to show", cut)
                if isinstance(record, r.Confusion):
                    events += [_event(record, step, value) for value in self._picture(record)]
            self._file.add(events)

    def upload(self, entry: r.Entry, file: Path) -> None:
        with self._lock:
            record = self._names.apart(entry.record)
        if isinstance(record, r.Image):
            value = summaries.image(record.name, file.read_bytes(), record.width, record.height)
        elif isinstance(record, r.Artifact):  # TensorBoard stores no files, so it says where this one is.
            note = f"{file.name}, {record.size:,} bytes, is kept at\n{file}"
            value = summaries.text(f"{record.name} (file)", summaries.verbatim(note))
        else:
            return
        with self._lock:
            self._file.add([_event(record, record.iteration, value)])

    def set_status(self, status: r.Status, reason: str) -> None:
        """TensorBoard has no status. `Run.status` has it."""

    def _begin(self, segment: int, start: r.Start) -> None:
        rewind = start.rewind
        if rewind is None:
            return
        self._iteration = start.iteration
        # Only once: by the time a `Start` is sent again, the segment's own images may be in the file.
        if segment > self.target.memory.get("rewound", 0):
            self._file.remove(lambda event: event.step >= rewind and not _outlasts_a_resume(event))
            self.target.memory["rewound"] = segment
            self.target.save()

    def _set_parameters(self, record: r.Config | r.Origin) -> None:
        """TensorBoard reads only a file's first event of hyperparameters, so a change replaces that."""
        last = self._file.last.get(HPARAMS_SERIES)
        if value := updated_hparams(last.summary.value[0] if last else None, record):
            self._file.remove(lambda event: series_of(event) == HPARAMS_SERIES)
            self._file.append(_event(record, 0, value))

    def _picture(self, record: r.Confusion) -> Iterator[Any]:
        """TensorBoard's tables have no colours."""
        try:
            from ..pictures import draw

            png = draw(record)
        except ImportError:  # detectron2 brings it, but `sync` runs without.
            self.target.refuse("picture of a confusion matrix, which needs matplotlib", 1)
        except Refused as refusal:
            self.target.refuse(str(refusal), 1)
        else:
            yield summaries.image(f"{record.name} (shares)", png, *PIL.Image.open(BytesIO(png)).size)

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


def _outlasts_a_resume(event: Any) -> bool:
    return series_of(event) == HPARAMS_SERIES or bool(re.fullmatch(rf"{_LOG}( \d+)?", series_of(event)[0]))


def _holds(log: Any, entry: r.Entry) -> bool:
    """Return whether a log's last event has come as far as the entry. Older files tell that by time alone."""
    offset = log.summary.value[0].node_name
    return bool(int(offset) >= entry.offset if offset else log.wall_time >= entry.record.time)


def _event(record: r.Record, step: int, value: Any) -> Any:
    return Event(wall_time=record.time, step=step, summary={"value": [value]})
