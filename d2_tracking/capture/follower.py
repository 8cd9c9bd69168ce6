"""Following training, step by step, into a `Recorder`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from detectron2.engine import HookBase
from detectron2.utils.events import JSONWriter

from ..compat import configs, events
from ..delivery.boundary import contain
from ..journal.records import Scalars
from ..plumbing.messages import logger
from . import taps
from .checkpoints import Checkpoints
from .feed import Feed, first_iteration, holds_only_results
from .provenance import provenance
from .recorder import Recorder
from .recording import Recording
from .scalars import SeriesLimit
from .weights import mark_of


class Follower:
    """Shared by a process's writers on one output directory. No method but `write` ever raises, and that
    only to interrupt training after an Abort."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.held = False  # By `track`, which ends the run itself.
        self.window = 20  # Of the `JSONWriter`, whose values ours must equal.
        self.writers: WeakSet[Any] = WeakSet()
        self.spent = False  # Whether its training is over, so that a new writer means a new one.
        self._feeds: WeakKeyDictionary[Any, Feed] = WeakKeyDictionary()
        self._limit = SeriesLimit(lambda what, count: recorder.reopen().drop(what, count))
        self._checkpoints = Checkpoints()
        self._max_iteration: int | None = None
        self._begun = False
        self._results_only = False
        self._ends_with_storage = False
        recorder.before_end = lambda: self._record_checkpoints(ending=True)

    def listen(self) -> None:
        if self.recorder.active:
            taps.listen(self)
            self.recorder.console.attach()

    def attend(self, trainer: Any) -> HookBase | None:
        """Be told when the trainer starts. Returns the hook that this added, if any."""
        hooks = events.hooks(trainer)
        if not self.recorder.active or any(getattr(hook, "follower", None) is self for hook in hooks):
            return None
        if (storage := events.current_storage()) is not None and storage is getattr(trainer, "storage", None):
            if not self.follows(storage):  # A hook made the writer, and the list of hooks is being walked.
                self.trainer_starts(trainer)
            return None
        trainer.register_hooks([hook := _Attendant(self)])
        hooks.insert(0, hooks.pop())  # People reorder hooks by their places from the end.
        return hook

    def expect_training(self) -> None:
        """The next storage is another training's, not more of the last."""
        self._begun = self._results_only = False

    def follows(self, storage: Any) -> bool:
        return storage in self._feeds

    def trainer_starts(self, trainer: Any) -> None:
        with self.recorder.lock, contain("begin the run"):
            description = self.recorder.description
            if configs.is_config(cfg := getattr(trainer, "cfg", None)):
                description.cfg = cfg
            description.note(
                model=getattr(trainer, "model", None), loader=getattr(trainer, "data_loader", None)
            )
            stock = (writer for writer in events.writers(trainer) if isinstance(writer, JSONWriter))
            self.window = next(map(events.json_window, stock), self.window)
            self._max_iteration, self._ends_with_storage = int(trainer.max_iter), True
            self.expect_training()
            if self.recorder.active:
                self._feed(trainer.storage)
                self._recording(trainer.storage)

    def write(self, storage: Any) -> None:
        self.read(storage)
        self.interrupt_if_aborted()

    def read(self, storage: Any, smoothed: bool = True) -> None:
        if not self.recorder.active:
            return
        with self.recorder.lock, contain("record"):
            feed = self._feed(storage)
            if (self._begun and self.recorder.recording) or feed.has_news(storage):
                recording = self._recording(storage)
                config = self.recorder.description.config
                batch = config.images_per_step if config else None
                self._checkpoints.evaluated(feed.record_scalars(storage, recording, batch, smoothed))
                self.recorder.iteration = int(storage.iter)
                feed.record_media(storage, recording)
                self._record_checkpoints(ending=False)

    def discard_recorded(self, storage: Any) -> None:
        """Bound the buffers of a storage that no writer clears."""
        if self.follows(storage) and not taps.sighting(storage).cleared:
            self._feeds[storage].discard_recorded(storage)

    def interrupt_if_aborted(self) -> None:
        if self.recorder.interrupt and not self.spent and sys.exc_info()[1] is None:
            self.recorder.interrupt = False
            reason = self.recorder.verdict[1] if self.recorder.verdict else "Abort"
            logger.warning("%s: interrupting training.", reason)
            raise KeyboardInterrupt(reason)

    def close(self) -> None:
        storage = events.current_storage()
        if storage is not None and self.follows(storage):
            if taps.sighting(storage).start is not None:
                self._ends_with_storage = True  # Later hooks may still put results, or raise.
                return
            self._read_the_rest(storage)
        if not self.held:
            self.finish(sys.exc_info()[1])

    def finish(self, error: BaseException | None = None) -> None:
        self.spent = True
        taps.stop_listening(self)
        self.recorder.finish(error)
        self.recorder.console.detach()

    @contextmanager
    def evaluation(self, model: Any, iteration: int | None = None) -> Iterator[tuple[Recording, int]]:
        """Where an evaluation's results go, and at which iteration. Needs an active recorder."""
        storage = events.current_storage()
        training = storage is not None and (self.follows(storage) or bool(storage.histories()))
        was_open = self.recorder.recording is not None
        with self.recorder.lock:
            if training:
                self._feed(storage)
                recording, found = self._recording(storage), int(storage.iter)  # type: ignore[union-attr]
            else:
                seen = taps.weights if self.held or self._begun else taps.Weights()
                checkpoint, found = provenance(
                    model, seen, self.recorder.place, self.recorder.description.cfg
                )
                recording = self.recorder.begin_evaluation(
                    checkpoint, found if iteration is None else iteration
                )
        try:
            yield recording, found if iteration is None else iteration
        finally:
            if not (self.held or training or was_open):
                self.recorder.finish(sys.exc_info()[1])

    def record_results(self, recording: Recording, iteration: int, results: dict[str, float]) -> None:
        """For results that reach no storage."""
        with self.recorder.lock:
            if values := {name: value for name, value in results.items() if self._limit.admit(name, 1)}:
                recording.append(Scalars(iteration=iteration, values=values))
                self._checkpoints.evaluated({iteration: values})

    def storage_clearing(self, storage: Any) -> bool:
        if not self.follows(storage):
            return False
        with self.recorder.lock:
            self._feeds[storage].record_media(storage, self._recording(storage))
        return True

    def storage_exiting(self, storage: Any, error: BaseException | None) -> None:
        failed_early = error is not None and not self._begun and events.is_outermost(storage)
        if not (self.follows(storage) or failed_early) or not self.recorder.active:
            return
        if failed_early:
            self._recording(storage)
        self._read_the_rest(storage)
        self.spent = True
        if self.recorder.recording and self.recorder.recording.role == "training":
            taps.weights.file = None
            taps.weights.iteration = min(storage.iter, (self._max_iteration or storage.iter + 1) - 1)
        if self.held:
            self.recorder.note_error(error)
        elif error is not None or self._ends_with_storage:
            self._ends_with_storage = False
            self.finish(error)

    def checkpoint_saved(self, checkpointer: Any, file: Path, iteration: int | None) -> None:
        recorder, storage = self.recorder, events.current_storage()
        is_ours = recorder.place.holds(file) or (storage is not None and self.follows(storage))
        if not recorder.active or not is_ours or (storage is None and not recorder.recording):
            return
        with recorder.lock:
            recorder.description.note(model=checkpointer.model)
            if storage is not None and not self._begun:
                self._feed(storage)
                self._recording(storage)
            if iteration is None:
                iteration = int(storage.iter) if storage is not None else taps.weights.iteration or 0
            if recorder.folder and recorder.recording:
                self._checkpoints.saved(file, iteration, recorder.options.checkpoints)
                recorder.folder.note_saved(file.name, iteration, mark_of(checkpointer.model))

    def _read_the_rest(self, storage: Any) -> None:
        """Losses get a point only at an iteration that was written, as in `metrics.json`."""
        self.read(storage, smoothed=self.recorder.iteration == storage.iter)

    def _feed(self, storage: Any) -> Feed:
        if storage not in self._feeds:
            self._feeds[storage] = Feed(self.window, self.recorder.options.every_iteration, self._limit)
            if sys.exc_info()[1] is None and self._begun:
                self.recorder.verdict = None  # The caller dealt with the failure, and goes on.
            self.spent = False
            self.listen()
        return self._feeds[storage]

    def _recording(self, storage: Any) -> Recording:
        if self._begun and not self._results_only:
            return self.recorder.reopen()
        start = first_iteration(storage)
        was_results_only, self._results_only = self._results_only, start > 0 and holds_only_results(storage)
        self._begun = True
        if self._results_only:
            return self.recorder.begin_evaluation(None, start)
        cfg = self.recorder.description.cfg
        limit = self._max_iteration or configs.max_iteration(cfg)
        # It was training after all, and its first iteration is recorded already.
        recording = self.recorder.begin_training(start + (was_results_only and start > 0), limit)
        self._checkpoints.forget_evaluations()  # An earlier training's, whose checkpoints have just gone out.
        return recording

    def _record_checkpoints(self, ending: bool) -> None:
        recorder, description = self.recorder, self.recorder.description
        if self._checkpoints and recorder.folder:
            text = description.config.text if description.config else ""
            recorder.record(*self._checkpoints.ready(ending, recorder.folder.path, text, description.classes))


class _Attendant(HookBase):
    """Stateless, so that checkpoints stay as they are."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower

    def before_train(self) -> None:
        self.follower.trainer_starts(self.trainer)

    def before_step(self) -> None:
        self.follower.interrupt_if_aborted()
