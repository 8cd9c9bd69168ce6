"""Finding models, and the parameters by which they can be told apart."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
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


def was_trained(model: Module) -> bool:
    """Return whether an optimizer or a moving average has been at work on it. No tensor is read."""
    return any(each.grad is not None or each._version > _WRITES_OF_AN_UNTRAINED for each in parameters(model))


def among(things: Iterable[object]) -> list[Module]:
    # By their types, since `isinstance` would wake lazy objects.
    return [thing for thing in things if issubclass(type(thing), Module)]


def held_by(owners: Iterable[object]) -> Iterator[Module]:
    """Yield those owners that are models, and the models that are attributes of the others."""
    for owner in owners:
        with suppress(AttributeError):
            yield from among([owner]) or among(object.__getattribute__(owner, "__dict__").values())
