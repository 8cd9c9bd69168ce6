"""Following each storage, and each checkpoint, into the runs that it belongs to."""

from collections.abc import Collection
from weakref import WeakKeyDictionary, WeakSet

from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from torch.nn import Module

from ..capture.log import _attached
from ..delivery.faults import log_errors
from ..upstream import clearml_sdk, configs, trainers
from ..upstream import events as e
from ..upstream.checkpoints import atomic_if_possible
from ..upstream.events import Loop
from ..upstream.models import Weights
from . import routing
from .clients import Client, Setup
from .dispatcher import Order, Subscriber, dispatcher, on
from .evaluations import Evaluations
from .events import LoopRecorded
from .pending_puts import PendingPuts
from .placement import Provenance, TrainedModels, second_models
from .runs import Runs
from .storage_reader import StorageReader, holds_only_results, holds_training
from .tracked_run import RunState, TrackedRun

_STOCK_WINDOW = 20


class Trainings(Subscriber):
    """A trainer's run begins with its training. A plain loop's begins once there is something to record."""

    order, purpose = Order.RECORDING, "record"

    def __init__(self, setup: Setup, runs: Runs, evaluations: Evaluations, puts: PendingPuts) -> None:
        self.is_announced = False  # Whether a `JSONWriter` has been made since the last training.
        self._setup = setup
        self._runs = runs
        self._evaluations = evaluations
        self._puts = puts
        self._readers: WeakKeyDictionary[EventStorage, dict[str, StorageReader]] = WeakKeyDictionary()
        self._cleared: WeakSet[EventStorage] = WeakSet()  # Those whose images another writer clears.
        self._models: WeakKeyDictionary[Loop, TrainedModels] = WeakKeyDictionary()

    def forget(self) -> None:
        self._readers.clear()

    def reader(self, storage: EventStorage, directory: str) -> StorageReader:
        readers = self._readers.setdefault(storage, {})
        if directory not in readers:
            stock = trainers.writers(dispatcher.loops.of(storage).trainer)
            windows = (trainers.json_window(writer) for writer in stock if isinstance(writer, JSONWriter))
            every_iteration = self._setup.clients.options(directory).every_iteration
            readers[directory] = StorageReader(next(windows, _STOCK_WINDOW), every_iteration)
        return readers[directory]

    def begin(self, loop: Loop, directory: str) -> TrackedRun | None:
        """Take the loop for a training in this directory, and return its run if this process records."""
        with self._runs.lock:
            run = self._runs.by_loop.get(loop, {}).get(directory)
            if (run and run.is_training) or not self._setup.records(directory):
                return run
            # If it was taken for results at first, its first iteration is recorded already.
            start = self._start_of(loop, directory) + (run is not None and loop.start > 0)
            if run:
                self._runs.end_results(self._runs.by_loop[loop].pop(directory))
            run = self._runs.begin_training(directory, loop, start)
            self.is_announced = False
            if run.state is RunState.TRAINING:
                self._sample_models(loop)
            self.reader(loop.storage, directory).run = run
            return run

    def begin_before_failing(self, loop: Loop) -> None:
        """Give a loop its run, if it is broken off before its first write."""
        if (
            not self._runs.of_loop(loop)
            and loop not in self._evaluations.outside_training
            and len(trainers.entered()) == 1
        ):
            for directory in self._expected_directories(holds_training(loop.storage))[:1]:
                self.begin(loop, directory)

    def under_way(self, directory: str | None) -> tuple[Loop | None, TrackedRun | None]:
        """Return the loop that an evaluation happens in, and its run if it trains."""
        entered = trainers.entered()
        for loop in reversed(self._runs.by_loop):
            if runs := [run for run in self._runs.of_loop(loop) if directory in (None, run.directory)]:
                return loop, runs[0]
        if entered and holds_training(entered[-1]):
            dispatcher.add(self)  # A `TrackingEvaluator` may be all that there is of ours.
            loop = dispatcher.loops.of(entered[-1])
            return loop, self.begin(loop, directory or self._setup.directory_in_use())
        loops = dispatcher.loops
        return loops.of(entered[-1]) if entered and loops.is_watching else None, None

    def write(self, storage: EventStorage, directory: str, smoothed: bool = True) -> None:
        """Record what is new in a storage. Without `smoothed`, losses and the like get no point."""
        with self._runs.lock, log_errors("record"):
            loop = dispatcher.loops.of(storage)
            self._evaluations.settle(storage)
            run, reader = self._runs.by_loop.get(loop, {}).get(directory), self.reader(storage, directory)
            if not (run and run.is_training):
                has_news = reader.has_news(storage) or self._puts.is_waiting
                is_due = has_news and self._setup.records(directory)
                run = self._run_for(loop, directory, reader) if is_due else None
            if run:
                reader.record_scalars(storage, run, smoothed)
                reader.record_media(storage, run, self._runs.is_failing)
                if loop in self._runs.by_loop and run.is_training:
                    run.iteration = int(storage.iter)
                if run.checkpoints:
                    run.record(*run.due_checkpoints(now=storage.iter))

    def end_all(self, error: BaseException | None, but_for: Collection[str | None]) -> None:
        """End the trainings that are under way, but for those in the given directories."""
        for storage in trainers.entered():
            self._evaluations.settle(storage)
        for loop in [loop for loop, runs in self._runs.by_loop.items() if runs.keys().isdisjoint(but_for)]:
            self._end(loop, error)

    @on(e.StorageEntered)
    def _entered(self, event: e.StorageEntered) -> None:
        if len(trainers.entered()) == 1:
            self._runs.expect_work()

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        for client in self._setup.clients:
            self.join(client, event.loop)
        if self._expected_directories(is_training=False):
            self._sample_models(event.loop)

    def join(self, client: Client, loop: Loop) -> None:
        """Begin the run of a writer whose trainer has started."""
        if loop.trainer and client.directory and client.serves(loop.trainer):
            client.is_spent = False
            self.begin(loop, client.directory)

    @on(e.StepStarted)
    def _step_started(self, event: e.StepStarted) -> None:
        self._evaluations.settle(event.loop.storage)
        self._discard_recorded_media(event.loop)
        self._runs.interrupt_if_aborted()

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if event.final:
            self._evaluations.settle(event.loop.storage)

    @on(e.StockWriting)
    def _stock_writing(self, event: e.StockWriting) -> None:
        self._evaluations.settle(event.storage)
        # After `Task.init`, ClearML's SDK would send what this writer writes as a second set of series.
        is_doubled = any("clearml" in client.trackers for client in self._setup.clients)
        if is_doubled and isinstance(event.writer, TensorboardXWriter):
            event.during.enter_context(clearml_sdk.tensorboard_capture_paused())

    @on(e.MediaClearing)
    def _clearing(self, event: e.MediaClearing) -> None:
        storage = event.storage
        self._cleared.add(storage)
        with self._runs.lock:
            for directory in dict.fromkeys([*self._readers.get(storage, ()), *self._expected_directories()]):
                reader = self.reader(storage, directory)
                if reader.run and reader.run.is_training:
                    reader.record_media(storage, reader.run, self._runs.is_failing)
                else:
                    reader.take_media(storage)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Begin a plain loop's run now, while `last_checkpoint` still names what it resumed from."""
        loop = dispatcher.loops.training
        if loop and not self._runs.of_loop(loop) and (loop.has_started or holds_training(loop.storage)):
            self._setup.latest["model"] = event.checkpointer.model
            for directory in self._expected_directories():
                if self._setup.clients.output_dir(directory).holds(event.file):
                    self.begin(loop, directory)

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        with self._runs.lock:
            if event.error:
                self.begin_before_failing(event.loop)
            self._end(event.loop, event.error)

    def _discard_recorded_media(self, loop: Loop) -> None:
        """Drop recorded images and histograms from a storage, unless a stock writer will clear them."""
        storage = loop.storage
        if storage in self._cleared or not (trainers.images(storage) or trainers.histograms(storage)):
            return
        if not any(isinstance(each, TensorboardXWriter) for each in trainers.writers(loop.trainer)):
            for reader in self._readers.get(storage, {}).values():
                reader.discard_recorded(storage)

    def _expected_directories(self, is_training: bool = True) -> list[str]:
        """Return where a loop would be recorded. One that may be no training counts only if announced."""
        writers = self._setup.clients.waiting_writers()
        found = [str(client.directory) for client in writers if is_training or client.trainer is None]
        if not found and self._setup.clients.block and (is_training or self.is_announced):
            found = [self._setup.directory_in_use()]
        elif not found and is_training:
            just_trained = self._runs.known.just_trained
            found = [run.directory for run in just_trained if self._setup.clients.of(run.directory)]
        return list(filter(self._setup.records, dict.fromkeys(found)))

    def _run_for(self, loop: Loop, directory: str, reader: StorageReader) -> TrackedRun | None:
        """Decide what a storage is that is written while its loop has no training run."""
        storage = loop.storage
        for outer in self._runs.by_loop.values():
            if directory in outer and outer[directory].is_training:
                return outer[directory]  # A hook has opened a storage of its own.
        run = self._runs.by_loop.get(loop, {}).get(directory)
        is_reentered = run is None and reader.latest is not None and storage.iter <= reader.latest
        may_be_results = not loop.trainer and (loop.start > 0 or loop in self._evaluations.outside_training)
        if not (is_reentered or (may_be_results and holds_only_results(storage, loop.start))):
            return self.begin(loop, directory)
        known = self._evaluations.outside_training.get(loop) or reader.run
        if run is None or known not in (None, run):
            if run:
                self._runs.end_results(self._runs.by_loop[loop].pop(directory))
            of = (
                Provenance("", None, known.directory, known.folder)
                if known
                else routing.likeliest_provenance(self._runs.known, directory)
            )
            run = self._runs.begin_results(of, directory, int(storage.iter), None)
            self._runs.by_loop.setdefault(loop, {})[directory] = run
        return run

    def _end(self, loop: Loop, error: BaseException | None) -> None:
        storage = loop.storage
        self._evaluations.settle(storage)
        for directory, reader in list(self._readers.get(storage, {}).items()):
            if reader.run:  # Losses get a point only at an iteration that was written, as in `metrics.json`.
                self.write(storage, directory, smoothed=reader.read_at == storage.iter)
        with log_errors("note the trained models"):
            for run in self._runs.of_loop(loop)[:1]:
                self._note_models(loop, run, failed=error is not None or self._runs.is_failing)
        runs = self._runs.by_loop.pop(loop, {})
        for run in runs.values():
            if run.is_training:
                self._runs.end_training(run, error)
            else:
                self._runs.end_results(run, error)
        for client in self._setup.clients:
            client.is_spent |= client.directory in runs
        dispatcher.emit(LoopRecorded())

    def _start_of(self, loop: Loop, directory: str) -> int:
        """Return where a loop starts. An iteration that it sets counts if a load or a training led there."""
        first = loop.first_step
        if loop.trainer or first is None or first <= loop.start + 1:
            return loop.start
        goes_on = any(
            run.directory == directory and run.iteration == first - 1 for run in self._runs.known.just_trained
        )
        return first if goes_on or self._runs.known.placement.has_loaded(first - 1) else loop.start

    def _sample_models(self, loop: Loop) -> None:
        if loop not in self._models and not self._runs.is_failing:
            with log_errors("note the trained models"):
                self._models[loop] = TrainedModels(loop.models(), is_late=loop.steps > 0)

    def _note_models(self, loop: Loop, run: TrackedRun, failed: bool) -> None:
        """Remember the loop's models, so that a later evaluation of any of them finds its run."""
        sampled = self._models.pop(loop, TrainedModels([], is_late=True))
        own, others = sampled.at_end(loop, self._runs.known.placement, failed)
        last_put = max((at for _, at in list(loop.storage.latest().values())), default=loop.storage.iter)
        limit = loop.max_iteration or configs.max_iteration(self._setup.config_of(run.directory, loop))
        iteration = max(0, min(last_put, limit - 1) if limit else last_put)
        provenance = Provenance(
            "the trained model", int(iteration), run.directory, run.folder, family=run.folder.id
        )
        self._runs.known.placement.trained(provenance, own, others, failed)


class CheckpointNotes(Subscriber):
    """Tells the job's runs of each checkpoint that is loaded or saved."""

    order, purpose = Order.RECORDING, "record a checkpoint"

    def __init__(self, setup: Setup, runs: Runs) -> None:
        self._setup = setup
        self._runs = runs

    @on(e.CheckpointLoaded)
    def _loaded(self, event: e.CheckpointLoaded) -> None:
        if self._setup.records() and isinstance(event.model, Module):
            with self._runs.lock:
                known = self._runs.known
                self._setup.latest["model"] = event.model
                known.just_trained = []
                output_dirs = routing.output_dirs_to_search(known, self._setup.directory_in_use())
                known.placement.loaded(event, output_dirs)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Keep a save from rewriting a file that an uploader may be reading."""
        event.during.enter_context(atomic_if_possible(event.checkpointer, event.again))

    @on(e.CheckpointSaved)
    def _saved(self, event: e.CheckpointSaved) -> None:
        """A save outside training belongs to the run of its weights, if it is in that run's directory."""
        loop = dispatcher.loops.training
        model = event.checkpointer.model
        with self._runs.lock:
            runs, iteration = self._runs.of_loop(loop), int(loop.storage.iter) if loop else 0
            runs = runs or [run for run in self._runs.known.open if run.state is RunState.PREPARED]
            if not runs and self._setup.records():
                found = routing.provenance_of(self._runs.known, model, self._setup.directory_in_use())
                directory = str(found.directory)
                if found.run_exists and self._setup.clients.output_dir(directory).holds(event.file):
                    runs = [self._runs.get(routing.Choice(found.folder, directory))]
                    iteration = found.iteration or 0
            if not runs:
                return
            iteration = iteration if event.iteration is None else event.iteration
            trained = model if loop is None or loop.model is None else loop.model
            digest, others = Weights(model).digest, second_models(event.checkpointer, trained)
            for run in runs:
                run.note_saved(event.file, iteration, digest, others)
                self._runs.offer_checkpoints(run)


class FollowLoggers(Subscriber):
    """Attaches the consoles to a logger that a project sets up while they listen, as Mask2Former does."""

    order, purpose = Order.RECORDING, "keep the log"

    @on(e.LoggerSetUp)
    def _logger_set_up(self, event: e.LoggerSetUp) -> None:
        for console in list(_attached):
            console.attach()
