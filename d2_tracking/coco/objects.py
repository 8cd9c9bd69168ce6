"""Completing the annotations of a COCO file."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

Entry = dict[str, Any]
Warn = Callable[[str], None]


def update(entry: Entry, **values: Any) -> bool:
    """Set the values, and return whether any changed. To pycocotools and detectron2, 1.0 is not 1."""
    changed = any(
        entry.get(key) != new or type(entry.get(key)) is not type(new) for key, new in values.items()
    )
    entry.update(values)
    return changed


def identifier(value: Any) -> int | str | None:
    """7, 7.0 and "7" are one id."""
    if value is None or type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?\d+(\.0*)?", text) else text


def number(value: Any) -> float:
    try:
        result = value if type(value) in (int, float) else float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{value!r} is not a number.")
    return result


def repair_objects(content: Entry, warn: Warn) -> bool:
    """Repair the annotations in place, and return whether anything changed."""
    annotations = content.get("annotations", [])
    images = {image["id"]: image for image in content["images"]}
    return complete_objects(annotations, images) | make_uniform(annotations, warn)


def complete_objects(annotations: list[Entry], images: Mapping[Any, Entry]) -> bool:
    """Give each annotation a box, an area and a crowd flag, in numbers. Return whether anything changed."""
    changed = False
    for place, annotation in enumerate(annotations, 1):
        image = images[annotation["image_id"]]
        try:
            changed |= _repair(annotation, image)
        except (ValueError, TypeError, KeyError) as error:
            cause = error if isinstance(error, ValueError) else f"it is malformed ({error!r})."
            raise ValueError(f"annotation {place}, on {image['file_name']!r}: {cause}") from None
    return changed


def fill_blank_boxes(annotations: list[Entry], images: Mapping[Any, Entry]) -> bool:
    """Replace a box of four zeros, which stands for "not known", with the box around the object's mask."""
    changed = False
    for annotation in annotations:
        if not any(annotation["bbox"]) and (mask := annotation.get("segmentation")):
            changed |= update(annotation, bbox=_measure(mask, images[annotation["image_id"]])[0])
    return changed


def make_uniform(annotations: list[Entry], warn: Warn) -> bool:
    """Put a mask, and keypoints, on every object or on none, as detectron2 and pycocotools want."""
    changed = False
    unmasked = [annotation for annotation in annotations if not annotation.get("segmentation")]
    if 0 < len(unmasked) < len(annotations):
        warn(f"{len(unmasked)} of its {len(annotations)} objects have no mask. Their boxes stand in.")
        for annotation in unmasked:
            x, y, width, height = annotation["bbox"]
            corners = [x, y, x + width, y, x + width, y + height, x, y + height]
            changed |= update(annotation, segmentation=[corners])
    if length := max((len(annotation.get("keypoints") or ()) for annotation in annotations), default=0):
        for annotation in annotations:
            points = annotation.get("keypoints") or []
            labelled = sum(visibility > 0 for visibility in points[2::3])
            changed |= update(annotation, keypoints=points + [0] * (length - len(points)))
            if type(annotation.get("num_keypoints")) is not int:
                changed |= update(annotation, num_keypoints=labelled)
    return changed


def as_rle(mask: Any, height: int, width: int) -> Any:
    """Return polygons or an RLE mask in the compressed form that pycocotools computes with."""
    from pycocotools import mask as masks  # It imports NumPy, and the script may yet set OMP_NUM_THREADS.

    return masks.merge(masks.frPyObjects(mask, height, width)) if isinstance(mask, list) else compressed(mask)


def compressed(mask: Entry) -> Any:
    """Return an RLE mask with its counts as text, also if they are given as a list."""
    from pycocotools import mask as masks

    return masks.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask


def _repair(annotation: Entry, image: Entry) -> bool:
    changed = False
    if mask := annotation.get("segmentation"):
        changed |= update(annotation, segmentation=mask if isinstance(mask, dict) else _polygons(mask))
    if points := annotation.get("keypoints"):
        if len(points) % 3:
            raise ValueError('"keypoints" needs x, y and visibility for each point.')
        changed |= update(annotation, keypoints=[number(value) for value in points])
    elif "keypoints" in annotation:
        del annotation["keypoints"]  # detectron2 would take them for keypoints of another shape.
        changed = True
    box, area = annotation.get("bbox"), number(annotation.get("area") or 0)
    if annotation.get("segmentation") and (not box or area <= 0):
        mask_box, mask_area = _measure(annotation["segmentation"], image)
        box, area = box or mask_box, area if area > 0 else mask_area
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f'"bbox" must be [x, y, width, height], not {box!r}.')
    x, y, width, height = map(number, box)
    # A box that was drawn from right to left has a negative width.
    box = [min(x, x + width), min(y, y + height), abs(width), abs(height)]
    # detectron2 refuses "ignore", and a crowd is what training and evaluation both ignore.
    crowd = _is_set(annotation.get("iscrowd")) or _is_set(annotation.get("ignore"))
    if "ignore" in annotation:
        changed |= update(annotation, ignore=0)
    return changed | update(
        annotation, bbox=box, area=area if area > 0 else box[2] * box[3], iscrowd=int(crowd)
    )


def _is_set(flag: Any) -> bool:
    return str(flag).lower() in ("1", "1.0", "true")


def _polygons(mask: list[Any]) -> list[list[float]]:
    """Without those of under three points, for which detectron2 would drop the whole object."""
    rings = mask if isinstance(mask[0], list) else [mask]
    flat = [
        [number(v) for point in ring for v in (point if isinstance(point, list) else [point])]
        for ring in rings
    ]
    return [ring for ring in flat if len(ring) >= 6 and len(ring) % 2 == 0]


def _measure(mask: Any, image: Entry) -> tuple[list[float], float]:
    from pycocotools import mask as masks

    mask = as_rle(mask, image["height"], image["width"])
    return masks.toBbox(mask).tolist(), float(masks.area(mask))
