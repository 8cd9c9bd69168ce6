"""Helpers that every layer uses: the logger, text conversions, atomic writes and calls with a time limit.

This module imports only the standard library.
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
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

# A child of detectron2's logger, so that our messages land in the training log.
logger = logging.getLogger("detectron2.tracking")

_seen_keys: set[Hashable] = set()  # The keys that `is_first_time` has seen.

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

_MOST_NAMES = 5
_MAX_RANGES = 6

# Begins the name of the temporary file of `replacing`. The final file's name is left out of that name,
# because TensorBoard would recognise an event file by it and load the draft.
DRAFT_PREFIX = ".draft-"

# Modes for a new file. The umask still applies.
PRIVATE = 0o600
PUBLIC = 0o666

_ACL = "system.posix_acl_access"

T = TypeVar("T")


def is_first_time(key: Hashable) -> bool:
    """Return True the first time that this process passes a key, and False afterwards."""
    is_new = key not in _seen_keys
    _seen_keys.add(key)
    return is_new


def warn_once(message: str, key: Hashable = None) -> None:
    """Log a warning once per process for each `key`, which defaults to the message."""
    if is_first_time(key or message):
        logger.warning("%s", message)


def printable(text: str) -> str:
    """Escape line breaks and other control characters, so that a terminal shows them and obeys none."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Remove the escape sequences by which detectron2 colours its log."""
    return _COLOUR.sub("", text)


def digest(text: str, length: int = 16) -> str:
    """Return the first hexadecimal digits of a text's SHA-256. Journals and trackers store the result."""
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


def known_fields(cls: type, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of a file's JSON that are fields of a dataclass. Other releases may write others."""
    return {field.name: content[field.name] for field in fields(cls) if field.name in content}


def no_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would evaluate as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def to_text(value: Any) -> str:
    """Return a config's value as the text that `from_text` reads back."""
    return value if isinstance(value, str) else repr(value)


def from_text(text: str, like: Any, strict: bool) -> Any:
    """Parse a text as a new value for a config key whose current value is `like`.

    Raise `ValueError` if the type does not fit. Any type may replace None. Unless `strict`, None may also
    replace any type, and a fraction may replace an `int`.
    """
    if isinstance(like, str):
        return text
    value: Any = _LITERALS.get(text.strip().lower(), text)
    with suppress(ValueError, TypeError, SyntaxError):
        value = ast.literal_eval(text.strip())
    if like is None or (value is None and not strict):
        return value
    given = _config_type(value)
    wanted = _config_type(like)
    if given is wanted or (given is int and wanted is float):
        return type(like)(value)
    if given is float and wanted is int:
        if value.is_integer():
            return int(value)
        if not strict:
            return value
    description = _TYPE_NAMES.get(wanted, f"of type {wanted.__name__}")
    raise ValueError(f"it must be {description}")


def _config_type(value: Any) -> type:
    """Return a value's type, counting a tuple as a list."""
    return list if isinstance(value, tuple) else type(value)


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a positive count with its noun, as in "1 rank" or "2 ranks"."""
    return f"{count:,} {plural or noun + 's'}" if count > 1 else f"{count} {noun}"


def joined(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    all_but_last = ", ".join(words[:-1])
    return " and ".join(filter(None, [all_but_last, *words[-1:]]))


def listing(names: Iterable[str]) -> str:
    """Join names with commas, each name once. A long list ends in "and N more"."""
    unique = list(dict.fromkeys(names))
    text = ", ".join(unique[:_MOST_NAMES])
    if len(unique) > _MOST_NAMES:
        text += f" and {len(unique) - _MOST_NAMES} more"
    return text


def name_ranks(ranks: Iterable[int]) -> str:
    """Describe ranks for a message, as in "rank 3" or "ranks 0-2, 5". A long list ends in "and N more"."""
    numbers = sorted(ranks)
    ranges: list[list[int]] = []
    for rank in numbers:
        if ranges and rank == ranges[-1][-1] + 1:
            ranges[-1].append(rank)
        else:
            ranges.append([rank])
    text = ", ".join(map(_name_range, ranges[:_MAX_RANGES]))
    omitted = sum(map(len, ranges[_MAX_RANGES:]))
    if omitted:
        text += f" and {omitted} more"
    return f"ranks {text}" if len(numbers) > 1 else f"rank {text}"


def _name_range(ranks: list[int]) -> str:
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and rename it to `path` when the block ends.

    If the block raises, `path` is left as it was. A file that is replaced keeps its permissions.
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
    """Write a text file atomically, in UTF-8."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def state_directory() -> Path:
    """Return the user's folder for files that belong to no output directory, such as the fault log."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "d2-tracking")


def is_public(file: Path) -> bool:
    """Return whether every user may read a file, and enter each folder on the way to it."""
    file = file.resolve()
    can_be_reached = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
    return can_be_reached and bool(file.stat().st_mode & stat.S_IROTH)


def _copy_permissions(source: Path, copy: Path) -> None:
    """Give `copy` the group, access control list and mode of `source`."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, -1, status.st_gid)
    except PermissionError:  # The copy is in another group, which must not get the rights of the source's.
        copy.chmod(mode & ~stat.S_IRWXG)
        return
    with suppress(OSError):
        os.setxattr(copy, _ACL, os.getxattr(source, _ACL))
    copy.chmod(mode)


class CallThread:
    """A daemon thread that makes calls in order, so that the caller can stop waiting for one that blocks.

    `ThreadPoolExecutor` does not do, because a blocked call on its thread keeps the process from exiting.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=f"d2_tracking: {name}", daemon=True)
        self.thread.start()

    def call_within(self, seconds: float, call: Callable[[], T]) -> Future[T]:
        """Queue a call, wait at most `seconds` for it, and return its future. A late call still goes on."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        wait([future], seconds)
        return future

    def close(self) -> None:
        """Let the thread end once it has made the queued calls."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # noqa: BLE001 (raised again on the thread that asks the future)
                future.set_exception(error)


def call_within(seconds: float, call: Callable[[], T]) -> Future[T]:
    """Make a call on a new thread, wait at most `seconds`, and return its future. A late call goes on."""
    thread = CallThread("a call with a time limit")
    try:
        return thread.call_within(seconds, call)
    finally:
        thread.close()
