"""Wrapping what meets a `--coco` file's masks, also in loader workers, which have no observer."""

from contextlib import AbstractContextManager

from ..compat.patches import Around, diverted, wrapped


def around_making_instances(around: Around) -> AbstractContextManager[None]:
    """Send each call of `annotations_to_instances` through `around`."""
    from detectron2.data import detection_utils  # This module is loaded while detectron2 itself is.

    return diverted(detection_utils, "annotations_to_instances", around)


def around_making_mask_heads(around: Around) -> AbstractContextManager[None]:
    """Send each call of `BaseMaskRCNNHead.__init__` through `around`."""
    from detectron2.modeling import BaseMaskRCNNHead

    return wrapped(BaseMaskRCNNHead, "__init__", around)
