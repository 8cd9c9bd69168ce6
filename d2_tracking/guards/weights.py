"""Whether a model still has the weights that it had, at almost no cost and with no synchronisation."""

from typing import Any

import torch

_VALUES = 8


class WeightSample:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._values = self._take()

    def has_changed(self) -> bool:
        values = self._take()
        return len(values) != len(self._values) or not all(
            torch.equal(now.to(then), then) for now, then in zip(values, self._values, strict=True)
        )

    def _take(self) -> list[Any]:
        return [each.detach().reshape(-1)[:_VALUES].clone() for each in self._model.parameters()]
