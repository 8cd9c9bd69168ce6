"""Naming the objects of a COCO file that a model cannot learn from as they were meant."""

from collections import Counter

from .objects import Entry, Warn

_CROWD, _EMPTY, _OUTSIDE = "marked as a crowd or to be ignored", "with an empty box", "outside the image"
_BOX_CURE = '"bbox" must be [x, y, width, height] in pixels.'
_CROWD_CURE = 'CVAT exports every brush mask as a crowd: for single objects, set "iscrowd" to 0.'


def check_usable(content: Entry, had_masks: bool, warn: Warn) -> None:
    """Raise ValueError if there are objects and training would drop them all. A test set has none."""
    if not (annotations := content.get("annotations")):
        warn("has no objects. It can be predicted on, but gives no score, and cannot be trained on alone.")
        return
    images = {image["id"]: image for image in content["images"]}
    flaws = [_flaw(annotation, images[annotation["image_id"]]) for annotation in annotations]
    if all(flaws):
        counts = Counter(flaws)
        causes = ", ".join(f"{count} {flaw}" for flaw, count in counts.items())
        cures = [_CROWD_CURE] * (_CROWD in counts) + [_BOX_CURE] * bool(counts.keys() - {_CROWD})
        raise ValueError(
            f"none of its {len(flaws)} objects is usable: {causes}. "
            f'{" ".join(cures)} If it is a test set without labels, remove its "annotations".'
        )
    if all(max(annotation["bbox"]) <= 1 for annotation in annotations):
        raise ValueError(f"none of its objects is usable: the boxes are fractions of the image. {_BOX_CURE}")

    def tell(objects: list[Entry], problem: str, result: str) -> None:
        if objects:
            name = images[objects[0]["image_id"]]["file_name"]
            warn(f"{len(objects)} of its {len(annotations)} objects {problem}, as on {name!r}. {result}")

    tell(
        [each for each, flaw in zip(annotations, flaws, strict=True) if flaw in (_EMPTY, _OUTSIDE)],
        "have a box that is empty or outside the image",
        "Training leaves them out, and evaluation counts them as missed.",
    )
    from_cvat = [each for each in annotations if isinstance(each.get("attributes"), dict)]
    tell(
        [each for each in from_cvat if each["iscrowd"] and isinstance(each.get("segmentation"), dict)],
        "are crowds, which training and evaluation ignore",
        _CROWD_CURE,
    )
    tell(
        [each for each in from_cvat if each["attributes"].get("rotation") and not each.get("segmentation")],
        'have a "rotation"',
        "detectron2 ignores it, and reads the box unrotated. Export them as polygons.",
    )
    if had_masks and not any(map(_has_mask, annotations)):
        warn(
            "none of its masks is usable, so it serves only a model without masks. "
            "A polygon needs three points, and a width and a height."
        )


def _flaw(annotation: Entry, image: Entry) -> str | None:
    x, y, width, height = annotation["bbox"]
    if annotation["iscrowd"]:
        return _CROWD
    if not (width and height):
        return _EMPTY
    if x >= image["width"] or y >= image["height"] or x + width <= 0 or y + height <= 0:
        return _OUTSIDE
    return None


def _has_mask(annotation: Entry) -> bool:
    mask = annotation.get("segmentation") or []
    return isinstance(mask, dict) or any(len({*ring[::2]}) > 1 and len({*ring[1::2]}) > 1 for ring in mask)
