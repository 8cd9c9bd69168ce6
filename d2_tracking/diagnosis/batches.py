"""What is kept of a training's batches, for the moment when it fails."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from ..recording.media import is_on_host
from .samples import LISTS, MAPPINGS, Inputs, count_of, samples_in, size_of

Losses = dict[str, Tensor]

_MOST_BATCHES = 256  # A loop may call its model for ever without ending a step.
_USUAL_SAMPLES = 2000
_FIRST_SAMPLES, _STRIDE = 100, 47  # After the first ones, one image of every so many batches is measured.


@dataclass(slots=True)
class Batch:
    """One call of the model. A step that accumulates gradients makes several."""

    iteration: int
    model: Module
    inputs: Inputs | None  # None once only `files` is left of them.
    losses: Losses  # Not read unless training fails, since that would wait for a GPU.
    error: int | None  # The id of the one that the call has raised.
    updates: int  # How often the weights had been written.
    files: Sequence[Any] = ()


class RecentBatches:
    """Holds the files and losses of the last three steps' batches, and the sizes of earlier images.

    Only the last two batches are held whole. One that is on a GPU is held no longer than its own step.
    """

    def __init__(self) -> None:
        self.kept: list[Batch] = []  # It is replaced and never changed, so that any thread may read it.
        self.usual: deque[tuple[tuple[int, int] | None, int | None]] = deque(maxlen=_USUAL_SAMPLES)
        self._weight: Parameter | None = None
        self._are_on_device = False

    def add(
        self, iteration: int, model: Module, inputs: Inputs, output: Any, error: Exception | None
    ) -> None:
        if not (kept := self.kept):
            self._weight = next((each for each in model.parameters() if each.requires_grad), None)
            self._are_on_device = not all(map(is_on_host, samples_in(inputs)[0].values()))
        self.free_device_memory()
        if len(kept) > 1:
            self._retire(kept[-2])
        updates = 0 if self._weight is None else self._weight._version
        batch = Batch(iteration, model, inputs, losses_in(output), id(error) if error else None, updates)
        self.kept = [*self.near(iteration)[-_MOST_BATCHES:], batch]

    def near(self, iteration: int) -> list[Batch]:
        """Return the batches of this step and the two before. A replayed CUDA graph calls no model."""
        return [batch for batch in self.kept if batch.iteration >= iteration - 2]

    def free_device_memory(self) -> None:
        if self._are_on_device and self.kept:
            self._retire(self.kept[-1])

    def has_updated_since(self, batch: Batch) -> bool:
        return self._weight is not None and self._weight._version != batch.updates

    def clear(self) -> None:
        self.kept, self._weight = [], None

    def _retire(self, batch: Batch) -> None:
        if batch.inputs is None:
            return
        samples = samples_in(batch.inputs)
        if len(self.usual) < _FIRST_SAMPLES:
            self.usual.extend((size_of(sample), count_of(sample)) for sample in samples)
        elif not batch.iteration % _STRIDE:
            self.usual.append((size_of(samples[0]), count_of(samples[0])))
        batch.files = [sample.get("file_name") for sample in samples]
        batch.inputs = None


def losses_in(output: Any) -> Losses:
    """Return copies of the single numbers among what a model has returned, without their graph.

    A replayed CUDA graph writes the next step's losses to the same memory. Copying waits for no device.
    """
    terms = output if type(output) is dict else terms_in(output)
    try:
        return {
            name: value.data.clone()
            for name, value in terms.items()
            if isinstance(value, Tensor) and value.numel() == 1
        }
    except RuntimeError:  # A broken GPU raises at any call, and does so again at the script's own next one.
        return {}


def terms_in(output: Any) -> Mapping[str, Any]:
    if isinstance(output, LISTS):  # Semi-supervised projects return the losses and more.
        output = next((each for each in output if isinstance(each, MAPPINGS)), None)
    return output if isinstance(output, MAPPINGS) else {"total_loss": output}
