"""Context managers that wrap someone else's function, method or property setter, and then put it back.

    def count(original, *args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    with wrapped(Checkpointer, "save", count):
        trainer.train()

Use `wrapped` for a class or module, `wrapped_for` for one object, and `diverted` for a function that others
may have imported by name. The two wraps for a `--coco` file's masks are here too, since loader workers need
them and have no observer.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, SupportsIndex
from weakref import WeakKeyDictionary

Original = Callable[..., Any]
Around = Callable[..., Any]  # Called as around(original, *args, **kwargs).


# For each wrapper that was switched off while another lay on top of it: the attribute that it had replaced.
_replaced: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _Switch(list[Around]):
    """A list that holds a wrapper's `around` function until the wrapper is removed.

    cloudpickle and dill pickle a script's classes by value, and with them any wrapper on their methods.
    This list pickles as an empty one, so the copied wrapper only passes calls on.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, ()


@contextmanager
def wrapped(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Send calls of a class's or module's attribute through `around`. For one object, use `wrapped_for`."""
    before = vars(owner).get(name)  # None if the attribute is inherited.
    original: Any = before.fset if isinstance(before, property) else getattr(owner, name)
    switch = _Switch([around])

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for call in switch:  # Tests and reads in one step, since another thread may clear it.
            return call(original, *args, **kwargs)
        return original(*args, **kwargs)

    placed = before.setter(wrapper) if isinstance(before, property) else wrapper
    setattr(owner, name, placed)
    try:
        yield
    finally:
        switch.clear()
        if vars(owner).get(name) is placed:
            _restore(owner, name, before)
        else:  # Someone has wrapped ours, which now only passes calls on.
            _replaced[wrapper] = before


def wrapped_for(instance: Any, name: str, around: Around) -> AbstractContextManager[None]:
    """Send one object's calls of a method through `around`, which is given the bound method.

    The wrapper goes on the class that defines the method, so the object pickles and copies as before.
    """
    method = inspect.getattr_static(instance, name)
    if name in vars(instance) or not isinstance(method, types.FunctionType):
        return wrapped(instance, name, around)  # Calls of this attribute would miss a wrapper on the class.

    def call(original: Original, caller: Any, /, *args: Any, **kwargs: Any) -> Any:
        if caller is instance:
            return around(types.MethodType(original, caller), *args, **kwargs)
        return original(caller, *args, **kwargs)

    return wrapped(defining_class(instance, name), name, call)


def afterwards(seen: Callable[..., object]) -> Around:
    """Return an `around` that makes the call, and then hands `seen` its result and its arguments."""

    def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        seen(result, *args, **kwargs)
        return result

    return around


@contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value inside the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def defining_class(instance: Any, name: str) -> type | None:
    """Return the class from which an object has a method, or None if it has no such method."""
    return next((kind for kind in type(instance).__mro__ if name in vars(kind)), None)


def _restore(owner: Any, name: str, attribute: Any) -> None:
    """Put an attribute back, skipping wrappers that are switched off. None stands for an inherited one."""
    while isinstance(attribute, types.FunctionType) and attribute in _replaced:
        attribute = _replaced[attribute]
    if attribute is None:
        delattr(owner, name)
    else:
        setattr(owner, name, attribute)


@contextmanager
def diverted(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Send calls of a function through `around`, also those made through references taken earlier.

    Scripts import functions by name before we run, and a `with` statement looks up `__exit__` on entry.
    `wrapped` would miss both, so this exchanges the code object inside the function.
    """
    function = vars(owner)[name]
    if hasattr(function, "cache_info"):  # Only the calls that an `lru_cache` lets through are seen.
        function = function.__wrapped__
    if getattr(function, "__closure__", ()) is not None:  # The code of a decorated one cannot be exchanged.
        with wrapped(owner, name, around):
            yield
        return
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__code__ = _trampoline.__code__
    function.__kwdefaults__ = {"_d2_tracking_call": functools.partial(around, original)}
    function.__wrapped__ = original
    try:
        yield
    finally:
        function.__code__ = original.__code__
        function.__kwdefaults__ = original.__kwdefaults__
        del function.__wrapped__


def calling_frame() -> types.FrameType | None:
    """Return the frame that called the innermost diverted function, or None outside such a call."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not _trampoline.__code__:
        frame = frame.f_back
    return frame.f_back if frame else None


def _trampoline(*args: Any, _d2_tracking_call: Any, **kwargs: Any) -> Any:
    return _d2_tracking_call(*args, **kwargs)


def around_making_instances(around: Around) -> AbstractContextManager[None]:
    """Send each call of `annotations_to_instances` through `around`."""
    from detectron2.data import detection_utils  # This module is loaded while detectron2 itself is.

    return diverted(detection_utils, "annotations_to_instances", around)


def around_making_mask_heads(around: Around) -> AbstractContextManager[None]:
    """Send each call of `BaseMaskRCNNHead.__init__` through `around`."""
    from detectron2.modeling import BaseMaskRCNNHead

    return wrapped(BaseMaskRCNNHead, "__init__", around)
