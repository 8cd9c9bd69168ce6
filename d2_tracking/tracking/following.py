"""Recording trainings under `track`, where no writer of ours names the directory or calls `write`."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path

from detectron2.utils.events import JSONWriter
from torch import is_grad_enabled

from ..capture.datasets import ImageKeys, image_keys, is_for_validation
from ..capture.facts import ConfigSnapshot
from ..core.clients import directory_of, normal_form
from ..core.datasets import note_loaded_sets
from ..core.dispatcher import Order, Subscriber, dispatcher, on
from ..core.job import job
from ..core.storage_reader import holds_training
from ..features.checks import check_loaded_set
from ..upstream import configs, trainers
from ..upstream import events as e
from ..upstream.events import Loop

_PERIOD = 20  # That of `DefaultTrainer`'s `PeriodicWriter`.


class FollowTrainings(Subscriber):
    """Finds each training's output directory, and records whenever its `JSONWriter` writes.

    A training without any writer is recorded every 20 iterations.
    """

    order = Order.TRACKING
    purpose = "follow the training"

    def __init__(self) -> None:
        self.has_seen_a_loop = False
        self._is_set_up = False  # From `default_setup` to the end of the training that follows.
        self._json_writer: Callable[[], JSONWriter | None] = lambda: None  # The latest outside a trainer.
        self._loaded: ImageKeys = {}
        self._with_writer: weakref.WeakSet[Loop] = weakref.WeakSet()
        self._with_gradients: weakref.WeakSet[Loop] = weakref.WeakSet()

    @on(e.ConfigChosen, may_raise=True)
    def _config_chosen(self, event: e.ConfigChosen) -> None:
        if not job.directory_of(dispatcher.loops.training):
            job.use(directory_of(event.cfg) or job.directory_in_use(), event.cfg)
            self._json_writer = lambda: None
            if event.by_setup:
                self._is_set_up = directory_of(event.cfg) is not None
                job.forget_log()

    @on(e.DatasetLoaded)
    def _dataset_loaded(self, event: e.DatasetLoaded) -> None:
        if job.records():
            self._loaded[event.name] = image_keys(event.records)
            if job.clients.options(None).checks != "off":
                check_loaded_set(event, job.config)

    @on(e.LoaderBuilt)
    def _loader_built(self, event: e.LoaderBuilt) -> None:
        if not job.records():
            return
        note_loaded_sets(event.loader, self._loaded)
        configured = [] if job.config is None else ConfigSnapshot(job.config).datasets("train")
        if not is_for_validation(event.loader, configured, self._loaded):
            job.note_loader(event.loader)

    @on(e.JsonWriterMade)
    def _json_writer_made(self, event: e.JsonWriterMade) -> None:
        self._json_writer = weakref.ref(event.writer)
        if job.ranks.is_main and not job.directory_of(dispatcher.loops.training):
            job.announce_loop(self._directory_for(event.writer))

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        self.has_seen_a_loop = True
        trainer = event.loop.trainer
        if trainer is None or not job.ranks.is_main:
            return
        ours = [client.directory for client in job.clients if client.serves(trainer)]
        stock = [writer for writer in trainers.writers(trainer) if isinstance(writer, JSONWriter)]
        if ours or stock:
            self._with_writer.add(event.loop)
        cfg = configs.of(trainer)
        directory = ours[0] if ours else directory_of(cfg)
        if not directory:
            directory = self._directory_for(stock[0]) if stock else job.directory_in_use()
        job.use(directory, cfg)
        job.begin_training(event.loop, directory)

    @on(e.MediaPut)
    def _media_put(self, event: e.MediaPut) -> None:
        if not job.ranks.is_main:  # Models put images on every rank, but only the main one has writers.
            event.buffer.clear()

    @on(e.StockWriting)
    def _stock_writing(self, event: e.StockWriting) -> None:
        if isinstance(event.writer, JSONWriter) and job.ranks.is_main:
            self._with_writer.add(dispatcher.loops.of(event.storage))
            directory = job.directory_of(dispatcher.loops.training)
            if directory is None:
                directory = self._directory_for(event.writer)
                if directory != job.directory:
                    job.use(directory)
            job.write(event.storage, directory, trainers.json_window(event.writer))

    @on(e.StepEnded)
    def _step_ended(self, event: e.StepEnded) -> None:
        done = (event.loop.completed or 0) + 1
        if event.loop.steps == 1 and is_grad_enabled():
            self._with_gradients.add(event.loop)
        if done % _PERIOD == 0 or done == event.loop.max_iteration:
            self._write_unasked(event.loop)

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        if event.error is None and (not event.loop.trainer or event.loop.ends_after is not None):
            self._write_unasked(event.loop)
        if job.directory_of(event.loop):
            self._is_set_up = False

    def _write_unasked(self, loop: Loop) -> None:
        """Record a loop that has no writer. A plain loop must have gradients and a loss, to be a training."""
        if loop in self._with_writer or not job.ranks.is_main:
            return
        if not loop.trainer:
            writer = self._json_writer()
            if job.clients.waiting_writers() or (writer and not trainers.is_closed(writer)):
                return
            if loop not in self._with_gradients or not holds_training(loop.storage):
                return
        job.write(loop.storage, job.directory_of(loop) or job.directory_in_use())

    def _directory_for(self, writer: JSONWriter) -> str:
        """Return the output directory of the training that a `JSONWriter` writes for.

        That is the directory in use if `default_setup` has named it, or if the writer's file is remote or
        lies inside it. Otherwise it is the folder of that file.
        """
        path = trainers.json_path(writer)
        if path is None or "://" in path or self._is_set_up:
            return job.directory_in_use()
        if job.directory and job.clients.output_dir(job.directory).holds(Path(path).absolute()):
            return job.directory
        return normal_form(os.path.dirname(path) or ".")
