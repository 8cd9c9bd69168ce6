"""Seeing inside a step: how long a trainer waits for its batch, what the model is given, and what it returns.

These go straight to one listener, since an event would cost a step more than all that is done with it. The
model's call is wrapped on its class. A hook on the model itself would be copied and pickled with it.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from torch.nn import Module

from ..compat import models, steps
from ..compat.patches import Around, Original, wrapped
from ..delivery.boundary import contain
from .loop import Loop

# It is given the model, all its arguments, and what it has returned or else raised.
Listener = Callable[[Module, tuple[Any, ...], Any, Exception | None], None]

_BOUNDARY = contain("note a batch")


def around_trainers_metrics(around: Around) -> AbstractContextManager[None]:
    """Wrap the call in which a stock trainer hands in this rank's losses and its `data_time`."""
    return wrapped(SimpleTrainer, "_write_metrics", around)


class Forwards:
    """Tells one listener of each call of the model that is part of a training step, until it is closed."""

    def __init__(self, loop: Loop, listener: Listener) -> None:
        self._loop, self._listener = loop, listener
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
        # torch leaves their `forward` out of pickles and copies.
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
            or self._loop.in_hooks
            or steps.is_tracing()
            or threading.get_ident() != self._loop.thread
        ):
            return original(model, *args, **kwargs)
        inputs = (*args, *kwargs.values()) if kwargs else args
        self._is_inside = True
        try:
            output = original(model, *args, **kwargs)
        except Exception as error:
            with _BOUNDARY:
                self._listener(model, inputs, None, error)
            raise
        finally:
            self._is_inside = False
        try:
            self._listener(model, inputs, output, None)
        except Exception as error:  # noqa: BLE001 (contained)
            _BOUNDARY.swallows(error)
        return output
