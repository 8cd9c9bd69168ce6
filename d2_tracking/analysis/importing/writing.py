"""Appending one attempt's records to a run, without any that an earlier import has put there.

What is new follows from the journal itself, so an import may be killed at any moment. A run's `imported.json`
says only which attempt each imported segment belongs to, and is written before the segment.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from ...journal import clock
from ...journal.appender import Appender
from ...journal.folder import RunFolder, Save
from ...journal.records import Checkpoint, Dropped, End, Event, Log, Record, Scalars, Start
from ...journal.segment import IMPORT_NOTE, Segment, write_pulse
from ...plumbing.files import replace_file
from .attempts import Attempt

R = TypeVar("R", bound=Record)

_BATCH = 500
_TICK = 0.001  # Trackers order by time and keep milliseconds, while the log has whole seconds.


def segments_of(attempt: Attempt, folder: RunFolder) -> list[Segment]:
    """Return those that were imported from an attempt. Its first row identifies it where a log is missing."""
    numbers = {
        int(number)
        for number, (name, first_row) in _read_note(folder).items()
        if (name == attempt.name if name and attempt.name else first_row and first_row == attempt.first_row)
    }
    return [each for each in folder.segments() if each.number in numbers and each.is_imported()]


class AttemptWriter:
    """Opens a segment when it first has something to add. `check` is called before each write."""

    def __init__(self, folder: RunFolder, attempt: Attempt, start: Start, check: Callable[[], None]) -> None:
        self.folder = folder
        self.added = 0  # Records, in this process.
        self.log_lines = 0  # Here and below, what the journal holds of the attempt.
        self.dropped: Counter[str] = Counter()
        self.end: End | None = None
        self._held: set[int] = set()
        self._saves: list[Save] = []
        self._attempt, self._start, self._check = attempt, start, check
        self._iteration = start.iteration
        self._appender: Appender | None = None
        self._is_addendum = False
        self._time = 0.0
        self._segments = segments_of(attempt, folder)
        for segment in self._segments:
            self._note_segment(segment.start)
            for record in segment.records():
                self._note(record)

    def add(self, records: Iterable[Record], end: End | None) -> None:
        """Append those records that are new, and the attempt's end if that is. Raise if the disk refuses."""
        horizon = (
            self.folder.horizons().get(self._segments[-1].number, math.inf) if self._segments else math.inf
        )
        new = (
            record
            for record in records
            if _identity(record) not in self._held
            and not (isinstance(record, Event) and record.iteration >= horizon)
        )
        while batch := list(islice(new, _BATCH)):
            self._append(self._appender or self._open(batch[0].time, end), batch)
        is_news = end and (self.end is None or self.end.status != end.status) and not self._is_overtaken()
        if is_news or not self._segments:
            self._appender = self._appender or self._open(end.time if end else 0, end)
        while self._saves:
            with clock.standing_at(self._saves[0].time):
                self.folder.note_saved(self._saves.pop(0))
        if self._appender and (end or self._is_addendum):
            self.close(End(time=self._time, status="completed") if self._is_addendum else end)
        elif self.end is None:
            write_pulse(self._segments[-1].path, clock.now())

    def note_saved(self, save: Save) -> None:
        """Have `add` note a save once its records are in. A segment cannot start before a noted save."""
        self._saves.append(save)

    def close(self, end: End | None = None) -> None:
        """Without an end, the job goes on and a later import continues."""
        if appender := self._appender:
            if end:
                end = self._in_order(end)
                self._note(end)
            self._appender = None
            if appender.close(end) and appender.error:
                raise appender.error

    def _open(self, time: float, end: End | None) -> Appender:
        self._check()
        start, unended = self._start, [each for each in self._segments if not each.written_end()]
        if self._segments:
            # What comes after a training's end joins its run as an evaluation does: the status stays.
            is_over = self._is_overtaken() or (self.end and end and self.end.status == end.status)
            role = "evaluation" if is_over else start.role
            start = replace(start, time=time, role=role, iteration=self._iteration, rewind=None)
        start = replace(start, time=max(start.time, self.folder.latest_time() + _TICK))
        self._time = start.time
        self.folder.create()
        self._claim(max((int(path.stem) for path in self.folder.segment_paths()), default=0) + 1)
        self._appender = appender = Appender(self.folder, start)
        if appender.path is None:
            raise appender.error or OSError(f"{self.folder.path} cannot be written.")
        self._claim(int(appender.path.stem))  # A tracked job may have taken the number meanwhile.
        self._segments = segments_of(self._attempt, self.folder)
        self._note_segment(start)
        for segment in unended:
            segment.mark_dead()
        self.added += 1
        return appender

    def _append(self, appender: Appender, batch: list[Record]) -> None:
        self._check()
        batch = list(map(self._in_order, batch))
        appender.append(*batch)
        if appender.error:
            raise appender.error
        self.added += len(batch)
        for record in batch:
            self._note(record)

    def _in_order(self, record: R) -> R:
        self._time = max(record.time, self._time + (0 if isinstance(record, Scalars) else _TICK))
        return record if record.time == self._time else replace(record, time=self._time)

    def _is_overtaken(self) -> bool:
        """Return whether the run has a later training than this attempt."""
        own = {segment.number for segment in self._segments}
        later = (each for each in self.folder.trainings() if own and each.number > min(own))
        return self._attempt.trains and any(each.number not in own for each in later)

    def _note_segment(self, start: Start) -> None:
        self._is_addendum = start.role != self._start.role
        self.end = self.end if self._is_addendum else None

    def _note(self, record: Record) -> None:
        if isinstance(record, Log):
            self.log_lines += record.text.count("\n") + 1
        elif isinstance(record, Dropped):
            self.dropped.update(record.counts)
        elif isinstance(record, End):
            self.end = self.end if self._is_addendum else record
        elif (identity := _identity(record)) is not None:
            self._held.add(identity)
        if isinstance(record, Scalars):
            self._iteration = max(self._iteration, record.iteration)

    def _claim(self, number: int) -> None:
        note = _read_note(self.folder) | {str(number): [self._attempt.name, self._attempt.first_row]}
        replace_file(self.folder.path / IMPORT_NOTE, json.dumps(note))


def _identity(record: Record) -> int | None:
    """Return what tells a record from the attempt's others. Log lines and damage are counted instead."""
    if isinstance(record, Scalars):
        return hash((record.iteration, repr(min(record.values.items()))))
    if isinstance(record, Checkpoint):
        return hash((record.name, record.fingerprint))
    return None if isinstance(record, Log | Dropped) else hash(type(record))


def _read_note(folder: RunFolder) -> dict[str, list[str]]:
    path = folder.path / IMPORT_NOTE
    with suppress(FileNotFoundError):
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} is damaged. To import that run anew, remove its folder.") from None
    return {}
