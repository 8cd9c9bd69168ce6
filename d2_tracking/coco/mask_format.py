"""Training on RLE masks where the config leaves the mask format at "polygon".

The config exists only in the ranks, and a LazyConfig or a custom mapper keeps the format where it likes.
But every mapper hands it to `annotations_to_instances`, so the format is corrected there.
"""

from contextlib import ExitStack
from functools import cache
from typing import Any

from ..compat.patches import Original
from ..observe.mappers import around_making_instances
from .objects import Entry


def has_rle(content: Entry) -> bool:
    """Return whether training would meet an RLE mask. It leaves crowds out."""
    return any(
        isinstance(annotation.get("segmentation"), dict) and not annotation["iscrowd"]
        for annotation in content.get("annotations", ())
    )


@cache
def accept_rle() -> ExitStack:
    """Make bitmasks wherever polygons cannot be made. The cache keeps this up for the life of the process."""
    patch = ExitStack()
    patch.enter_context(around_making_instances(_to_instances))
    return patch


def _to_instances(
    original: Original, annos: list[Entry], image_size: Any, mask_format: str = "polygon", **kwargs: Any
) -> Any:
    """Change only a call that would raise. By now, a mapper has usually decoded RLE into an array."""
    if mask_format == "polygon" and not all(isinstance(each.get("segmentation", []), list) for each in annos):
        mask_format = "bitmask"
    return original(annos, image_size, mask_format, **kwargs)
