"""Following each storage into the runs that it belongs to."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from fvcore.common.checkpoint import Checkpointer
from torch.nn import Module
from torch.utils.data import DataLoader

from ..compat import clearml_sdk, configs, models, storages
from ..delivery.boundary import contain
from ..observe import events as e
from ..observe.loop import Loop
from .clients import Client
from .placement import Provenance
from .storage_reader import StorageReader, holds_only_results, holds_training
from .subscribers import Order, Subscriber, on
from .tracked_run import RunState, TrackedRun
from .weights import Weights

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
        self._runs: dict[Loop, dict[str, TrackedRun]] = {}  # Those that end with a loop, by directory.
        self._results: WeakKeyDictionary[Loop, TrackedRun | None] = (
            WeakKeyDictionary()
        )  # Of its last evaluation.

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
            stock = storages.writers(self._job.observer.loops.of(storage).trainer)
            windows = (storages.json_window(writer) for writer in stock if isinstance(writer, JSONWriter))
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
            start = loop.start + (run is not None and loop.start > 0)
            if run:
                job.end_results(self._runs[loop].pop(directory))
            run = job.begin_training(directory, loop, start)
            self.is_announced = False
            self._runs.setdefault(loop, {})[directory] = self.reader(loop.storage, directory).run = run
            return run

    def under_way(self, directory: str | None) -> tuple[Loop | None, TrackedRun | None]:
        """Return the loop that an evaluation happens in, and its run if it trains."""
        job, entered = self._job, storages.entered()
        for loop in reversed(self._runs):
            if runs := [run for run in self.runs_of(loop) if directory in (None, run.directory)]:
                return loop, runs[0]
        if entered and holds_training(entered[-1]):
            job.subscribers.add(self)  # A `TrackingEvaluator` may be all that there is of ours.
            loop = job.observer.loops.of(entered[-1])
            return loop, self.begin(loop, directory or job.directory_in_use())
        return job.observer.loops.of(
            entered[-1]
        ) if entered and job.observer.loops.is_watching else None, None

    def note_results(self, loop: Loop | None, run: TrackedRun | None) -> None:
        """Take note that a loop evaluates. If it is written later, it holds results for the same run."""
        if loop:
            self._results[loop] = run

    def write(self, storage: EventStorage, directory: str, smoothed: bool = True) -> None:
        """Record what is new in a storage. Without `smoothed`, losses and the like get no point."""
        job = self._job
        with job.lock, contain("record"):
            loop = job.observer.loops.of(storage)
            job.evaluations.settle(storage)
            run, reader = self._runs.get(loop, {}).get(directory), self.reader(storage, directory)
            if not (run and run.is_training):
                is_due = reader.has_news(storage) and job.records(directory)
                run = self._run_for(loop, directory, reader) if is_due else None
            if run:
                reader.record_scalars(storage, run, smoothed)
                reader.record_media(storage, run)
                if loop in self._runs and run.is_training:
                    run.iteration = int(storage.iter)
                run.record(*run.checkpoints.take(run.folder.path, now=storage.iter))

    def discard_recorded(self, storage: EventStorage) -> None:
        for reader in self._readers.get(storage, {}).values():
            reader.discard_recorded(storage)

    def end_all(self, error: BaseException | None, but_for: Collection[str | None]) -> None:
        """End the trainings that are under way, but for those in the given directories."""
        for storage in storages.entered():
            self._job.evaluations.settle(storage)
        for loop in [loop for loop, runs in self._runs.items() if runs.keys().isdisjoint(but_for)]:
            self._end(loop, error, {})

    @on(e.StorageEntered)
    def _entered(self, event: e.StorageEntered) -> None:
        if len(storages.entered()) == 1:
            self._job.expect_work()

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        for client in self._job.clients:
            self.join(client, event.loop)

    def join(self, client: Client, loop: Loop) -> None:
        """Begin the run of a writer whose trainer has started."""
        if loop.trainer and client.directory and client.serves(loop.trainer):
            client.is_spent = False
            self.begin(loop, client.directory)

    @on(e.StepStarted)
    def _step_started(self, event: e.StepStarted) -> None:
        self._job.evaluations.settle(event.loop.storage)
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
        with job.lock:
            for directory in dict.fromkeys([*self._readers.get(storage, ()), *self._expected_directories()]):
                reader = self.reader(storage, directory)
                if reader.run and reader.run.is_training:
                    reader.record_media(storage, reader.run)
                else:
                    reader.take_media(storage)

    @on(e.CheckpointLoaded)
    def _loaded(self, event: e.CheckpointLoaded) -> None:
        if self._job.records() and isinstance(event.model, Module):
            self.parts["model"] = event.model
            with self._job.lock:
                self._job.just_trained = []
                self._job.runs.note_load(event, self._job.directory_in_use())

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        """Begin a plain loop's run now, while `last_checkpoint` still names what it resumed from."""
        job, loop = self._job, self._job.observer.loops.training
        if loop and not self.runs_of(loop) and (loop.has_started or holds_training(loop.storage)):
            self.parts["model"] = event.checkpointer.model
            for directory in self._expected_directories():
                if job.clients.place(directory).holds(event.file):
                    self.begin(loop, directory)

    @on(e.CheckpointSaved)
    def _saved(self, event: e.CheckpointSaved) -> None:
        job, loop, model = self._job, self._job.observer.loops.training, event.checkpointer.model
        with job.lock:
            runs, iteration = self.runs_of(loop), loop.storage.iter if loop else None
            runs = runs or [run for run in job.runs.open if run.state is RunState.PREPARED]
            if not runs and job.records():
                found = job.runs.provenance(model, None, job.directory_in_use())
                if found.run_exists and job.clients.place(str(found.directory)).holds(event.file):
                    runs, iteration = [job.runs.at(found.folder, str(found.directory))], found.iteration
            if not runs:
                return
            own = Weights(model if loop is None or loop.model is None else loop.model).mark
            marks = [Weights(each).mark for each in (model, *_also_saved_by(event.checkpointer))]
            is_own = loop is None or loop.model is None or models.is_part_of(loop.model, model)
            others = [mark for mark in marks[is_own:] if mark not in ("", own)]
            iteration = int(iteration or 0) if event.iteration is None else event.iteration
            for run in runs:
                run.note_saved(event.file, iteration, marks[0], others)
                job.offer_checkpoints(run)

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        job, loop = self._job, event.loop
        with job.lock:
            has_failed_early = (
                event.error is not None and not self.runs_of(loop) and loop not in self._results
            )
            if has_failed_early and len(storages.entered()) == 1:
                for directory in self._expected_directories(holds_training(loop.storage)):
                    self.begin(loop, directory)
            self._end(loop, event.error, event.variables() if self.runs_of(loop) and not loop.trainer else {})

    def _expected_directories(self, is_training: bool = True) -> list[str]:
        """Return where a loop would be recorded. One that may be no training counts only if announced."""
        job = self._job
        found = [str(client.directory) for client in job.clients.waiting_writers()]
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
        if run is None:
            known = reader.run or self._results.get(loop)
            found = (
                Provenance("", None, known.directory, known.folder)
                if known
                else job.runs.likeliest(directory)
            )
            run = job.begin_results(found, directory, int(storage.iter), None)
            self._runs.setdefault(loop, {})[directory] = run
        return run

    def _end(self, loop: Loop, error: BaseException | None, variables: Mapping[str, Any]) -> None:
        job, storage = self._job, loop.storage
        job.evaluations.settle(storage)
        for directory, reader in list(self._readers.get(storage, {}).items()):
            if reader.run:  # Losses get a point only at an iteration that was written, as in `metrics.json`.
                self.write(storage, directory, smoothed=reader.read_at == storage.iter)
        runs, trained = self._runs.pop(loop, {}), False
        for run in runs.values():
            if run.is_training and not trained:
                trained = True
                with contain("note the trained models"):
                    self._note_models(loop, run, variables, failed=error is not None)
        for run in runs.values():
            job.end_training(run, error) if run.is_training else job.end_results(run, error)
        for client in job.clients:
            client.is_spent |= client.directory in runs
            if client.is_closed and not any(run.is_training for run in job.runs.open):
                job.release(client)
        job.refresh()

    def _note_models(self, loop: Loop, run: TrackedRun, variables: Mapping[str, Any], failed: bool) -> None:
        """Remember the loop's models, so that a later evaluation of any of them finds its run."""
        if trainer := loop.trainer:
            around = list(models.held_by([trainer, *storages.hooks(trainer)]))
        else:
            visible = [*models.among(variables.values()), *models.held_by([variables.get("self")])]
            around = list(filter(models.was_trained, visible))
        last_put = max((at for _, at in list(loop.storage.latest().values())), default=loop.storage.iter)
        limit = loop.max_iteration or configs.max_iteration(self._job.config_of(run.directory, loop))
        iteration = max(0, min(last_put, limit - 1) if limit else last_put)
        provenance = Provenance("the trained model", int(iteration), run.directory, run.folder)
        self._job.runs.placement.trained(provenance, loop.model, around, failed)


def _also_saved_by(checkpointer: Checkpointer) -> list[Module]:
    return models.among(checkpointer.checkpointables.values())
