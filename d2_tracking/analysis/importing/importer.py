"""Bringing one output directory's runs up to date with its files."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from ...journal.appender import Appender
from ...journal.folder import RunFolder
from ...journal.place import Place
from ...journal.records import End, Start, TrackerSettings, naming_of
from .attempts import Attempt, LoggedSave, numbered_iteration
from .checkpoints import iteration_of
from .endings import ending
from .history import History
from .job_files import JobFiles
from .lock import ImportLock
from .tracked import is_tracked_elsewhere, tracked_run
from .transcript import Transcript
from .writing import AttemptWriter, segments_of


@dataclass(frozen=True)
class Request:
    """What the user has asked for."""

    to: tuple[str, ...] = ()
    naming: TrackerSettings = field(default_factory=TrackerSettings)
    journal_dir: str | None = None
    checkpoints: str = "best"

    def trackers(self, run: RunFolder) -> dict[str, TrackerSettings]:
        """Return the trackers of a run's next segment. Those that it has already keep their settings."""
        earlier = run.trackers()
        naming = naming_of(next(iter(earlier.values()), TrackerSettings())) | self.naming
        return dict.fromkeys(self.to or earlier or ["tensorboard"], naming) | earlier


class Importer:
    """Call `update` as often as wanted, and then `close`. `note` is told each remark once."""

    def __init__(self, directory: Path, request: Request, note: Callable[[str], None]) -> None:
        self.place = Place(os.path.realpath(directory), request.journal_dir)
        self.is_over = False  # Whether the job has ended, as of the last update.
        self.tracked = 0  # How many attempts needed no import.
        self._request, self._tell = request, note
        self._told: set[str] = set()
        self._lock: ImportLock | None = None
        self._read_at = 0.0
        self._forget()

    @property
    def runs(self) -> list[RunFolder]:
        """Those that hold imported attempts, oldest first."""
        writers = filter(None, (each.writer for each in self._transcripts.values()))
        return sorted(
            {writer.folder.id: writer.folder for writer in writers}.values(), key=lambda run: run.id
        )

    def added_to(self, run: RunFolder) -> int:
        """Return how many records this process has added to a run."""
        writers = filter(None, (each.writer for each in self._transcripts.values()))
        return sum(writer.added for writer in writers if writer.folder.id == run.id)

    def update(self, settle_seconds: float = 0) -> None:
        """Import what is new. An attempt ends only once it has written nothing for this long."""
        if self.files.were_replaced():
            self._close_writers()
            self._forget()
        files = self.files
        files.read()
        self._read_at = self._read_at or time.monotonic()
        rest = time.monotonic() - (files.grew_at or self._read_at)
        self.is_over = bool(files.attempts)
        for attempt in files.attempts:
            has_rested = rest + max(0, files.logged_since(attempt)) >= settle_seconds
            is_settled = has_rested or files.is_silent(attempt)
            end = ending(attempt, files) if is_settled else None
            self.is_over &= end is not None
            if attempt not in self._transcripts and _is_ready(attempt, end):
                self._begin(attempt)
            if transcript := self._transcripts.get(attempt):
                transcript.update(end)
                self._note_test_sets(transcript)

    def add_trackers(self) -> None:
        """Name the wanted trackers in the runs that had nothing new, so that the naming reaches them."""
        for run in self.runs:
            if (trackers := self._request.trackers(run)).keys() - run.trackers().keys():
                standing, moment = run.standing(), run.latest_time() + 0.001
                if run.has_training() or standing.status != "running":
                    start = Start(
                        time=moment, role="evaluation", trackers=trackers, output_dir=self.place.directory
                    )
                    status = "completed" if run.has_training() else standing.status
                    reason = "" if run.has_training() else standing.reason
                    Appender(run, start).close(End(time=moment, status=status, reason=reason))

    def close(self) -> None:
        try:
            self._close_writers()
        finally:
            if self._lock:
                self._lock.release()
                self._lock = None

    def _forget(self) -> None:
        self.files = JobFiles(Path(self.place.directory), self._note)
        self._transcripts: dict[Attempt, Transcript] = {}
        self._histories: dict[str, History] = {}  # By the run's id.
        self._of_strangers: dict[PurePosixPath, RunFolder] = {}  # By the folder of the evaluated weights.
        self._test_sets: dict[str, list[str]] = {}

    def _close_writers(self) -> None:
        for transcript in self._transcripts.values():
            if transcript.writer:
                transcript.writer.close()

    def _note(self, remark: str) -> None:
        if remark not in self._told:
            self._told.add(remark)
            self._tell(remark)

    def _begin(self, attempt: Attempt) -> None:
        run, is_tracked = self._known_run(attempt)
        if not is_tracked and self._lock is None:
            self._lock = self._take_lock()
            run, is_tracked = self._known_run(attempt)  # Another import may have run until just now.
        run = run or self._run_to_join(attempt) or self._new_run(attempt, is_tracked)
        if not attempt.trains and numbered_iteration(attempt.loaded) is not None:
            self._of_strangers.setdefault(PurePosixPath(attempt.loaded).parent, run)
        history = self._histories.setdefault(run.id, History(run))
        rewind = history.add_training(attempt) if attempt.trains else None
        if rewind is None and attempt.start and run.has_training():
            rewind = attempt.start  # The files have lost its earlier attempts.
        weights_at, writer = partial(self._weights_at, attempt), None
        if is_tracked:
            self.tracked += 1
        else:
            assert self._lock
            history.folder.check_format()
            if attempt.trains and attempt.name and attempt.config is None:
                self._note(f"no file has the config of the training of {attempt.name.partition(' #')[0]}.")
            start = Start(
                time=self.files.began(attempt),
                role="training" if attempt.trains else "evaluation",
                iteration=weights_at(attempt.loaded) if attempt.start is None else attempt.start,
                max_iteration=attempt.max_iteration,
                rewind=rewind,
                trackers=self._request.trackers(history.folder),
                output_dir=self.place.directory,
            )
            writer = AttemptWriter(history.folder, attempt, start, self._lock.check)
        policy = self._request.checkpoints
        self._transcripts[attempt] = Transcript(self.files, attempt, history, writer, weights_at, policy)

    def _take_lock(self) -> ImportLock:
        try:
            return ImportLock(self.place)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            raise PermissionError(
                f"{self.place.journal} cannot be written ({error.strerror}), and the run is kept there. "
                "Set D2_TRACKING_JOURNAL_DIR to a directory that can."
            ) from None

    def _known_run(self, attempt: Attempt) -> tuple[RunFolder | None, bool]:
        """Return the run that has an attempt already, and whether the attempt was tracked."""
        runs = self.place.readable_runs()
        if imported := next((run for run in runs if segments_of(attempt, run)), None):
            return imported, False
        tracked = tracked_run(attempt, self.files, runs)
        return tracked, tracked is not None or is_tracked_elsewhere(attempt, self.place)

    def _run_to_join(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that an attempt resumes, or whose weights it evaluates."""
        if attempt.start == 0:
            return None
        saver = self._saver_of(attempt, attempt.loaded)
        if saver and saver[0] in self._transcripts:
            run = self._transcripts[saver[0]].history.folder
        elif not attempt.trains and not _is_own(attempt, attempt.loaded):
            is_numbered = numbered_iteration(attempt.loaded) is not None
            return self._of_strangers.get(PurePosixPath(attempt.loaded).parent) if is_numbered else None
        elif attempt.loaded and attempt.setup.directory and not _is_own(attempt, attempt.loaded):
            return None  # It goes on from another directory's work.
        else:
            earlier = [each.history.folder for known, each in self._transcripts.items() if known.trains]
            began = self.files.began(attempt)
            older = [run for run in self.place.runs() if run.has_training() and run.latest_time() <= began]
            if not (runs := earlier[-1:] or older):
                return None
            run = runs[0]
        # A run that has trained since must not be rewound to this attempt.
        is_latest = not attempt.trains or not any(
            not each.is_imported() and each.start.time > self.files.ended(attempt) + 1
            for each in run.trainings()
        )
        return run if is_latest and run.segments() else None

    def _new_run(self, attempt: Attempt, is_tracked: bool) -> RunFolder:
        """Name a run after the job's date, and so that it sorts after the directory's earlier ones."""
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.files.began(attempt)))
        # An id has five digits of microseconds. Chance fills them, since trackers know the run by it.
        id = f"{stamp}-{int.from_bytes(os.urandom(4), 'big') % (1 << 31):08x}"
        if id <= (latest := max(self._histories, default="")):
            id = f"{latest[:16]}{int(latest[16:], 16) + 1 + os.urandom(1)[0]:08x}"
        return RunFolder(self.place.journal / id) if is_tracked else self.place.new_run(id)

    def _saver_of(self, attempt: Attempt, path: str) -> tuple[Attempt, LoggedSave] | None:
        """Return the latest save, before an attempt began, of a checkpoint that it has loaded."""
        file, attempts = PurePosixPath(path), self.files.attempts
        for earlier in reversed(attempts[: attempts.index(attempt)]):
            for save in reversed(earlier.saves):
                is_same = save.path == file or (save.path.name == file.name and _is_own(attempt, path))
                if is_same and save.position.stamp <= attempt.last:
                    return earlier, save
        return None

    def _weights_at(self, attempt: Attempt, path: str) -> int:
        if saver := self._saver_of(attempt, path):
            return iteration_of(*saver)
        if _is_own(attempt, path):
            saves = (save for run in self.place.runs() for save in run.saves())
            if save := next((each for each in saves if each.name == PurePosixPath(path).name), None):
                return save.iteration
        return numbered_iteration(path) or 0

    def _note_test_sets(self, transcript: Transcript) -> None:
        run, names = transcript.history.folder, list(filter(None, transcript.history.test_sets))
        if transcript.writer and transcript.writer.added and names and self._test_sets.get(run.id) != names:
            self._test_sets[run.id] = names
            run.note_test_sets(names)


def _is_ready(attempt: Attempt, end: End | None) -> bool:
    """Return whether an attempt has something to record. A tracked job has opened its run by then."""
    if attempt.trains:
        return bool(end or attempt.prints or attempt.rows)
    return attempt.has_evaluated and end is not None


def _is_own(attempt: Attempt, path: str) -> bool:
    """Return whether a logged path lies in the output directory. Either may be relative."""
    if not path or attempt.setup.directory is None:
        return False
    one, other = PurePosixPath(path).parent, PurePosixPath(attempt.setup.directory)
    if one.is_absolute() == other.is_absolute():
        return one == other
    shared = min(len(one.parts), len(other.parts))
    return bool(shared) and one.parts[-shared:] == other.parts[-shared:]
