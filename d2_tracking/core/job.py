"""`Job`: the process's one object through which everything is recorded."""

import atexit
import multiprocessing.util
import os
from collections.abc import Collection
from pathlib import Path

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from torch.utils.data import DataLoader

from ..capture.facts import ConfigSnapshot
from ..delivery.faults import log_errors
from ..journal.records import Role
from ..ranks.membership import Ranks
from ..ranks.outcome import Outcome
from ..upstream import trainers
from ..upstream.clearml_weights import allow_weights_of
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..upstream.frames import fatal_error, identity_of
from ..util import logger
from .adoption import Adoption
from .clients import Client, Clients, Setup, directory_of
from .dispatcher import Order, Subscriber, dispatcher, on
from .evaluations import Evaluations
from .events import Evaluation, LoopRecorded, RunClosed, RunOpened
from .feature import Training
from .findings import Finding
from .puts import PendingPuts, Put
from .runs import Runs
from .tracked_run import TrackedRun
from .trainings import CheckpointNotes, FollowLoggers, Trainings
from .trials import TrialChecks


class Job(Subscriber):
    """Routes trainings, evaluations and puts to runs, for writers, `track` and `init_clearml`.

    Those three are its *clients*: they say which trackers and options are wanted. A writer makes these calls:

        job.acquire(client)            # when it is made: these trackers are wanted,
        job.use(directory, cfg)        # in this output directory
        job.write(storage, directory)  # at each `write()`
        job.release(client)            # at `close()`

    Its parts are private, and none of them knows the job. `Trainings`, `Evaluations` and `PendingPuts` say
    when work needs a run, and `Runs` alone opens and ends one. Features never see the job: `follow` gives
    them a `Training`. Each process has one instance, `job`, but only the main rank's opens runs.
    """

    order = Order.RECORDING
    purpose = "record"

    def __init__(self) -> None:
        self._setup = setup = Setup()
        self._runs = runs = Runs(setup)
        self._puts = PendingPuts(setup, runs)
        self._evaluations = Evaluations(setup, runs, self._puts)
        self._trainings = Trainings(setup, runs, self._evaluations, self._puts)
        # These need upstream to be wrapped, and so are subscribed only while anyone may record.
        self._recorders = [
            self._trainings,
            self._evaluations,
            CheckpointNotes(setup, runs),
            TrialChecks(setup, runs.known.placement),
            FollowLoggers(),
        ]
        self._followed: Training | None = None
        self._old_error = identity_of(None)
        self._exit_pid: int | None = None
        self._has_unused_writer = False
        dispatcher.add(self)
        dispatcher.add(self._puts)

    # Who records, and where.

    @property
    def clients(self) -> Clients:
        return self._setup.clients

    @property
    def adoption(self) -> Adoption:
        return self._setup.adoption

    @property
    def ranks(self) -> Ranks:
        return self._setup.ranks

    @property
    def directory(self) -> str | None:
        """The output directory that the script has named last."""
        return self._setup.directory

    @property
    def config(self) -> Config | None:
        """The config that the script has set up for `directory`."""
        return self._setup.cfg

    @property
    def open_runs(self) -> list[TrackedRun]:
        return self._runs.known.open

    def records(self, directory: str | None = None) -> bool:
        """Return whether this process is the main rank, and tracking is not disabled for the directory."""
        return self._setup.records(directory)

    def directory_in_use(self) -> str:
        return self._setup.directory_in_use()

    def config_of(self, directory: str) -> Config | None:
        return self._setup.config_of(directory)

    def acquire(self, client: Client) -> None:
        """Add a client, or apply its changed settings. Raises ValueError if they clash with an open run's."""
        with self._runs.lock:
            affected = [run for run in self.open_runs if client.directory in (None, run.directory)]
            for run in affected:
                run.check_options(client.options)
            if client.directory is None and client not in self.clients:
                self._start_block()
            self.clients.add(client)
            if client.writer and not self.clients.block and self.records(client.directory):
                self._has_unused_writer = not self._runs.known.by_folder
                self._watch_exit()
            for run in affected:
                self._runs.admit(client, run)
            self._refresh()

    def release(self, client: Client, error: BaseException | None = None) -> None:
        """Remove a client, and end the runs that it has kept open.

        Args:
            error: the exception with which a `track` block is left, or a ClearML task is closed.
        """
        with self._runs.lock:
            try:
                if client.directory is None:
                    self._end_block(error)
                elif client.keeps_run_open or not self.clients.keep_runs_open:
                    if client.directory == self.directory and not (client.is_spent or self.clients.block):
                        self._puts.flush()
                    self._runs.close_idle(self.outcome_of(error))
                    if not self.clients.block:
                        self._runs.closing_lines.log()
            finally:
                self.clients.remove(client)
                self._refresh()

    def use(self, directory: str, cfg: Config | None = None) -> None:
        """Make this the output directory of the work that follows. Raises ValueError for a remote one."""
        with self._runs.lock:
            self.clients.output_dir(directory)
            allow_weights_of(cfg)
            if cfg is not None and not self.ranks.is_main:
                with log_errors("read the config"):
                    ConfigSnapshot(cfg)  # Teaches the redactor secrets that this rank's errors may quote.
            if cfg is not None or directory != self.directory or not self.clients.block:
                self._setup.cfg = cfg
                self._runs.trained_with_cfg = None
            self._setup.directory = directory
            self._runs.known.just_trained = []
            if not self.clients.keep_runs_open:
                self._runs.close_idle(None)
            self._puts.expect_next_run()

    def prepare(self, directory: str, resume: bool, role: Role) -> TrackedRun:
        """Open a run before any trainer exists, for `init_clearml`. Writers that are made later join it.

        Args:
            resume: continue the directory's run, if it has one.
            role: what the new segment of a continued run is for.
        """
        with self._runs.lock:
            return self._runs.prepare(directory, resume, role)

    def forget_log(self) -> None:
        """Drop what has been logged since the last run, so that the next run's log starts here."""
        self._runs.log_buffer.take()

    # Trainings.

    def note_loader(self, loader: DataLoader) -> None:
        """Remember the latest training loader, from which the next run reads facts about its data."""
        self._setup.latest["loader"] = loader

    def announce_loop(self, directory: str) -> None:
        """Take note that a plain loop has made its writers, and is about to train in this directory."""
        self.use(directory)
        self._trainings.is_announced = True

    def begin_training(self, loop: Loop, directory: str) -> None:
        """Open the run of a loop in this directory, unless it has one."""
        self._trainings.begin(loop, directory)

    def join(self, client: Client, loop: Loop) -> None:
        """Begin the run of a writer whose trainer has started."""
        self._trainings.join(client, loop)

    def directory_of(self, loop: Loop | None) -> str | None:
        """Return where a loop is being recorded, or None if it has no run."""
        return self._runs.directory_of(loop)

    def write(self, storage: EventStorage, directory: str, window: int | None = None) -> None:
        """Record what is new in a storage. From now on, losses are smoothed over `window` iterations."""
        if window is not None:
            self._trainings.reader(storage, directory).scalars.window = window
        self._trainings.write(storage, directory)

    def interrupt_if_aborted(self) -> None:
        """Raise if a user has aborted a run in a tracker, and no guard is there to stop the job."""
        self._runs.interrupt_if_aborted()

    # Evaluations and puts.

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation that is under way, if it is going to be recorded."""
        return self._evaluations.current

    def start_evaluation(self, evaluation: Evaluation) -> None:
        """Begin to follow an evaluation, before its inference. Does nothing unless this process records."""
        directory = evaluation.directory or directory_of(evaluation.cfg) or self.directory_in_use()
        with self._runs.lock:
            if self.records(directory):
                loop, run = self._trainings.under_way(evaluation.directory)
                self._evaluations.start(evaluation, directory, loop, run)

    def finish_evaluation(self, evaluation: Evaluation) -> None:
        """Record an evaluation without a `call`, now or once its results are in the storage."""
        self._evaluations.finish(evaluation)

    def folder_for_copies(self) -> Path | None:
        """Return the folder in which `put_file` keeps its copy. If nothing is tracked, warn and give None."""
        with self._runs.lock:
            return self._puts.folder_for_copies(is_evaluating=self.evaluation is not None)

    def put(self, put: Put) -> None:
        """Record a `put_*` call in the open run, or else in the last run, or else in the next."""
        with self._runs.lock:
            self._puts.add(put, is_evaluating=self.evaluation is not None)
            if self._puts.is_waiting:
                self._watch_exit()

    # Features.

    def follow(self, loop: Loop) -> Training:
        """Return the loop's `Training`. This ends the features of any other loop."""
        earlier = self._followed
        if earlier and earlier.loop is loop:
            return earlier
        training = self._followed = Training(loop, self._setup, self._runs, self._evaluations)
        dispatcher.add(training)
        loop.during.callback(self.unfollow, training)
        if earlier:
            earlier.close()
        self._runs.causes.forget()
        return training

    def follow_trainer(self, trainer: TrainerBase) -> Training | None:
        """Return a trainer's `Training`, or None if the trainer has not entered its storage yet."""
        if getattr(trainer, "storage", None) not in trainers.entered():
            return None
        dispatcher.loops.watch(True)  # With only a hook of ours in use, nothing has subscribed to loops yet.
        loop = dispatcher.loops.follow(trainer)
        return self.follow(loop) if loop else None

    def unfollow(self, training: Training) -> None:
        """End a training's features."""
        if self._followed is training:
            self._followed = None
        training.close()

    def report(self, finding: Finding) -> None:
        """Record a finding in every open run, from any thread."""
        for run in self.open_runs:
            finding.record(run)

    # Ending work, and what the monitor needs for that.

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def is_failing(self) -> bool:
        return self._runs.is_failing

    @property
    def is_waiting(self) -> bool:
        """Whether a run has ended, and its delivery is awaited."""
        return self._runs.is_waiting

    @property
    def is_busy(self) -> bool:
        """Whether this thread is in the middle of recording, so that a signal handler must not raise."""
        return self._runs.lock._is_owned() and not self.is_waiting  # type: ignore[attr-defined]

    def outcome_of(self, error: BaseException | None, rank: int = 0) -> Outcome | None:
        """Return the status and reason for a run that ends with this exception. None means completed."""
        return self._runs.causes.outcome_of(error, rank)

    def conclude(self, outcome: Outcome, deadline: float | None) -> None:
        """Set the outcome with which the open runs will end. This takes no lock, so any thread may call it.

        Args:
            deadline: the `time.monotonic()` at which the wait for delivery must be over.
        """
        self._runs.conclude(outcome, deadline)

    def end_all(self, error: BaseException | None, but_for: Collection[str | None] = ()) -> None:
        """End the open runs, because the block or process ends. Trainings in `but_for` directories go on."""
        with self._runs.lock, log_errors("end the run"):
            self._trainings.end_all(error, but_for)
            outcome = self._runs.outcome_for(error)
            if self.directory not in but_for:
                self._puts.flush(has_failed=outcome is not None)
            self._runs.end_all(outcome)

    def end_for_good(self, outcome: Outcome) -> None:
        """Record what a stuck training has left, and end every run. The caller then ends the process."""
        # The lock is never released: the main thread may wake when other ranks go, and would reopen the run.
        self._runs.lock.acquire()
        loop = dispatcher.loops.training
        if loop:
            with log_errors("record"):
                self._trainings.begin_before_failing(loop)
            for run in self._runs.of_loop(loop):
                self._trainings.write(loop.storage, run.directory)
        self.end_all(outcome.exception())

    def after_fork(self) -> None:
        """Forget the parent's runs in a forked child. A child forked in a training records nothing."""
        self._setup.is_worker |= bool(trainers.entered())
        self._runs.forget()
        self._trainings.forget()
        self._puts.forget()
        for client in self.clients:
            if client.directory:
                self.clients.remove(client)

    @on(RunOpened, may_raise=True)
    def _run_opened(self, event: RunOpened) -> None:
        self._refresh()
        self._watch_exit()

    @on(RunClosed, may_raise=True)
    def _run_closed(self, event: RunClosed) -> None:
        self._refresh()

    @on(LoopRecorded, may_raise=True)
    def _loop_recorded(self, event: LoopRecorded) -> None:
        """Release the writers that were closed while their storage was still open."""
        for client in self.clients:
            if client.is_closed and not any(run.is_training for run in self.open_runs):
                self.release(client)
        self._refresh()

    def _refresh(self) -> None:
        """Subscribe the recorders while any client may record, and collect the log while no run is open."""
        is_open = bool(self.open_runs)
        is_needed = is_open or any(not self.clients.options(each.directory).disabled for each in self.clients)
        for recorder in self._recorders:
            if is_needed:
                dispatcher.add(recorder)
            else:
                dispatcher.remove(recorder)
        if is_needed and not is_open and self.ranks.is_main:
            self._runs.log_buffer.attach()
        else:
            self._runs.log_buffer.detach()
            self.forget_log()

    def _start_block(self) -> None:
        """Reset the job for a new `track` block. A directory that a writer or `init_clearml` named stays."""
        self._runs.start_afresh()
        self._runs.known.just_trained = []
        self._puts.forget_last_run()
        self._trainings.is_announced = False
        self._has_unused_writer = False
        if not self.clients.waiting_writers() and not self.open_runs:
            self._setup.directory = self._setup.cfg = None
            self._runs.expect_work()

    def _end_block(self, error: BaseException | None) -> None:
        """End a `track` block's runs. A training that has a writer of its own goes on."""
        self.end_all(error, {writer.directory for writer in self.clients.waiting_writers()})
        self._setup.cfg = None
        self._runs.start_afresh()
        self._puts.forget_last_run()

    def _watch_exit(self) -> None:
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
        error = fatal_error()
        if identity_of(error) == self._old_error:  # It is older than the run.
            error = None
        self.end_all(error)
        self._runs.finish_late_uploads()
        is_unused = self._has_unused_writer and not self._runs.known.by_folder
        if is_unused and self.ranks.is_main and self._exit_pid == os.getpid():
            self._has_unused_writer = False
            logger.warning(
                "d2-tracking: nothing was recorded: no writer of ours was given anything to write. "
                "Evaluations outside training need d2_tracking.track."
            )


job = Job()
os.register_at_fork(after_in_child=job.after_fork)
