"""Wrapping upstream's functions and methods, and putting them back."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]
Around = Callable[..., Any]  # Called as around(original, *args, **kwargs).


class _Seam:
    """One wrapped name. Its wrappers may come and go in any order."""

    def __init__(self, owner: Any, name: str) -> None:
        self.arounds: list[Around] = []
        self._owner, self._name = owner, name
        self._found = found = vars(owner)[name]
        # A decorated function's code cannot be exchanged, so that one is only replaced in its module.
        self._diverted = isinstance(owner, types.ModuleType) and getattr(found, "__closure__", ()) is None
        if self._diverted:
            self._divert(found)
            return
        original: Any = found.fset if isinstance(found, property) else found
        self._original: Any = original

        @functools.wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._placed = found.setter(dispatch) if isinstance(found, property) else dispatch
        setattr(owner, name, self._placed)

    def restore(self) -> None:
        if self._diverted:
            self._found.__code__ = self._original.__code__
            self._found.__kwdefaults__ = self._original.__kwdefaults__
            del self._found.__wrapped__
        elif vars(self._owner)[self._name] is self._placed:  # Else someone wrapped ours, now a pass-through.
            setattr(self._owner, self._name, self._found)

    def _divert(self, function: Any) -> None:
        """Scripts import functions by name, often before we run. Changing the code reaches every copy."""
        self._original = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__
        self._original.__annotations__ = function.__annotations__
        function.__code__ = _trampoline.__code__
        function.__kwdefaults__ = {"_d2_tracking_call": self._call}
        function.__wrapped__ = self._original

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._original
        for around in self.arounds:
            call = functools.partial(around, call)
        return call(*args, **kwargs)


def callers_locals() -> dict[str, Any]:
    """In the wrapper of a module's function: the variables of the function that called it."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not _trampoline.__code__:
        frame = frame.f_back
    caller = frame and frame.f_back
    # A script's or notebook's globals may be left from anything.
    return dict(caller.f_locals) if caller and caller.f_code.co_flags & inspect.CO_OPTIMIZED else {}


def _trampoline(*args: Any, _d2_tracking_call: Any, **kwargs: Any) -> Any:
    return _d2_tracking_call(*args, **kwargs)


_seams: dict[tuple[Any, str], _Seam] = {}


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[tuple[Any, str], Around]] = []

    def __bool__(self) -> bool:
        return bool(self._made)

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Wrap a class's own method or property setter, or a module's function."""
        if (owner, name) not in _seams:
            _seams[owner, name] = _Seam(owner, name)
        _seams[owner, name].arounds.append(around)
        self._made.append(((owner, name), around))

    def undo(self) -> None:
        while self._made:
            key, around = self._made.pop()
            _seams[key].arounds.remove(around)
            if not _seams[key].arounds:
                _seams.pop(key).restore()
