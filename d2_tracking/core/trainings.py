"""Following each storage into the runs that it belongs to."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from torch.nn import Module
from torch.utils.data import DataLoader

from ..capture.log import _attached
from ..delivery.faults import log_errors
from ..upstream import clearml_sdk, configs, models, trainers
from ..upstream import events as e
from ..upstream.events import LoggerSetUp, Loop
from ..upstream.models import Weights
from .clients import Client
from .dispatcher import Order, Subscriber, dispatcher, on
from .placement import Placement, Provenance
from .storage_reader import StorageReader, holds_only_results, holds_training
from .tracked_run import RunState, TrackedRun

if TYPE_CHECKING:
    from .job import Job

_STOCK_WINDOW = 20


class Trainings(Subscriber):
    """A trainer's run begins with its training. A plain loop's begins once there is something to record."""

    order, purpose = Order.RECORDING, "record"

    def __init__(self, job: "Job") -> None:
        self.parts: WeakValueDictionary[str, Any] = WeakValueDictionary()  # The latest model and loader.
        self.is_announced = False  # Whether a `JSONWriter` has been made since the last training.
        self._job = job
        self._readers: WeakKeyDictionary[EventStorage, dict[str, StorageReader]] = WeakKeyDictionary()
        self._cleared: WeakSet[EventStorage] = WeakSet()  # Those whose images another writer clears.
        self._models: WeakKeyDictionary[Loop, TrainedModels] = WeakKeyDictionary()
        self._runs: dict[Loop, dict[str, TrackedRun]] = {}  # Those that end with a loop, by directory.
        # The loops that have evaluated outside training, with the run of their last results.
        self._results: WeakKeyDictionary[Loop, TrackedRun | None] = WeakKeyDictionary()

    def runs_of(self, loop: Loop | None) -> list[TrackedRun]:
        return [run for run in self._runs.get(loop, {}).values() if run.is_training] if loop else []

    def model_and_loader(self, loop: Loop) -> tuple[Module | None, DataLoader | None]:
        model = self.parts.get("model") if loop.model is None else loop.model
        return model, getattr(loop.trainer, "data_loader", self.parts.get("loader"))

    def has_open(self, run: TrackedRun) -> bool:
        return any(run in runs.values() for runs in self._runs.values())

    def forget(self) -> None:
        self._runs.clear()
        self._readers.clear()

    def reader(self, storage: EventStorage, directory: str) -> StorageReader:
        readers = self._readers.setdefault(storage, {})
        if directory not in readers:
            stock = trainers.writers(dispatcher.loops.of(storage).trainer)
            windows = (trainers.json_window(writer) for writer in stock if isinstance(writer, JSONWriter))
            every_iteration = self._job.clients.options(directory).every_iteration
            readers[directory] = StorageReader(next(windows, _STOCK_WINDOW), every_iteration)
        return readers[directory]

    def begin(self, loop: Loop, directory: str) -> TrackedRun | None:
        """Take the loop for a training in this directory, and return its run if this process records."""
        job = self._job
        with job.lock:
            run = self._runs.get(loop, {}).get(directory)
            if (run and run.is_training) or not job.records(directory):
                return run
            # If it was taken for results at first, its first iteration is recorded already.
            start = self._start_of(loop, directory) + (run is not None and loop.start > 0)
            if run:
                job.end_results(self._runs[loop].pop(directory))
            run = job.begin_training(directory, loop, start)
            self.is_announced = False
            if run.state is RunState.TRAINING:
                self._sample_models(loop)
            self._runs.setdefault(loop, {})[directory] = self.reader(loop.storage, directory).run = run
            job.puts.run_opened(run, start)
            return run

    def begin_before_failing(self, loop: Loop) -> None:
        """Give a loop its run, if it is broken off before its first write."""
        if not self.runs_of(loop) and loop not in self._results and len(trainers.entered()) == 1:
            for directory in self._expected_directories(holds_training(loop.storage))[:1]:
                self.begin(loop, directory)

    def under_way(self, directory: str | None) -> tuple[Loop | None, TrackedRun | None]:
        """Return the loop that an evaluation happens in, and its run if it trains."""
        job, entered = self._job, trainers.entered()
        for loop in reversed(self._runs):
            if runs := [run for run in self.runs_of(loop) if directory in (None, run.directory)]:
                return loop, runs[0]
        if entered and holds_training(entered[-1]):
            dispatcher.add(self)  # A `TrackingEvaluator` may be all that there is of ours.
            loop = dispatcher.loops.of(entered[-1])
            return loop, self.begin(loop, directory or job.directory_in_use())
        loops = dispatcher.loops
        return loops.of(entered[-1]) if entered and loops.is_watching else None, None

    def note_results(self, loop: Loop | None, run: TrackedRun | None) -> None:
        """Take note that a loop evaluates. If it is written later, it holds results for the same run."""
        if loop:
            self._results[loop] = run

    def write(self, storage: EventStorage, directory: str, smoothed: bool = True) -> None:
        """Record what is new in a storage. Without `smoothed`, losses and the like get no point."""
        job = self._job
        with job.lock, log_errors("record"):
            loop = dispatcher.loops.of(storage)
            job.evaluations.settle(storage)
            run, reader = self._runs.get(loop, {}).get(directory), self.reader(storage, directory)
            if not (run and run.is_training):
                is_due = (reader.has_news(storage) or job.puts.is_waiting) and job.records(directory)
                run = self._run_for(loop, directory, reader) if is_due else None
            if run:
                reader.record_scalars(storage, run, smoothed)
                reader.record_media(storage, run, job.is_failing)
                if loop in self._runs and run.is_training:
                    run.iteration = int(storage.iter)
                if run.checkpoints:
                    run.record(*run.due_checkpoints(now=storage.iter))

    def end_all(self, error: BaseException | None, but_for: Collection[str | None]) -> None:
        """End the trainings that are under way, but for those in the given directories."""
        for storage in trainers.entered():
            self._job.evaluations.settle(storage)
        for loop in [loop for loop, runs in self._runs.items() if runs.keys().isdisjoint(but_for)]:
            self._end(loop, error)

    @on(e.StorageEntered)
    def _entered(self, event: e.StorageEntered) -> None:
        if len(trainers.entered()) == 1:
            self._job.expect_work()

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        for client in self._job.clients:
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
        self._job.evaluations.settle(event.loop.storage)
        self._discard_recorded_media(event.loop)
        self._job.interrupt_if_aborted()

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if event.final:
            self._job.evaluations.settle(event.loop.storage)

    @on(e.StockWriting)
    def _stock_writing(self, event: e.StockWriting) -> None:
        self._job.evaluations.settle(event.storage)
        # After `Task.init`, ClearML's SDK would send what this writer writes as a second set of series.
        is_doubled = any("clearml" in client.trackers for client in self._job.clients)
        if is_doubled and isinstance(event.writer, TensorboardXWriter):
            event.during.enter_context(clearml_sdk.tensorboard_capture_paused())

    @on(e.MediaClearing)
    def _clearing(self, event: e.MediaClearing) -> None:
        job, storage = self._job, event.storage
        self._cleared.add(storage)
        with job.lock:
            for directory in dict.fromkeys([*self._readers.get(storage, ()), *self._expected_directories()]):
                reader = self.reader(storage, directory)
                if reader.run and reader.run.is_training:
                    reader.record_media(storage, reader.run, job.is_failing)
                else:
                    reader.take_media(storage)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Begin a plain loop's run now, while `last_checkpoint` still names what it resumed from."""
        job, loop = self._job, dispatcher.loops.training
        if loop and not self.runs_of(loop) and (loop.has_started or holds_training(loop.storage)):
            self.parts["model"] = event.checkpointer.model
            for directory in self._expected_directories():
                if job.clients.output_dir(directory).holds(event.file):
                    self.begin(loop, directory)

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        with self._job.lock:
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
        job = self._job
        writers = job.clients.waiting_writers()
        found = [str(client.directory) for client in writers if is_training or client.trainer is None]
        if not found and job.clients.block and (is_training or self.is_announced):
            found = [job.directory_in_use()]
        elif not found and is_training:
            found = [run.directory for run in job.just_trained if job.clients.of(run.directory)]
        return list(filter(job.records, dict.fromkeys(found)))

    def _run_for(self, loop: Loop, directory: str, reader: StorageReader) -> TrackedRun | None:
        """Decide what a storage is that is written while its loop has no training run."""
        job, storage = self._job, loop.storage
        for outer in self._runs.values():
            if directory in outer and outer[directory].is_training:
                return outer[directory]  # A hook has opened a storage of its own.
        run = self._runs.get(loop, {}).get(directory)
        is_reentered = run is None and reader.latest is not None and storage.iter <= reader.latest
        may_be_results = not loop.trainer and (loop.start > 0 or loop in self._results)
        if not (is_reentered or (may_be_results and holds_only_results(storage, loop.start))):
            return self.begin(loop, directory)
        known = self._results.get(loop) or reader.run
        if run is None or known not in (None, run):
            if run:
                job.end_results(self._runs[loop].pop(directory))
            of = (
                Provenance("", None, known.directory, known.folder)
                if known
                else job.runs.likeliest(directory)
            )
            run = job.begin_results(of, directory, int(storage.iter), None)
            self._runs.setdefault(loop, {})[directory] = run
        return run

    def _end(self, loop: Loop, error: BaseException | None) -> None:
        job, storage = self._job, loop.storage
        job.evaluations.settle(storage)
        for directory, reader in list(self._readers.get(storage, {}).items()):
            if reader.run:  # Losses get a point only at an iteration that was written, as in `metrics.json`.
                self.write(storage, directory, smoothed=reader.read_at == storage.iter)
        with log_errors("note the trained models"):
            for run in self.runs_of(loop)[:1]:
                self._note_models(loop, run, failed=error is not None or job.is_failing)
        runs = self._runs.pop(loop, {})
        for run in runs.values():
            job.end_training(run, error) if run.is_training else job.end_results(run, error)
        for client in job.clients:
            client.is_spent |= client.directory in runs
            if client.is_closed and not any(run.is_training for run in job.runs.open):
                job.release(client)
        job.refresh()

    def _start_of(self, loop: Loop, directory: str) -> int:
        """Return where a loop starts. An iteration that it sets counts if a load or a training led there."""
        first, runs = loop.first_step, self._job.runs
        if loop.trainer or first is None or first <= loop.start + 1:
            return loop.start
        goes_on = any(
            run.directory == directory and run.iteration == first - 1 for run in self._job.just_trained
        )
        return first if goes_on or runs.placement.has_loaded(first - 1) else loop.start

    def _sample_models(self, loop: Loop) -> None:
        if loop not in self._models and not self._job.is_failing:
            with log_errors("note the trained models"):
                self._models[loop] = TrainedModels(loop.models(), is_late=loop.steps > 0)

    def _note_models(self, loop: Loop, run: TrackedRun, failed: bool) -> None:
        """Remember the loop's models, so that a later evaluation of any of them finds its run."""
        sampled = self._models.pop(loop, TrainedModels([], is_late=True))
        own, others = sampled.at_end(loop, self._job.runs.placement, failed)
        last_put = max((at for _, at in list(loop.storage.latest().values())), default=loop.storage.iter)
        limit = loop.max_iteration or configs.max_iteration(self._job.config_of(run.directory, loop))
        iteration = max(0, min(last_put, limit - 1) if limit else last_put)
        provenance = Provenance(
            "the trained model", int(iteration), run.directory, run.folder, family=run.folder.id
        )
        self._job.runs.placement.trained(provenance, own, others, failed)


class TrainedModels:
    """Samples the models in sight when it is made, which should be early in the training."""

    def __init__(self, in_sight: list[Module], is_late: bool) -> None:
        self._is_late = is_late  # Whether steps have been taken already.
        self._before = WeakKeyDictionary({model: Weights(model) for model in in_sight})

    def at_end(self, loop: Loop, placement: Placement, failed: bool) -> tuple[list[Module], list[Module]]:
        """Return the trained model, and others such as its average. After a failure, no tensor is read."""
        candidates = (model for model in loop.models() if not placement.is_untouched(model, failed))
        changed = [model for model in candidates if self._has_changed(model, failed)]
        if loop.model is not None:
            own = [loop.model]
        else:
            own = list(filter(models.has_gradients, changed)) or list(filter(models.was_updated, changed))
        return own, [model for model in changed if not any(models.is_part_of(model, each) for each in own)]

    def _has_changed(self, model: Module, failed: bool) -> bool:
        if (failed or self._is_late) and models.was_updated(model):
            return True
        if model not in self._before:  # It was made during the training, as by a hook.
            return not self._is_late
        return not failed and not self._before[model].are_those_of(model)


class FollowLoggers(Subscriber):
    """Attaches the consoles to a logger that a project sets up while they listen, as Mask2Former does."""

    order, purpose = Order.RECORDING, "keep the log"

    @on(LoggerSetUp)
    def _logger_set_up(self, event: LoggerSetUp) -> None:
        for console in list(_attached):
            console.attach()
