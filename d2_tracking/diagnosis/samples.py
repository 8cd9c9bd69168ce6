"""Reading a batch: its samples, what they are called, and their tensors as arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import NDArray

from ..journal.redaction import redact
from ..recording.media import is_on_host

Sample = Mapping[str, Any]
Inputs = tuple[Any, ...]  # All that a model was called with.

NAMELESS = "a sample without a name"

_MOST_NAMES = 4
LISTS, MAPPINGS = (list, tuple), (dict, Mapping)  # A dict is recognised much faster than a `Mapping`.


def samples_in(inputs: Inputs) -> Sequence[Sample]:
    """Return detectron2's list of dicts. Any other kind of batch counts as one sample."""
    for each in inputs:
        if isinstance(each, LISTS) and each and isinstance(each[0], MAPPINGS):
            return each
    if inputs and isinstance(inputs[0], Mapping):
        return [inputs[0]]
    parts = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs
    return [{f"input {number}": part for number, part in enumerate(parts)}]


def name_of(sample: Sample) -> str:
    """Return a sample's file, or else its id, or else the shapes of its tensors."""
    if file := sample.get("file_name"):
        return printable(", ".join(map(str, file)) if isinstance(file, list | tuple) else str(file))
    if is_on_host(number := sample.get("image_id")) and number is not None:
        return printable(f"image_id {number}")
    shapes = [f"{key} {tuple(value.shape)}" for key, value in sample.items() if torch.is_tensor(value)]
    return printable(f"a sample with {', '.join(shapes[:3])}") if shapes else NAMELESS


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


def printable(text: str) -> str:
    """Hide a file name's secrets, and spell out its line breaks, terminal codes and undecodable bytes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in redact(text))
