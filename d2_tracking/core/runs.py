"""`Runs`: the one place that opens runs, closes them and decides their status."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from ..capture.log import LogBuffer
from ..delivery.faults import log_errors
from ..journal.folder import Save
from ..journal.records import Role, Start
from ..ranks.outcome import Causes, Outcome
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..util import logger
from . import routing
from .clients import Client, Setup
from .closing_lines import ClosingLines
from .datasets import record_training_sets
from .dispatcher import dispatcher
from .events import AbortHeard, AbortRequested, RunClosed, RunClosing, RunOpened, RunUsed
from .naming import AccountedFor, Results
from .placement import Provenance
from .routing import Choice, KnownRuns
from .segment_writer import LateUploads
from .tracked_run import RunState, TrackedRun


class Runs:
    """Opens the run that `routing` chooses, moves it between its states, and closes it with its status.

    A run is open only while something is recorded in it, and closing it waits for delivery. So a script may
    move or delete a directory once `train()` or an evaluation has returned. Whoever opens or ends a run
    must hold `lock`.
    """

    def __init__(self, setup: Setup) -> None:
        self.lock = threading.RLock()
        self.known = KnownRuns(setup)
        self.by_loop: dict[Loop, dict[str, TrackedRun]] = {}  # The runs that end with a loop, by directory.
        self.trained_with_cfg: TrackedRun | None = None  # The last to be trained since `Setup.cfg` was set.
        self.causes = Causes()
        self.closing_lines = ClosingLines()
        self.log_buffer = LogBuffer()  # Keeps the log for the next run while none is open.
        self.is_waiting = False  # Whether a run has ended, and its delivery is awaited.
        self._setup = setup
        self._clients = setup.clients
        self._accounted_for: AccountedFor = {}
        self._late_uploads = LateUploads()
        self._cause: Outcome | None = None  # Why the monitor is ending the work, or has ended the last.
        self._deadline: float | None = None  # The monotonic time by which the monitor wants delivery to end.
        self._abort: Outcome | None = None  # An Abort from a tracker that has yet to interrupt training.

    def of_loop(self, loop: Loop | None) -> list[TrackedRun]:
        """Return the runs in which a loop is training: one for each directory of its writers."""
        if loop is None:
            return []
        return [run for run in self.by_loop.get(loop, {}).values() if run.is_training]

    def directory_of(self, loop: Loop | None) -> str | None:
        """Return where a loop is being recorded, or None if it has no run."""
        return next((run.directory for run in self.of_loop(loop)), None)

    def start_afresh(self) -> None:
        """Forget the latest loads and evaluations, so that they attract no results of unknown origin."""
        self.known.placement.start_afresh()
        self.known.untrained = {}

    def forget(self) -> None:
        """Drop all runs without closing them. A forked child calls this, since they are its parent's."""
        self.lock = threading.RLock()
        self.known = KnownRuns(self._setup, self.known.placement)
        self.by_loop = {}
        self.closing_lines = ClosingLines()
        self._late_uploads = LateUploads()

    # Opening runs.

    def get(self, choice: Choice) -> TrackedRun:
        """Return the chosen run without opening it. A copy of a run is first made a run of its own."""
        output_dir = self._clients.output_dir(choice.directory)
        folder = choice.folder
        if choice.folder and choice.folder.is_copy_in(Path(choice.directory)):
            folder = None  # If branching fails, an empty run is begun.
            with log_errors("make a copied run a new one"):
                folder = output_dir.branch(choice.folder)
                self.known.placement.note_moved(choice.folder, folder)
        folder = folder or output_dir.new_run()
        key = str(folder.path)
        if key not in self.known.by_folder:
            options = self._clients.options(choice.directory)
            results = Results(folder, self._accounted_for)
            self.known.by_folder[key] = TrackedRun(folder, choice.directory, options, results)
        return self.known.by_folder[key]

    def prepare(self, directory: str, resume: bool, role: Role) -> TrackedRun:
        """Open the run of `init_clearml`, before any trainer exists. `role` is for a resumed run."""
        self.expect_work()
        choice, start = routing.for_init_clearml(self.known, directory, resume, role)
        run = self.get(choice)
        self._describe(run, self._setup.config_of(directory))
        self._open(run, start, RunState.PREPARED)
        if start.role == "training" or choice.folder is None:
            run.record_config(start.iteration)
            run.record_origin()
        return run

    def begin_training(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        """Open the run of a training that begins at iteration `start`, and tie it to the loop.

        A plain loop that has only opened a new storage, as for the next epoch, keeps its run.
        """
        run = routing.for_next_piece(self.known, directory, loop, start)
        if run:
            self.known.just_trained.remove(run)
            if run.state is RunState.CLOSED or run.segment.role != "training":
                self._open(run, Start(iteration=start), RunState.TRAINING_IN_PIECES)
            run.state = RunState.TRAINING_IN_PIECES
        elif loop.has_no_step_left:
            run = self._open_for_final_evaluation(directory, loop, start)
        else:
            run = self._open_for_training(directory, loop, start)
        self.by_loop.setdefault(loop, {})[directory] = run
        dispatcher.emit(RunUsed(run, start))
        return run

    def record_setup(self, run: TrackedRun, loop: Loop) -> None:
        """Record the config and the data with which a loop trains."""
        start = run.iteration or 0
        run.record_config(start)
        with log_errors("describe the training set"):
            record_training_sets(run, start, self._setup.loader_of(loop))

    def begin_results(
        self, provenance: Provenance, directory: str, iteration: int, cfg: Config | None
    ) -> TrackedRun:
        """Open the run for results outside training: the run of the evaluated weights, or else a new one."""
        choice = routing.for_results(self.known, provenance, directory)
        run = self.get(choice)
        if choice.is_shared:
            self.known.untrained.pop((directory, provenance.family), None)  # The latest must come last.
            self.known.untrained[directory, provenance.family] = run
            run.iteration = max(iteration, run.iteration or 0)
        if run.state is RunState.CLOSED:
            is_new = not run.folder.segments()
            if cfg is None:
                cfg = self._setup.config_of(directory)
            self._describe(run, cfg)
            self.reopen(run, iteration, RunState.EVALUATING)
            if is_new:
                run.record_config(iteration)
                run.record_origin()
            if provenance.save:
                with log_errors("record a checkpoint"):
                    run.complete_final_checkpoint(provenance.save, finishes_training=False)
            if is_new and provenance.family == directory:
                with suppress(OSError):
                    run.folder.note_untracked_training()
        elif run.state is RunState.ADDING:
            run.state = RunState.EVALUATING
        dispatcher.emit(RunUsed(run, iteration))
        return run

    def reopen(self, run: TrackedRun, iteration: int, state: RunState) -> None:
        """Open a closed run for results or for puts, without changing its status."""
        # A run without a training has the status of its last segment. So the new one must repeat a failure.
        failure = None if run.has_trained else run.outcome
        self._open(run, Start(role="evaluation", iteration=iteration), state)
        run.outcome = failure

    def admit(self, client: Client, run: TrackedRun) -> None:
        """Give an open run the options and the trackers of a client that has come since it was opened."""
        if not run.is_training:
            run.options = self._clients.options(run.directory)
        new_trackers = client.trackers.keys() - run.trackers.keys()
        if new_trackers and run.state is not RunState.WAITING:
            self._open(run, Start(role=run.segment.role, iteration=run.iteration or 0), None)

    def offer_checkpoints(self, run: TrackedRun, keep_final: bool = True) -> None:
        """Reopen a closed run to record the checkpoints that wait in it, so that they are uploaded.

        With `keep_final`, the final checkpoint goes on waiting until it has been evaluated.
        """
        if not (run.checkpoints and run.state is RunState.CLOSED and run.folder.path.exists()):
            return
        records = run.due_checkpoints(keep_final=keep_final)
        if records:
            self._open(run, Start(role="evaluation", iteration=records[0].iteration), RunState.EVALUATING)
            run.record(*records)
            self._finish(run)

    # Why work ends.

    def expect_work(self) -> None:
        """Forget why earlier work ended, since the script has dealt with that and goes on."""
        self._cause = None
        self._deadline = None

    def conclude(self, outcome: Outcome, deadline: float | None) -> None:
        """Say why the present work ends, and by which monotonic time delivery must.

        The first outcome stands. Any thread may call this.
        """
        self._cause = self._cause or outcome
        self._deadline = deadline

    def outcome_for(self, error: BaseException | None) -> Outcome | None:
        """Return the outcome of work that is left with this error. None stands for success.

        An outcome that was given to `conclude` comes first, since the error may be only its effect.
        """
        return self._cause or self.causes.outcome_of(error)

    @property
    def is_failing(self) -> bool:
        """Whether the present work is ending badly. No tensor may be read then: the device may be broken."""
        return self._cause is not None or dispatcher.loops.is_unwinding

    def interrupt_if_aborted(self) -> None:
        """Raise `KeyboardInterrupt` if a user has aborted the run in a tracker, and no guard handles that."""
        outcome = self._abort
        if outcome and not self.is_failing:
            self._abort = None
            logger.warning("%s: interrupting training.", outcome.reason)
            raise outcome.exception(interrupt=True)

    # Ending runs.

    def end_training(self, run: TrackedRun, error: BaseException | None) -> None:
        """Give a run its training's outcome and close it, unless another storage may continue it."""
        run.outcome = run.outcome or self.outcome_for(error)
        self.closing_lines.add(run)
        if run.outcome is None:
            self.known.just_trained.append(run)
        if run.state is RunState.TRAINING_IN_PIECES and run.outcome is None:
            run.state = RunState.WAITING
        else:
            self._finish(run)

    def end_results(self, run: TrackedRun, error: BaseException | None = None) -> None:
        """Close a run that was opened for results, unless it ends with a loop.

        The error fails only this segment, so a run that has trained keeps its training's status.
        """
        if run.state is not RunState.CLOSED and run.segment.role == "evaluation" and error is not None:
            run.outcome = run.outcome or self.outcome_for(error)
        ends_with_a_loop = any(run in runs.values() for runs in self.by_loop.values())
        if run.state is RunState.EVALUATING and not ends_with_a_loop:
            self._finish(run)

    def end_adding(self) -> None:
        """Close the runs that are open only for puts."""
        for run in self.known.open:
            if run.state is RunState.ADDING:
                self._close(run)

    def close_idle(self, outcome: Outcome | None) -> None:
        """Close the runs that are neither training nor evaluating. Those without an outcome take this one."""
        self.end_adding()  # These had ended before, so a later error is not theirs.
        for run in self.known.open:
            if run.is_idle:
                run.outcome = run.outcome or outcome
                self._close(run)

    def end_all(self, outcome: Outcome | None) -> None:
        """Close the idle runs and record all waiting checkpoints, when a block or the process ends."""
        self.close_idle(outcome)
        # If another rank failed at the very end of a training, its run was closed as completed. Correct that.
        while self._cause and self._cause.in_training and self.known.just_trained:
            run = self.known.just_trained.pop()
            self._open(run, Start(iteration=run.iteration or 0), RunState.TRAINING)
            run.outcome = self._cause
            self._close(run)
        self._offer_remaining_checkpoints()
        self.close_idle(None)
        self.closing_lines.log()

    def finish_late_uploads(self) -> None:
        """Wait for the uploads that go on in the background, unless the process has a deadline."""
        if self._deadline is None:
            self._late_uploads.finish()

    def _open_for_training(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        """Open the run of a new or resumed training, and record its config, code and sizes.

        A run's config is that of the steps that were trained, so a resumed trainer's waits for its first.
        """
        run, save = self._choose_for_training(directory, loop, start)
        rewind, revived = routing.rewind_for(run.folder, save, start)
        is_first_training = start == 0 or not run.has_trained
        max_iteration = loop.max_iteration or configs.max_iteration(self._setup.config_of(directory, loop))
        self._open(run, Start(iteration=start, max_iteration=max_iteration, rewind=rewind), RunState.TRAINING)
        run.start_training(start, revived)
        if loop.is_before_first_step and not is_first_training:
            run.is_config_due = True
        else:
            self.record_setup(run, loop)
        run.record_origin()
        with log_errors("describe the job"):
            model = self._setup.model_of(loop)
            run.record_weights_url(self.known.placement.url_of(model))
            if is_first_training:
                run.record_size(model)
        return run

    def _open_for_final_evaluation(self, directory: str, loop: Loop, start: int) -> TrackedRun:
        """Open the run of a trainer that resumes with no step left. That changes nothing but for its results.

        If the run was cut off after its last step, this job finishes it, and so decides its status.
        """
        run, save = self._choose_for_training(directory, loop, start)
        is_new = not run.folder.segments()
        finishes_training = routing.is_cut_off_at(run.folder, start)
        opening = Start(role="evaluation", iteration=start)
        if finishes_training:
            opening = Start(iteration=start, max_iteration=start)
        self._open(run, opening, RunState.TRAINING)
        run.start_training(start, [])
        if is_new:
            run.record_config(start)
            run.record_origin()
        if save:
            with log_errors("record a checkpoint"):
                run.complete_final_checkpoint(save, finishes_training)
        return run

    def _choose_for_training(self, directory: str, loop: Loop, start: int) -> tuple[TrackedRun, Save | None]:
        """Return a loop's run, described but not opened, and the save that it resumes if that is known."""
        self._offer_remaining_checkpoints()
        cfg = self._setup.config_of(directory, loop)
        choice = routing.for_training(self.known, directory, start, loop.model, cfg)
        run = self.get(choice)
        self.closing_lines.discard(run)
        self.closing_lines.log()
        self.known.trained[directory] = run
        self.known.untrained = {}
        self.known.just_trained = []
        self.trained_with_cfg = run
        self._describe(run, cfg)
        return run, choice.save

    def _offer_remaining_checkpoints(self) -> None:
        """Record the checkpoints that still wait for results, since no more are expected."""
        self.end_adding()
        for run in list(self.known.by_folder.values()):
            self.offer_checkpoints(run, keep_final=False)

    def _describe(self, run: TrackedRun, cfg: Config | None) -> None:
        run.describe(cfg, self._clients.wrapper, self._setup.ranks.hosts)

    def _open(self, run: TrackedRun, start: Start, state: RunState | None) -> None:
        """Begin a segment of the run, after closing any other run that is idle.

        With `state=None`, the run is open already and keeps its state and outcome. The new segment then
        only adds a tracker.
        """
        for other in self.known.open:
            if other is not run and other.is_idle:
                self._close(other)
        if run.state is RunState.CLOSED:
            log_buffer = self.log_buffer
            self.log_buffer = LogBuffer()
        else:
            self._await_reports(run)
            log_buffer = run.hand_over(ends=state is not None)
        run.trackers |= self._clients.trackers(run.directory)
        if self._clients.of(run.directory):
            run.options = self._clients.options(run.directory)
        run.open(start, log_buffer, self._setup.adoption, lambda reason: self._hear_abort(run, reason))
        if state:
            run.state = state
            run.outcome = None
        dispatcher.emit(RunOpened())

    def _finish(self, run: TrackedRun) -> None:
        """Close a run whose work has ended, unless `init_clearml` keeps it open."""
        if self._clients.keep_runs_open:
            run.state = RunState.WAITING
        else:
            self._close(run)

    def _await_reports(self, run: TrackedRun) -> None:
        """Wait for the run's evaluation reports, but only until the monitor sets a deadline."""
        with dispatcher.observer.evaluating():  # So the guards do not take this wait for a hang.
            run.segment.await_reports(lambda: self._deadline is not None)

    def _close(self, run: TrackedRun) -> None:
        """Wait for the run's reports, and then close it, also if that wait is interrupted."""
        deadline: float | None = time.monotonic()  # After Ctrl-C in the wait, delivery gets no time.
        try:
            self._await_reports(run)
            deadline = self._deadline
        finally:
            self._close_by(run, deadline)

    def _close_by(self, run: TrackedRun, deadline: float | None) -> None:
        """Record the run's last checkpoints and its end, and wait for delivery, at most until `deadline`."""
        began = time.monotonic()
        seconds = run.delivery_seconds
        if deadline is not None:
            seconds = min(max(0, deadline - began), seconds)
        with log_errors("record the checkpoints"):
            # Inside `track`, the script may yet evaluate the final checkpoint.
            keep_final = self._clients.block is not None and run.outcome is None
            run.record(*run.due_checkpoints(keep_final=keep_final))
        dispatcher.emit(RunClosing(run, seconds))
        try:
            seconds_left = max(0, seconds - (time.monotonic() - began))
            segment = run.close(seconds_left, hurry=deadline is not None)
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
        """Mark a run as stopped, since a user has aborted it in a tracker, and have its training stopped.

        The thread that supervises the uploaders calls this, without `lock`.
        """
        if run.state is RunState.CLOSED:
            return
        outcome = Outcome("stopped", reason, 130)
        run.outcome = run.outcome or outcome
        dispatcher.emit(AbortHeard())
        if dispatcher.is_heard(AbortRequested):
            dispatcher.emit(AbortRequested(outcome))
        else:
            self._abort = outcome
