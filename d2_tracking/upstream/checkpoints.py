"""Seeing what a load changes, saving atomically, and saving from one rank while the others are elsewhere.

fvcore writes a checkpoint and `last_checkpoint` in place, so a kill during a save leaves half a file. Here,
each goes to a *draft* beside its final path, which is renamed once it is complete.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import ParseResult

import torch
from fvcore.common.checkpoint import Checkpointer
from torch.distributed import distributed_c10d as c10d
from torch.nn import Module
from torch.optim import Optimizer

from ..delivery.faults import log_errors
from ..util import DRAFT_PREFIX, replacing, warn_once
from . import clearml_sdk, distributed, frames, schedules
from .models import search
from .patches import Original, afterwards, assigned, wrapped, wrapped_for

_ABANDONED_SECONDS = 10  # A draft that nobody has written to for so long is that of a killed process.
_TURN_SECONDS = 60  # How long a save in place waits for the drafts of other processes to be finished.
_open_drafts: set[Path] = set()

# By name, since they come from several libraries, which need not be installed.
_SHARDED_MODULES = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}
_SHARDED_TENSORS = {"DTensor", "ShardedTensor", "FlatParameter"}
_SHARDED_OPTIMIZERS = {"ZeroRedundancyOptimizer", "OSS", "DistributedFusedAdam", "DistributedFusedLAMB"}


@dataclass
class LoadEffects:
    """What one load of a checkpoint has changed, and what it has not."""

    missing: set[str] | None = None  # The model's keys that got no value. None if that is not known.
    unused: list[str] = field(default_factory=list)  # The file's keys that the model lacks.
    file_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of keys whose shapes differ.
    # The base learning rate of each parameter group, before and after the load. Empty if unknown.
    built_rates: list[float] = field(default_factory=list)
    loaded_rates: list[float] = field(default_factory=list)


@contextmanager
def watching_load(checkpointer: Checkpointer) -> Iterator[LoadEffects]:
    """Fill in the effects of the load that the checkpointer makes inside the block."""
    effects = LoadEffects()
    holders = list(checkpointer.checkpointables.values())
    guard = log_errors("follow the load of a checkpoint")

    def note_keys(keys: Any, /, *args: Any, **kwargs: Any) -> None:
        if hasattr(keys, "incorrect_shapes"):  # A subclass may return nothing.
            with guard:
                effects.unused = list(keys.unexpected_keys)
                effects.file_shapes = {key: tuple(shape) for key, shape, _ in keys.incorrect_shapes}
                effects.missing = set(keys.missing_keys)

    with guard:
        effects.built_rates = schedules.base_rates(holders) or schedules.present_rates(holders)
    with wrapped_for(checkpointer, "_load_model", afterwards(note_keys)):
        yield effects
    with guard:
        effects.loaded_rates = schedules.base_rates(holders)


def url_being_loaded(checkpointer: Checkpointer, path: object) -> str:
    """Return the URL from which fvcore's `Checkpointer.load` is loading `path`, or "" for a local file."""
    # On detectron2's main branch, `DetectionCheckpointer` downloads the file and hands fvcore the copy.
    parsed = getattr(checkpointer, "_parsed_url_during_load", None)
    given = parsed.geturl() if isinstance(parsed, ParseResult) else str(path)
    return given if "://" in given else ""


@contextmanager
def atomic_writes(checkpointer: Checkpointer) -> Iterator["AtomicPaths"]:
    """Make each file that the checkpointer writes inside the block complete or absent."""
    paths = checkpointer.path_manager
    atomic = paths if isinstance(paths, AtomicPaths) else AtomicPaths(paths)
    with assigned(checkpointer, "path_manager", atomic):
        yield atomic


@contextmanager
def atomic_if_possible(checkpointer: Checkpointer, save_again: Callable[[], object]) -> Iterator[None]:
    """Make the block's save atomic. If its draft cannot be written, save in place, as without us.

    A draft needs disk space beside the file that it replaces, and beside the drafts of other processes.
    Another process may also delete a draft as abandoned, as happens after the job was suspended.
    """
    if isinstance(checkpointer.path_manager, AtomicPaths):
        yield
        return
    try:
        with atomic_writes(checkpointer) as paths:
            yield
        return
    except OSError as error:
        if not paths.unfinished:
            raise
        why = error.strerror
    deadline = time.monotonic() + _TURN_SECONDS
    while _live_drafts(paths.unfinished.parent) and time.monotonic() < deadline:
        time.sleep(0.05)
    save_again()
    warn_once(
        f"{paths.unfinished.name} cannot be written beside its place ({why}), so it is saved in place. "
        "If the job is killed during such a save, that file is left incomplete.",
        __name__,
    )


def discard_drafts() -> None:
    """Delete this process's unfinished drafts. Call this before exiting in the middle of a save."""
    for draft in list(_open_drafts):
        with suppress(OSError):
            draft.unlink()


def _live_drafts(directory: Path) -> list[Path]:
    """Return the drafts that other processes are writing, and remove those that were abandoned."""
    live = []
    with suppress(OSError):
        for draft in set(directory.glob(f"{DRAFT_PREFIX}*")) - _open_drafts:
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()
                else:
                    live.append(draft)
    return live


class AtomicPaths:
    """Stands in for a `PathManager`. A local file that it opens for writing is replaced only when whole."""

    def __init__(self, paths: Any) -> None:
        self.unfinished: Path | None = None  # The file that is being written, or could not be.
        self._paths = paths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._paths, name)

    def open(self, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode not in ("w", "wb") or "://" in str(path):
            return self._paths.open(path, mode, *args, **kwargs)
        return self._replacing(Path(os.path.realpath(path)), mode)

    @contextmanager
    def _replacing(self, path: Path, mode: str) -> Iterator["_Draft"]:
        self.unfinished = path
        _live_drafts(path.parent)
        with replacing(path) as draft:
            _open_drafts.add(draft)
            try:
                with self._paths.open(str(draft), mode) as file:
                    writing = _Draft(file)
                    yield writing
                    if writing.error:
                        raise writing.error
                    file.flush()
                    with suppress(OSError):  # Not every mount can.
                        os.fsync(file.fileno())
            finally:
                _open_drafts.discard(draft)
        self.unfinished = None
        if mode == "wb":
            clearml_sdk.report_saved(path)


class _Draft:
    """A file that stores the first `OSError` of a write in `error`, and does not raise it.

    `torch.save` would replace that error by one of its own, and torch 1.13 would abort the process.
    """

    def __init__(self, file: IO[Any]) -> None:
        self.error: OSError | None = None
        self._file = file

    def __getattr__(self, name: str) -> Any:
        if name == "name":  # ClearML's SDK would register the draft as a model.
            raise AttributeError(name)
        return getattr(self._file, name)

    def write(self, data: Any) -> int:
        self._attempt(lambda: self._file.write(data))
        return len(data)

    def flush(self) -> None:
        self._attempt(self._file.flush)

    def _attempt(self, call: Callable[[], object]) -> None:
        try:
            if self.error is None:
                call()
        except OSError as error:
            self.error = error


class NeedsOtherRanks(Exception):
    """A collective was called where only one rank is at work."""


def sharded_model(models: Iterable[Module]) -> str | None:
    """Return the name of a class, such as FSDP's, that shards one of the models. None if there is none."""
    for model in models:
        for thing in (*model.modules(), *model.parameters()):
            names = _class_names(thing) & (_SHARDED_MODULES | _SHARDED_TENSORS)
            if names:
                return min(names)
    return None


def sharded_optimizers(holders: Iterable[object]) -> list[Optimizer]:
    """Return the sharded optimizers among these objects and their attributes, three levels deep."""
    return search(holders, lambda thing: bool(_class_names(thing) & _SHARDED_OPTIMIZERS), depth=3)


@contextmanager
def without_state(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Leave the per-parameter state out of the optimizers' `state_dict`. The rest loads as a fresh start."""

    def settings(optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**Optimizer.state_dict(optimizer), "state": {}}

    with ExitStack() as undo:
        for optimizer in optimizers:
            undo.enter_context(wrapped_for(optimizer, "state_dict", partial(settings, optimizer)))
        yield


@contextmanager
def no_collectives() -> Iterator[None]:
    """Keep this thread out of collectives, which would pair with whatever the other ranks are doing.

    A barrier is skipped. Any other collective raises `NeedsOtherRanks`.
    """
    thread = threading.get_ident()

    def barrier(original: Original, *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else original(*args, **kwargs)

    # Every collective begins with this check, also one that a script has imported by name.
    def check(original: Callable[[Any], bool], group: Any) -> bool:
        caller = sys._getframe(2)  # Frame 1 is the wrapper that `wrapped` has made.
        name = frames.collective(caller.f_globals["__name__"], caller.f_code.co_name)
        if name and threading.get_ident() == thread:
            raise NeedsOtherRanks(name)
        return original(group)

    with ExitStack() as undo:
        if distributed.has_group() and torch.distributed.get_world_size() > 1:
            undo.enter_context(wrapped(torch.distributed, "barrier", barrier))
            undo.enter_context(wrapped(c10d, "_rank_not_in_group", check))
        yield


def _class_names(thing: object) -> set[str]:
    return {kind.__name__ for kind in type(thing).__mro__}
