"""Wrapping what data mappers call. They run in loader workers, which have no observer."""

from contextlib import AbstractContextManager

from ..compat.patches import Around, diverted


def around_making_instances(around: Around) -> AbstractContextManager[None]:
    """Send each call of `annotations_to_instances` through `around`."""
    from detectron2.data import detection_utils  # This module is loaded while detectron2 itself is.

    return diverted(detection_utils, "annotations_to_instances", around)
