"""Seeing inside a step: how long a trainer waits for its batch, what the model is given, and what it returns.

Listeners are called directly, since dispatching an event would take longer than their own work. The model's
call is wrapped on its class, since a forward hook would be copied and pickled with the model.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from torch.nn import Module
from torch.optim import optimizer

from ..delivery.faults import log_errors
from . import models
from .events import Loop
from .patches import Around, Original, wrapped

# While torch's compiler traces a function, our wrappers in it must do nothing, or they would break its graph.
_is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None),
    "is_dynamo_compiling",
    getattr(torch._utils, "is_compiling", lambda: False),
)
_is_exporting: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

# Is called as listener(model, arguments, output, error). After an error, the output is None.
Listener = Callable[[Module, tuple[Any, ...], Any, Exception | None], None]

_BOUNDARY = log_errors("note a batch")


def _is_tracing() -> bool:
    """Return whether `torch.jit.trace` or `torch.export` records this call, and would record ours with it."""
    return bool(torch.jit.is_tracing() or _is_exporting())


def terms_in(output: Any) -> Mapping[str, Any]:
    """Return the losses, by name, among what a model has returned."""
    if type(output) is dict:  # As a rule. It is recognised much faster than a `Mapping`.
        return output
    if isinstance(output, list | tuple):  # Semi-supervised projects return the losses and more.
        output = next((each for each in output if isinstance(each, Mapping)), None)
    return output if isinstance(output, Mapping) else {"total_loss": output}


def after_own_gradients(call: Callable[[], None]) -> None:
    """Run `call` when the backward pass under way has this rank's gradients, before DDP waits for others."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def before_optimizer_steps(call: Callable[[], None]) -> AbstractContextManager[object]:
    """Run `call` before each step of any optimizer. On torch 1.13, which has no such hook, do nothing."""

    def hook(*arguments: object) -> None:
        if not _is_compiling():
            call()

    register = getattr(optimizer, "register_optimizer_step_pre_hook", None)
    return register(hook) if register else nullcontext()


def gathered_losses(frames: list[FrameType]) -> list[dict[str, float]]:
    """Return each rank's losses from the frames of the trainer's "Loss became infinite or NaN", else []."""
    if not frames or frames[-1].f_code.co_name not in ("write_metrics", "_write_metrics"):
        return []
    gathered = frames[-1].f_locals.get("all_metrics_dict", ())
    return [{str(name): float(value) for name, value in losses.items()} for losses in gathered]


def failed_to_fetch(frames: list[FrameType]) -> bool:
    """Return whether an error was raised while a stock trainer's `run_step` was fetching its batch."""
    for frame in frames:
        function = (frame.f_globals.get("__name__"), frame.f_code.co_name)
        is_step = function == ("detectron2.engine.train_loop", "run_step")
        # `run_step` sets `start` just before it fetches `data`.
        if is_step and "start" in frame.f_locals and "data" not in frame.f_locals:
            return True
    return False


def evaluated_inputs(frames: list[FrameType]) -> Any:
    """Return the batch on which `inference_on_dataset` has failed, or None for an error from elsewhere."""
    inferring = (frame for frame in frames if frame.f_code.co_name == "inference_on_dataset")
    return next((frame.f_locals["inputs"] for frame in inferring if "inputs" in frame.f_locals), None)


def is_of_proposals(frames: list[FrameType]) -> bool:
    """Return whether an error is the RPN's about predictions that are not finite."""
    return bool(frames) and frames[-1].f_code.co_name in ("find_top_rpn_proposals", "find_top_rrpn_proposals")


def around_trainers_metrics(around: Around) -> AbstractContextManager[None]:
    """Wrap the call in which a stock trainer hands in this rank's losses and its `data_time`."""
    return wrapped(SimpleTrainer, "_write_metrics", around)


class Forwards:
    """Tells its listeners of each forward pass of the model in a training step.

    Calls without gradients, from a trainer's hooks or from another thread are no part of a step.
    """

    def __init__(self, loop: Loop) -> None:
        self.has_seen_a_call = False
        self._loop = loop
        self._listeners: list[Listener] = []
        self._models: dict[int, Module] = {}
        self._wrappers = ExitStack()
        self._is_inside = False

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Call the listener after each forward pass in the block. All listeners share one wrapper."""
        self._listeners.append(listener)
        try:
            if len(self._listeners) == 1:
                self.find_models()
            yield
        finally:
            self._listeners.remove(listener)
            if not self._listeners:
                self._unwrap()

    def find_models(self) -> None:
        """Wrap the loop's model. If that is not known, wrap the models in the script's variables."""
        if not self._listeners:
            return
        found = models.outermost(models.held_by([self._loop.model])) or self._loop.visible_models()
        if self._models.keys() == set(map(id, found)):
            return  # New wrappers would have compiled code compile again.
        self._unwrap()
        self._models = {id(model): model for model in found}
        # A compiled model is wrapped on the object, since the compiler also calls objects of that class
        # inside a graph, where it would trace our wrapper. torch leaves this `forward` out of pickles.
        for model in filter(models.is_compiled, found):
            self._wrappers.enter_context(wrapped(model, "forward", partial(self._call_compiled, model)))
        for kind in {type(model) for model in found if not models.is_compiled(model)}:
            self._wrappers.enter_context(wrapped(kind, "__call__", self._call))

    def _unwrap(self) -> None:
        self._models = {}
        self._wrappers.close()

    def _call_compiled(self, model: Module, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda _, *args, **kwargs: original(*args, **kwargs), model, *args, **kwargs)

    def _call(self, original: Original, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            _is_compiling()
            or self._is_inside
            or id(model) not in self._models
            or not torch.is_grad_enabled()
            or self._loop.in_hooks
            or _is_tracing()
            or threading.get_ident() != self._loop.thread
        ):
            return original(model, *args, **kwargs)
        inputs = (*args, *kwargs.values()) if kwargs else args
        self._is_inside = self.has_seen_a_call = True
        try:
            output = original(model, *args, **kwargs)
        except Exception as error:
            for listener in self._listeners:
                with _BOUNDARY:
                    listener(model, inputs, None, error)
            raise
        finally:
            self._is_inside = False
        try:
            for listener in self._listeners:
                listener(model, inputs, output, None)
        except Exception as error:  # noqa: BLE001 (logged)
            _BOUNDARY.swallows(error)
        return output
