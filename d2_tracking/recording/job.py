"""`Job`: the one place that opens runs, places results and decides statuses."""

import atexit
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from detectron2.utils import comm

from ..compat import configs, storages
from ..compat.configs import Config
from ..compat.models import Model
from ..delivery.boundary import contain
from ..journal.folder import RunFolder
from ..journal.records import Role, Start
from ..observe.errors import error_in_flight, fatal_error
from ..observe.events import CheckpointLoaded
from ..observe.loop import Loop
from ..plumbing.messages import logger
from .adoption import Adoption
from .clients import Client, Clients, normal_form
from .console import Console
from .evaluations import Evaluations
from .notices import AbortRequested, RunClosing, RunUsed
from .outcome import Outcome
from .place import Place
from .placement import Placement, Provenance
from .resuming import rewind_for
from .subscribers import Subscribers
from .tracked_run import RunState, TrackedRun
from .trainings import Trainings
from .weights import Weights

_IDLE = (RunState.PREPARED, RunState.WAITING)


class Job:
    """The process's one piece of global state.

    A run is open only while something goes into it, and closing it waits for delivery. So a script may
    do as it likes with a directory once `train()` or an evaluation has returned.
    """

    def __init__(self) -> None:
        self.subscribers = Subscribers()
        self.observer = self.subscribers.observer
        self.clients = Clients()
        self.adoption = Adoption()
        self.placement = Placement()
        self.trainings, self.evaluations = Trainings(self), Evaluations(self)
        self.rank_contexts: list[Callable[[], AbstractContextManager[Any]]] = []  # Spawned ranks enter these.
        self.directory: str | None = None  # The output directory that the script has named last,
        self.cfg: Config | None = None  # and its config.
        self.is_announced = False  # Whether a writer has been made since the last training.
        self.is_waiting = False  # Whether a run has ended, and its delivery is awaited.
        self.lock = threading.RLock()
        self.open_runs: list[TrackedRun] = []
        self._runs: dict[str, TrackedRun] = {}  # By id.
        self._trained: dict[str, TrackedRun] = {}  # The latest in each directory.
        self._just_trained: list[TrackedRun] = []  # Until the script turns to something else.
        self._untrained: dict[tuple[str, str], TrackedRun] = {}  # By directory and `Provenance.family`.
        self._console = Console()  # Keeps the log for the next run while none is open.
        self._cause: Outcome | None = None
        self._deadline: float | None = None
        self._abort: Outcome | None = None
        self._old_error: BaseException | None = None
        self._rank: int | None = None
        self._exit_pid: int | None = None
        self._is_worker = False

    # Who records, and where.

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, also before the process group is made and after it is destroyed."""
        if comm.get_world_size() > 1:
            self._rank = comm.get_rank()
        if self._rank is not None:
            return self._rank == 0
        return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) in ("0", "-1", "")

    def records(self, directory: str | None) -> bool:
        return not self._is_worker and self.is_main and not self.clients.options(directory).disabled

    def place(self, directory: str) -> Place:
        return Place(directory, self.clients.options(directory).journal_dir)

    def acquire(self, client: Client) -> None:
        """Add a client, or take note of its changes. Raises ValueError for options that cannot hold."""
        with self.lock:
            affected = [run for run in self.open_runs if client.directory in (None, run.directory)]
            for run in affected:
                _check_options(client, run)
            if client.directory is None and client not in self.clients:
                self._start_afresh()
            self.clients.add(client)
            for run in affected:
                if run.state is RunState.PREPARED:
                    run.options = self.clients.options(run.directory)
                if client.trackers.keys() - run.trackers.keys() and run.state is not RunState.WAITING:
                    self._open(
                        run, run.state, Start(role=run.segment.role, iteration=run.iteration or 0), False
                    )
            self._refresh()

    def release(self, client: Client, error: BaseException | None = None) -> None:
        """Remove a client. `error` is the one with which its block or task is left."""
        with self.lock:
            try:
                if client.writer is None:
                    self.end_all(error, {writer.directory for writer in self.clients.waiting_writers()})
                elif not any(other.keeps_run_open for other in self.clients):
                    self._close_idle(None, client.directory)
            finally:
                self.clients.remove(client)
                if client.directory is None:
                    self.cfg, self._untrained = None, {}
                self._refresh()

    def use(self, directory: str, cfg: Config | None = None, by_writer: bool = False) -> None:
        """Take note that the script turns to an output directory. Raises ValueError for a remote one."""
        with self.lock:
            self.place(directory)
            if cfg is not None or directory != self.directory or not self.clients.block:
                self.cfg = cfg
            self.directory, self._just_trained = directory, []
            self.is_announced |= by_writer
            if not any(client.keeps_run_open for client in self.clients):
                self._close_idle(None)

    def forget_log(self) -> None:
        self._console.take()

    def directory_in_use(self) -> str:
        return self.directory or normal_form("output")

    def expected_directories(self, unannounced: bool = True) -> list[str]:
        """Return where a training that starts now would be recorded."""
        found = [str(client.directory) for client in self.clients.waiting_writers()]
        if self.clients.block and not found and (unannounced or self.is_announced):
            found.append(self.directory_in_use())
        return [directory for directory in dict.fromkeys(found) if self.records(directory)]

    def config_of(self, directory: str, loop: Loop | None = None) -> Config | None:
        given = (client.cfg for client in reversed(self.clients.of(directory)))
        found = [loop and configs.of(loop.trainer), self.cfg if directory == self.directory else None, *given]
        return next((cfg for cfg in found if cfg is not None), None)

    def retire_writers(self, directories: Collection[str]) -> None:
        """Take note that a storage has been left, after it was recorded into these directories."""
        for client in self.clients.waiting_writers():
            client.is_spent = client.directory in directories
        for client in [client for client in self.clients if client.is_closed]:
            if not any(run.is_training and run.directory == client.directory for run in self.open_runs):
                self.release(client)
        self._refresh()

    # Which run.

    def note_load(self, event: CheckpointLoaded) -> None:
        with self.lock:
            self._just_trained = []
            self.placement.loaded(event, self._places(self.directory_in_use()))

    def provenance(self, model: Model | None, cfg: Config | None, directory: str) -> Provenance:
        return self.placement.of(model, self.cfg if cfg is None else cfg, self._places(directory))

    def latest_in(self, directory: str) -> Provenance:
        """Return the likeliest owner of results that come with no model."""
        found = self.provenance(None, None, directory)
        if found.run_exists and found.directory == directory:
            return found
        return Provenance("", None, directory, self.place(directory).latest_run())

    def run_of(self, provenance: Provenance) -> TrackedRun:
        assert provenance.folder and provenance.directory
        return self._run(provenance.folder, provenance.directory)

    def prepare(self, directory: str, resume: bool, role: Role) -> TrackedRun:
        """Open the run before any trainer exists. `role` applies to a resumed one."""
        with self.lock:
            place = self.place(directory)
            folder, save = (
                self.placement.last_saver(place) if resume and place.last_checkpoint() else (None,) * 2
            )
            run = self._run(folder or place.new_run(), directory)
            self.expect_work()
            run.describe(self.config_of(directory), self._wrapper())
            start = Start(role=role if folder else "evaluation", iteration=save.iteration if save else 0)
            self._open(run, RunState.PREPARED, start)
            if start.role == "training" or folder is None:
                run.record_description(start.iteration)
            return run

    def begin_training(self, directory: str, loop: Loop, start: int, parts: Mapping[str, Any]) -> TrackedRun:
        """Open the run of a training from this iteration. `parts` has the likeliest model and loader."""
        if run := self._next_piece(directory, loop, start):
            return run
        for earlier in list(self._trained.values()):
            self.offer_checkpoints(earlier, at_last=True)
        place, cfg, save = self.place(directory), self.config_of(directory, loop), None
        prepared = [run for run in self.open_runs if run.state is RunState.PREPARED]
        # The user of `init_clearml` has asked for a new task if its run holds no training.
        folder = next((run.folder for run in prepared if run.directory == directory and _is_new(run)), None)
        if folder is None and start > 0:
            trained = self._trained.get(directory)
            folder, save = self.placement.to_continue(
                place, start, loop.model, trained.folder if trained else None
            )
        elif folder is None:
            folder = self._baseline_run(directory, loop)
        run = self._trained[directory] = self._run(folder or place.new_run(), directory)
        rewind, revived = rewind_for(run.folder, save, start) if start > 0 else (None, [])
        is_first = not any(segment.start.role == "training" for segment in run.folder.segments())
        run.describe(cfg, self._wrapper())
        limit = loop.max_iteration or configs.max_iteration(cfg)
        self._open(run, RunState.TRAINING, Start(iteration=start, max_iteration=limit, rewind=rewind))
        self._untrained, self._just_trained, self.is_announced, run.iteration = {}, [], False, start
        run.checkpoints.forget_scores()
        run.results.forget_evaluations()
        run.record(*revived)
        with contain("describe the job"):
            run.record_description(start)
            if start == 0 or is_first:
                model = parts.get("model") if loop.model is None else loop.model
                loader = getattr(loop.trainer, "data_loader", parts.get("loader"))
                run.description.record_sizes(run.segment, start, model, loader)
        self.subscribers.emit(RunUsed(run.folder))
        return run

    def begin_results(self, of: Provenance, directory: str, iteration: int, cfg: Config | None) -> TrackedRun:
        """Open the run that takes results outside training: that of the weights, or else a new one."""
        run = self.run_of(of) if of.run_exists else None
        is_kept = any(client.keeps_run_open for client in self.clients)
        if run and run.state is RunState.CLOSED and run.directory not in self._trained:
            # The user has opened a tracker's run for this job, and the results must reach that one.
            trackers = self.clients.trackers(directory)
            if self.adoption.reports_elsewhere(run.folder, trackers) or (
                is_kept and run.directory != directory
            ):
                run = None
        run = run or next((run for run in self.open_runs if is_kept and _is_new(run)), None)
        if run is None:
            run = self._untrained.pop((directory, of.family), None)
            run = (
                run
                if run and run.folder.path.exists()
                else self._run(self.place(directory).new_run(), directory)
            )
            self._untrained[directory, of.family] = run
            run.iteration = max(iteration, run.iteration or 0)
        if run.state is RunState.CLOSED:
            is_empty, failure = not run.folder.segments(), run.outcome if _is_new(run) else None
            run.describe(self.config_of(directory) if cfg is None else cfg, self._wrapper())
            self._open(run, RunState.EVALUATING, Start(role="evaluation", iteration=iteration))
            run.outcome = failure
            if is_empty:
                run.record_description(iteration)
        self.subscribers.emit(RunUsed(run.folder))
        return run

    def offer_checkpoints(self, run: TrackedRun, at_last: bool = False) -> None:
        """Record the checkpoints that wait in a closed run. With `at_last`, they wait for no more results."""
        is_due = run.checkpoints and run.state is RunState.CLOSED and run.folder.path.exists()
        if records := list(run.checkpoints.take(run.folder.path, keep_final=not at_last)) if is_due else []:
            self._open(run, RunState.EVALUATING, Start(role="evaluation", iteration=records[0].iteration))
            run.record(*records)
            self._finish(run)

    # How it ends.

    def expect_work(self) -> None:
        """Forget why earlier work ended, since the script has dealt with that and goes on."""
        self._cause = self._deadline = None

    def conclude(self, outcome: Outcome, deadline: float | None) -> None:
        """Say, from any thread, why the present work ends, and by which monotonic time delivery must."""
        self._cause, self._deadline = self._cause or outcome, deadline

    def interrupt_if_aborted(self) -> None:
        """Raise `KeyboardInterrupt` after an Abort that no guard answers."""
        if self._abort and not self.is_failing:
            outcome, self._abort = self._abort, None
            logger.warning("%s: interrupting training.", outcome.reason)
            raise outcome.exception(interrupt=True)

    def end_training(self, run: TrackedRun, error: BaseException | None) -> None:
        run.outcome = run.outcome or self._cause or Outcome.by_error(error)
        self._just_trained += [] if run.outcome else [run]
        if run.state is RunState.TRAINING_IN_PIECES and not run.outcome:
            run.state = RunState.WAITING
        else:
            self._finish(run)

    def end_results(self, run: TrackedRun, error: BaseException | None = None) -> None:
        """The status of a run that has trained stays, since readers take it from its last training."""
        if run.state is not RunState.CLOSED and run.segment.role == "evaluation" and error is not None:
            run.outcome = run.outcome or self._cause or Outcome.by_error(error)
        if run.state is RunState.EVALUATING and not self.trainings.has_open(run):
            self._finish(run)

    def end_all(self, error: BaseException | None, but_for: Collection[str | None] = ()) -> None:
        """End what is open, because its block or process ends. Trainings in `but_for` go on."""
        with self.lock, contain("end the run"):
            self.trainings.end_all(error, but_for)
            self._close_idle(self._cause or Outcome.by_error(error))
            for run in self._just_trained if self._cause and self._cause.in_training else ():
                if run.outcome is None:  # Another rank has failed at the very end of the same training.
                    self._open(run, RunState.TRAINING, Start(iteration=run.iteration or 0))
                    run.outcome = self._cause
                    self._close(run)
            for run in list(self._trained.values()):
                self.offer_checkpoints(run, at_last=True)
            self._close_idle(None)

    @property
    def is_busy(self) -> bool:
        """Whether an exception raised in this thread now would leave a record half made."""
        return self.lock._is_owned() and not self.is_waiting  # type: ignore[attr-defined]

    @property
    def is_failing(self) -> bool:
        """Whether the present work is ending badly. No tensor may be read then: the device may be broken."""
        earlier = [None, *(self.observer.loops.of(storage).earlier_error for storage in storages.entered())]
        return self._cause is not None or not any(error_in_flight() is each for each in earlier)

    def after_fork(self) -> None:
        """A child that was forked in a training, such as a loader worker, records nothing at all."""
        self.lock, self._is_worker = threading.RLock(), self._is_worker or bool(storages.entered())
        self.open_runs, self._runs, self._trained, self._just_trained, self._untrained = [], {}, {}, [], {}
        self.trainings.forget()
        for client in [client for client in self.clients if client.directory]:
            self.clients.remove(client)

    def _start_afresh(self) -> None:
        """Begin a `track` block, which takes over only what a waiting writer or `init_clearml` has named."""
        self.placement.start_afresh()
        self._untrained, self._just_trained = {}, []
        if not self.clients.waiting_writers() and not self.open_runs:
            self.directory = self.cfg = None
            self.is_announced = False
            self.expect_work()

    def _refresh(self) -> None:
        is_needed = bool(self.open_runs) or any(
            not self.clients.options(c.directory).disabled for c in self.clients
        )
        self.subscribers.add(self.trainings) if is_needed else self.subscribers.remove(self.trainings)
        if is_needed and not self.open_runs and self.is_main:
            self._console.attach()
        else:
            self._console.detach()
            self.forget_log()

    def _places(self, first: str) -> list[Place]:
        directories = dict.fromkeys([first, *(run.directory for run in reversed(self._runs.values()))])
        return [self.place(d) for d in directories if "://" not in d or self.clients.options(d).journal_dir]

    def _wrapper(self) -> tuple[str, ...]:
        return block.wrapper if (block := self.clients.block) else ()

    def _run(self, folder: RunFolder, directory: str) -> TrackedRun:
        key = str(folder.path)
        if key not in self._runs:
            self._runs[key] = TrackedRun(folder, directory, self.clients.options(directory))
        return self._runs[key]

    def _next_piece(self, directory: str, loop: Loop, start: int) -> TrackedRun | None:
        """Return the run of a plain loop that has only just left its storage, if this one carries it on."""
        run = next((run for run in self._just_trained if run.directory == directory), None)
        if run is None or loop.trainer or start < (run.iteration or 0):
            return None
        if not run.folder.path.exists():
            return None
        self._just_trained.remove(run)
        if run.state is RunState.CLOSED or run.segment.role != "training":
            self._open(run, RunState.TRAINING_IN_PIECES, Start(iteration=start))
        run.state = RunState.TRAINING_IN_PIECES
        return run

    def _baseline_run(self, directory: str, loop: Loop) -> RunFolder | None:
        """Return the run that an evaluation of the initial weights has begun, if its results sit at 0."""
        mark = Weights(loop.model).mark if self._untrained else ""
        for (where, family), run in reversed(self._untrained.items()):
            if where == directory and not run.iteration and (not mark or family in ("", mark)):
                return run.folder
        return None

    def _open(self, run: TrackedRun, state: RunState, start: Start, is_new_work: bool = True) -> None:
        for other in [other for other in self.open_runs if other is not run and other.state in _IDLE]:
            self._close(other)
        if run in self.open_runs:
            run.record(*run.checkpoints.take(run.folder.path) if is_new_work else ())
            console = run.hand_over(ends=is_new_work)
        else:
            console, self._console = self._console, Console()
            self.open_runs.append(run)
        run.trackers |= self.clients.trackers(run.directory)
        run.options = self.clients.options(run.directory) if self.clients.of(run.directory) else run.options
        run.state, run.outcome = state, None if is_new_work else run.outcome
        run.open(start, console, self.adoption, lambda reason: self._hear_abort(run, reason))
        self._refresh()
        self._watch_exit()

    def _finish(self, run: TrackedRun) -> None:
        if any(client.keeps_run_open for client in self.clients):
            run.state = RunState.WAITING
        else:
            self._close(run)

    def _close_idle(self, outcome: Outcome | None, directory: str | None = None) -> None:
        for run in [
            run for run in self.open_runs if run.state in _IDLE and directory in (None, run.directory)
        ]:
            run.outcome = run.outcome or outcome
            self._close(run)

    def _close(self, run: TrackedRun) -> None:
        began, deadline, seconds = time.monotonic(), self._deadline, run.options.drain_seconds
        seconds = seconds if deadline is None else min(max(0, deadline - began), seconds)
        keep_final = self.clients.block is not None and run.outcome is None
        run.record(*run.checkpoints.take(run.folder.path, keep_final=keep_final))
        self.subscribers.emit(RunClosing(run, seconds))
        self.open_runs.remove(run)
        self._abort = None
        try:
            segment = run.close(max(0, seconds - (time.monotonic() - began)), hurry=deadline is not None)
            self.is_waiting = True
            segment.await_delivery()
        finally:
            self.is_waiting = False
            self._refresh()

    def _hear_abort(self, run: TrackedRun, reason: str) -> None:
        if run.state is not RunState.CLOSED:
            run.outcome = run.outcome or Outcome("stopped", reason, 130)
            if self.subscribers.handle(AbortRequested):
                self.subscribers.emit(AbortRequested(Outcome("stopped", reason, 130)))
            else:
                self._abort = run.outcome

    def _watch_exit(self) -> None:
        self._old_error = fatal_error()
        # Anew each time: handlers run last to first, and detectron2's closes the log that we still write to.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if self._exit_pid != os.getpid():
            self._exit_pid = os.getpid()
            # In a rank this one comes first, while the exception that ends the rank can still be seen.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    def _at_exit(self) -> None:
        self.end_all(None if fatal_error() is self._old_error else fatal_error())


def _is_new(run: TrackedRun) -> bool:
    """Return whether no training has gone into the run."""
    return not any(segment.start.role == "training" for segment in run.folder.segments())


def _check_options(client: Client, run: TrackedRun) -> None:
    changed = {name for name, value in client.options.items() if getattr(run.options, name) != value}
    if run.state is RunState.PREPARED and changed & {"journal_dir", "disabled"}:
        raise ValueError(
            "init_clearml has begun the run, so give journal_dir and disabled as "
            "D2_TRACKING_JOURNAL_DIR and D2_TRACKING_DISABLED, or to a `track` block around it."
        )
    if run.is_training and changed:
        raise ValueError(f"Options hold for the whole run, which has begun without {client.options}.")


job = Job()
os.register_at_fork(after_in_child=job.after_fork)
