"""What is kept of a training's batches, for the moment when it fails."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter

from .samples import Inputs, count_of, samples_in, size_of

Losses = dict[str, torch.Tensor]

_SAMPLED_OF_A_BATCH = 2  # So that a step costs the same at any batch size.
_USUAL_SAMPLES = 2000


@dataclass(slots=True)
class Batch:
    """One call of the model."""

    iteration: int
    model: Module
    inputs: Inputs
    losses: Losses  # Not read unless training fails, since that would wait for a GPU.
    error: int | None  # The id of the one that the call has raised.
    updates: int  # How often the weights had been written.


class RecentBatches:
    """Holds the last two batches, the files of the one before them, and the sizes of earlier images."""

    def __init__(self) -> None:
        self.kept: list[Batch] = []  # It is replaced and never changed, so that any thread may read it.
        self.before: tuple[int, list[Any]] | None = None  # An iteration and its files.
        self.usual: deque[tuple[tuple[int, int] | None, int | None]] = deque(maxlen=_USUAL_SAMPLES)
        self._weight: Parameter | None = None

    def add(
        self, iteration: int, model: Module, inputs: Inputs, losses: Losses, error: Exception | None
    ) -> None:
        if not self.kept:
            self._weight = next((each for each in model.parameters() if each.requires_grad), None)
        losses = {name: value.detach() for name, value in losses.items()}
        batch = Batch(iteration, model, inputs, losses, id(error) if error else None, self.updates())
        dropped, self.kept = self.kept[:-1], [*self.kept[-1:], batch]
        for old in dropped:
            samples = samples_in(old.inputs)
            self.before = old.iteration, [sample.get("file_name") for sample in samples]
            for sample in samples[:_SAMPLED_OF_A_BATCH]:
                self.usual.append((size_of(sample), count_of(sample)))

    def updates(self) -> int:
        return 0 if self._weight is None else int(self._weight._version)

    def clear(self) -> None:
        self.kept, self._weight = [], None


def losses_in(output: Any) -> Losses:
    """Return the single numbers among what a model has returned."""
    if isinstance(output, tuple | list):  # Semi-supervised projects return the losses and more.
        output = next((each for each in output if isinstance(each, Mapping)), None)
    terms = output if isinstance(output, Mapping) else {"total_loss": output}
    return {
        name: value for name, value in terms.items() if isinstance(value, torch.Tensor) and value.numel() == 1
    }
