"""Wrapping a function, method or property setter, and putting it back."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Original = Callable[..., Any]
Around = Callable[..., Any]  # Called as around(original, *args, **kwargs).


@contextmanager
def wrapped(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Send calls of a class's, module's or object's attribute through `around`."""
    own = vars(owner).get(name)
    original: Any = own.fset if isinstance(own, property) else getattr(owner, name)
    is_active = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    placed = own.setter(wrapper) if isinstance(own, property) else wrapper
    setattr(owner, name, placed)
    try:
        yield
    finally:
        is_active = False
        if vars(owner).get(name) is placed:  # Otherwise someone has wrapped ours, which now only passes on.
            delattr(owner, name) if own is None else setattr(owner, name, own)


@contextmanager
def diverted(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Do as `wrapped` does, but exchange the function's code, which reaches every reference to it.

    Scripts import functions by name before we run, and a `with` statement looks up `__exit__` on entry.
    """
    function = vars(owner)[name]
    if getattr(function, "__closure__", ()) is not None:  # The code of a decorated one cannot be exchanged.
        with wrapped(owner, name, around):
            yield
        return
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    function.__code__ = _trampoline.__code__
    function.__kwdefaults__ = {"_d2_tracking_call": functools.partial(around, original)}
    function.__wrapped__ = original
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        del function.__wrapped__


def calling_frame() -> types.FrameType | None:
    """In the wrapper of a diverted function, return the frame that called that function."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not _trampoline.__code__:
        frame = frame.f_back
    return frame.f_back if frame else None


def _trampoline(*args: Any, _d2_tracking_call: Any, **kwargs: Any) -> Any:
    return _d2_tracking_call(*args, **kwargs)
