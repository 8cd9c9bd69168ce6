"""Copying the training's mapper, so that validation advances none of its generators, counters or caches."""

import copy
import inspect
import io
import pickle
from collections import deque
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from detectron2.engine import TrainerBase

from .randomness import GENERATORS

_SHARED = (type, np.ndarray, torch.Tensor, torch.nn.Module, TrainerBase)
_LONG = 256  # A longer list or dict is data, such as the records that a mosaic draws from.


def copy_of(function: Any) -> tuple[Any, list[Any]]:
    """Return a copy of a mapper or another callable, and the random generators of that copy.

    It is pickled, as for a spawned loader worker, together with its closure and the globals that it names.
    Arrays, models, the items of long lists and whatever cannot be pickled stay shared with the original.
    """
    if inspect.isfunction(type(function).__call__):
        function = function.__call__  # cloudpickle copies a method's globals, and not those of a class.
    pickler = _Pickler(stream := io.BytesIO())
    with ExitStack() as afterwards:
        module = inspect.getmodule(function)
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            afterwards.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler.dump(function)
    stand_ins = {key: stand_in for key, (_, stand_in) in pickler.kept.items()}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return stand_ins[key]

    stream.seek(0)
    return Unpickler(stream).load(), [each for each in stand_ins.values() if isinstance(each, GENERATORS)]


class _Pickler(cloudpickle.Pickler):
    """Keeps generators and what is shared out of the pickle, each with the object that stands in for it."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.kept: dict[int, tuple[Any, Any]] = {}  # By id. Holding the original keeps that id unique.

    def persistent_id(self, thing: Any) -> int | None:
        if id(thing) in self.kept:
            return id(thing)
        if isinstance(thing, list | deque | dict | set) and len(thing) > _LONG:
            stand_in: Any = copy.copy(thing)
        elif isinstance(thing, torch.Generator):  # Older torch cannot pickle it.
            stand_in = torch.Generator(thing.device)
        elif isinstance(thing, _SHARED) or not self._can_pickle(thing):
            stand_in = thing
        elif isinstance(thing, GENERATORS):
            stand_in = copy.deepcopy(thing)
        else:
            return None
        self.kept[id(thing)] = thing, stand_in
        return id(thing)

    def _can_pickle(self, thing: Any) -> bool:
        if isinstance(thing, FunctionType) or type(thing) in self.dispatch_table:
            return True
        try:
            thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # noqa: BLE001 (files, locks and database handles each refuse in their own way)
            return False
        return not hasattr(type(thing), "__del__")  # A copy would close what the original still uses.
