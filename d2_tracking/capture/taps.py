"""Watching `EventStorage` and `Checkpointer`, for as long as anyone listens.

A writer is made before its storage exists, the stock writer may clear images before ours has been
called once, and when the final evaluation raises no writer is called at all. So the classes are
wrapped. The wrappers only look: every call goes through unchanged.
"""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from detectron2.utils.events import EventStorage, TensorboardXWriter
from fvcore.common.checkpoint import Checkpointer

from ..compat import clearml_sdk, events
from ..compat.patches import Original, Patches
from ..delivery.boundary import contain

_MOST_KEPT = 500


class Listener(Protocol):
    def storage_clearing(self, storage: Any) -> bool:
        """Return True after taking the storage's images and histograms."""

    def storage_exiting(self, storage: Any, error: BaseException | None) -> None: ...

    def checkpoint_saved(self, checkpointer: Any, file: Path, iteration: int | None) -> None: ...


@dataclass
class Sighting:
    """What was seen of one storage."""

    start: int | None = None  # None if it was entered before we watched: then its exit goes unseen too.
    cleared: bool = False  # Whether some writer clears it.
    # What was cleared before any listener took it.
    images: list[Any] = field(default_factory=list)
    histograms: list[Any] = field(default_factory=list)


@dataclass
class Weights:
    """Where the model's weights came from: a checkpoint, or with no `file` training in this process."""

    file: Path | None = None
    iteration: int | None = None
    initial: bool = False  # Loaded to start a training from, without that training's state.


weights = Weights()
_sightings: WeakKeyDictionary[Any, Sighting] = WeakKeyDictionary()
_listeners: WeakSet[Listener] = WeakSet()
_patches = Patches()


def listen(listener: Listener) -> None:
    if not _patches:
        _patches.wrap(EventStorage, "__enter__", _enter)
        _patches.wrap(EventStorage, "__exit__", _exit)
        _patches.wrap(EventStorage, "clear_images", partial(_clear, "images"))
        _patches.wrap(EventStorage, "clear_histograms", partial(_clear, "histograms"))
        _patches.wrap(Checkpointer, "save", _save)
        _patches.wrap(Checkpointer, "load", _load)
        _patches.wrap(TensorboardXWriter, "write", _stock_write)
    _listeners.add(listener)


def stop_listening(listener: Listener) -> None:
    _listeners.discard(listener)
    if not _listeners:
        _patches.undo()


def sighting(storage: Any) -> Sighting:
    return _sightings.get(storage) or _sightings.setdefault(storage, Sighting())


def _enter(original: Original, storage: Any) -> Any:
    sighting(storage).start = storage.iter
    return original(storage)


def _exit(original: Original, storage: Any, kind: Any, error: BaseException | None, trace: Any) -> Any:
    try:
        for listener in list(_listeners):
            with contain("record the end of training"):
                listener.storage_exiting(storage, error)
    finally:
        result = original(storage, kind, error, trace)
    return result


def _clear(what: str, original: Original, storage: Any) -> Any:
    with contain(f"record {what}"):
        seen = sighting(storage)
        seen.cleared = True
        if not [listener for listener in list(_listeners) if listener.storage_clearing(storage)]:
            kept = getattr(seen, what)
            kept[:] = kept[-_MOST_KEPT:] + getattr(events, what)(storage)
    return original(storage)


def _stock_write(original: Original, writer: Any) -> Any:
    """After `Task.init`, ClearML's SDK would send what this writer writes as a second set of series."""
    recorders = (getattr(listener, "recorder", None) for listener in list(_listeners))
    doubled = any(recorder and recorder.reports_to("clearml") for recorder in recorders)
    with clearml_sdk.tensorboard_capture_paused() if doubled else nullcontext():
        return original(writer)


def _save(original: Original, checkpointer: Any, name: str, **state: Any) -> Any:
    result = original(checkpointer, name, **state)
    with contain("record a checkpoint"):
        if checkpointer.save_dir and checkpointer.save_to_disk:
            file = Path(os.path.realpath(checkpointer.save_dir), f"{name}.pth")
            iteration = _iteration_in(state)
            for listener in list(_listeners):
                listener.checkpoint_saved(checkpointer, file, iteration)
    return result


def _load(original: Original, checkpointer: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    rest = original(checkpointer, path, *args, **kwargs)
    with contain("follow a checkpoint"):
        if path:
            weights.file, weights.iteration = Path(os.path.abspath(path)), _iteration_in(rest) or 0
            restored = args[0] if args else kwargs.get("checkpointables")
            weights.initial = bool(checkpointer.checkpointables) and restored == []
    return rest


def _iteration_in(state: dict[str, Any]) -> int | None:
    iteration = state.get("iteration", (state.get("trainer") or {}).get("iteration"))
    return None if iteration is None else int(iteration)
