"""Finding models, and the parameters by which they can be told apart."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch.nn import Module, Parameter

Model: TypeAlias = Module | Callable[..., Any]  # `inference_on_dataset` takes any callable.

_WRITES_OF_AN_UNTRAINED = 4  # Initialising and loading write to a parameter too.


def parameters(model: Model | None) -> list[Parameter]:
    """Return the parameters of a model, a predictor or a model's method.

    Sharded ones are left out, since reading those is a collective.
    """
    for holder in (model, getattr(model, "__self__", None), getattr(model, "model", None)):
        if isinstance(holder, Module):
            return [each for each in holder.parameters() if type(each) is Parameter and not each.is_meta]
    return []


def head(parameter: Parameter) -> torch.Tensor:
    return parameter.detach().reshape(-1)[:8]


def is_part_of(part: Model | None, whole: Model | None) -> bool:
    """Return whether the two compute with the same tensors, as a model and its DDP wrapper do."""
    return any(last is each for last in parameters(part)[-1:] for each in parameters(whole))


def is_tta(model: Model | None) -> bool:
    """detectron2 and its projects share no base class for test-time augmentation, only this naming."""
    return any("TTA" in kind.__name__ for kind in type(getattr(model, "module", model)).__mro__)


def path_in(part: Model | None, whole: Module | None) -> str:
    """Return a model's name in an ensemble, such as "teacher". It is empty if the model is all of it."""
    if whole is None or len(parameters(part)) == len(parameters(whole)):
        return ""
    return next((name.removeprefix("module.") for name, each in whole.named_modules() if each is part), "")


def writes(model: Module) -> list[int]:
    """Return how often each parameter has been written, other than through `.data`. No tensor is read."""
    return [0 if each.is_inference() else each._version for each in parameters(model)]


def has_gradients(model: Module) -> bool:
    return any(each.grad is not None for each in parameters(model))


def was_updated(model: Module) -> bool:
    """Return whether an optimizer or a moving average shows to have been at work on it."""
    return has_gradients(model) or max(writes(model), default=0) > _WRITES_OF_AN_UNTRAINED


def held_by(things: Iterable[object], depth: int = 0) -> list[Module]:
    """Return the models among these things, and among their attributes down to this depth."""
    found = []
    for thing in things:
        # By type, and past `__getattr__`, so that no lazy object wakes.
        if issubclass(type(thing), Module):
            found.append(thing)
        elif depth and not issubclass(type(thing), type | ModuleType):
            with suppress(AttributeError):
                found += held_by(list(object.__getattribute__(thing, "__dict__").values()), depth - 1)
    return list({id(model): model for model in found}.values())
