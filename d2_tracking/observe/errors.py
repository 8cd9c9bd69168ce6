"""Seeing exceptions that nobody passes to us."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType


class EndOfLoop(SystemExit):
    """Ends a training loop early, where no `break` can reach it.

    It is no error: the `with EventStorage(...)` block around the loop swallows it.
    """


def error_in_flight() -> BaseException | None:
    """Return the exception that the calling thread is handling, in an `except` or `finally` block."""
    error = sys.exc_info()[1]
    return error.__context__ if isinstance(error, EndOfLoop) else error


def fatal_error() -> BaseException | None:
    """In an exit handler, return the exception that ends the process, if one can be seen."""
    return error_in_flight() or (None if is_interactive() else getattr(sys, "last_value", None))


def identity_of(error: BaseException | None) -> object:
    """Return a value by which an error is known again. Keeping the error would keep a step's activations."""
    return id(error), type(error), str(error)  # Built-in exceptions take no weak reference.


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that have led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def frames_of(error: BaseException | None) -> list[FrameType]:
    """Return the frames that an error has left so far, the outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]


def is_interactive() -> bool:
    """Return whether this process is a notebook's kernel or a shell, which outlives its errors and jobs."""
    return hasattr(sys, "ps1")
