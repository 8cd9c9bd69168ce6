"""Telling one save of a checkpoint from another without reading all of it."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

_PIECES = 16
_PIECE_BYTES = 1 << 12
_TAIL_BYTES = 1 << 18


def fingerprint(path: Path) -> str:
    """The size, the tail and a few samples. torch saves a zip, whose tail lists its members' checksums."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for piece in range(_PIECES):
            file.seek(size * piece // _PIECES)
            digest.update(file.read(_PIECE_BYTES))
        file.seek(max(0, size - _TAIL_BYTES))
        digest.update(file.read(_TAIL_BYTES))
    return f"{size}:{digest.hexdigest()}"


def cached_fingerprint(path: Path) -> str:
    """Return `fingerprint`, reading the file again only once it has changed. It is for callers that poll."""
    stat = path.stat()
    return _fingerprint_of_version(path, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=1024)
def _fingerprint_of_version(path: Path, size: int, changed: int) -> str:
    return fingerprint(path)
