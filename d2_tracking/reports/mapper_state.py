"""Borrowing the training's mapper for validation, and leaving its state as it was."""

import copy
import gc
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from . import randomness

_LONG = 256  # A longer list or dict is data, such as the records that a mosaic draws from.
_DEPTH = 12
_MOST_OBJECTS = 20_000
_WAYS_OF_COPYING = ("__new__", "__del__", "__getattr__", "__copy__", "__reduce__", "__reduce_ex__")
_LIBRARIES = {"torch", "numpy", "PIL", "cv2", "detectron2", "fvcore", "omegaconf", "yacs"}


def duplicate(mapper: Any) -> Any:
    """Return a mapper with counters, caches and transforms of its own.

    A deep copy would also take the data set or the model that a mapper may hold, and fail on an open file.
    """
    copies: dict[int, Any] = {}

    def of(thing: Any, depth: int) -> Any:
        if id(thing) in copies or not depth:
            return copies.get(id(thing), thing)
        if isinstance(thing, MethodType):
            return MethodType(thing.__func__, of(thing.__self__, depth - 1))
        if type(thing) is tuple and len(thing) <= _LONG:
            return tuple(of(each, depth - 1) for each in thing)
        if type(thing) is partial:
            return partial(
                of(thing.func, depth - 1), *of(thing.args, depth - 1), **of(thing.keywords, depth - 1)
            )
        if not _is_plain(thing):
            return thing
        made = copies[id(thing)] = copy.copy(thing)
        members = made if isinstance(made, list | deque | dict | set) else vars(made)
        if len(members) <= _LONG and not isinstance(members, set):
            for key in list(members) if isinstance(members, dict) else range(len(members)):
                members[key] = of(members[key], depth - 1)
        return made

    return of(mapper, _DEPTH)


def generators_of(mapper: Any) -> list[Any]:
    """Return the random generators that a mapper can reach, also in closures and global variables."""
    found, seen, queue = [], {id(mapper): mapper}, deque([mapper])
    while queue and len(seen) < _MOST_OBJECTS:
        if isinstance(thing := queue.popleft(), randomness.GENERATORS):
            found.append(thing)
            continue
        for each in _within_reach(thing):
            if id(each) not in seen:
                seen[id(each)] = each
                queue.append(each)
    return found


def _is_plain(thing: Any) -> bool:
    """Return whether a shallow copy can stand in for it."""
    kind = type(thing)
    if kind.__module__ in ("builtins", "collections"):
        return isinstance(thing, list | deque | dict | set)
    is_shared = isinstance(thing, (type, list, dict, set, torch.Tensor, torch.nn.Module))
    has_own_ways = any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _WAYS_OF_COPYING
    )
    return not (is_shared or has_own_ways or _is_standard(kind)) and hasattr(thing, "__dict__")


def _within_reach(thing: Any) -> Iterator[Any]:
    if isinstance(thing, FunctionType):
        yield from (thing.__closure__, thing.__defaults__, thing.__kwdefaults__)
        if not _is_library(thing):
            yield from map(thing.__globals__.get, _names(thing.__code__))
    elif isinstance(thing, type):
        if not _is_library(thing):
            yield from (*vars(thing).values(), *thing.__bases__)
    elif isinstance(thing, list | tuple | deque | dict | set) and len(thing) > _LONG:
        return
    elif not isinstance(thing, ModuleType | torch.Tensor):
        yield from gc.get_referents(thing)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_standard(owner: type | FunctionType) -> bool:
    return str(owner.__module__).partition(".")[0] in sys.stdlib_module_names


def _is_library(owner: type | FunctionType) -> bool:
    return _is_standard(owner) or str(owner.__module__).partition(".")[0] in _LIBRARIES
