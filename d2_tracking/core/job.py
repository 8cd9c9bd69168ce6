"""`Job`: the one place that opens runs, places results and decides statuses."""

import atexit
import multiprocessing.util
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from detectron2.engine import TrainerBase

from ..capture.facts import ConfigSnapshot
from ..capture.log import Console
from ..delivery.faults import log_errors
from ..journal.records import Role, Start
from ..ranks.membership import Ranks
from ..ranks.outcome import Causes, Outcome
from ..upstream import configs, trainers
from ..upstream.clearml_weights import allow_weights_of
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..upstream.frames import fatal_error, identity_of
from ..util import logger
from .adoption import Adoption
from .clients import Client, Clients, normal_form
from .dispatcher import dispatcher
from .evaluations import Evaluations
from .events import AbortHeard, AbortRequested, RunClosing, RunUsed
from .feature import Finding, Training
from .known_runs import KnownRuns, interrupted_attempt, rewind_for
from .pending_puts import PendingPuts
from .placement import CheckpointNotes, Provenance
from .segment_writer import LateUploads
from .tracked_run import RunState, TrackedRun
from .trainings import FollowLoggers, Trainings
from .trials import TrialChecks


class Job:
    """The process's one piece of global state.

    A run is open only while something goes into it, and closing it waits for delivery. So a script may
    do as it likes with a directory once `train()` or an evaluation has returned.
    """

    def __init__(self) -> None:
        self.clients, self.adoption, self.ranks = Clients(), Adoption(), Ranks()
        self.runs, self.causes = KnownRuns(self.clients, self.adoption), Causes()
        self.trainings = Trainings(self)
        self.evaluations = Evaluations(self)
        self.puts = PendingPuts(self)
        self._followed: Training | None = None
        self.directory: str | None = None  # The output directory that the script has named last,
        self.cfg: Config | None = None  # its config,
        self.cfg_run: TrackedRun | None = None  # and the run that has been trained with that since.
        self.just_trained: list[TrackedRun] = []  # Those that have completed, until the script turns away.
        self.is_waiting = False  # Whether a run has ended, and its delivery is awaited.
        self.lock = threading.RLock()
        self.console = Console()  # Keeps the log for the next run while none is open.
        self._checkpoint_notes = CheckpointNotes(self)
        self._trial_checks = TrialChecks(self)
        self._follow_loggers = FollowLoggers()
        self._late_uploads = LateUploads()
        self._cause: Outcome | None = None
        self._deadline: float | None = None
        self._abort: Outcome | None = None
        self._old_error = identity_of(None)
        self._exit_pid: int | None = None
        self._is_worker = self._has_unused_writer = False

    # Who records, and where.

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, also before the process group is made and after it is destroyed."""
        return self.ranks.is_main

    @property
    def rank(self) -> int:
        return self.ranks.rank

    def records(self, directory: str | None = None) -> bool:
        return not self._is_worker and self.is_main and not self.clients.options(directory).disabled

    def acquire(self, client: Client) -> None:
        """Add a client, or take note of its changes. Raises ValueError for options that cannot hold."""
        with self.lock:
            affected = [run for run in self.runs.open if client.directory in (None, run.directory)]
            for run in affected:
                run.check_options(client.options)
            if client.directory is None and client not in self.clients:
                self._start_block()
            self.clients.add(client)
            if client.writer and not self.clients.block and self.records(client.directory):
                self._has_unused_writer = not self.runs.any
                self.watch_exit()
            for run in affected:
                run.options = self.clients.options(run.directory) if not run.is_training else run.options
                if client.trackers.keys() - run.trackers.keys() and run.state is not RunState.WAITING:
                    self._open(run, Start(role=run.segment.role, iteration=run.iteration or 0), None)
            self.refresh()

    def release(self, client: Client, error: BaseException | None = None) -> None:
        """Remove a client. `error` is the one with which a block is left, or a task is closed."""
        with self.lock:
            try:
                if client.directory is None:
                    self.end_all(error, {writer.directory for writer in self.clients.waiting_writers()})
                    self.cfg = None
                    self.runs.start_afresh()
                    self.puts.forget_last_run()
                elif client.keeps_run_open or not self.clients.keep_runs_open:
                    if client.directory == self.directory and not (client.is_spent or self.clients.block):
                        self.puts.flush()
                    self._close_idle(self.causes.outcome_of(error))
            finally:
                self.clients.remove(client)
                self.refresh()

    def use(self, directory: str, cfg: Config | None = None) -> None:
        """Take note that the script turns to an output directory. Raises ValueError for a remote one."""
        with self.lock:
            self.clients.output_dir(directory)
            allow_weights_of(cfg)
            if cfg is not None and not self.is_main:
                with log_errors("read the config"):
                    ConfigSnapshot(cfg)  # Teaches the redactor secrets that this rank's errors may quote.
            if cfg is not None or directory != self.directory or not self.clients.block:
                self.cfg, self.cfg_run = cfg, None
            self.directory, self.just_trained = directory, []
            if not self.clients.keep_runs_open:
                self._close_idle(None)
            self.puts.expect_next_run()

    def directory_in_use(self) -> str:
        return self.directory or normal_form("output")

    def config_of(self, directory: str, loop: Loop | None = None) -> Config | None:
        given = (client.cfg for client in reversed(self.clients.of(directory)))
        found = [loop and configs.of(loop.trainer), self.cfg if directory == self.directory else None, *given]
        return next((cfg for cfg in found if cfg is not None), None)

    def refresh(self) -> None:
        """Watch training, and keep the log, for as long as anyone may record."""
        is_open = bool(self.runs.open)
        is_needed = is_open or any(not self.clients.options(each.directory).disabled for each in self.clients)
        for subscriber in (self.trainings, self._checkpoint_notes, self._trial_checks, self._follow_loggers):
            (dispatcher.add if is_needed else dispatcher.remove)(subscriber)
        if is_needed and not is_open and self.is_main:
            self.console.attach()
        else:
            self.console.detach()
            self.console.take()

    # Features.

    def follow(self, loop: Loop) -> Training:
        """Return the loop's `Training`. Features follow one loop at a time, so those of the last one end."""
        earlier = self._followed
        if earlier and earlier.loop is loop:
            return earlier
        training = self._followed = Training(loop, self)
        dispatcher.add(training)
        loop.during.callback(self.unfollow, training)
        if earlier:
            earlier.close()
        self.causes.forget()
        return training

    def follow_trainer(self, trainer: TrainerBase) -> Training | None:
        """Do as `follow` does, for a trainer. Returns None if that has not entered its storage yet."""
        if getattr(trainer, "storage", None) not in trainers.entered():
            return None
        dispatcher.loops.watch(True)  # A hook may be all that there is of ours.
        loop = dispatcher.loops.follow(trainer)
        return self.follow(loop) if loop else None

    def unfollow(self, training: Training) -> None:
        if self._followed is training:
            self._followed = None
        training.close()

    def report(self, finding: Finding) -> None:
        """Record a finding in every open run, from any thread."""
        for run in self.runs.open:
            finding.record(run)

    # Opening runs.

    def prepare(self, directory: str, resume: bool, role: Role) -> TrackedRun:
        """Open the run before any trainer exists. Writers made later join it. `role` is for a resumed one."""
        with self.lock:
            self.expect_work()
            output_dir, folder, save = self.clients.output_dir(directory), None, None
            if resume and output_dir.last_checkpoint():
                folder, save = self.runs.placement.last_saver(output_dir)
            if folder is None and (folder := interrupted_attempt(output_dir)):
                role = "evaluation"  # It keeps its status until the training that takes it up begins.
            run = self.runs.at(folder, directory)
            self._describe(run, self.config_of(directory))
            start = Start(role=role if folder else "evaluation", iteration=save.iteration if save else 0)
            self._open(run, start, RunState.PREPARED)
            if start.role == "training" or folder is None:
                run.record_description(start.iteration)
            return run

    def begin_training(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        """Open the run of a training from this iteration. A plain loop may just go on in a new storage."""
        run = next((run for run in self.just_trained if run.directory == directory), None)
        if run and not loop.trainer and start >= (run.iteration or 0) and run.folder.path.exists():
            self.just_trained.remove(run)
            if run.state is RunState.CLOSED or run.segment.role != "training":
                self._open(run, Start(iteration=start), RunState.TRAINING_IN_PIECES)
            run.state = RunState.TRAINING_IN_PIECES
            return run
        self._offer_remaining_checkpoints()
        run, save = self.runs.for_training(directory, start, loop.model)
        rewind, revived = rewind_for(run.folder, save, start)
        cfg, is_first = self.config_of(directory, loop), not run.has_trained
        self._describe(run, cfg)
        limit = loop.max_iteration or configs.max_iteration(cfg)
        self._open(run, Start(iteration=start, max_iteration=limit, rewind=rewind), RunState.TRAINING)
        self.cfg_run, self.just_trained = run, []
        run.start_training(start, revived)
        if start == 0 or is_first:
            with log_errors("describe the job"):
                run.description.record_sizes(run.segment, start, *self.trainings.model_and_loader(loop))
        dispatcher.emit(RunUsed(run.folder))
        return run

    def begin_results(self, of: Provenance, directory: str, iteration: int, cfg: Config | None) -> TrackedRun:
        """Open the run that takes results outside training: that of the weights, or else a new one."""
        run = self.runs.for_results(of, directory, iteration)
        if run.state is RunState.CLOSED:
            is_empty, failure = not run.folder.segments(), None if run.has_trained else run.outcome
            self._describe(run, self.config_of(directory) if cfg is None else cfg)
            self._open(run, Start(role="evaluation", iteration=iteration), RunState.EVALUATING)
            run.outcome = failure
            if is_empty:
                run.record_description(iteration)
            if is_empty and of.family == directory:
                with suppress(OSError):
                    run.folder.note_untracked_training()
        elif run.state is RunState.ADDING:
            run.state = RunState.EVALUATING
        dispatcher.emit(RunUsed(run.folder))
        self.puts.run_opened(run, iteration)
        return run

    def reopen(self, run: TrackedRun, iteration: int) -> None:
        """Open a run whose work has ended, for what the script adds to it. Its status stays."""
        failure = None if run.has_trained else run.outcome
        self._open(run, Start(role="evaluation", iteration=iteration), RunState.ADDING)
        run.outcome = failure

    def end_adding(self) -> None:
        for run in [run for run in self.runs.open if run.state is RunState.ADDING]:
            self._close(run)

    def offer_checkpoints(self, run: TrackedRun, at_last: bool = False) -> None:
        """Record the checkpoints that wait in a closed run. With `at_last`, they wait for no more results."""
        is_due = run.checkpoints and run.state is RunState.CLOSED and run.folder.path.exists()
        if records := run.due_checkpoints(keep_final=not at_last) if is_due else []:
            self._open(run, Start(role="evaluation", iteration=records[0].iteration), RunState.EVALUATING)
            run.record(*records)
            self._finish(run)

    # Ending them.

    def expect_work(self) -> None:
        """Forget why earlier work ended, since the script has dealt with that and goes on."""
        self._cause = self._deadline = None

    def conclude(self, outcome: Outcome, deadline: float | None) -> None:
        """Say, from any thread, why the present work ends, and by which monotonic time delivery must."""
        self._cause, self._deadline = self._cause or outcome, deadline

    @property
    def is_failing(self) -> bool:
        """Whether the present work is ending badly. No tensor may be read then: the device may be broken."""
        return self._cause is not None or dispatcher.loops.is_unwinding

    @property
    def is_busy(self) -> bool:
        """Whether an exception raised in this thread now would leave a record half made."""
        return self.lock._is_owned() and not self.is_waiting  # type: ignore[attr-defined]

    def interrupt_if_aborted(self) -> None:
        """Raise `KeyboardInterrupt` after an Abort that no guard answers."""
        if self._abort and not self.is_failing:
            outcome, self._abort = self._abort, None
            logger.warning("%s: interrupting training.", outcome.reason)
            raise outcome.exception(interrupt=True)

    def end_training(self, run: TrackedRun, error: BaseException | None) -> None:
        run.outcome = run.outcome or self._cause or self.causes.outcome_of(error)
        self.just_trained += [] if run.outcome else [run]
        if run.state is RunState.TRAINING_IN_PIECES and not run.outcome:
            run.state = RunState.WAITING
        else:
            self._finish(run)

    def end_results(self, run: TrackedRun, error: BaseException | None = None) -> None:
        """Close a run that was opened for results. One that has trained keeps its training's status."""
        if run.state is not RunState.CLOSED and run.segment.role == "evaluation" and error is not None:
            run.outcome = run.outcome or self._cause or self.causes.outcome_of(error)
        if run.state is RunState.EVALUATING and not self.trainings.has_open(run):
            self._finish(run)

    def end_all(self, error: BaseException | None, but_for: Collection[str | None] = ()) -> None:
        """End what is open, because its block or process ends. Trainings in the given directories go on."""
        with self.lock, log_errors("end the run"):
            self.trainings.end_all(error, but_for)
            outcome = self._cause or self.causes.outcome_of(error)
            if self.directory not in but_for:
                self.puts.flush(has_failed=outcome is not None)
            self._close_idle(outcome)
            while self._cause and self._cause.in_training and self.just_trained:
                run = self.just_trained.pop()  # Another rank has failed at the very end of the same training.
                self._open(run, Start(iteration=run.iteration or 0), RunState.TRAINING)
                run.outcome = self._cause
                self._close(run)
            self._offer_remaining_checkpoints()
            self._close_idle(None)

    def end_for_good(self, outcome: Outcome) -> None:
        """Record what a stuck training has left, and end every run. The caller then ends the process."""
        # It is never released. The main thread may come free when other ranks go, and would reopen the run.
        self.lock.acquire()
        loop = dispatcher.loops.training
        if loop:
            with log_errors("record"):
                self.trainings.begin_before_failing(loop)
            for run in self.trainings.runs_of(loop):
                self.trainings.write(loop.storage, run.directory)
        self.end_all(outcome.exception())

    def after_fork(self) -> None:
        """Leave the parent its runs. A child forked in a training, as loader workers are, records nothing."""
        self.lock, self._is_worker = threading.RLock(), self._is_worker or bool(trainers.entered())
        self.runs.forget()
        self.trainings.forget()
        self.just_trained = []
        self.puts = PendingPuts(self)
        self._late_uploads = LateUploads()
        for client in [client for client in self.clients if client.directory]:
            self.clients.remove(client)

    def _start_block(self) -> None:
        """Forget the past, but for the directory that a waiting writer or `init_clearml` has named."""
        self.runs.start_afresh()
        self.puts.forget_last_run()
        self.just_trained, self._has_unused_writer = [], False
        if not self.clients.waiting_writers() and not self.runs.open:
            self.directory = self.cfg = None
            self.expect_work()

    def _offer_remaining_checkpoints(self) -> None:
        self.end_adding()
        for run in list(self.runs.trained.values()):
            self.offer_checkpoints(run, at_last=True)

    def _describe(self, run: TrackedRun, cfg: Config | None) -> None:
        run.describe(cfg, self.clients.wrapper, self.ranks.hosts)

    def _open(self, run: TrackedRun, start: Start, state: RunState | None) -> None:
        """Begin a segment. With no `state`, it only carries the open one on, for another tracker."""
        for other in [other for other in self.runs.open if other is not run and other.is_idle]:
            self._close(other)
        if run.state is RunState.CLOSED:
            console, self.console = self.console, Console()
        else:
            self._await_reports(run)
            console = run.hand_over(ends=state is not None)
        run.trackers |= self.clients.trackers(run.directory)
        run.options = self.clients.options(run.directory) if self.clients.of(run.directory) else run.options
        run.open(start, console, self.adoption, lambda reason: self._hear_abort(run, reason))
        if state:
            run.state, run.outcome = state, None
        self.refresh()
        self.watch_exit()

    def _finish(self, run: TrackedRun) -> None:
        if self.clients.keep_runs_open:
            run.state = RunState.WAITING
        else:
            self._close(run)

    def _close_idle(self, outcome: Outcome | None) -> None:
        self.end_adding()  # No later error is such a run's.
        for run in [run for run in self.runs.open if run.is_idle]:
            run.outcome = run.outcome or outcome
            self._close(run)

    def _await_reports(self, run: TrackedRun) -> None:
        """To the guards, this wait is an evaluation and no hang. It ends when they set a deadline."""
        with dispatcher.observer.evaluating():
            run.segment.await_reports(lambda: self._deadline is not None)

    def _close(self, run: TrackedRun) -> None:
        deadline: float | None = time.monotonic()  # It stands if Ctrl-C breaks off the wait.
        try:
            self._await_reports(run)
            deadline = self._deadline
        finally:
            self._close_by(run, deadline)

    def _close_by(self, run: TrackedRun, deadline: float | None) -> None:
        began, seconds = time.monotonic(), run.patience
        seconds = seconds if deadline is None else min(max(0, deadline - began), seconds)
        with log_errors("record the checkpoints"):
            keep_final = self.clients.block is not None and run.outcome is None
            run.record(*run.due_checkpoints(keep_final=keep_final))
        dispatcher.emit(RunClosing(run, seconds))
        try:
            segment = run.close(max(0, seconds - (time.monotonic() - began)), hurry=deadline is not None)
            self._abort, self.is_waiting = None, True
            segment.await_delivery()
            is_stopped = self._cause is not None and self._cause.stops_process
            if run.options.drain_seconds is None and not is_stopped:
                run.is_behind = not self._late_uploads.wait_or_defer(segment, may_wait=deadline is None)
            else:
                run.is_behind = not segment.end_delivery()
        finally:
            self.is_waiting = False
            self.refresh()

    def _hear_abort(self, run: TrackedRun, reason: str) -> None:
        if run.state is not RunState.CLOSED:
            outcome = Outcome("stopped", reason, 130)
            run.outcome = run.outcome or outcome
            dispatcher.emit(AbortHeard())
            if dispatcher.is_heard(AbortRequested):
                dispatcher.emit(AbortRequested(outcome))
            else:
                self._abort = outcome

    def watch_exit(self) -> None:
        """Have `end_all` called when the process ends."""
        self._old_error = identity_of(fatal_error())
        # Anew each time: handlers run last to first, and detectron2's closes the log that we still write to.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if self._exit_pid != os.getpid():
            self._exit_pid = os.getpid()
            # In a rank this one comes first, while the exception that ends the rank can still be seen.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def _at_exit(self) -> None:
        self.end_all(None if identity_of(fatal_error()) == self._old_error else fatal_error())
        if self._deadline is None:
            self._late_uploads.finish()
        if self._has_unused_writer and self.is_main and not self.runs.any and self._exit_pid == os.getpid():
            self._has_unused_writer = False
            logger.warning(
                "d2-tracking: nothing was recorded: no writer of ours was given anything to write. "
                "Evaluations outside training need d2_tracking.track."
            )


job = Job()
os.register_at_fork(after_in_child=job.after_fork)
