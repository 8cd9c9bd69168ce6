"""Reading from an error's frames whether a data loader has raised it, and on which sample."""

import inspect
import time
from itertools import dropwhile
from types import FrameType
from typing import Any

_DYING_SECONDS = 2
_NAMES = ("file_name", "image_id")


def is_loading(frames: list[FrameType]) -> bool:
    """Return whether an error's frames lead through a loader."""
    return any(_is_of_a_loader(frame) for frame in frames)


def relayed_error(frames: list[FrameType]) -> Any:
    """Return the `ExceptionWrapper` in which an error has come from a worker, or None."""
    is_relayed = is_loading(frames) and frames[-1].f_code.co_name == "reraise"
    return frames[-1].f_locals.get("self") if is_relayed else None


def worker_signal(frames: list[FrameType]) -> int | None:
    """Return the signal that has killed a worker of the loader that an error's frames lead through.

    A dying worker's connections break before torch learns of its death, so this waits a moment for that.
    """
    iterator = next((each.f_locals["self"] for each in frames if each.f_code.co_name == "_next_data"), None)
    workers = getattr(iterator, "_workers", ())
    deadline = time.monotonic() + _DYING_SECONDS
    while workers and all(each.is_alive() for each in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    return next((-each.exitcode for each in workers if (each.exitcode or 0) < 0), None)


def record_being_mapped(frames: list[FrameType]) -> dict[str, str] | None:
    """Return the `file_name` or `image_id` of the sample on which an error's frames were working."""
    # The variables of a generator, such as the one that groups samples, hold those that came before.
    inner = [each for each in dropwhile(lambda each: not _is_of_a_loader(each), frames) if not _yields(each)]
    if reading := [frame for frame in inner if frame.f_code.co_name == "read_image"]:
        return {"file_name": str(reading[0].f_locals.get("file_name"))}
    for frame in inner:
        values = list(frame.f_locals.values())
        for value in [*values, *(each[0] for each in values if type(each) is tuple and each)]:
            if isinstance(value, dict) and any(key in value for key in _NAMES):
                return {key: str(value[key]) for key in _NAMES if key in value}
    return None


def _yields(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_of_a_loader(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.utils.data", "detectron2.data.common"))
