"""Reading a COCO file as labelling tools save it, into what detectron2 and pycocotools insist on.

What has one reading is repaired. The rest is refused, and no label is ever moved or made up.
"""

import json
import os
from operator import itemgetter
from pathlib import Path
from typing import Any

from ..plumbing.messages import logger
from .checks import check_objects, describe_missing_masks
from .ids import repair_ids
from .images import find_images, repair_sizes
from .objects import Entry, repair_objects


class CocoFile:
    """A COCO file that has been read, checked and repaired in memory.

    Making one raises ValueError, with the file's name, the cause and the cure, for what cannot be repaired.
    """

    missing_masks = ""  # Why a mask head cannot use the file, if only some objects have masks.
    _hash_as_read: int | None = None  # Of the content before any repair, if pycocotools can read the file.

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
        """Return the content as JSON, or None if pycocotools would read the same from the file itself."""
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
        # pycocotools reads in the locale's encoding. The zero bytes are those of UTF-16.
        if data.isascii() and b"\0" not in data:
            self._hash_as_read = hash(json.dumps(self.content))

    def _repair(self) -> None:
        _repair_layout(self.content)
        # A test set has no such list, by which `COCOEvaluator` knows not to score it.
        self.annotations: list[Entry] = self.content.get("annotations", [])
        repair_ids(self.content, self.warn)
        find_images(self.content["images"], self.images, self.warn)
        had_masks = any(annotation.get("segmentation") for annotation in self.annotations)
        repair_objects(self.content)
        repair_sizes(self.content, self.images, self.warn)
        check_objects(self.content, self.warn)
        if had_masks and not all(annotation.get("segmentation") for annotation in self.annotations):
            self.missing_masks = describe_missing_masks(self.content)
            self.warn(self.missing_masks)


def _repair_layout(content: Any) -> None:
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
