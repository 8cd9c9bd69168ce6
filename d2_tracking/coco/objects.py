"""Gives each annotation of a COCO file the fields and types that detectron2 and pycocotools need."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

Entry = dict[str, Any]  # A JSON object: the whole file, or one image, category or annotation.
Warn = Callable[[str], None]


def repair_objects(content: Entry) -> None:
    """Give each annotation a numeric `bbox`, `area` and `iscrowd`, and repair its mask and keypoints.

    No mask is made up for an object that has none. Raise ValueError for an annotation that cannot be read.
    """
    annotations = content.get("annotations", [])
    for place, annotation in enumerate(annotations, 1):
        try:
            _repair(annotation)
        except (ValueError, TypeError, KeyError) as error:
            name = image_name(content, annotation)
            raise ValueError(f"annotation {place}, on {name!r}: {error}. Correct or remove it.") from None
    _pad_keypoints(annotations)


def image_name(content: Entry, annotation: Entry) -> Any:
    """Return the `file_name` of an annotation's image, for a message."""
    return next(image["file_name"] for image in content["images"] if image["id"] == annotation["image_id"])


def number(value: Any) -> float:
    """Convert a number or its text to a number. Raise ValueError if it is not finite."""
    if type(value) is int:
        return value
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{value} is not a finite number")
    return result


def overhangs(box: Sequence[float], width: float, height: float) -> bool:
    """Return whether over a quarter of a box lies beyond the right or lower edge. Less is common."""
    return box[0] + 0.75 * box[2] > width or box[1] + 0.75 * box[3] > height


def as_rle(mask: Entry) -> Any:
    """Return an RLE mask in the compressed form that pycocotools computes with."""
    # Imported late, since it imports NumPy, and the user's script may yet set OMP_NUM_THREADS.
    from pycocotools import mask as masks

    if isinstance(mask["counts"], list):
        return masks.frPyObjects(mask, *mask["size"])
    return mask


def measure(mask: Any) -> tuple[list[float], float]:
    """Return a mask's box and area. Polygons are not cut to the image, whose size may be wrong."""
    from pycocotools import mask as masks

    if isinstance(mask, list):
        side = math.ceil(max(1, *map(max, mask)))
        mask = masks.merge(masks.frPyObjects(mask, side, side))
    rle = as_rle(mask)
    return masks.toBbox(rle).tolist(), float(masks.area(rle))


def _repair(annotation: Entry) -> None:
    mask = annotation.get("segmentation")
    if mask:
        mask = _repaired_mask(mask)
        annotation["segmentation"] = mask
    box = [number(value) for value in annotation.get("bbox") or []]
    area = number(annotation.get("area") or 0)
    if mask and not any(box):  # Four zeros stand for "not known".
        box = measure(mask)[0]
    if mask and area <= 0:
        area = measure(mask)[1]
    if len(box) != 4:
        raise ValueError(f'"bbox" must be [x, y, width, height], not {box}')
    x, y, width, height = box
    # A box that was drawn from right to left has a negative width.
    annotation["bbox"] = [min(x, x + width), min(y, y + height), abs(width), abs(height)]
    annotation["area"] = max(area, 0) or abs(width * height)
    # detectron2 refuses "ignore", so such an object becomes a crowd, which training and evaluation ignore.
    flags = [annotation.get("iscrowd"), annotation.pop("ignore", 0)]
    annotation["iscrowd"] = int(any(str(flag).lower() in ("1", "1.0", "true") for flag in flags))
    points = [number(value) for value in annotation.get("keypoints") or []]
    if len(points) % 3:
        raise ValueError('"keypoints" needs x, y and visibility for each point')
    if points:
        annotation["keypoints"] = points
    else:
        annotation.pop("keypoints", None)  # detectron2 would take [] for keypoints of another shape.


def _repaired_mask(mask: Any) -> Any:
    """Return a mask as RLE, or as a list of polygons that are each a flat list of coordinates.

    Polygons of under three points are left out. detectron2 would drop an object that has only those.
    """
    if isinstance(mask, dict):
        return _repaired_rle(mask)
    if len(mask) == 1 and isinstance(mask[0], dict):
        return _repaired_rle(mask[0])
    if not isinstance(mask[0], list):  # VIA gives its one polygon without a list around it.
        mask = [mask]
    polygons = []
    for polygon in mask:
        if polygon and isinstance(polygon[0], list):  # It is a list of [x, y] pairs.
            polygon = sum(polygon, [])
        if len(polygon) >= 6 and len(polygon) % 2 == 0:
            polygons.append([number(value) for value in polygon])
    return polygons


def _repaired_rle(mask: Entry) -> Entry:
    """Return an RLE mask with whole numbers. Raise ValueError if its size or its counts are malformed."""
    height, width = (round(number(side)) for side in mask.get("size", [0, 0]))
    counts = mask.get("counts")
    if isinstance(counts, list):
        counts = [round(number(count)) for count in counts]
        is_sound = min(counts, default=0) >= 0 and sum(counts) == height * width
    else:  # In compressed counts, a character from "P" on says that its number goes on, so none may be last.
        is_sound = isinstance(counts, bytes) or bool(re.fullmatch(r"[0-o]*[0-O]", counts or ""))
    if not is_sound or min(height, width) <= 0:
        raise ValueError('its RLE mask needs a "size" of [height, width], and "counts" for as many pixels')
    return mask | {"size": [height, width], "counts": counts}


def _pad_keypoints(annotations: list[Entry]) -> None:
    """Give all objects the same number of keypoints, as detectron2 needs. The added ones are not labelled."""
    length = max((len(annotation.get("keypoints", [])) for annotation in annotations), default=0)
    if not length:
        return
    for annotation in annotations:
        points = annotation.setdefault("keypoints", [])
        points += [0] * (length - len(points))
        if type(annotation.get("num_keypoints")) is not int:
            annotation["num_keypoints"] = sum(visibility > 0 for visibility in points[2::3])
