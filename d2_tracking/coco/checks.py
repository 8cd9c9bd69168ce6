"""Refusing, or pointing out, objects that a model would not learn as they were meant."""

from collections import defaultdict

from .images import has_other_size
from .objects import Entry, Warn, image_name, measure, overhangs

_BOX_CURE = '"bbox" must be [x, y, width, height] in pixels.'
_CROWD_CURE = 'CVAT exports every brush mask as a crowd: for single objects, set "iscrowd" to 0.'


def check_objects(content: Entry, warn: Warn) -> None:
    """Raise ValueError for objects that cannot be read as they stand, and warn of those that will be lost."""
    images = {image["id"]: image for image in content["images"]}
    objects = [(each, images[each["image_id"]]) for each in content.get("annotations", [])]
    if not objects:
        warn("has no objects. It can be predicted on, but gives no score, and cannot be trained on alone.")
        return
    if not any(not each["iscrowd"] and _is_visible(each, image) for each, image in objects):
        raise ValueError(
            f"each of its objects is a crowd, empty or outside the image. {_BOX_CURE} {_CROWD_CURE} "
            'If it is a test set without labels, remove its "annotations".'
        )
    if all(max(each["bbox"]) <= 1 for each, _ in objects):
        raise ValueError(f"its boxes are fractions of the image. {_BOX_CURE}")
    if _are_corners(objects):
        raise ValueError(f"its boxes are corners, [x1, y1, x2, y2]. {_BOX_CURE}")
    flaws = defaultdict(list)
    for annotation, image in objects:
        if has_other_size(annotation, image["width"], image["height"]):
            raise ValueError(
                f'an RLE mask on {image["file_name"]!r} has the "size" {annotation["segmentation"]["size"]}, '
                "which is not that image's [height, width]. Export the masks again, from these images."
            )
        flaws[_flaw(annotation, image)].append(image["file_name"])
    for flaw, names in flaws.items():
        if flaw:
            warn(f"{len(names)} of its {len(objects)} objects {flaw} One is on {names[0]!r}.")


def describe_missing_masks(content: Entry) -> str:
    """Return a message on the objects that have no mask, with the cure."""
    bare = [each for each in content["annotations"] if not each.get("segmentation")]
    return (
        f"{len(bare)} of its objects have no mask, as on {image_name(content, bare[0])!r}, so it serves only "
        "a model without a mask head (MODEL.MASK_ON False). To train or evaluate on masks, give each object "
        "a polygon of three points or more, or remove those images."
    )


def _is_visible(annotation: Entry, image: Entry) -> bool:
    x, y, width, height = annotation["bbox"]
    return bool(max(x, 0) < min(x + width, image["width"]) and max(y, 0) < min(y + height, image["height"]))


def _flaw(annotation: Entry, image: Entry) -> str:
    """Return what detectron2 will get wrong about an object, or ""."""
    if not _is_visible(annotation, image):
        return "are empty or outside the image. Training leaves them out; evaluation counts them as missed."
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict):  # CVAT's.
        if annotation["iscrowd"]:
            return f"are crowds, which training and evaluation ignore. {_CROWD_CURE}"
        if attributes.get("rotation") and not annotation.get("segmentation"):
            return 'have a "rotation", which detectron2 ignores. Export them as polygons.'
    return ""


def _are_corners(objects: list[tuple[Entry, Entry]]) -> bool:
    """Return whether nine boxes in ten can be [x1, y1, x2, y2], and one in ten can be nothing else."""
    possible = []
    for annotation, image in objects:
        x1, y1, x2, y2 = annotation["bbox"]
        if x1 < x2 and y1 < y2:
            possible.append((annotation, image, [x1, y1, x2 - x1, y2 - y1]))
    if len(possible) < 0.9 * len(objects):
        return False
    return sum(_fits_only_as_corners(*each) for each in possible) >= 0.1 * len(objects)


def _fits_only_as_corners(annotation: Entry, image: Entry, converted: list[float]) -> bool:
    """Return whether `converted`, unlike the given box, fits the mask, or else the area or the image."""
    box = annotation["bbox"]
    edges = (image["width"], image["height"])
    if annotation.get("segmentation"):
        x, y, width, height = measure(annotation["segmentation"])[0]
        edges = (x + width, y + height)
    elif round(annotation["area"]) == round(converted[2] * converted[3]) != round(box[2] * box[3]):
        return True
    return overhangs(box, *edges) and not overhangs(converted, *edges)
