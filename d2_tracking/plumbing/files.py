"""Writing files that readers see whole or not at all, and that no more people can read than before."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".draft-"  # A draft does not bear its file's name, by which TensorBoard would load it.
PRIVATE, PUBLIC = 0o600, 0o666  # Modes for a new file. The umask still applies.

_ACL = "system.posix_acl_access"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It is renamed to `path` when the block ends, unless the block raises.

    A file that is replaced keeps its permissions.
    """
    draft = path.with_name(DRAFT_PREFIX + os.urandom(6).hex())
    try:
        if path.exists() and not path.stat().st_mode & stat.S_IROTH:
            draft.touch(PRIVATE)
        yield draft
        with suppress(OSError):
            _copy_permissions(path, draft)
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


def state_directory() -> Path:
    """Return the folder for what we keep for this user, apart from any output directory."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "d2-tracking")


def is_public(file: Path) -> bool:
    """Return whether every user may read a file, and enter each folder on the way to it."""
    file = file.resolve()
    can_be_reached = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
    return can_be_reached and bool(file.stat().st_mode & stat.S_IROTH)


def _copy_permissions(source: Path, copy: Path) -> None:
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, -1, status.st_gid)
    except PermissionError:  # The rights of the file's group must not pass to another.
        return copy.chmod(mode & ~stat.S_IRWXG)
    with suppress(OSError):
        os.setxattr(copy, _ACL, os.getxattr(source, _ACL))
    copy.chmod(mode)
