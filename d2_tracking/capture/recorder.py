"""This process's part in the runs of one output directory: which is open, and how it ends."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..delivery.boundary import contain
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.records import End, Record, Role, Start, Status, TrackerSettings, naming_of
from . import adoption, exiting, identity, taps
from .console import Console
from .description import Description
from .options import Options, merge_options
from .outcome import Verdict, first_failure, shortened, verdict_on
from .ranks import is_main_process
from .recording import Recording


class Recorder:
    """Safe to call from any thread."""

    def __init__(self, output_dir: str, given: Mapping[str, Any]) -> None:
        self.options = Options.resolve(given)
        self.place = identity.Place(output_dir, self.options.journal_dir)
        self.description = Description()
        self.console = Console()
        self.folder: RunFolder | None = None
        self.recording: Recording | None = None
        self.verdict: Verdict | None = None
        self.iteration: int | None = None  # The storage's, when it was last read.
        self.on_abort: Callable[[], None] | None = None  # Called on another thread. The default interrupts.
        self.interrupt = False
        self.deadline: float | None = None  # On the monotonic clock: when a job that must end stops waiting.
        self.before_end: Callable[[], None] = lambda: None
        self.before_finish: Callable[[float], None] = lambda seconds: None  # Given the time that is left.
        self.is_early = False  # See `begin_early`.
        self.on_open: Callable[[RunFolder], None] = lambda folder: None
        self.lock = threading.RLock()
        self._given = dict(given)
        self._trackers: dict[str, TrackerSettings] = {}
        self._last_checkpoint = self.place.last_checkpoint()  # Now, before training replaces it.
        self._untrained: RunFolder | None = None  # A run that one of our evaluations began.
        self._evaluated_at = 0  # The highest iteration in that run.
        self._drain_left = self.options.drain_seconds
        self._announced: set[str] = set()
        self._role: Role = "training"
        self._completed = False
        self._pid = os.getpid()

    @property
    def active(self) -> bool:
        return not self.options.disabled and self._pid == os.getpid() and is_main_process()

    def add_options(self, given: Mapping[str, Any]) -> None:
        merged = merge_options(self._given, given)
        options = Options.resolve(merged)
        moves = (options.journal_dir, options.disabled) != (self.options.journal_dir, self.options.disabled)
        if self.is_early and moves:
            raise ValueError(
                "init_clearml has begun the run, so give journal_dir and disabled as "
                "D2_TRACKING_JOURNAL_DIR and D2_TRACKING_DISABLED, or to a `track` block around it."
            )
        if self.folder and options != self.options and not self.is_early:
            raise ValueError(f"Options hold for the whole run, which has begun without {dict(given)}.")
        self.place = identity.Place(self.place.output_dir, options.journal_dir)
        self._given, self.options, self._drain_left = merged, options, options.drain_seconds

    def add_tracker(self, tracker: str, naming: TrackerSettings) -> None:
        with self.lock:
            is_new = tracker not in self._trackers
            self._trackers[tracker] = self._trackers.get(tracker, TrackerSettings()) | naming
            if is_new and self.recording and self.folder:
                role, recording, self.recording = self.recording.role, self.recording, None
                recording.hand_over(None)
                self._open(self.folder, role, self.iteration or 0)

    def begin_early(self, resume: bool, role: Role) -> None:
        """Before any trainer or writer exists. Theirs is then the same run. `role` is for a resumed one."""
        with self.lock:
            checkpoint = self._last_checkpoint if resume else None
            folder = self.place.run_of(checkpoint) if checkpoint else None
            iteration = folder.saved(checkpoint.name).iteration if folder and checkpoint else 0
            if folder is None:
                folder, role = self.place.new_run(), "evaluation"
                self._untrained = folder
            self._leave_for(folder)
            self.verdict = self.deadline = None
            self._open(folder, role, iteration, describe=role == "training" or folder is self._untrained)
            self.is_early = True

    def reports_to(self, tracker: str) -> bool:
        return tracker in self._trackers

    def begin_training(self, start: int, max_iteration: int | None) -> Recording:
        with self.lock:
            loaded = taps.weights.file
            checkpoint = loaded if loaded and self.place.holds(loaded) else self._last_checkpoint
            if self.is_early and self._untrained:
                earlier: RunFolder | None = self._untrained  # The user has asked for a new task.
            elif start > 0:
                earlier = self.place.run_of(checkpoint)
            else:  # Results at another job's iterations would pass for this training's best and last.
                earlier = None if self._evaluated_at else self._untrained
            self._leave_for(folder := earlier or self.place.new_run())
            rewind, revived = identity.resumption(earlier, checkpoint, start) if start > 0 else (None, [])
            self.verdict, self.deadline, self.iteration, self._untrained = None, None, start, None
            self._drain_left, self.is_early = self.options.drain_seconds, False
            recording = self._open(folder, "training", start, max_iteration, rewind, describe=True)
            recording.append(*revived)
            return recording

    def begin_evaluation(self, checkpoint: Path | None, iteration: int) -> Recording:
        """With no checkpoint, the weights are those that this process trained, or else the latest run's."""
        with self.lock:
            folder = self._untrained
            if checkpoint is None or self.place.holds(checkpoint):
                folder = (checkpoint is None and self.folder) or self.place.run_of(checkpoint)
            self._evaluated_at = max(iteration, self._evaluated_at if self._untrained else 0)
            if folder and self.recording and self.folder and folder.id == self.folder.id:
                return self.recording
            if folder and identity.reports_elsewhere(folder, self._settings(folder)):
                folder = self._untrained
            is_new = folder is None
            if folder is None:
                folder = self._untrained = self.place.new_run()
            self._leave_for(folder)
            self.verdict = self.deadline = None
            return self._open(folder, "evaluation", iteration, describe=is_new)

    def is_only_test_set(self, dataset: str) -> bool:
        """Whether its results go without a prefix. The run decides, since a later job may test on another."""
        config = self.description.config
        known = self.folder.test_sets() if self.folder else []
        return (known or self._note_test_sets((config and config.datasets("test")) or [dataset])) == [dataset]

    def reopen(self) -> Recording:
        """Events after the end still belong to the run."""
        with self.lock:
            assert self.folder
            return self.recording or self._open(self.folder, self._role, self.iteration or 0)

    def record(self, *records: Record) -> None:
        """Into the open run, if there is one."""
        if recording := self.recording:
            with contain("record"):
                recording.append(*records)

    def conclude(self, status: Status, reason: str) -> None:
        """Say how the run will end. The first cause stands, since later ones tend to be its effects."""
        self.verdict = self.verdict or (status, reason)

    def note_error(self, error: BaseException | None) -> None:
        if verdict := verdict_on(error):
            self.conclude(*(first_failure() or verdict))

    def finish(self, error: BaseException | None = None) -> None:
        """End the open segment and wait for delivery, at most until `deadline` if that is set."""
        self.note_error(error)
        with self.lock, contain("end the run"):
            if self.recording is None or not self.active:
                return
            with contain("record the last events"):
                self.before_end()
            recording, self.recording = self.recording, None
            began = time.monotonic()
            deadline, self.deadline = self.deadline, None
            try:
                wait = (
                    self._drain_left if deadline is None else min(max(0, deadline - began), self._drain_left)
                )
                self.before_finish(wait)
                wait = max(0, wait - (time.monotonic() - began))
                recording.close(self._end(), wait, hurry=deadline is not None)
            finally:
                if recording.role == "training":
                    self._drain_left = max(0, self._drain_left - (time.monotonic() - began))
                self.console.detach()

    def finish_at_exit(self, error: BaseException | None, is_latest: bool) -> None:
        with contain("end the run"):
            stopped = self.verdict is not None and self.verdict[0] == "stopped"  # Too late to matter.
            if is_latest and self.active and self._completed and verdict_on(error) and not stopped:
                self.reopen()  # Training had completed, but the job went on to fail.
            self.finish(error)

    def _note_test_sets(self, names: list[str]) -> list[str]:
        if self.folder and names:
            with suppress(OSError):
                self.folder.note_test_sets(names)
        return names

    def _end(self) -> End:
        status, reason = self.verdict or ("completed", "")
        self._completed = status == "completed"
        return End(
            status=status, reason=shortened(self.description.redactor.text(reason)), iteration=self.iteration
        )

    def _leave_for(self, folder: RunFolder) -> None:
        if self.recording and self.folder and folder.id == self.folder.id:
            self.before_end()
            recording, self.recording = self.recording, None
            recording.hand_over(self._end())
        self.finish()

    def _settings(self, folder: RunFolder) -> dict[str, TrackerSettings]:
        """What was not given for a tracker comes from the run so far, else from the other trackers."""
        earlier = folder.trackers()
        chosen = self._trackers or dict.fromkeys(earlier or ["tensorboard"], TrackerSettings())
        common = TrackerSettings()
        for naming in reversed(chosen.values()):
            common |= naming
        return {
            tracker: common
            | naming_of(earlier.get(tracker, TrackerSettings()))
            | naming
            | adoption.discover(tracker)
            for tracker, naming in chosen.items()
            if not adoption.is_switched_off(tracker)
        }

    def _open(
        self,
        folder: RunFolder,
        role: Role,
        iteration: int,
        max_iteration: int | None = None,
        rewind: int | None = None,
        describe: bool = False,
    ) -> Recording:
        with contain("read the config"):
            self.description.refresh()
        start = Start(
            role=role,
            iteration=iteration,
            max_iteration=max_iteration,
            rewind=rewind,
            trackers=self._settings(folder),
            output_dir=self.place.output_dir,
            process=process.identify(os.getpid()),
        )
        self.console.attach()
        adoption.warn_of_risks(start.trackers)
        redactor, drain = self.description.redactor, self.options.drain_seconds
        self.recording = Recording(folder, start, drain, self.console, redactor, self._abort, self._announced)
        self.folder, self._role = folder, role
        exiting.remember(self)
        self.on_open(folder)
        if describe:
            with contain("describe the job"):
                self.description.record(self.recording, iteration, is_first=len(folder.segments()) <= 1)
                if config := self.description.config:
                    self._note_test_sets(config.datasets("test"))
        return self.recording

    def _abort(self, reason: str) -> None:
        self.conclude("stopped", reason)
        if self.on_abort:
            self.on_abort()
        else:
            self.interrupt = True
