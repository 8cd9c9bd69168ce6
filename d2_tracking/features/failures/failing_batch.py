"""Saves the failing batch so that it can be replayed, and draws it with its labels and its flaws in red."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ...capture.samples import Inputs, Marked, SamplePainter, as_array, samples_in, size_of
from ...journal.redaction import redact
from ...upstream import models
from ...util import replacing
from .batches import Batch
from .evidence import Inspector


class _HostPickler(pickle.Pickler):
    """Pickles tensors as arrays, so that they load on the CPU.

    `torch.save` is avoided, since ClearML's SDK uploads whatever that writes.
    """

    may_use_device = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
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
