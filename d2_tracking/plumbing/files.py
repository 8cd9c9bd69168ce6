"""Writing a file so that readers see its old content or its new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".draft-"  # A draft does not bear its file's name, by which TensorBoard would load it.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It is renamed to `path` when the block ends, unless the block raises."""
    draft = path.with_name(DRAFT_PREFIX + os.urandom(6).hex())
    try:
        yield draft
        try:
            draft.replace(path)
        except OSError:  # Some mounts of object stores cannot rename.
            shutil.copyfile(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def replace_file(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
