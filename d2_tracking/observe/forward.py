"""Seeing what a loop gives to its model, and what comes back.

The call is wrapped on the model's class. A hook on the model itself would be copied and pickled with it.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from ..compat import models, steps
from ..compat.patches import Original, wrapped
from .events import Event, ForwardEnded
from .loop import Loop


class Forwards:
    """Emits `ForwardEnded` for one loop, until it is closed."""

    def __init__(self, loop: Loop, emit: Callable[[Event], None]) -> None:
        self._loop, self._emit = loop, emit
        self._models: dict[int, Module] = {}
        self._wrappers = ExitStack()
        self._is_inside = False

    def find_models(self) -> None:
        """Follow the trainer's model, or else those that the code around the loop holds by now."""
        loop = self._loop
        around = models.held_by(list(loop.frame.f_globals.values())) if loop.frame else []
        found = models.outermost(models.held_by([loop.model]))
        found = found or models.outermost(models.held_by([*loop.models(), *around]))
        if self._models.keys() == set(map(id, found)):
            return  # New wrappers would have compiled code compile again.
        self.close()
        self._models = {id(model): model for model in found}
        # The compiler calls objects of its own class inside a graph, where it would trace our wrapper.
        for model in filter(models.is_compiled, found):
            self._wrappers.enter_context(wrapped(model, "forward", partial(self._call_compiled, model)))
        for kind in {type(model) for model in found if not models.is_compiled(model)}:
            self._wrappers.enter_context(wrapped(kind, "__call__", self._call))

    def close(self) -> None:
        self._models = {}
        self._wrappers.close()

    def _call_compiled(self, model: Module, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda _, *args, **kwargs: original(*args, **kwargs), model, *args, **kwargs)

    def _call(self, original: Original, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            steps.is_compiling()
            or self._is_inside
            or id(model) not in self._models
            or not torch.is_grad_enabled()
            or threading.get_ident() != self._loop.thread
        ):
            return original(model, *args, **kwargs)
        inputs = (*args, *kwargs.values())
        self._is_inside = True
        try:
            output = original(model, *args, **kwargs)
        except Exception as error:
            self._emit(ForwardEnded(self._loop, model, inputs, None, error))
            raise
        finally:
            self._is_inside = False
        self._emit(ForwardEnded(self._loop, model, inputs, output))
        return output
