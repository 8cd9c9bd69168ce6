"""The `Observer`, which turns calls of detectron2 and fvcore into events.

Each wrapper passes its call on unchanged. The exception is `launch`, which a subscriber may replace.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from detectron2.data import DatasetCatalog, build
from detectron2.engine import DefaultTrainer, TrainerBase, defaults
from detectron2.evaluation import evaluator as evaluation
from detectron2.utils import logger
from detectron2.utils.events import EventStorage, EventWriter, JSONWriter, TensorboardXWriter
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..delivery.faults import log_errors
from . import configs, evaluators, trainers
from . import events as e
from .checkpoints import url_being_loaded, watching_load
from .frames import function_locals
from .loops import Loops
from .patches import Original, afterwards, calling_frame, diverted, wrapped

_OF_LOOPS = (e.StorageEntered, e.TrainingStarted, e.StepStarted, e.HooksStarted, e.StepEnded, e.TrainingEnded)


class Observer:
    """Wraps the names that the wanted events come from, and hands each event to `emit`.

    A row of `table` says how to wrap, the class or module, the name, the wrapper, and the events that need
    the wrapper. A wrapper is called with the original function and then with the call's own arguments.
    """

    def __init__(self, emit: Callable[[e.Event], None]) -> None:
        self.loops = loops = Loops(emit)
        self.evaluations = 0  # How many evaluations are under way.
        self.emit = emit
        self._is_making_trainer = False
        self._installed: dict[tuple[Any, str], ExitStack] = {}
        evaluations = (e.EvaluationStarted, e.EvaluationEnded)
        self.table: list[tuple[Any, Any, str, Callable[..., Any], tuple[type[e.Event], ...]]] = [
            (diverted, sys.modules["detectron2.engine.launch"], "launch", self._launch, (e.LaunchCalled,)),
            (diverted, defaults, "default_setup", self._set_up, (e.ConfigChosen,)),
            (diverted, logger, "setup_logger", afterwards(self._logger_set_up), (e.LoggerSetUp,)),
            (wrapped, DefaultTrainer, "__init__", self._make_trainer, (e.ConfigChosen, e.JsonWriterMade)),
            (wrapped, type(DatasetCatalog), "get", afterwards(self._dataset_loaded), (e.DatasetLoaded,)),
            (diverted, build, "build_batch_data_loader", afterwards(self._loader_built), (e.LoaderBuilt,)),
            (wrapped, Checkpointer, "__init__", afterwards(self._checkpointer_made), (e.CheckpointerMade,)),
            (wrapped, Checkpointer, "load", self._load, (e.CheckpointLoaded,)),
            (wrapped, Checkpointer, "save", self._save, (e.CheckpointSaving, e.CheckpointSaved)),
            (wrapped, PeriodicCheckpointer, "step", loops.step_checkpointer, _OF_LOOPS),
            (wrapped, TrainerBase, "before_train", loops.before_train, _OF_LOOPS),
            (diverted, EventStorage, "__enter__", loops.enter, _OF_LOOPS),
            (wrapped, EventStorage, "iter", loops.set_iteration, _OF_LOOPS),
            (wrapped, EventStorage, "step", loops.step, _OF_LOOPS),
            (diverted, EventStorage, "__exit__", loops.exit, _OF_LOOPS),
            (wrapped, EventStorage, "put_image", partial(self._put, trainers.images), (e.MediaPut,)),
            (wrapped, EventStorage, "put_histogram", partial(self._put, trainers.histograms), (e.MediaPut,)),
            (wrapped, EventStorage, "clear_images", self._clear, (e.MediaClearing,)),
            (wrapped, EventStorage, "clear_histograms", self._clear, (e.MediaClearing,)),
            (wrapped, JSONWriter, "__init__", afterwards(self._json_writer_made), (e.JsonWriterMade,)),
            (wrapped, JSONWriter, "write", self._write, (e.StockWriting,)),
            (wrapped, TensorboardXWriter, "write", self._write, (e.StockWriting,)),
            (diverted, evaluation, "inference_on_dataset", self._evaluate, evaluations),
        ]

    def watch(self, wanted: set[type[e.Event]]) -> None:
        """Install the wrappers that these events need, and remove all others."""
        for patch, owner, name, around, served in self.table:
            if wanted.isdisjoint(served):
                self._installed.pop((owner, name), ExitStack()).close()
            elif (owner, name) not in self._installed:
                self._installed[owner, name] = ExitStack()
                self._installed[owner, name].enter_context(patch(owner, name, around))
        self.loops.watch(not wanted.isdisjoint(_OF_LOOPS))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Count the block as an evaluation, which may take long without being a hang."""
        self.evaluations += 1
        try:
            yield
        finally:
            self.evaluations -= 1

    def _launch(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        event = e.LaunchCalled([original])
        self.emit(event)
        return event.launchers[-1](*args, **kwargs)

    def _set_up(self, original: Original, cfg: configs.Config, *args: Any, **kwargs: Any) -> Any:
        if configs.is_config(cfg):
            self.emit(e.ConfigChosen(cfg, by_setup=True))
        return original(cfg, *args, **kwargs)

    def _logger_set_up(self, /, *args: Any, **kwargs: Any) -> None:
        self.emit(e.LoggerSetUp())

    def _make_trainer(
        self, original: Original, trainer: DefaultTrainer, cfg: configs.Config, *args: Any, **kwargs: Any
    ) -> None:
        if configs.is_config(cfg):
            self.emit(e.ConfigChosen(cfg, by_setup=False))
        # A trainer's `JSONWriter` announces no plain loop. Scripts also make trainers only for their models.
        self._is_making_trainer = True
        try:
            original(trainer, cfg, *args, **kwargs)
        finally:
            self._is_making_trainer = False

    def _dataset_loaded(self, records: Any, catalog: Any, /, name: str, *args: Any, **kwargs: Any) -> None:
        self.emit(e.DatasetLoaded(name, records))

    def _loader_built(self, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        self.emit(e.LoaderBuilt(loader))

    def _checkpointer_made(self, _: None, checkpointer: Checkpointer, /, *args: Any, **kwargs: Any) -> None:
        self.emit(e.CheckpointerMade(checkpointer))

    def _load(self, original: Original, checkpointer: Checkpointer, path: Any, *args: Any, **kw: Any) -> Any:
        with watching_load(checkpointer) as effects:
            extra_state = original(checkpointer, path, *args, **kw)
        if path:
            restored = args[0] if args else kw.get("checkpointables")
            initial = bool(checkpointer.checkpointables) and restored == []
            file = Path(os.path.abspath(path))
            is_own = file.parent == Path(os.path.abspath(checkpointer.save_dir or ""))
            resumes = is_own and bool(checkpointer.checkpointables) and not initial
            iteration = _iteration_in(extra_state)
            url = url_being_loaded(checkpointer, path)
            self.emit(e.CheckpointLoaded(checkpointer.model, file, iteration, initial, resumes, effects, url))
        return extra_state

    def _save(self, original: Original, checkpointer: Checkpointer, name: str, **state: Any) -> Any:
        if not (checkpointer.save_dir and checkpointer.save_to_disk):
            return original(checkpointer, name, **state)
        file = Path(os.path.abspath(checkpointer.save_dir), f"{name}.pth")
        loop = self.loops.training
        if loop and loop.model is None and checkpointer.checkpointables:
            loop.model = checkpointer.model
        save = partial(original, checkpointer, name, **state)
        result = None  # It stays so if a subscriber's context swallows the save's error and saves again.
        with ExitStack() as during:
            self.emit(e.CheckpointSaving(checkpointer, file, during, save))
            result = save()
        self.emit(e.CheckpointSaved(checkpointer, file, _iteration_in(state)))
        return result

    def _put(
        self,
        buffer: Callable[[Any], list[Any]],
        original: Original,
        storage: EventStorage,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self.emit(e.MediaPut(buffer(storage)))
        return original(storage, *args, **kwargs)

    def _clear(self, original: Original, storage: EventStorage) -> Any:
        self.emit(e.MediaClearing(storage))
        return original(storage)

    def _json_writer_made(self, _: None, writer: JSONWriter, /, *args: Any, **kwargs: Any) -> None:
        if not self._is_making_trainer:
            self.emit(e.JsonWriterMade(writer))

    def _write(self, original: Original, writer: EventWriter) -> Any:
        with ExitStack() as during:
            storages = trainers.entered()
            if storages:
                self.emit(e.StockWriting(writer, storages[-1], during))
            return original(writer)

    def _evaluate(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(evaluation.inference_on_dataset).bind(*args, **kwargs).arguments
        start = _describe_evaluation(arguments, calling_frame())
        with self.evaluating():
            try:
                with start.during:
                    self.emit(start)
                    results = original(*args, **kwargs)
            except BaseException as error:
                self.emit(e.EvaluationEnded(start, {}, error))
                raise
            named_results = results if isinstance(results, Mapping) else {}
            self.emit(e.EvaluationEnded(start, named_results, None, self.loops.is_unwinding))
        return results


def _describe_evaluation(arguments: Mapping[str, Any], caller: FrameType | None) -> e.EvaluationStarted:
    """Make the event for a call of `inference_on_dataset`, from its arguments and its caller's variables."""
    global_names = caller.f_globals if caller else {}
    local_names = function_locals(caller)
    evaluator = arguments["evaluator"]
    # An evaluator need not know its data set, but `DefaultTrainer.test` and its many copies do.
    names = [*map(evaluators.dataset_name, evaluators.members(evaluator)), local_names.get("dataset_name")]
    return e.EvaluationStarted(
        model=arguments["model"],
        dataset=next((name for name in names if isinstance(name, str)), None),
        cfg=configs.if_config(local_names.get("cfg")),
        visible_configs=configs.among([*local_names.values(), *global_names.values()]),
        loader=arguments["data_loader"],
        evaluator=evaluator,
        during=ExitStack(),
    )


def _iteration_in(state: Any) -> int | None:
    """Return the iteration in a checkpoint's extra state, or None if that holds no number under the key."""
    with log_errors("read a checkpoint's iteration", lambda error: None):  # Users save anything there.
        if "iteration" in state:
            return int(state["iteration"])
        return int(state["trainer"]["iteration"])
    return None
