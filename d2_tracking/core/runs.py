"""`Runs`: the one place that opens runs, closes them and decides their status."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from ..capture.log import Console
from ..delivery.faults import log_errors
from ..journal.records import Role, Start
from ..ranks.outcome import Causes, Outcome
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..util import logger
from . import routing
from .clients import Client, Setup
from .dispatcher import dispatcher
from .events import AbortHeard, AbortRequested, RunClosed, RunClosing, RunOpened, RunUsed
from .naming import AccountedFor, Results
from .placement import Provenance
from .routing import Choice, KnownRuns
from .segment_writer import LateUploads
from .tracked_run import RunState, TrackedRun


class Runs:
    """Is the part of `Job` that opens the run which `routing` chooses, and ends it with its status.

    A run is open only while something goes into it, and closing it waits for delivery. So a script may
    do as it likes with a directory once `train()` or an evaluation has returned. Whoever opens or ends a
    run holds `lock`.
    """

    def __init__(self, setup: Setup) -> None:
        self.lock = threading.RLock()
        self.known = KnownRuns(setup)
        self.by_loop: dict[Loop, dict[str, TrackedRun]] = {}  # Those that end with a loop, by directory.
        self.trained_with_cfg: TrackedRun | None = None  # The last to be trained since `Setup.cfg` was set.
        self.causes = Causes()
        self.console = Console()  # Keeps the log for the next run while none is open.
        self.is_waiting = False  # Whether a run has ended, and its delivery is awaited.
        self._setup = setup
        self._clients = setup.clients
        self._accounted_for: AccountedFor = {}
        self._late_uploads = LateUploads()
        self._cause: Outcome | None = None  # Why the monitor is ending the work, or has ended the last.
        self._deadline: float | None = None
        self._abort: Outcome | None = None

    def of_loop(self, loop: Loop | None) -> list[TrackedRun]:
        """Return the runs in which a loop is training: one for each directory of its writers."""
        if loop is None:
            return []
        return [run for run in self.by_loop.get(loop, {}).values() if run.is_training]

    def directory_of(self, loop: Loop | None) -> str | None:
        """Return where a loop is being recorded, or None if it has no run."""
        return next((run.directory for run in self.of_loop(loop)), None)

    def start_afresh(self) -> None:
        """Keep what has happened so far from deciding about results of unknown origin."""
        self.known.placement.start_afresh()
        self.known.untrained = {}

    def forget(self) -> None:
        """In a forked child, leave the parent its runs."""
        self.lock = threading.RLock()
        self.known = KnownRuns(self._setup, self.known.placement)
        self.by_loop = {}
        self._late_uploads = LateUploads()

    # Opening runs.

    def get(self, choice: Choice) -> TrackedRun:
        """Return the chosen run, which may be closed. A copied run becomes one of its own."""
        output_dir = self._clients.output_dir(choice.directory)
        folder = choice.folder
        if choice.folder and choice.folder.is_copy_in(Path(choice.directory)):
            folder = None
            with log_errors("make a copied run a new one"):
                folder = output_dir.branch(choice.folder)
                self.known.placement.moved(choice.folder, folder)
        folder = folder or output_dir.new_run()
        if str(folder.path) not in self.known.by_folder:
            options = self._clients.options(choice.directory)
            results = Results(folder, self._accounted_for)
            self.known.by_folder[str(folder.path)] = TrackedRun(folder, choice.directory, options, results)
        return self.known.by_folder[str(folder.path)]

    def prepare(self, directory: str, resume: bool, role: Role) -> TrackedRun:
        """Open the run of `init_clearml`."""
        self.expect_work()
        choice, start = routing.for_init_clearml(self.known, directory, resume, role)
        run = self.get(choice)
        self._describe(run, self._setup.config_of(directory))
        self._open(run, start, RunState.PREPARED)
        if start.role == "training" or choice.folder is None:
            run.record_description(start.iteration)
        return run

    def begin_training(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        """Open the run of a training from this iteration. A plain loop may just go on in a new storage."""
        run = routing.for_next_piece(self.known, directory, loop, start)
        if run:
            self.known.just_trained.remove(run)
            if run.state is RunState.CLOSED or run.segment.role != "training":
                self._open(run, Start(iteration=start), RunState.TRAINING_IN_PIECES)
            run.state = RunState.TRAINING_IN_PIECES
        else:
            run = self._open_for_training(directory, loop, start)
        self.by_loop.setdefault(loop, {})[directory] = run
        dispatcher.emit(RunUsed(run, start))
        return run

    def begin_results(self, of: Provenance, directory: str, iteration: int, cfg: Config | None) -> TrackedRun:
        """Open the run that takes results outside training: that of the weights, or else a new one."""
        choice = routing.for_results(self.known, of, directory)
        run = self.get(choice)
        if choice.is_shared:
            self.known.untrained.pop((directory, of.family), None)
            self.known.untrained[directory, of.family] = run
            run.iteration = max(iteration, run.iteration or 0)
        if run.state is RunState.CLOSED:
            is_empty = not run.folder.segments()
            self._describe(run, self._setup.config_of(directory) if cfg is None else cfg)
            self.reopen(run, iteration, RunState.EVALUATING)
            if is_empty:
                run.record_description(iteration)
            if is_empty and of.family == directory:
                with suppress(OSError):
                    run.folder.note_untracked_training()
        elif run.state is RunState.ADDING:
            run.state = RunState.EVALUATING
        dispatcher.emit(RunUsed(run, iteration))
        return run

    def reopen(self, run: TrackedRun, iteration: int, state: RunState) -> None:
        """Open a closed run for results, or for what the script adds to it. Its status stays."""
        failure = None if run.has_trained else run.outcome
        self._open(run, Start(role="evaluation", iteration=iteration), state)
        run.outcome = failure

    def admit(self, client: Client, run: TrackedRun) -> None:
        """Give an open run the options and the trackers of a client that has come since it was opened."""
        if not run.is_training:
            run.options = self._clients.options(run.directory)
        if client.trackers.keys() - run.trackers.keys() and run.state is not RunState.WAITING:
            self._open(run, Start(role=run.segment.role, iteration=run.iteration or 0), None)

    def offer_checkpoints(self, run: TrackedRun, at_last: bool = False) -> None:
        """Record the checkpoints that wait in a closed run. With `at_last`, they wait for no more results."""
        if not (run.checkpoints and run.state is RunState.CLOSED and run.folder.path.exists()):
            return
        records = run.due_checkpoints(keep_final=not at_last)
        if records:
            self._open(run, Start(role="evaluation", iteration=records[0].iteration), RunState.EVALUATING)
            run.record(*records)
            self._finish(run)

    # Why work ends.

    def expect_work(self) -> None:
        """Forget why earlier work ended, since the script has dealt with that and goes on."""
        self._cause = self._deadline = None

    def conclude(self, outcome: Outcome, deadline: float | None) -> None:
        """Say, from any thread, why the present work ends. The first cause stands."""
        self._cause = self._cause or outcome
        self._deadline = deadline

    def outcome_for(self, error: BaseException | None) -> Outcome | None:
        """Return how work ends that is left with this error. None stands for success."""
        return self._cause or self.causes.outcome_of(error)

    @property
    def is_failing(self) -> bool:
        """Whether the present work is ending badly. No tensor may be read then: the device may be broken."""
        return self._cause is not None or dispatcher.loops.is_unwinding

    def interrupt_if_aborted(self) -> None:
        """Raise `KeyboardInterrupt` after an Abort that no guard answers."""
        outcome = self._abort
        if outcome and not self.is_failing:
            self._abort = None
            logger.warning("%s: interrupting training.", outcome.reason)
            raise outcome.exception(interrupt=True)

    # Ending runs.

    def end_training(self, run: TrackedRun, error: BaseException | None) -> None:
        run.outcome = run.outcome or self.outcome_for(error)
        if run.outcome is None:
            self.known.just_trained.append(run)
        if run.state is RunState.TRAINING_IN_PIECES and run.outcome is None:
            run.state = RunState.WAITING
        else:
            self._finish(run)

    def end_results(self, run: TrackedRun, error: BaseException | None = None) -> None:
        """Close a run that was opened for results. One that has trained keeps its training's status."""
        if run.state is not RunState.CLOSED and run.segment.role == "evaluation" and error is not None:
            run.outcome = run.outcome or self.outcome_for(error)
        ends_with_a_loop = any(run in runs.values() for runs in self.by_loop.values())
        if run.state is RunState.EVALUATING and not ends_with_a_loop:
            self._finish(run)

    def end_adding(self) -> None:
        for run in [run for run in self.known.open if run.state is RunState.ADDING]:
            self._close(run)

    def close_idle(self, outcome: Outcome | None) -> None:
        """Close the runs into which nothing is going just now."""
        self.end_adding()  # No later error is such a run's.
        for run in [run for run in self.known.open if run.is_idle]:
            run.outcome = run.outcome or outcome
            self._close(run)

    def end_all(self, outcome: Outcome | None) -> None:
        """Close the idle runs, and record what still waits in closed ones, as a block or the process ends."""
        self.close_idle(outcome)
        while self._cause and self._cause.in_training and self.known.just_trained:
            run = self.known.just_trained.pop()  # Another rank has failed at the very end of this training.
            self._open(run, Start(iteration=run.iteration or 0), RunState.TRAINING)
            run.outcome = self._cause
            self._close(run)
        self._offer_remaining_checkpoints()
        self.close_idle(None)

    def finish_late_uploads(self) -> None:
        """Wait for the uploads that go on in the background, unless the process has a deadline."""
        if self._deadline is None:
            self._late_uploads.finish()

    def _open_for_training(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        self._offer_remaining_checkpoints()
        choice = routing.for_training(self.known, directory, start, loop.model)
        run = self.known.trained[directory] = self.get(choice)
        self.known.untrained = {}
        rewind, revived = routing.rewind_for(run.folder, choice.save, start)
        is_first = not run.has_trained
        cfg = self._setup.config_of(directory, loop)
        self._describe(run, cfg)
        limit = loop.max_iteration or configs.max_iteration(cfg)
        self._open(run, Start(iteration=start, max_iteration=limit, rewind=rewind), RunState.TRAINING)
        self.trained_with_cfg = run
        self.known.just_trained = []
        run.start_training(start, revived)
        if start == 0 or is_first:
            with log_errors("describe the job"):
                model = self._setup.model_of(loop)
                run.description.record_sizes(run.segment, start, model, self._setup.loader_of(loop))
        return run

    def _offer_remaining_checkpoints(self) -> None:
        self.end_adding()
        for run in list(self.known.trained.values()):
            self.offer_checkpoints(run, at_last=True)

    def _describe(self, run: TrackedRun, cfg: Config | None) -> None:
        run.describe(cfg, self._clients.wrapper, self._setup.ranks.hosts)

    def _open(self, run: TrackedRun, start: Start, state: RunState | None) -> None:
        """Begin a segment. With no `state`, it only carries the open one on, for another tracker."""
        for other in [other for other in self.known.open if other is not run and other.is_idle]:
            self._close(other)
        if run.state is RunState.CLOSED:
            console = self.console
            self.console = Console()
        else:
            self._await_reports(run)
            console = run.hand_over(ends=state is not None)
        run.trackers |= self._clients.trackers(run.directory)
        if self._clients.of(run.directory):
            run.options = self._clients.options(run.directory)
        run.open(start, console, self._setup.adoption, lambda reason: self._hear_abort(run, reason))
        if state:
            run.state = state
            run.outcome = None
        dispatcher.emit(RunOpened())

    def _finish(self, run: TrackedRun) -> None:
        if self._clients.keep_runs_open:
            run.state = RunState.WAITING
        else:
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
            keep_final = self._clients.block is not None and run.outcome is None
            run.record(*run.due_checkpoints(keep_final=keep_final))
        dispatcher.emit(RunClosing(run, seconds))
        try:
            segment = run.close(max(0, seconds - (time.monotonic() - began)), hurry=deadline is not None)
            self._abort = None
            self.is_waiting = True
            segment.await_delivery()
            is_stopped = self._cause is not None and self._cause.stops_process
            if run.options.drain_seconds is None and not is_stopped:
                run.is_behind = not self._late_uploads.wait_or_defer(segment, may_wait=deadline is None)
            else:
                run.is_behind = not segment.end_delivery()
        finally:
            self.is_waiting = False
            dispatcher.emit(RunClosed())

    def _hear_abort(self, run: TrackedRun, reason: str) -> None:
        if run.state is not RunState.CLOSED:
            outcome = Outcome("stopped", reason, 130)
            run.outcome = run.outcome or outcome
            dispatcher.emit(AbortHeard())
            if dispatcher.is_heard(AbortRequested):
                dispatcher.emit(AbortRequested(outcome))
            else:
                self._abort = outcome
