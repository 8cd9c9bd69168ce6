"""The places where `track` hooks into detectron2. All three of its stock tools pass through them."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from detectron2.data import build
from detectron2.engine import TrainerBase, defaults
from detectron2.evaluation import evaluator as evaluation
from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter, get_event_storage
from fvcore.common.checkpoint import Checkpointer

from ..capture import registry, taps
from ..capture.feed import holds_training
from ..capture.follower import Follower
from ..capture.ranks import is_main_process
from ..capture.writers import TrackerWriter, follower_of
from ..compat import configs, events
from ..compat.patches import Original, Patches, callers_locals
from ..delivery.boundary import contain
from ..detection.automatic import dataset_of, with_report
from . import clearml_edits
from .evaluations import Evaluations
from .launch import launch
from .pacing import LoopPacer, TrainerPacer

if TYPE_CHECKING:
    from .session import Session


class Seams:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._evaluations = Evaluations()
        self._parts: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._stock_writer_needs_media = False
        self._is_set_up = False  # From `default_setup` to the end of the training that follows.
        self._pacer = LoopPacer(self._write_unasked)

    @contextmanager
    def installed(self) -> Iterator[None]:
        patches = Patches()
        try:
            patches.wrap(sys.modules["detectron2.engine.launch"], "launch", _our_launch)
            if not self._session.options.disabled:
                taps.listen(self)
                taps.weights.file = taps.weights.iteration = None
                patches.wrap(defaults, "default_setup", self._default_setup)
                patches.wrap(defaults.DefaultTrainer, "__init__", self._make_trainer)
                patches.wrap(build, "build_batch_data_loader", self._build_loader)
                patches.wrap(Checkpointer, "load", self._load)
                patches.wrap(TrainerBase, "train", self._train)
                patches.wrap(JSONWriter, "__init__", self._make_json_writer)
                patches.wrap(JSONWriter, "write", self._json_write)
                self._pacer.install(patches)
                patches.wrap(EventStorage, "put_image", partial(_put_media, events.images))
                patches.wrap(EventStorage, "put_histogram", partial(_put_media, events.histograms))
                patches.wrap(evaluation, "inference_on_dataset", self._inference)
            yield
        finally:
            taps.stop_listening(self)
            patches.undo()

    def storage_clearing(self, storage: Any) -> bool:
        return False

    def storage_exiting(self, storage: Any, error: BaseException | None) -> None:
        self._evaluations.settle(storage)
        if self._session.follower and self._session.follower.follows(storage):
            self._is_set_up = False

    def checkpoint_saved(self, checkpointer: Any, file: Path, iteration: int | None) -> None:
        pass

    def _write(self, follower: Follower, storage: Any) -> None:
        self._tidy(follower, storage)
        follower.write(storage)

    def _tidy(self, follower: Follower, storage: Any) -> None:
        with contain("record"):
            self._evaluations.settle(storage)
            # Not what was read in this very round of writes: a later writer may still want it.
            if not self._stock_writer_needs_media and follower.recorder.iteration != storage.iter:
                follower.discard_recorded(storage)

    def _use(self, follower: Follower, cfg: Any = None) -> Follower:
        self._session.use(follower)
        if cfg is not None:
            self._session.cfg = follower.recorder.description.cfg = cfg
        follower.recorder.description.note(**self._parts)
        return follower

    def _use_config(self, cfg: Any) -> Follower:
        directory = configs.output_dir(cfg)
        return self._use(self._session.hold(registry.normal_form(directory) if directory else None), cfg)

    def _use_json_file(self, path: str | None) -> Follower:
        current = self._session.follower
        is_inside = path and current and current.recorder.place.holds(Path(path).absolute())
        if path is None or "://" in path or is_inside or self._is_set_up:
            return self._use(self._session.hold(None))
        return self._use(self._session.hold(registry.normal_form(os.path.dirname(path) or ".")))

    def _is_training(self) -> bool:
        follower, storage = self._session.follower, events.current_storage()
        return follower is not None and storage is not None and follower.follows(storage)

    def _default_setup(self, original: Original, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        if configs.is_config(cfg):
            if "clearml" in self._session.request.trackers:
                clearml_edits.apply_at_setup(cfg)
            self._use_config(cfg)
            self._is_set_up = bool(configs.output_dir(cfg))
        return original(cfg, *args, **kwargs)

    def _make_trainer(self, original: Original, trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        if configs.is_config(cfg) and "clearml" in self._session.request.trackers:
            clearml_edits.apply_unless_set_up(cfg)
        was_needless = self._pacer.needless
        original(trainer, cfg, *args, **kwargs)
        self._pacer.needless = was_needless  # A loop may borrow its model and loader, and not its writers.

    def _build_loader(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        self._note("loader", loader)
        return loader

    def _load(self, original: Original, checkpointer: Any, *args: Any, **kwargs: Any) -> Any:
        self._note("model", checkpointer.model)
        return original(checkpointer, *args, **kwargs)

    def _note(self, name: str, part: Any) -> None:
        if hasattr(part, "__weakref__") and not self._is_training():
            self._parts[name] = part
            if self._session.follower:
                self._session.follower.recorder.description.note(**self._parts)

    def _train(self, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        writers = list(events.writers(trainer))
        ours = [writer for writer in writers if isinstance(writer, TrackerWriter)]
        stock = [writer for writer in writers if isinstance(writer, JSONWriter)]
        cfg = trainer.cfg if configs.is_config(getattr(trainer, "cfg", None)) else None
        if ours:
            follower = self._use(follower_of(ours[0]), cfg)
        elif cfg is not None:
            follower = self._use_config(cfg)
        else:
            follower = self._use_json_file(events.json_path(stock[0]) if stock else None)
        self._stock_writer_needs_media = any(isinstance(writer, TensorboardXWriter) for writer in writers)
        added = [follower.attend(trainer)]
        if follower.recorder.active:
            write = None if ours or stock else partial(self._write, follower)
            trainer.register_hooks([pacer := TrainerPacer(partial(self._tidy, follower), write)])
            added.append(pacer)
        was_needless, self._pacer.needless = self._pacer.needless, True
        try:
            return original(trainer, *args, **kwargs)
        finally:
            self._stock_writer_needs_media, self._pacer.needless = False, was_needless
            events.hooks(trainer)[:] = [hook for hook in events.hooks(trainer) if hook not in added]

    def _make_json_writer(self, original: Original, writer: Any, *args: Any, **kwargs: Any) -> None:
        """All that announces a plain loop. A trainer has not started yet, and says more when it does."""
        original(writer, *args, **kwargs)
        self._pacer.needless = True
        if not self._is_training():
            with contain("follow a JSONWriter"):
                follower = self._use_json_file(events.json_path(writer))
                follower.window = events.json_window(writer)
                follower.expect_training()

    def _json_write(self, original: Original, writer: Any) -> Any:
        self._pacer.needless = True
        if is_main_process():
            follower = self._session.follower
            with contain("follow a JSONWriter"):
                follower = follower or self._use_json_file(events.json_path(writer))
            if follower:
                self._write(follower, get_event_storage())
        return original(writer)

    def _write_unasked(self, storage: Any) -> None:
        follower = None
        if is_main_process() and events.is_outermost(storage) and holds_training(storage):
            with contain("follow a loop"):
                follower = self._use(self._session.hold(None))
        if follower and not any(isinstance(writer, TrackerWriter) for writer in follower.writers):
            if not follower.follows(storage) and not taps.sighting(storage).start:
                follower.expect_training()
            self._write(follower, storage)

    def _inference(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(evaluation.inference_on_dataset).bind(*args, **kwargs)
        model, evaluator = call.arguments["model"], call.arguments["evaluator"]
        report = None
        with contain("prepare the evaluation report"):
            cfg = callers_locals().get("cfg")  # `DefaultTrainer.test` needs no `default_setup` before it.
            if self._session.cfg is None and configs.is_config(cfg) and not self._is_training():
                self._use_config(cfg)
            self._evaluations.settle(events.current_storage(), only_earlier=True)
            if self._session.options.evaluation_report:
                call.arguments["evaluator"], report = with_report(evaluator, model)
        results = original(*call.args, **call.kwargs)
        if (results or report) and is_main_process():
            with contain("record an evaluation"):
                if (follower := self._session.hold(None)).recorder.active:
                    self._evaluations.add(follower, results or {}, dataset_of(evaluator), model, report)
        return results


def _our_launch(original: Original, *args: Any, **kwargs: Any) -> Any:
    return launch(*args, **kwargs)


def _put_media(
    buffer: Callable[[Any], list[Any]], original: Original, storage: Any, *args: Any, **kwargs: Any
) -> Any:
    """Models put images on every rank, but only the main one has writers to clear them."""
    if not is_main_process():
        buffer(storage).clear()
    return original(storage, *args, **kwargs)
