"""Checkpoints that are complete or absent. fvcore writes both them and `last_checkpoint` in place."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fvcore.common.checkpoint import Checkpointer

from ..plumbing.files import DRAFT_PREFIX, replacing
from ..plumbing.messages import warn_once
from . import clearml_sdk

_ABANDONED_SECONDS = 10  # A draft that nobody has written to for so long is that of a killed process.
_TURN_SECONDS = 60
_open_drafts: set[Path] = set()


@contextmanager
def atomic_writes(checkpointer: Checkpointer) -> Iterator["AtomicPaths"]:
    paths = checkpointer.path_manager
    checkpointer.path_manager = atomic = paths if isinstance(paths, AtomicPaths) else AtomicPaths(paths)
    try:
        yield atomic
    finally:
        checkpointer.path_manager = paths


@contextmanager
def atomic_if_possible(checkpointer: Checkpointer, save_again: Callable[[], object]) -> Iterator[None]:
    """Make the block's save atomic. If its draft cannot be written, save in place, as without us.

    A draft needs room beside the file that it replaces, and beside the drafts of other processes. One of
    those may also take it for abandoned, as after the job was suspended.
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
    """Remove what this process is writing, since it is about to exit in the middle of that."""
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
                    yield (writing := _Draft(file))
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
    """A file that keeps a failed write to itself. torch would hide the error, and 1.13 aborts the process."""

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
