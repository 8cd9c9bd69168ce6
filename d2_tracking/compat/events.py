"""The private side of `EventStorage`, the stock writers and trainers."""

from collections.abc import Iterator
from typing import Any

from detectron2.utils import events

# The 0.6 release smooths over a series' last samples, main over its samples in the last iterations.
WINDOW_COUNTS_ITERATIONS = hasattr(events.EventStorage, "count_samples")


def current_storage() -> Any | None:
    stack = events._CURRENT_STORAGE_STACK
    return stack[-1] if stack else None


def is_outermost(storage: Any) -> bool:
    return bool(events._CURRENT_STORAGE_STACK) and events._CURRENT_STORAGE_STACK[0] is storage


def puts_since(history: Any, seen: int) -> tuple[int, list[tuple[float, int]]]:
    """How many values a series has ever had, and the (value, iteration) pairs after the first `seen`."""
    count = history._count
    if count == seen:
        return count, []
    # From the front while the buffer is not full: main's metrics thread may be appending just now.
    return count, history._data[seen:count] if count <= history._max_length else history._data[seen - count :]


def images(storage: Any) -> list[tuple[str, Any, int]]:
    return storage._vis_data  # type: ignore[no-any-return]


def histograms(storage: Any) -> list[dict[str, Any]]:
    return storage._histograms  # type: ignore[no-any-return]


def hooks(trainer: Any) -> list[Any]:
    return trainer._hooks  # type: ignore[no-any-return]


def writers(trainer: Any) -> Iterator[Any]:
    return (writer for hook in hooks(trainer) for writer in getattr(hook, "_writers", ()))


def json_window(writer: Any) -> int:
    return int(writer._window_size)


def json_path(writer: Any) -> str | None:
    name = getattr(writer._file_handle, "name", None)
    return name if isinstance(name, str) else None
