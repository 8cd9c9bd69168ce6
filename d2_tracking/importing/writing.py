"""Appending one attempt's records to a run, and knowing which of them the run holds already.

What is held follows from the journal itself, so an import may be killed at any moment. A run's
`imported.json` says only which attempt each imported segment belongs to, and is written before the segment.
"""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import islice

from ..delivery.lease import DirectoryLease
from ..journal import clock
from ..journal.appender import Appender
from ..journal.folder import RunFolder, Save
from ..journal.output_dir import OutputDir
from ..journal.records import Checkpoint, Dropped, End, IterationRecord, Log, Record, Scalars, Start
from ..journal.segment import IMPORT_NOTE, Segment, write_pulse
from ..util import digest, replace_file
from .attempts import Attempt, scalars_key

_BATCH = 500
_TICK = 0.001  # Trackers order by time and keep milliseconds, while the log has whole seconds.


def take_lease(output_dir: OutputDir) -> DirectoryLease:
    """Take the lease that allows one import at a time for each output directory."""
    name = "import"
    if output_dir.journal_dir:  # Several output directories may share it.
        name += "-" + digest(output_dir.directory)
    lease = DirectoryLease(output_dir.journal / name)
    try:
        lease.acquire()
    except OSError as error:
        raise OSError(
            f"{output_dir.journal} cannot be written ({error.strerror}), and the run is kept there. "
            "Set D2_TRACKING_JOURNAL_DIR to a directory that can."
        ) from None
    _renew(lease)
    return lease


def _renew(lease: DirectoryLease) -> None:
    """Raise if another import has the lease. One may take over while this process waits or is suspended."""
    if not lease.renew():
        raise OSError("Another process is importing the same directory, and adds all that is new.")


def segments_of(attempt: Attempt, folder: RunFolder) -> list[Segment]:
    """Return the segments that were imported from an attempt. Without a log, its first row identifies it."""
    numbers = set()
    for number, (name, first_row) in _read_note(folder).items():
        is_same = first_row and first_row == attempt.first_row
        if name and attempt.name:
            is_same = name == attempt.name
        if is_same:
            numbers.add(int(number))
    return [each for each in folder.segments() if each.number in numbers and each.is_imported()]


class AttemptWriter:
    """Appends an attempt's records to its run. It opens a segment when it first has something to add."""

    def __init__(self, folder: RunFolder, attempt: Attempt, start: Start, lease: DirectoryLease) -> None:
        self.folder = folder
        self.start = start
        self.added = 0  # Records, in this process.
        # What the journal holds of the attempt: records by key, steps by iteration, log lines, and damage.
        self.held: Counter[Hashable] = Counter()
        self.saves: list[Save] = []  # To be noted once the records are in: no segment starts before a save.
        self._attempt = attempt
        self._lease = lease
        self._appender: Appender | None = None
        self._is_running = False
        self._time = 0.0
        self._iteration = start.iteration
        self._segments = segments_of(attempt, folder)
        self._count(record for segment in self._segments for record in segment.records())

    def add(self, records: Iterable[Record], end: End | None) -> None:
        """Append records, and the attempt's end if the journal lacks it. Raise if the disk refuses."""
        first_abandoned = (
            self.folder.abandoned_from()[self._segments[0].number] if self._segments else math.inf
        )
        kept = (
            each
            for each in records
            if not (isinstance(each, IterationRecord) and each.iteration >= first_abandoned)
        )
        is_closed = self._is_closed(end)
        while batch := list(islice(kept, _BATCH)):
            self._append(batch, is_closed)
        has_new_tracker = self.start.trackers.keys() - self.folder.trackers().keys()
        if has_new_tracker or not self._segments or (end and not is_closed):
            self._append([], is_closed)
        while self.saves:
            save = self.saves.pop(0)
            with clock.standing_at(save.time):
                self.folder.note_saved(save)
        if is_closed and self._attempt.trains:
            self.close(End(time=self._time, status="completed"))
        elif end:
            self.close(replace(end, time=max(end.time, self._time + _TICK)))
        self._is_running = not (end or is_closed)

    def pulse(self) -> None:
        """Tell readers that the attempt still runs, although its files may be quiet."""
        _renew(self._lease)
        if self._is_running:
            write_pulse(self._segments[-1].path, clock.now())

    def close(self, end: End | None = None) -> None:
        """Close the open segment. Without an end, the job goes on and a later import continues."""
        appender = self._appender
        self._appender = None
        if appender and appender.close(end) and appender.error:
            raise appender.error

    def _is_closed(self, end: End | None) -> bool:
        """Return whether the run's status is settled: it has this end, or has been trained on since."""
        own = [each for each in self._segments if each.start.role == self.start.role]
        if not own:
            return False
        written = own[-1].written_end()
        is_overtaken = self._attempt.trains and self.folder.trainings()[-1].number > own[-1].number
        return is_overtaken or bool(written and end and written.status == end.status)

    def _append(self, batch: list[Record], is_closed: bool) -> None:
        _renew(self._lease)
        self._appender = self._appender or self._open(is_closed)
        for index, record in enumerate(batch):
            self._time = max(record.time, self._time + _TICK * (not isinstance(record, Scalars)))
            batch[index] = replace(record, time=self._time)
        self._appender.append(*batch)
        if self._appender.error:
            raise self._appender.error
        self.added += len(batch)
        self._count(batch)

    def _open(self, is_closed: bool) -> Appender:
        self._time = max(self.start.time, self.folder.latest_time() + _TICK)
        start = replace(self.start, time=self._time, iteration=self._iteration)
        if self._segments:
            start = replace(start, rewind=None)
        if is_closed:  # What comes after the end joins the run as an evaluation does, so the status stays.
            start = replace(start, role="evaluation")
        self.folder.create()
        self._claim(max((int(path.stem) for path in self.folder.segment_paths()), default=0) + 1)
        appender = Appender(self.folder, start)
        if appender.path is None:
            raise appender.error or OSError(f"{self.folder.path} cannot be written.")
        self._claim(int(appender.path.stem))  # A tracked job may have taken the number meanwhile.
        for segment in self._segments:
            if not segment.written_end():
                segment.mark_dead()
        self._segments = segments_of(self._attempt, self.folder)
        self.added += 1
        return appender

    def _count(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Scalars):
                self.held[scalars_key(record.iteration, record.values)] += 1
                if "total_loss" in record.values:
                    self.held[record.iteration] = 1
                self._iteration = max(self._iteration, record.iteration)
            elif isinstance(record, Log):
                self.held[Log.kind] += record.text.count("\n") + 1
            elif isinstance(record, Dropped):
                self.held.update(record.counts)
            elif isinstance(record, Checkpoint):
                self.held[record.name, record.fingerprint] += 1
            else:
                self.held[record.kind] += 1

    def _claim(self, number: int) -> None:
        note = _read_note(self.folder) | {str(number): [self._attempt.name, self._attempt.first_row]}
        replace_file(self.folder.path / IMPORT_NOTE, json.dumps(note))


def _read_note(folder: RunFolder) -> dict[str, list[str]]:
    path = folder.path / IMPORT_NOTE
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged. To import that run anew, remove its folder.") from None
