"""Repairing run-length encoded (RLE) masks, which hold a size of their own."""

import re
from collections.abc import Mapping
from typing import Any

from .headers import Size
from .moving import move_rle
from .objects import Entry, Warn, compressed, number, update
from .sizes import SizedImage, have_one_shape

_LEAST_IOU = 0.7  # Between an object's box and that of its mask, for a reading of the mask to be believed.


def repair_rle(annotations: list[Entry], pictures: Mapping[Any, SizedImage], warn: Warn) -> bool:
    """Make each RLE mask fit its image, or else remove it: a model without masks still trains on the box."""
    changed = False
    fitted: list[str] = []
    removed: list[str] = []
    for place, annotation in enumerate(annotations, 1):
        given = annotation.get("segmentation")
        if isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
            given = given[0]
        if not (given and isinstance(given, dict)):
            continue
        picture = pictures[annotation["image_id"]]
        where = f"annotation {place}, on {picture.entry['file_name']!r}"
        try:
            mask = _parsed(given)
            if (size := _size(mask)) not in (picture.stated, picture.header.upright):
                mask = _fitted(mask, picture.stated, annotation)
                fitted.append(f"{where}, of {size[0]}x{size[1]}")
            changed |= update(annotation, segmentation=mask)
            changed |= any(type(side) is not int for side in given["size"])  # pycocotools refuses 80.0.
        except ValueError as error:
            if not annotation.get("bbox"):
                raise ValueError(f"{where}: {error} Export the masks again, from these images.") from None
            removed.append(f"{where}: {error}")
            changed |= update(annotation, segmentation=[])
    if fitted:
        warn(
            f"{len(fitted)} RLE masks have another size than their images, and are fitted, as in {fitted[0]}."
        )
    if removed:
        warn(
            f"{len(removed)} RLE masks cannot be used and are left out, as in {removed[0]} "
            "To train or evaluate on masks, export them again, from these images."
        )
    return changed


def _parsed(mask: Entry) -> Entry:
    size, counts = mask.get("size"), mask.get("counts")
    if not (isinstance(size, list) and len(size) == 2 and counts and isinstance(counts, list | str)):
        raise ValueError('its RLE mask needs "counts", and a "size" of [height, width].')
    height, width = (round(number(side)) for side in size)
    if isinstance(counts, str) and (quoted := re.fullmatch(r"b'(.*)'", counts)):  # What `str` makes of bytes.
        counts = quoted[1].replace("\\\\", "\\")
    if isinstance(counts, list):
        counts = [count if type(count) is int else round(number(count)) for count in counts]
        is_sound = min(counts) >= 0 and sum(counts) == height * width
    else:
        is_sound = bool(re.fullmatch(r"[0-o]*[0-O]", counts))  # From "P" on, a digit says that more follow.
    if not is_sound or min(height, width) <= 0:
        raise ValueError(f'the "counts" of its RLE mask do not describe {width}x{height} pixels.')
    return {**mask, "size": [height, width], "counts": counts}


def _size(mask: Entry) -> Size:
    return mask["size"][1], mask["size"][0]


def _fitted(mask: Entry, size: Size, annotation: Entry) -> Entry:
    """A mask may be at a model's resolution, or give its size as [width, height]. The box tells which."""
    from pycocotools import mask as masks

    box = annotation.get("bbox")
    if isinstance(box, list) and len(box) == 4 and any(box):
        readings = [move_rle(mask, size)]
        if _size(mask) == size[::-1]:
            readings.append({**mask, "size": mask["size"][::-1]})
        boxes = [masks.toBbox(compressed(each)).tolist() for each in readings]
        overlaps = masks.iou(boxes, [[number(value) for value in box]], [0]).ravel()
        if overlaps.max() >= _LEAST_IOU:
            return readings[int(overlaps.argmax())]
    elif have_one_shape(_size(mask), size):
        annotation.pop("area", None)
        return move_rle(mask, size)
    raise ValueError("its RLE mask is {}x{}, but the image is {}x{}.".format(*_size(mask), *size))
