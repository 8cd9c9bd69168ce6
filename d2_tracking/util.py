"""Small tools that every layer uses: the logger, text, files and calls with a time limit.

They need the standard library alone.
"""

import ast
import hashlib
import logging
import math
import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

# A child of detectron2's logger, so that our messages land in the training log.
logger = logging.getLogger("detectron2.tracking")

_said: set[Hashable] = set()

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "a dict",
}

_MOST_RANGES = 6

DRAFT_PREFIX = ".draft-"  # A draft does not bear its file's name, by which TensorBoard would load it.
PRIVATE, PUBLIC = 0o600, 0o666  # Modes for a new file. The umask still applies.

_ACL = "system.posix_acl_access"

T = TypeVar("T")


def is_first_time(key: Hashable) -> bool:
    """Return True once in this process for each key."""
    is_new = key not in _said
    _said.add(key)
    return is_new


def warn_once(message: str, key: Hashable = None) -> None:
    """Log a warning, unless one with the same key, or else the same text, has been logged before."""
    if is_first_time(key or message):
        logger.warning("%s", message)


def printable(text: str) -> str:
    """Spell out line breaks, escape sequences and whatever else a terminal would obey."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Remove the escape sequences by which detectron2 colours its log."""
    return _COLOUR.sub("", text)


def digest(text: str, length: int = 16) -> str:
    """Return the first hexadecimal digits of a text's SHA-256. Journals and trackers hold these."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def strict_json(value: Any, substitute: Callable[[float], Any] = lambda number: None) -> Any:
    """Return a copy of nested values without NaN and the infinities, which JSON lacks.

    Each becomes what `substitute` returns for it, by default None.
    """
    if isinstance(value, dict):
        return {key: strict_json(item, substitute) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item, substitute) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return substitute(value)
    return value


def no_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would compute."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def to_text(value: Any) -> str:
    """Return a config's value as the text that `from_text` reads back."""
    return value if isinstance(value, str) else repr(value)


def from_text(text: str, like: Any, strict: bool) -> Any:
    """The value that replaces `like`. Unless `strict`, None fits any type, and a fraction an `int`."""
    if isinstance(like, str):
        return text
    value: Any = _LITERALS.get(text.strip().lower(), text)
    with suppress(ValueError, TypeError, SyntaxError):
        value = ast.literal_eval(text.strip())
    kind, wanted = (list if isinstance(each, tuple) else type(each) for each in (value, like))
    if like is None or (value is None and not strict):
        return value
    if kind is wanted or (kind, wanted) == (int, float):
        return type(like)(value)
    if (kind, wanted) == (float, int) and (value.is_integer() or not strict):
        return int(value) if value.is_integer() else value
    raise ValueError(f"it must be {_TYPE_NAMES.get(wanted, f'of type {wanted.__name__}')}")


def name_ranks(ranks: Iterable[int]) -> str:
    """Return a text such as "ranks 0-2, 5"."""
    numbers = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    more = sum(map(len, runs[_MOST_RANGES:]))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(ranges)}{f' and {more} more' if more else ''}"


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


class CallThread:
    """Makes calls in order on one daemon thread. An executor's thread would keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=f"d2_tracking: {name}", daemon=True)
        self.thread.start()

    def call_within(self, seconds: float, call: Callable[[], T]) -> Future[T]:
        """Wait at most `seconds` for the call. If the future is not done by then, the call still goes on."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        wait([future], seconds)
        return future

    def close(self) -> None:
        """Let the thread end once it has made the calls that wait."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # noqa: BLE001 (raised again on the thread that asks the future)
                future.set_exception(error)


def call_within(seconds: float, call: Callable[[], T]) -> Future[T]:
    """Do as `CallThread.call_within` does, on a thread that makes this call alone."""
    thread = CallThread("a call with a time limit")
    try:
        return thread.call_within(seconds, call)
    finally:
        thread.close()
