"""Checkpoints that are complete or absent. fvcore writes both them and `last_checkpoint` in place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fvcore.common.checkpoint import Checkpointer

from ..plumbing.files import replacing


@contextmanager
def atomic_writes(checkpointer: Checkpointer) -> Iterator[None]:
    paths = checkpointer.path_manager
    checkpointer.path_manager = paths if isinstance(paths, _AtomicPaths) else _AtomicPaths(paths)
    try:
        yield
    finally:
        checkpointer.path_manager = paths


class _AtomicPaths:
    """Stands in for a `PathManager`."""

    def __init__(self, paths: Any) -> None:
        self._paths = paths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._paths, name)

    def open(self, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode not in ("w", "wb") or "://" in str(path):
            return self._paths.open(path, mode, *args, **kwargs)
        return self._replacing(Path(os.path.realpath(path)), mode)

    @contextmanager
    def _replacing(self, path: Path, mode: str) -> Iterator[IO[Any]]:
        with replacing(path) as draft, self._paths.open(str(draft), mode) as file:
            yield file
            file.flush()
            with suppress(OSError):  # Not every mount can.
                os.fsync(file.fileno())
