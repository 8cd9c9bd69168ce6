"""Reading a batch's samples, and keeping the latest batches for the moment when a training fails."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter

from ...capture.media import is_on_host
from ...journal.redaction import redact
from ...upstream.steps import terms_in
from ...util import printable

Sample = Mapping[str, Any]
Inputs = tuple[Any, ...]  # All that a model was called with.

NAMELESS = "a sample without a name"

_MOST_NAMES = 4
_LISTS, _MAPPINGS = (list, tuple), (dict, Mapping)  # A dict is recognised much faster than a `Mapping`.

Losses = dict[str, Tensor]

_MOST_BATCHES = 256  # A loop may call its model for ever without ending a step.
_USUAL_SAMPLES = 2000
_FIRST_SAMPLES, _STRIDE = 100, 47  # After the first ones, one image of every so many batches is measured.


def samples_in(inputs: Inputs) -> Sequence[Sample]:
    """Return detectron2's list of dicts. Any other kind of batch counts as one sample."""
    for each in inputs:
        if isinstance(each, _LISTS) and each and isinstance(each[0], _MAPPINGS):
            return each
    if inputs and isinstance(inputs[0], Mapping):
        return [inputs[0]]
    parts = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs
    return [{f"input {number}": part for number, part in enumerate(parts)}]


def name_of(sample: Sample) -> str:
    """Return a sample's file, or else its id, or else the shapes of its tensors."""
    if file := sample.get("file_name"):
        return quotable(", ".join(map(str, file)) if isinstance(file, list | tuple) else str(file))
    if is_on_host(number := sample.get("image_id")) and number is not None:
        return quotable(f"image_id {number}")
    shapes = [f"{key} {tuple(value.shape)}" for key, value in sample.items() if torch.is_tensor(value)]
    return quotable(f"a sample with {', '.join(shapes[:3])}") if shapes else NAMELESS


def size_of(sample: Sample) -> tuple[int, int] | None:
    """Return the height and width of the image that the model gets."""
    shape: Sequence[int] = getattr(sample.get("image"), "shape", ())
    return (shape[-2], shape[-1]) if len(shape) > 1 else None


def instances_of(sample: Sample) -> dict[str, Any]:
    """Return the fields of the sample's ground truth."""
    instances = sample.get("instances")
    return instances.get_fields() if isinstance(instances, Instances) else {}


def count_of(sample: Sample) -> int | None:
    return next(map(len, instances_of(sample).values()), None)


def as_array(value: Any, may_use_device: bool) -> NDArray[Any] | None:
    """Return a tensor, or a structure around one such as `Boxes`. None if it is neither, or out of reach."""
    tensor = value if torch.is_tensor(value) else getattr(value, "tensor", value)
    if not torch.is_tensor(tensor):
        return tensor if isinstance(tensor, np.ndarray) else None
    if not is_on_host(tensor):
        if not may_use_device:
            return None
        tensor = tensor.detach().cpu()
    return np.asarray((tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().numpy())


def in_brief(names: Sequence[str]) -> str:
    """Return a text such as "a.jpg and b.jpg". Files keep as much of their paths as tells them apart."""
    names = list(dict.fromkeys(names))
    short = [os.path.basename(name) for name in names]
    if len(set(short)) < len(names):
        shared = os.path.commonprefix(names).rfind("/") + 1
        short = [name[shared:] for name in names]
    more = len(short) - _MOST_NAMES
    return joined([name[-120:] for name in short[:_MOST_NAMES]] + ([f"{more} more"] if more > 0 else []))


def joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quotable(text: str) -> str:
    """Return a user's text, such as a file name, fit for a report: without secrets or terminal codes."""
    return printable(redact(text))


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
    try:
        return {
            name: value.data.clone()
            for name, value in terms_in(output).items()
            if isinstance(value, Tensor) and value.numel() == 1
        }
    except RuntimeError:  # A broken GPU raises at any call, and does so again at the script's own next one.
        return {}
