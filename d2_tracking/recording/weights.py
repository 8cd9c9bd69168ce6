"""Telling one state of a model's weights from another by a few of their values."""

import hashlib

import torch

from ..compat import models
from ..compat.models import Model

_PARAMETERS = 16


class Weights:
    """A sample of a model's present weights, on the host. Taking it waits for the device.

    `mark` is the same for a checkpoint and for a model that has loaded it, and is stored in journals. It
    is empty for a model with nothing to go by, such as a plain function.
    """

    def __init__(self, model: Model | None) -> None:
        parameters = models.parameters(model)
        chosen = [*parameters[:: max(1, len(parameters) // _PARAMETERS)], *parameters[-1:]]
        self._values = [models.head(each).to("cpu", copy=True) for each in chosen]
        text = repr([values.tolist() for values in self._values])
        self.mark = hashlib.sha256(text.encode()).hexdigest()[:16] if chosen else ""

    def are_those_of(self, model: Model) -> bool:
        """Return whether the model that was sampled still has them, if need be in another precision."""
        now = Weights(model)
        pairs = zip(self._values, now._values, strict=False)
        return now.mark == self.mark or all(torch.equal(then.to(each.dtype), each) for then, each in pairs)
