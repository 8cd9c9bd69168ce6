"""Keeps the latest batches for a failure report."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from ...capture.media import is_on_host
from ...capture.samples import Inputs, count_of, samples_in, size_of
from ...upstream.steps import terms_in
from ...util import joined

Losses = dict[str, Tensor]
Measurement = tuple[tuple[int, int] | None, int | None]  # A sample's `size_of` and `count_of`.

_MOST_NAMES = 4
_MOST_BATCHES = 256  # A loop may call its model for ever without ending a step.
_MOST_MEASUREMENTS = 2000
# The first images are all measured. After those, one image is measured in every `_STRIDE`th iteration.
_FIRST_MEASUREMENTS = 100
_STRIDE = 47


def in_brief(names: Sequence[str]) -> str:
    """List a few samples' names, as in "a.jpg and b.jpg". Paths are cut to what tells the files apart."""
    names = list(dict.fromkeys(names))
    short_names = [os.path.basename(name) for name in names]
    if len(set(short_names)) < len(names):
        prefix_length = os.path.commonprefix(names).rfind("/") + 1
        short_names = [name[prefix_length:] for name in names]
    shown = [name[-120:] for name in short_names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return joined(shown)


@dataclass(slots=True)
class Batch:
    """The inputs and losses of one call of the model. A step that accumulates gradients has several."""

    iteration: int
    model: Module
    inputs: Inputs | None  # None once they have been released. Then only `files` is left.
    losses: Losses  # Not read unless training fails, since that would wait for a GPU.
    error_id: int | None  # The `id` of the exception that the call raised, if any.
    weight_version: int  # How often the weights had been written at the time of the call.
    files: Sequence[Any] = ()


class RecentBatches:
    """Keeps the file names and losses of the last three steps' batches, and measurements of earlier images.

    Only the last two batches keep their inputs. Inputs on a GPU are kept no longer than their own step.
    This code runs in every step, so it reads no tensor and makes few calls.
    """

    def __init__(self) -> None:
        self.kept: list[Batch] = []  # The list is replaced and never changed, so any thread may read it.
        self.measurements: deque[Measurement] = deque(maxlen=_MOST_MEASUREMENTS)
        self._weight: Parameter | None = None  # The first trained parameter, which stands for all.
        self._are_on_device = False

    def add(
        self, iteration: int, model: Module, inputs: Inputs, output: Any, error: Exception | None
    ) -> None:
        """Keep a call of the model that has returned `output` or raised `error`, and release older inputs."""
        kept = self.kept
        if not kept:
            self._weight = next((each for each in model.parameters() if each.requires_grad), None)
            self._are_on_device = not all(map(is_on_host, samples_in(inputs)[0].values()))
        self.free_device_memory()
        if len(kept) > 1:
            self._release_inputs(kept[-2])
        version = 0 if self._weight is None else self._weight._version
        error_id = id(error) if error else None
        batch = Batch(iteration, model, inputs, losses_in(output), error_id, version)
        self.kept = [*self.near(iteration)[-_MOST_BATCHES:], batch]

    def near(self, iteration: int) -> list[Batch]:
        """Return the batches of this iteration and the two before, oldest first.

        The latest batch may be much older than that, since a replayed CUDA graph calls no model.
        """
        return [batch for batch in self.kept if batch.iteration >= iteration - 2]

    def free_device_memory(self) -> None:
        """Release the latest batch's inputs, if the loader puts its batches on a GPU."""
        if self._are_on_device and self.kept:
            self._release_inputs(self.kept[-1])

    def has_updated_since(self, batch: Batch) -> bool:
        """Return whether the weights have been written since the model was called with this batch."""
        return self._weight is not None and self._weight._version != batch.weight_version

    def clear(self) -> None:
        self.kept = []
        self._weight = None

    def _release_inputs(self, batch: Batch) -> None:
        """Replace a batch's inputs by their file names, after measuring the images that are due."""
        if batch.inputs is None:
            return
        samples = samples_in(batch.inputs)
        if len(self.measurements) < _FIRST_MEASUREMENTS:
            self.measurements.extend((size_of(sample), count_of(sample)) for sample in samples)
        elif batch.iteration % _STRIDE == 0:
            self.measurements.append((size_of(samples[0]), count_of(samples[0])))
        batch.files = [sample.get("file_name") for sample in samples]
        batch.inputs = None


def losses_in(output: Any) -> Losses:
    """Return copies of the scalar tensors in a model's output, without their autograd graph.

    They are copied because a replayed CUDA graph writes the next step's losses to the same memory. Copying
    does not wait for the device.
    """
    try:
        return {
            name: value.data.clone()
            for name, value in terms_in(output).items()
            if isinstance(value, Tensor) and value.numel() == 1
        }
    except RuntimeError:  # A broken GPU raises at every call, so the script will meet the error itself.
        return {}
