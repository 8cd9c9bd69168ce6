"""Training on a COCO file whose masks are RLE, or are missing on some objects.

The config exists only in the ranks, and a LazyConfig or a custom mapper keeps its settings where it likes.
So this wraps what they all lead to: `annotations_to_instances`, and the making of a mask head.
"""

from contextlib import ExitStack
from functools import cache
from typing import Any

from ..compat.patches import Original
from ..observe.mappers import around_making_instances, around_making_mask_heads
from .objects import Entry

_wrappers = ExitStack()  # Never closed: they stay up for the life of the process.


def has_rle(annotations: list[Entry]) -> bool:
    """Return whether training would meet an RLE mask. It leaves crowds out."""
    return any(isinstance(each.get("segmentation"), dict) and not each["iscrowd"] for each in annotations)


@cache
def accept_mixed_masks() -> None:
    """Let mappers take RLE under the format "polygon", and images on which only some objects have masks."""
    _wrappers.enter_context(around_making_instances(_to_instances))


def refuse_mask_heads(message: str) -> None:
    """Make building a mask head raise ValueError. It would crash later, on some batch or in evaluation."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError(message)

    _wrappers.enter_context(around_making_mask_heads(refuse))


def _to_instances(
    original: Original, annos: list[Entry], image_size: Any, mask_format: str = "polygon", **kwargs: Any
) -> Any:
    """Change only a call that would raise. By now, a mapper has usually decoded RLE into an array."""
    if not all("segmentation" in each for each in annos):  # A custom mapper may pass on masks that none uses.
        annos = [{key: each[key] for key in each if key != "segmentation"} for each in annos]
    elif not all(isinstance(each["segmentation"], list) for each in annos):
        mask_format = "bitmask"
    return original(annos, image_size, mask_format, **kwargs)
