"""Appends an attempt's records to a run, and knows which of them the run has already.

The progress of an import is read back from the journal itself, so it may be killed at any moment. A run's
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
# The log has whole seconds, but trackers order by time. This many seconds between records keep their order.
_TICK = 0.001


def take_lease(output_dir: OutputDir) -> DirectoryLease:
    """Take the lease that allows one import at a time in an output directory. Raise OSError if that fails."""
    name = "import"
    if output_dir.journal_dir:  # Several output directories may share one journal directory.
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
    """Raise OSError if another import has the lease. One may take over while this one is suspended."""
    if not lease.renew():
        raise OSError("Another process is importing the same directory, and adds all that is new.")


def segments_of(attempt: Attempt, folder: RunFolder) -> list[Segment]:
    """Return the segments of a run that were imported from an attempt.

    An attempt is recognised by its name. If it has no log now, or had none then, its first row must do.
    """
    numbers = set()
    for number, (name, first_row) in _read_note(folder).items():
        if name and attempt.name:
            is_same = name == attempt.name
        else:
            is_same = bool(first_row) and first_row == attempt.first_row
        if is_same:
            numbers.add(int(number))
    return [each for each in folder.segments() if each.number in numbers and each.is_imported()]


class AttemptWriter:
    """Appends an attempt's records to its run. It opens a segment when it first has something to add.

    An attempt that is imported in several goes has a segment for each. `recorded` counts what they hold:

        scalars                 by their `scalars_key`
        a training step         by its iteration, too
        the log's lines         under `Log.kind`
        a checkpoint            by its name and fingerprint
        what was dropped        by the reason
        any other record        by its kind
    """

    def __init__(self, folder: RunFolder, attempt: Attempt, start: Start, lease: DirectoryLease) -> None:
        self.folder = folder
        self.start = start
        self.added = 0  # The number of records that this writer has appended.
        self.recorded: Counter[Hashable] = Counter()
        # `add` notes these in the run after the records. A segment cannot start earlier than a noted save,
        # so noting them first would move its times.
        self.saves: list[Save] = []
        self._attempt = attempt
        self._lease = lease
        self._appender: Appender | None = None
        self._is_running = False
        self._time = 0.0  # Of the latest record. Times never go back within a run.
        self._iteration = start.iteration  # The latest with scalars, at which a further segment starts.
        self._segments = segments_of(attempt, folder)
        for segment in self._segments:
            self._count(segment.records())

    def add(self, records: Iterable[Record], end: End | None) -> None:
        """Append records, and the attempt's end if the journal lacks it. Raise OSError if the disk refuses.

        `end` is None while the attempt runs. Records that a later resume has abandoned are left out.
        """
        first_abandoned = math.inf
        if self._segments:
            first_abandoned = self.folder.abandoned_from()[self._segments[0].number]
        kept = (
            each
            for each in records
            if not (isinstance(each, IterationRecord) and each.iteration >= first_abandoned)
        )
        is_closed = self._is_closed(end)
        batch = list(islice(kept, _BATCH))
        while batch:
            self._append(batch, is_closed)
            batch = list(islice(kept, _BATCH))
        has_new_tracker = self.start.trackers.keys() - self.folder.trackers().keys()
        if has_new_tracker or not self._segments or (end and not is_closed):
            self._append([], is_closed)  # Opens a segment, unless one is open.
        while self.saves:
            save = self.saves.pop(0)
            with clock.standing_at(save.time):
                self.folder.note_saved(save)
        if is_closed and self._attempt.trains:  # Late records get a segment of their own. See `_open`.
            self.close(End(time=self._time, status="completed"))
        elif end:
            self.close(replace(end, time=max(end.time, self._time + _TICK)))
        self._is_running = not (end or is_closed)

    def pulse(self) -> None:
        """Renew the lease, and tell readers if the attempt still runs, since its files may be quiet."""
        _renew(self._lease)
        if self._is_running:
            write_pulse(self._segments[-1].path, clock.now())

    def close(self, end: End | None = None) -> None:
        """Close the open segment, if any. Without an `end`, the run stays running for a later import."""
        appender = self._appender
        self._appender = None
        if appender:
            lost = appender.close(end)
            if lost and appender.error:
                raise appender.error

    def _is_closed(self, end: End | None) -> bool:
        """Return whether the attempt must leave the run's status alone.

        That is so if the journal has an end with the same status, or if a later training has joined the run.
        """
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
            tick = 0 if isinstance(record, Scalars) else _TICK
            self._time = max(record.time, self._time + tick)
            batch[index] = replace(record, time=self._time)
        self._appender.append(*batch)
        if self._appender.error:
            raise self._appender.error
        self.added += len(batch)
        self._count(batch)

    def _open(self, is_closed: bool) -> Appender:
        """Start a new segment for the attempt, and mark its earlier segments that have no end as dead."""
        self._time = max(self.start.time, self.folder.latest_time() + _TICK)
        start = replace(self.start, time=self._time, iteration=self._iteration)
        if self._segments:  # Only a resume's first segment abandons anything.
            start = replace(start, rewind=None)
        if is_closed:  # What comes after the end joins the run as an evaluation does, so the status stays.
            start = replace(start, role="evaluation")
        self.folder.create()
        self._claim(self.folder.last_number() + 1)
        appender = Appender(self.folder, start)
        if appender.path is None:
            raise appender.error or OSError(f"{self.folder.path} cannot be written.")
        self._claim(int(appender.path.stem))  # A tracked job may have taken the number meanwhile.
        for segment in self._segments:
            if not segment.written_end():
                segment.mark_dead()
        self._segments = segments_of(self._attempt, self.folder)
        self.added += 1  # The `Start`.
        return appender

    def _count(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Scalars):
                self.recorded[scalars_key(record.iteration, record.values)] += 1
                if "total_loss" in record.values:
                    self.recorded[record.iteration] = 1
                self._iteration = max(self._iteration, record.iteration)
            elif isinstance(record, Log):
                self.recorded[Log.kind] += record.text.count("\n") + 1
            elif isinstance(record, Dropped):
                self.recorded.update(record.counts)
            elif isinstance(record, Checkpoint):
                self.recorded[record.name, record.fingerprint] += 1
            else:
                self.recorded[record.kind] += 1

    def _claim(self, number: int) -> None:
        """Write into `imported.json` that the segment with this number belongs to the attempt."""
        note = _read_note(self.folder) | {str(number): [self._attempt.name, self._attempt.first_row]}
        replace_file(self.folder.path / IMPORT_NOTE, json.dumps(note))


def _read_note(folder: RunFolder) -> dict[str, list[str]]:
    """Return a run's `imported.json`: for each segment's number, its attempt's `name` and `first_row`."""
    path = folder.path / IMPORT_NOTE
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged. To import that run anew, remove its folder.") from None
