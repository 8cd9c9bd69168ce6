"""Saving the failing batch, so that it can be replayed."""

import pickle
from pathlib import Path
from typing import Any

import torch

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
    with replacing(path) as draft, draft.open("wb") as file:
        pickler = _HostPickler(file, protocol=4)
        pickler.may_use_device = may_use_device
        pickler.dump(inputs[0] if len(inputs) == 1 else inputs)
