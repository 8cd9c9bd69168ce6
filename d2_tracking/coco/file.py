"""Reading a COCO file as labelling tools save it, into what detectron2 and pycocotools insist on."""

import json
import os
from pathlib import Path
from typing import Any

from ..plumbing.messages import logger
from .headers import read_headers
from .ids import repair_ids
from .objects import Entry, complete_objects, fill_blank_boxes, make_uniform, update
from .paths import find_images
from .rle import repair_rle
from .sizes import Sizes
from .usability import check_usable

_OTHER_FORMATS = {"shapes": "LabelMe's", "_via_img_metadata": "VIA's", "items": "Datumaro's"}


class CocoFile:
    """A COCO file that has been read, checked and repaired in memory.

    Making one raises ValueError, with the file's name and the cause, for what cannot be repaired.
    """

    def __init__(self, path: str, images: str) -> None:
        self.path = os.path.expanduser(path)
        self.images = os.path.abspath(os.path.expanduser(images))
        self.repaired = False  # Whether `content` differs from what pycocotools would read.
        try:
            self.content = self._parse()
            self._check_layout()
            self.repaired |= repair_ids(self.content, self.warn)
            self.repaired |= find_images(self.content["images"], self.images, self.warn)
            self._repair_objects()
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def categories(self) -> list[Entry]:
        """In the order of the model's classes."""
        return sorted(self.content["categories"], key=lambda category: category["id"])

    @property
    def classes(self) -> list[str]:
        return [category["name"] for category in self.categories]

    def warn(self, message: str) -> None:
        logger.warning("%s: %s", self.path, message)

    def _parse(self) -> Any:
        if os.path.isdir(self.path):
            raise ValueError("is a folder. The order is NAME JSON IMAGES.")
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot be read ({error.strerror}).") from None
        if not os.path.isdir(self.images):
            raise ValueError(f"its image folder {self.images} does not exist.")
        encoding: str = json.detect_encoding(data)
        self.repaired = encoding != "utf-8" or not data.isascii()  # pycocotools uses the locale's encoding.
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            text, encoding = data.decode("cp1252", errors="replace"), "cp1252"
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not JSON ({error}). Export the labels as COCO JSON.") from None
        if encoding == "cp1252":
            self.warn("is not UTF-8, and was read as Windows-1252. If names look wrong, save it as UTF-8.")
        return content

    def _check_layout(self) -> None:
        content = self.content
        if not isinstance(content, dict):
            raise ValueError('is not in COCO format, which is an object with "images" and "categories".')
        if content.get("annotations", []) is None:
            self._set(content, annotations=[])
        for key in ("images", "categories", "annotations"):
            if key == "annotations" and key not in content:
                continue  # A test set.
            entries = content.get(key)
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                likely = [
                    f" It looks like {name}." for sign, name in _OTHER_FORMATS.items() if sign in content
                ]
                raise ValueError(f'is not in COCO format: it has no list of "{key}".{"".join(likely)}')
            if not entries and key != "annotations":
                raise ValueError(f'its list of "{key}" is empty.')
        if "info" not in content:  # Some versions of pycocotools need it.
            self._set(content, info={})
        for category in content["categories"]:
            if category.get("name") is None:
                raise ValueError(f'category {category.get("id")} has no "name".')
            self._set(category, name=str(category["name"]))
        for place, image in enumerate(content["images"], 1):
            if not isinstance(image.get("file_name"), str):
                raise ValueError(f'image {image.get("id", place)} has no "file_name".')

    def _repair_objects(self) -> None:
        images, annotations = self.content["images"], self.content.get("annotations", [])
        had_masks = any(annotation.get("segmentation") for annotation in annotations)
        sizes = Sizes(images, read_headers(images, self.images, self.warn), self.warn)
        self.repaired |= repair_rle(annotations, sizes.pictures, self.warn)
        canvases = sizes.canvases()
        self.repaired |= complete_objects(annotations, canvases)
        self.repaired |= fill_blank_boxes(annotations, canvases)
        self.repaired |= sizes.reconcile(annotations)
        check_usable(self.content, had_masks, self.warn)
        self.repaired |= make_uniform(annotations, self.warn)

    def _set(self, entry: Entry, **values: Any) -> None:
        self.repaired |= update(entry, **values)
