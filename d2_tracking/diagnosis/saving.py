"""Saving the failing batch, so that it can be replayed."""

import pickle
from pathlib import Path
from typing import Any

import torch

from ..journal.redaction import redact
from ..plumbing.files import replacing
from .samples import Inputs, as_array


class _HostPickler(pickle.Pickler):
    """Tensors load on the CPU. `torch.save` is avoided, since ClearML's SDK uploads whatever that writes."""

    may_use_device = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        array = as_array(value, self.may_use_device)
        if array is None:
            raise ValueError("it is on a device that cannot be read now")
        return torch.from_numpy, (array,)


def save_batch(inputs: Inputs, path: Path, may_use_device: bool) -> None:
    """Pickle the model's argument, or a tuple if it has several."""
    inputs = tuple(map(_redacted, inputs))
    with replacing(path) as draft, draft.open("wb") as file:
        pickler = _HostPickler(file, protocol=4)
        pickler.may_use_device = may_use_device
        pickler.dump(inputs[0] if len(inputs) == 1 else inputs)


def _redacted(value: Any) -> Any:
    """Return a list of samples with the secrets hidden in their file names and other texts."""
    if type(value) is list:
        return [_redacted(item) for item in value]
    if type(value) is dict:
        return {key: _redacted(item) for key, item in value.items()}
    return redact(value) if isinstance(value, str) else value
