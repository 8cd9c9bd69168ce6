"""Telling one state of a model's weights from another by a few of their values."""

import hashlib
from typing import Any

import torch

_VALUES = 8
_PARAMETERS = 16


def mark_of(model: Any) -> str:
    """The same for a checkpoint and for a model that has loaded it. Empty if there is nothing to go by."""
    if not (parameters := _parameters(model)):
        return ""
    chosen = [*parameters[:: max(1, len(parameters) // _PARAMETERS)], parameters[-1]]
    return hashlib.sha256(repr([_head(each).tolist() for each in chosen]).encode()).hexdigest()[:16]


class WeightSample:
    """Cheap enough for every step, and with no synchronisation until it is asked."""

    def __init__(self, model: Any) -> None:
        trained = [each for each in _parameters(model) if each.requires_grad]
        self._parameters = trained[:1] + trained[1:][-1:]
        self._values: list[Any] = []

    def take(self) -> None:
        self._values = [_head(each).clone() for each in self._parameters]

    def has_changed(self) -> bool:
        pairs = zip(self._parameters, self._values, strict=False)
        return not all(torch.equal(_head(now).to(then), then) for now, then in pairs)


def _parameters(model: Any) -> list[Any]:
    """Not sharded ones, since reading those is a collective."""
    found = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return [each for each in found if type(each) is torch.nn.Parameter and not each.is_meta]


def _head(parameter: Any) -> Any:
    return parameter.detach().reshape(-1)[:_VALUES]
