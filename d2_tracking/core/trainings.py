"""Recording trainings: when a loop gets its run, what is read from its storage, and its checkpoints."""

from collections.abc import Collection
from weakref import WeakKeyDictionary, WeakSet

from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from torch.nn import Module

from ..capture.log import attach_to_new_loggers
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
from .placement import Provenance, TrainedModels, second_models
from .puts import PendingPuts
from .runs import Runs
from .storage_reader import StorageReader, holds_only_results, holds_training
from .tracked_run import RunState, TrackedRun

_STOCK_WINDOW = 20  # The default `window_size` of detectron2's `JSONWriter`.


class Trainings(Subscriber):
    """Gives each loop its run, reads the loop's `EventStorage` into that run, and ends it with the loop.

    A trainer's run begins with its training. A plain loop's begins once there is something to record, since
    scripts also open a storage only to call a model or to write an evaluation's results.
    """

    order = Order.RECORDING
    purpose = "record"

    def __init__(self, setup: Setup, runs: Runs, evaluations: Evaluations, puts: PendingPuts) -> None:
        self.is_announced = False  # Whether a `JSONWriter` has been made since the last training.
        self._setup = setup
        self._runs = runs
        self._evaluations = evaluations
        self._puts = puts
        self._readers: WeakKeyDictionary[EventStorage, dict[str, StorageReader]] = WeakKeyDictionary()
        self._cleared: WeakSet[EventStorage] = WeakSet()  # The storages whose images another writer clears.
        self._models: WeakKeyDictionary[Loop, TrainedModels] = WeakKeyDictionary()

    def forget(self) -> None:
        """Drop all readers. A forked child calls this, since they read into its parent's runs."""
        self._readers.clear()

    def reader(self, storage: EventStorage, directory: str) -> StorageReader:
        """Return the reader of a storage for one output directory, making it on first use."""
        readers = self._readers.setdefault(storage, {})
        if directory not in readers:
            writers = trainers.writers(dispatcher.loops.of(storage).trainer)
            windows = (trainers.json_window(writer) for writer in writers if isinstance(writer, JSONWriter))
            every_iteration = self._setup.clients.options(directory).every_iteration
            readers[directory] = StorageReader(next(windows, _STOCK_WINDOW), every_iteration)
        return readers[directory]

    def begin(self, loop: Loop, directory: str) -> TrackedRun | None:
        """Treat a loop as a training in this directory. Return its run, or None if it is not recorded."""
        with self._runs.lock:
            run = self._runs.by_loop.get(loop, {}).get(directory)
            if (run and run.is_training) or not self._setup.records(directory):
                return run
            start = self._start_of(loop, directory)
            if run:  # So far, the loop was taken for one that only writes results.
                if loop.start > 0:
                    start += 1  # Its first iteration is recorded already, and must not be abandoned.
                self._runs.end_results(self._runs.by_loop[loop].pop(directory))
            run = self._runs.begin_training(directory, loop, start)
            self.is_announced = False
            if run.state is RunState.TRAINING:
                self._sample_models(loop)
            self.reader(loop.storage, directory).run = run
            return run

    def join(self, client: Client, loop: Loop) -> None:
        """Begin the run of a writer whose trainer has started. Any other client is ignored."""
        if loop.trainer and client.directory and client.serves(loop.trainer):
            client.is_spent = False
            self.begin(loop, client.directory)

    def begin_before_failing(self, loop: Loop) -> None:
        """Give a run to a loop that fails before its first write, so that the failure is recorded."""
        if self._runs.of_loop(loop) or loop in self._evaluations.outside_training:
            return
        if len(trainers.entered()) != 1:
            return
        directories = self._expected_directories(holds_training(loop.storage))
        if directories:
            self.begin(loop, directories[0])

    def under_way(self, directory: str | None) -> tuple[Loop | None, TrackedRun | None]:
        """Return the loop in which an evaluation is starting, and that loop's run if it is a training.

        A plain loop that trains and has no run yet gets one. `directory` is the evaluation's, if the user
        has given it one.
        """
        for loop in reversed(self._runs.by_loop):
            for run in self._runs.of_loop(loop):
                if directory in (None, run.directory):
                    return loop, run
        entered = trainers.entered()
        if not entered:
            return None, None
        storage = entered[-1]
        if holds_training(storage):
            dispatcher.add(self)  # With only a `TrackingEvaluator`, no client has subscribed us.
            loop = dispatcher.loops.of(storage)
            return loop, self.begin(loop, directory or self._setup.directory_in_use())
        if dispatcher.loops.is_watching:
            return dispatcher.loops.of(storage), None
        return None, None

    def write(self, storage: EventStorage, directory: str, smoothed: bool = True) -> None:
        """Record what is new in a storage, opening a run if need be.

        Without `smoothed`, series that are put at every iteration, such as losses, get no point.
        """
        with self._runs.lock, log_errors("record"):
            loop = dispatcher.loops.of(storage)
            self._evaluations.settle(storage)
            run = self._runs.by_loop.get(loop, {}).get(directory)
            reader = self.reader(storage, directory)
            if not (run and run.is_training):
                has_news = reader.has_news(storage) or self._puts.is_waiting
                if not (has_news and self._setup.records(directory)):
                    return
                run = self._run_for(loop, directory, reader)
            if run is None:
                return
            reader.record_scalars(loop, run, smoothed)
            if reader.has_media(storage):
                reader.record_media(storage, run, self._runs.is_failing)
            if loop in self._runs.by_loop and run.is_training:  # A hook's own storage does not move the run.
                run.iteration = loop.recorded_at(storage.iter)
            if run.checkpoints:
                run.record(*run.due_checkpoints(now=storage.iter))

    def end_all(self, error: BaseException | None, but_for: Collection[str | None]) -> None:
        """End the trainings that are under way, except those with a run in a directory of `but_for`."""
        for storage in trainers.entered():
            self._evaluations.settle(storage)
        ending = [loop for loop, runs in self._runs.by_loop.items() if runs.keys().isdisjoint(but_for)]
        for loop in ending:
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

    @on(e.StepStarted)
    def _step_started(self, event: e.StepStarted) -> None:
        self._evaluations.settle(event.loop.storage)
        if event.loop.step != event.loop.first_step:  # A trainer's own `train` may call no hooks.
            self._record_setup_if_due(event.loop)
        self._discard_recorded_media(event.loop)
        self._runs.interrupt_if_aborted()

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if event.final:
            self._evaluations.settle(event.loop.storage)
        else:
            self._record_setup_if_due(event.loop)

    @on(e.StockWriting)
    def _stock_writing(self, event: e.StockWriting) -> None:
        self._evaluations.settle(event.storage)
        # After `Task.init`, ClearML's SDK would send what this writer writes as a second set of series.
        reports_to_clearml = any("clearml" in client.trackers for client in self._setup.clients)
        if reports_to_clearml and isinstance(event.writer, TensorboardXWriter):
            event.during.enter_context(clearml_sdk.tensorboard_capture_paused())

    @on(e.MediaClearing)
    def _clearing(self, event: e.MediaClearing) -> None:
        """Record a storage's images and histograms before they are cleared, or keep them for the run."""
        storage = event.storage
        self._cleared.add(storage)
        with self._runs.lock:
            directories = dict.fromkeys([*self._readers.get(storage, ()), *self._expected_directories()])
            for directory in directories:
                reader = self.reader(storage, directory)
                if reader.run and reader.run.is_training:
                    reader.record_media(storage, reader.run, self._runs.is_failing)
                else:
                    reader.keep_media(storage)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Begin a plain loop's run before its first save, while `last_checkpoint` names what it resumed."""
        loop = dispatcher.loops.training
        if loop is None or self._runs.of_loop(loop):
            return
        if loop.has_started or holds_training(loop.storage):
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

    def _record_setup_if_due(self, loop: Loop) -> None:
        """Record a resumed training's config and data, now that it has trained a step with them."""
        if loop.steps:  # This is called in every step.
            return
        with self._runs.lock:
            for run in self._runs.of_loop(loop):
                if run.is_config_due:
                    self._runs.record_setup(run, loop)

    def _discard_recorded_media(self, loop: Loop) -> None:
        """Drop recorded images and histograms from a storage, unless a stock writer will clear them."""
        storage = loop.storage
        if storage in self._cleared or not (trainers.images(storage) or trainers.histograms(storage)):
            return
        if any(isinstance(writer, TensorboardXWriter) for writer in trainers.writers(loop.trainer)):
            return
        for reader in self._readers.get(storage, {}).values():
            reader.discard_recorded(storage)

    def _expected_directories(self, is_training: bool = True) -> list[str]:
        """Return the output directories in which a loop without a run would be recorded.

        They are those of the waiting writers, else that of the `track` block, else those just trained in.
        `is_training=False` says that the loop may be no training. Then only writers without a trainer
        count, and the block only if a `JSONWriter` has announced the loop.
        """
        clients = self._setup.clients
        writers = clients.waiting_writers()
        found = [str(client.directory) for client in writers if is_training or client.trainer is None]
        if not found and clients.block and (is_training or self.is_announced):
            found = [self._setup.directory_in_use()]
        elif not found and is_training:
            found = [run.directory for run in self._runs.known.just_trained if clients.of(run.directory)]
        return list(filter(self._setup.records, dict.fromkeys(found)))

    def _run_for(self, loop: Loop, directory: str, reader: StorageReader) -> TrackedRun | None:
        """Return the run for a storage that is written while its loop is not known to be a training."""
        for runs in self._runs.by_loop.values():
            if directory in runs and runs[directory].is_training:
                return runs[directory]  # A hook of that training has opened a storage of its own.
        storage = loop.storage
        run = self._runs.by_loop.get(loop, {}).get(directory)
        # A storage that was read before, and is entered again without moving on, trains nothing.
        is_reentered = run is None and reader.latest is not None and storage.iter <= reader.latest
        may_be_results = not loop.trainer and (loop.start > 0 or loop in self._evaluations.outside_training)
        if is_reentered or (may_be_results and holds_only_results(storage, loop.start)):
            return self._run_for_results(loop, directory, reader, run)
        return self.begin(loop, directory)

    def _run_for_results(
        self, loop: Loop, directory: str, reader: StorageReader, current: TrackedRun | None
    ) -> TrackedRun:
        """Return the run for a storage that holds only results. `current` is the loop's run so far.

        The results belong to the run of the loop's last evaluation, else to the run that the storage was
        last read into, else to the directory's likeliest run.
        """
        owner = self._evaluations.outside_training.get(loop) or reader.run
        if current and owner in (None, current):
            return current
        if current:
            self._runs.end_results(self._runs.by_loop[loop].pop(directory))
        if owner:
            provenance = Provenance("", None, owner.directory, owner.folder)
        else:
            provenance = routing.likeliest_provenance(self._runs.known, directory)
        run = self._runs.begin_results(provenance, directory, int(loop.storage.iter), None)
        self._runs.by_loop.setdefault(loop, {})[directory] = run
        return run

    def _end(self, loop: Loop, error: BaseException | None) -> None:
        """Record what is left in a loop's storage, remember the models that it trained, and end its runs."""
        storage = loop.storage
        self._evaluations.settle(storage)
        for directory, reader in list(self._readers.get(storage, {}).items()):
            if reader.run:  # Losses get a point only at an iteration that was written, as in `metrics.json`.
                self.write(storage, directory, smoothed=reader.read_at == storage.iter)
        with log_errors("note the trained models"):
            training_runs = self._runs.of_loop(loop)
            if training_runs:
                self._note_models(loop, training_runs[0], failed=error is not None or self._runs.is_failing)
        runs = self._runs.by_loop.pop(loop, {})
        for run in runs.values():
            if run.is_training:
                self._runs.end_training(run, error)
            else:
                self._runs.end_results(run, error)
        for client in self._setup.clients:
            if client.directory in runs:
                client.is_spent = True
        dispatcher.emit(LoopRecorded())

    def _start_of(self, loop: Loop, directory: str) -> int:
        """Return the iteration at which a loop's training starts.

        A plain loop may enter its storage at 0 and then set `storage.iter`. That jump is a resume only if
        the previous iteration was just trained or loaded.
        """
        first_step = loop.first_step
        if loop.trainer or first_step is None or first_step <= loop.start + 1:
            return loop.start
        known = self._runs.known
        previous = first_step - 1
        trained_to = [run.iteration for run in known.just_trained if run.directory == directory]
        if previous in trained_to or known.placement.has_loaded(previous):
            return first_step
        return loop.start

    def _sample_models(self, loop: Loop) -> None:
        """Sample the weights of a loop's models once, to tell at its end which of them it has changed."""
        if loop not in self._models and not self._runs.is_failing:
            with log_errors("note the trained models"):
                self._models[loop] = TrainedModels(loop.models(), is_late=loop.steps > 0)

    def _note_models(self, loop: Loop, run: TrackedRun, failed: bool) -> None:
        """Remember the loop's models, so that a later evaluation of any of them finds its run."""
        placement = self._runs.known.placement
        sampled = self._models.pop(loop, TrainedModels([], is_late=True))
        trained, others = sampled.at_end(loop, placement, failed)
        latest_puts = list(loop.storage.latest().values())
        iteration = max((put_at for _, put_at in latest_puts), default=loop.storage.iter)
        limit = loop.max_iteration or configs.max_iteration(self._setup.config_of(run.directory, loop))
        if limit:  # `EvalHook` puts the final evaluation one iteration after the last step.
            iteration = min(iteration, limit - 1)
        provenance = Provenance(
            "the trained model", int(max(0, iteration)), run.directory, run.folder, family=run.folder.id
        )
        placement.note_trained(provenance, trained, others, failed)


class CheckpointNotes(Subscriber):
    """Notes each checkpoint that is loaded or saved, so that its weights lead to their run later."""

    order = Order.RECORDING
    purpose = "record a checkpoint"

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
                known.placement.note_loaded(event, output_dirs)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Keep a save from rewriting a file that an uploader may be reading."""
        event.during.enter_context(atomic_if_possible(event.checkpointer, event.again))

    @on(e.CheckpointSaved)
    def _saved(self, event: e.CheckpointSaved) -> None:
        loop = dispatcher.loops.training
        model = event.checkpointer.model
        with self._runs.lock:
            runs, iteration = self._runs_of_save(event, loop)
            if not runs:
                return
            if event.iteration is not None:
                iteration = loop.recorded_at(event.iteration) if loop else event.iteration
            trained = model
            if loop and loop.model is not None:
                trained = loop.model
            digest = Weights(model).digest
            others = second_models(event.checkpointer, trained)
            for run in runs:
                run.note_saved(event.file, iteration, digest, others)
                self._runs.offer_checkpoints(run)

    def _runs_of_save(self, event: e.CheckpointSaved, loop: Loop | None) -> tuple[list[TrackedRun], int]:
        """Return the runs that a saved checkpoint belongs to, and its iteration in case it names none.

        Outside training, that is the run that `init_clearml` has prepared. Otherwise it is the run of the
        saved weights, if the file is in that run's directory.
        """
        known = self._runs.known
        runs = self._runs.of_loop(loop) or [run for run in known.open if run.state is RunState.PREPARED]
        iteration = int(loop.storage.iter) if loop else 0
        if runs or not self._setup.records():
            return runs, iteration
        found = routing.provenance_of(known, event.checkpointer.model, self._setup.directory_in_use())
        directory = str(found.directory)
        if found.run_exists and self._setup.clients.output_dir(directory).holds(event.file):
            return [self._runs.get(routing.Choice(found.folder, directory))], found.iteration or 0
        return [], iteration


class FollowLoggers(Subscriber):
    """Adds a logger to the run's log if a project sets it up after the log began, as Mask2Former does."""

    order = Order.RECORDING
    purpose = "keep the log"

    @on(e.LoggerSetUp)
    def _logger_set_up(self, event: e.LoggerSetUp) -> None:
        attach_to_new_loggers()
