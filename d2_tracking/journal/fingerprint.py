"""Telling one save of a checkpoint from another without reading all of it."""

import hashlib
import os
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
