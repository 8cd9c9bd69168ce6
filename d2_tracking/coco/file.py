"""Reads a COCO file as labelling tools save it, and repairs it for detectron2 and pycocotools.

A defect is repaired only if it can be read in just one way. Any other is refused, so no label is ever moved
or made up. `docs/coco.md` lists both kinds.
"""

import json
import os
import re
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from ..util import logger
from .images import find_images, has_other_size, repair_sizes
from .objects import Entry, Warn, image_name, measure, overhangs, repair_objects

_BOX_CURE = '"bbox" must be [x, y, width, height] in pixels.'
_CROWD_CURE = 'CVAT exports every brush mask as a crowd: for single objects, set "iscrowd" to 0.'


class CocoFile:
    """A COCO file that has been read, checked and repaired in memory.

    `images` is the folder of its images. If the file cannot be repaired, the constructor raises ValueError
    with the file's name, the cause and the cure.
    """

    missing_masks = ""  # Why a mask head cannot use the file, if only some objects have masks.
    _hash_as_read: int | None = None  # Of the content before any repair. None if the encoding needs repair.

    def __init__(self, path: str, images: str) -> None:
        self.path = os.path.expanduser(path)
        self.images = os.path.abspath(os.path.expanduser(images))
        try:
            self._read()
            self._repair()
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def categories(self) -> list[Entry]:
        """The categories, in the order of the model's classes."""
        return sorted(self.content["categories"], key=itemgetter("id"))

    @property
    def classes(self) -> list[str]:
        return [category["name"] for category in self.categories]

    def repaired_json(self) -> str | None:
        """Return the repaired content as JSON, or None if the file needed no repair."""
        text = json.dumps(self.content)
        if hash(text) == self._hash_as_read:
            return None
        return text

    def warn(self, message: str) -> None:
        logger.warning("%s: %s", self.path, message)

    def _read(self) -> None:
        try:
            data = Path(self.path).read_bytes()
            self.content: Entry = json.loads(data)
        except OSError as error:
            raise ValueError(f"cannot be read ({error.strerror}). The order is NAME JSON IMAGES.") from None
        except ValueError as error:
            raise ValueError(f"is not JSON in UTF-8 ({error}). Save it as COCO JSON, in UTF-8.") from None
        # pycocotools reads in the locale's encoding, so only ASCII is safe. Zero bytes are a sign of UTF-16.
        if data.isascii() and b"\0" not in data:
            self._hash_as_read = hash(json.dumps(self.content))

    def _repair(self) -> None:
        _repair_layout(self.content)
        # The key is never added: by its absence, `COCOEvaluator` knows not to score a test set.
        self.annotations: list[Entry] = self.content.get("annotations", [])
        _repair_ids(self.content, self.annotations, self.warn)
        find_images(self.content["images"], self.images, self.warn)
        had_masks = any(annotation.get("segmentation") for annotation in self.annotations)
        repair_objects(self.content)
        repair_sizes(self.content, self.images, self.warn)
        _check_objects(self.content["images"], self.annotations, self.warn)
        bare = [each for each in self.annotations if not each.get("segmentation")]
        if had_masks and bare:
            self.missing_masks = (
                f"{len(bare)} of its objects have no mask, as on {image_name(self.content, bare[0])!r}, so "
                "it serves only a model without a mask head (MODEL.MASK_ON False). To train or evaluate on "
                "masks, give each object a polygon of three points or more, or remove those images."
            )
            self.warn(self.missing_masks)


def _repair_layout(content: Any) -> None:
    """Check that the file has COCO's three lists, and that each image and category has an id and a name."""
    if not isinstance(content, dict):
        raise ValueError('has no list of "images". Export the labels as COCO JSON.')
    if content.get("annotations", []) is None:
        content["annotations"] = []
    content.setdefault("info", {})  # Some versions of pycocotools need it.
    for key, field in {"images": "file_name", "categories": "name", "annotations": None}.items():
        entries = content.get(key, [])
        is_list = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
        if not is_list or (field and not entries):
            raise ValueError(f'has no list of "{key}". Export the labels as COCO JSON.')
        if field:
            for place, entry in enumerate(entries, 1):
                if entry.get("id") is None or entry.get(field) is None:
                    raise ValueError(f'entry {place} of "{key}" needs an "id" and a "{field}".')
                entry[field] = str(entry[field])


def _repair_ids(content: Entry, annotations: list[Entry], warn: Warn) -> None:
    """Give images, categories and annotations unique integer ids, and update the references to them."""
    _drop_repeats(content, "images", ["file_name", "width", "height"])
    _drop_repeats(content, "categories", ["name", "keypoints"])
    if len(content["categories"]) == 1 and all(each.get("category_id") is None for each in annotations):
        for annotation in annotations:
            annotation["category_id"] = content["categories"][0]["id"]
    _renumber(content, "images", "image_id")
    _renumber(content, "categories", "category_id")
    _renumber_annotations(annotations, warn)


def _identifier(value: Any) -> int | str:
    """Normalise an id, so that 7, 7.0 and "7" are equal. What is no whole number becomes text."""
    text = str(value).strip()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    return text


def _drop_repeats(content: Entry, key: str, fields: list[str]) -> None:
    """Merge the images or categories that share an id. Raise ValueError if they disagree in `fields`."""
    kept: dict[int | str, Entry] = {}
    for entry in content[key]:
        entry["id"] = _identifier(entry["id"])
        first = kept.setdefault(entry["id"], entry)
        for field in filter(entry.get, fields):
            first[field] = first.get(field) or entry[field]
            if _identifier(first[field]) != _identifier(entry[field]):
                raise ValueError(
                    f'several "{key}" have the id {entry["id"]!r}, one with the {field} {first[field]!r} and '
                    f"one with {entry[field]!r}. Give each its own id, also in the annotations. If the file "
                    "joins several exports, give each of those its own --coco instead."
                )
    content[key] = list(kept.values())


def _renumber(content: Entry, key: str, reference: str) -> None:
    """Number the images or categories from 1 if any id is text, and update the annotations' `reference`."""
    entries = {entry["id"]: entry for entry in content[key]}
    if any(isinstance(id, str) for id in entries):
        for place, entry in enumerate(content[key], 1):
            entry["id"] = place
    for place, annotation in enumerate(content.get("annotations", []), 1):
        given = _identifier(annotation.get(reference))
        if given not in entries:
            raise ValueError(
                f'annotation {place} has the "{reference}" {given}. Give it the id of one of the "{key}".'
            )
        annotation[reference] = entries[given]["id"]


def _renumber_annotations(annotations: list[Entry], warn: Warn) -> None:
    """Unless every id is usable and unique, drop exact repeats and number the annotations from 1."""
    ids = [annotation.get("id") for annotation in annotations]
    # pycocotools takes a match with annotation 0 for no match, and keeps ids as floats.
    usable = {each for each in ids if type(each) is int and 0 < each < 2**53}
    if len(usable) == len(ids):
        return
    distinct = {json.dumps(annotation, sort_keys=True): annotation for annotation in annotations}
    if len(distinct) < len(ids):
        warn(f"{len(ids) - len(distinct)} of its annotations repeat another exactly, and are left out.")
    annotations[:] = distinct.values()
    for place, annotation in enumerate(annotations, 1):
        annotation["id"] = place


def _check_objects(images: list[Entry], annotations: list[Entry], warn: Warn) -> None:
    """Raise ValueError if the boxes or masks are in a wrong format. Warn of objects that training loses."""
    by_id = {image["id"]: image for image in images}
    objects = [(each, by_id[each["image_id"]]) for each in annotations]
    if not objects:
        warn("has no objects. It can be predicted on, but gives no score, and cannot be trained on alone.")
        return
    if all(each["iscrowd"] or not _is_visible(each, image) for each, image in objects):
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


def _is_visible(annotation: Entry, image: Entry) -> bool:
    """Return whether an object's box has some area inside its image."""
    x, y, width, height = annotation["bbox"]
    return bool(max(x, 0) < min(x + width, image["width"]) and max(y, 0) < min(y + height, image["height"]))


def _flaw(annotation: Entry, image: Entry) -> str:
    """Return the end of a warning about how detectron2 will lose or misread an object, or "" if it won't."""
    if not _is_visible(annotation, image):
        return "are empty or outside the image. Training leaves them out; evaluation counts them as missed."
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict):  # Only CVAT's exports have them.
        if annotation["iscrowd"]:
            return f"are crowds, which training and evaluation ignore. {_CROWD_CURE}"
        if attributes.get("rotation") and not annotation.get("segmentation"):
            return 'have a "rotation", which detectron2 ignores. Export them as polygons.'
    return ""


def _are_corners(objects: list[tuple[Entry, Entry]]) -> bool:
    """Return whether the boxes are [x1, y1, x2, y2]: nine in ten can be, and one in ten must be."""
    possible = []
    for annotation, image in objects:
        x1, y1, x2, y2 = annotation["bbox"]
        if x1 < x2 and y1 < y2:
            possible.append((annotation, image, [x1, y1, x2 - x1, y2 - y1]))
    if len(possible) < 0.9 * len(objects):
        return False
    return sum(_fits_only_as_corners(*each) for each in possible) >= 0.1 * len(objects)


def _fits_only_as_corners(annotation: Entry, image: Entry, converted: list[float]) -> bool:
    """Return whether a box makes sense only as corners. `converted` is the box when it is read as corners.

    The box is compared with its mask, or without a mask, with its `area` and its image.
    """
    box = annotation["bbox"]
    edges = (image["width"], image["height"])
    if annotation.get("segmentation"):
        x, y, width, height = measure(annotation["segmentation"])[0]
        edges = (x + width, y + height)
    elif round(annotation["area"]) == round(converted[2] * converted[3]) != round(box[2] * box[3]):
        return True
    return overhangs(box, *edges) and not overhangs(converted, *edges)
