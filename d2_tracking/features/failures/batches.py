"""Keeps the latest batches for a failure report, finds their flaws, and saves and draws the failing one."""

import os
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import Module, Parameter

from ...capture.media import is_on_host
from ...capture.samples import (
    Inputs,
    Marked,
    Sample,
    SamplePainter,
    as_array,
    count_of,
    instances_of,
    samples_in,
    size_of,
)
from ...journal.redaction import redact
from ...upstream import models
from ...upstream.steps import terms_in
from ...util import joined, replacing

Losses = dict[str, Tensor]
Measurement = tuple[tuple[int, int] | None, int | None]  # A sample's `size_of` and `count_of`.

_MOST_NAMES = 4
_MOST_OF_A_KIND = 3  # Instances of one sample that are listed for the same flaw.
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


@dataclass
class Flaws:
    """The flaws of one sample, as phrases for the report."""

    texts: list[str] = field(default_factory=list)
    instances: set[int] = field(default_factory=set)  # The indices of the flawed instances.

    def add(self, is_flawed: NDArray[np.bool_], what: str, values: NDArray[Any] | None = None) -> None:
        """Note the instances for which `is_flawed` is true, and quote their rows of `values`."""
        indices = np.flatnonzero(is_flawed).tolist()
        self.instances.update(indices)
        for index in indices[:_MOST_OF_A_KIND]:
            text = f"instance {index} has {what}"
            if values is not None:
                text += ": " + ", ".join(f"{each:g}" for each in np.ravel(values[index]))
            self.texts.append(text)
        if len(indices) > _MOST_OF_A_KIND:
            self.texts[-1] += f" (as do {len(indices) - _MOST_OF_A_KIND} more)"


class Inspector:
    """Checks samples for non-finite values, empty boxes and class ids that the model does not have."""

    def __init__(self, model: Module, may_use_device: bool) -> None:
        self._class_count = models.class_count(model)
        self._segmentation_labels = models.segmentation_labels(model)
        self._may_use_device = may_use_device

    def flaws_of(self, sample: Sample) -> Flaws:
        flaws = Flaws()
        for key, array in self._arrays(sample).items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                what = "pixels" if key == "image" else f"values in {key!r}"
                flaws.texts.append(f"non-finite {what}: {(~np.isfinite(array)).sum()} of {array.size}")
            elif key == "sem_seg" and self._segmentation_labels:
                count, ignored = self._segmentation_labels
                wrong = [each for each in np.unique(array) if not 0 <= each < count and each != ignored]
                if wrong:
                    labels = ", ".join(f"{each:g}" for each in wrong[:5])
                    flaws.texts.append(f"sem_seg has a class id out of range (0 to {count - 1}): {labels}")
        for key, array in self._arrays(instances_of(sample)).items():
            if len(array):
                self._check_field(flaws, key, array)
        return flaws

    def _check_field(self, flaws: Flaws, key: str, array: NDArray[Any]) -> None:
        """Check one field of a sample's `Instances`. The array has a row for each instance."""
        if key == "gt_boxes":
            is_finite = np.isfinite(array).all(axis=1)
            boxes = np.where(is_finite[:, None], array, 0)
            sides = boxes[:, 2:4]  # A rotated box has its width and height here.
            if boxes.shape[1] == 4:
                sides = sides - boxes[:, :2]
            flaws.add(~is_finite, "a non-finite box", array)
            flaws.add(is_finite & (sides <= 0).any(axis=1), "an empty box", array)
        elif key == "gt_classes" and array.ndim == 1:
            what = "a class id out of range"
            if self._class_count:
                what += f" (0 to {self._class_count - 1})"
            flaws.add((array < 0) | (array >= (self._class_count or np.inf)), what, array)
        elif array.dtype.kind == "f":
            flaws.add(~np.isfinite(array.reshape(len(array), -1)).all(axis=1), f"non-finite {key}")

    def _arrays(self, values: Sample) -> dict[str, NDArray[Any]]:
        arrays = {key: as_array(value, self._may_use_device) for key, value in values.items()}
        return {key: array for key, array in arrays.items() if array is not None}


class _HostPickler(pickle.Pickler):
    """Pickles tensors as arrays, so that they load on the CPU.

    `torch.save` is avoided, since ClearML's SDK uploads whatever that writes.
    """

    may_use_device = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        array = as_array(value, self.may_use_device)
        if array is None:
            raise ValueError("it is on a device that cannot be read now")
        return torch.from_numpy, (array,)


def save_batch(inputs: Inputs, path: Path, may_use_device: bool) -> None:
    """Pickle the model's only argument, or the tuple of its arguments, with secrets redacted."""
    inputs = tuple(map(_redacted, inputs))
    content = inputs[0] if len(inputs) == 1 else inputs
    with replacing(path) as draft, draft.open("wb") as file:
        pickler = _HostPickler(file, protocol=4)
        pickler.may_use_device = may_use_device
        pickler.dump(content)


def _redacted(value: Any) -> Any:
    """Copy nested lists and dicts, hiding the secrets in file names and other strings."""
    if type(value) is list:
        return [_redacted(item) for item in value]
    if type(value) is dict:
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, str):
        return redact(value)
    return value


def draw_batch(batch: Batch, classes: Sequence[str], may_use_device: bool) -> Image.Image | None:
    """Draw a sheet of a batch's images, the flawed ones first. Return None if no image can be drawn."""
    inspector = Inspector(batch.model, may_use_device)
    samples = filter(size_of, samples_in(batch.inputs or ()))
    inspected = [(sample, inspector.flaws_of(sample)) for sample in samples]
    inspected.sort(key=lambda pair: not pair[1].texts)
    painter = SamplePainter(classes, models.takes_rgb(batch.model), may_use_device)
    return painter.sheet_of(
        Marked(sample, "; ".join(flaws.texts), flaws.instances) for sample, flaws in inspected
    )
