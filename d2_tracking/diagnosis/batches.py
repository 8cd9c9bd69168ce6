"""What is kept of a training's batches, for the moment when it fails."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from .samples import LISTS, MAPPINGS, Inputs, count_of, samples_in, size_of

Losses = dict[str, Tensor]

_USUAL_SAMPLES = 2000
_FIRST_SAMPLES, _STRIDE = 100, 47  # After the first ones, one image of every so many batches is measured.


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
        self, iteration: int, model: Module, inputs: Inputs, output: Any, error: Exception | None
    ) -> None:
        if not (kept := self.kept):
            self._weight = next((each for each in model.parameters() if each.requires_grad), None)
        updates = 0 if self._weight is None else self._weight._version
        batch = Batch(iteration, model, inputs, losses_in(output), id(error) if error else None, updates)
        self.kept = [kept[-1], batch] if kept else [batch]
        if len(kept) == 2:
            iteration, samples = kept[0].iteration, samples_in(kept[0].inputs)
            self.before = iteration, [sample.get("file_name") for sample in samples]
            if len(self.usual) < _FIRST_SAMPLES:
                self.usual.extend((size_of(sample), count_of(sample)) for sample in samples)
            elif not iteration % _STRIDE:
                self.usual.append((size_of(samples[0]), count_of(samples[0])))

    def has_updated_since(self, batch: Batch) -> bool:
        return self._weight is not None and self._weight._version != batch.updates

    def clear(self) -> None:
        self.kept, self._weight = [], None


def losses_in(output: Any) -> Losses:
    """Return the single numbers among what a model has returned, without the graph and its activations."""
    terms = output if type(output) is dict else terms_in(output)
    return {
        name: value.data for name, value in terms.items() if isinstance(value, Tensor) and value.numel() == 1
    }


def terms_in(output: Any) -> Mapping[str, Any]:
    if isinstance(output, LISTS):  # Semi-supervised projects return the losses and more.
        output = next((each for each in output if isinstance(each, MAPPINGS)), None)
    return output if isinstance(output, MAPPINGS) else {"total_loss": output}
