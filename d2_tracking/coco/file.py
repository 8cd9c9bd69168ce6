"""Reading a COCO file as labelling tools save it, into what detectron2 and pycocotools insist on."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from ..plumbing.messages import logger
from .objects import Entry, identifier, number, repair_objects, update

_EXIF_ORIENTATION = 274

_OTHER_FORMATS = {"shapes": "LabelMe's", "_via_img_metadata": "VIA's", "items": "Datumaro's"}


class CocoFile:
    """Raises ValueError, with the file's name and the cause, for what cannot be repaired."""

    def __init__(self, path: str, images: str) -> None:
        self.path = os.path.expanduser(path)
        self.images = os.path.abspath(os.path.expanduser(images))
        self.repaired = False  # Whether `content` differs from what pycocotools would read.
        try:
            self.content = self._parse()
            self._check_layout()
            self._repair_ids()
            self._repair_images()
            self.repaired |= repair_objects(self.content, self.warn)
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

    def keypoint_metadata(self) -> dict[str, Any]:
        """Without it, detectron2 refuses to train on keypoints."""
        names = next((list(map(str, c["keypoints"])) for c in self.categories if c.get("keypoints")), None)
        if names is None:
            return {}
        by_lower_case = {name.lower(): name for name in names}
        mirrored = {name: re.sub(r"left|^l(?=[_ -])|(?<=[_ -])l$", _right, name.lower()) for name in names}
        flips = [
            (name, by_lower_case[other])
            for name, other in mirrored.items()
            if other != name.lower() and other in by_lower_case
        ]
        return {"keypoint_names": names, "keypoint_flip_map": flips}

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

    def _repair_ids(self) -> None:
        annotations = self.content.get("annotations", [])
        for key, reference in (("images", "image_id"), ("categories", "category_id")):
            ids = [identifier(entry.get("id")) for entry in self.content[key]]
            if None in ids:
                raise ValueError(f'entry {ids.index(None) + 1} of "{key}" has no "id".')
            if len(set(ids)) < len(ids):
                raise ValueError(f'several "{key}" have the id {Counter(ids).most_common(1)[0][0]!r}.')
            numeric = all(isinstance(each, int) for each in ids)
            new = {each: each if numeric else place for place, each in enumerate(ids, 1)}
            for entry, each in zip(self.content[key], ids, strict=True):
                self._set(entry, id=new[each])
            for place, annotation in enumerate(annotations, 1):
                if (each := identifier(annotation.get(reference))) not in new:
                    raise ValueError(f'annotation {place} has the {reference} {each!r}, which "{key}" lacks.')
                self._set(annotation, **{reference: new[each]})
        ids = [annotation.get("id") for annotation in annotations]
        # pycocotools takes a match with annotation 0 for no match.
        if not all(type(each) is int and 0 < each < 2**53 for each in ids) or len(set(ids)) < len(ids):
            for place, annotation in enumerate(annotations, 1):
                self._set(annotation, id=place)

    def _repair_images(self) -> None:
        missing: list[str] = []
        given_as: dict[str, str] = {}
        for image in self.content["images"]:
            if not isinstance(name := image.get("file_name"), str):
                raise ValueError(f'image {image["id"]} has no "file_name".')
            if (found := self._find(name)) is None:
                missing.append(name)
                continue
            if given_as.setdefault(found, name) != name:
                raise ValueError(f"{given_as[found]!r} and {name!r} both lead to {found!r} in {self.images}.")
            try:
                size = [round(number(image.get(side) or 0)) for side in ("width", "height")]
            except ValueError as error:
                raise ValueError(f"the size of {name!r}: {error}") from None
            width, height = size if min(size) > 0 else _measure(os.path.join(self.images, found))
            self._set(image, file_name=found, width=width, height=height)
        if missing:
            raise ValueError(
                f"{len(missing)} of its {len(self.content['images'])} images are not in {self.images}, "
                f"such as {missing[0]!r}."
            )

    def _find(self, name: str) -> str | None:
        for candidate in _endings(name):
            if os.path.isfile(os.path.join(self.images, candidate)):
                return candidate
        return next(filter(None, (self._listing.get(_folded(each)) for each in _endings(name))), None)

    @cached_property
    def _listing(self) -> dict[str, str]:
        """Windows and macOS ignore case, and macOS decomposes accents."""
        return {
            _folded(path): path
            for folder, _, names in os.walk(self.images)
            for path in (os.path.relpath(os.path.join(folder, name), self.images) for name in names)
        }

    def _set(self, entry: Entry, **values: Any) -> None:
        self.repaired |= update(entry, **values)


def align_classes(files: Sequence[CocoFile]) -> None:
    """Tools number the classes of each export by themselves, but a model knows a class only by its place."""
    for file in files:
        names = set(file.classes)
        fullest = max((f for f in files if names <= set(f.classes)), key=lambda f: len(f.classes))
        if file.classes != fullest.classes and all(
            len(set(f.classes)) == len(f.classes) for f in (file, fullest)
        ):
            ids = {category["name"]: category["id"] for category in fullest.categories}
            new = {category["id"]: ids[category["name"]] for category in file.categories}
            for annotation in file.content.get("annotations", ()):
                annotation["category_id"] = new[annotation["category_id"]]
            file.content["categories"], file.repaired = fullest.categories, True
            file.warn(f"lists its classes differently from {fullest.path}, whose numbering it now follows.")
    for file in files[1:]:
        if file.classes != files[0].classes and set(file.classes) & set(files[0].classes):
            file.warn(f"has other classes than {files[0].path}, so no model fits both.")


def _endings(name: str) -> Iterator[str]:
    """Tools write the path or address that an image had where it was labelled."""
    yield name
    for spelling in dict.fromkeys([name, unquote(name)]):
        parts = [part for part in re.split(r"[\\/]", spelling) if part]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _right(left: re.Match[str]) -> str:
    return "right" if left[0] == "left" else "r"


def _measure(path: str) -> list[int]:
    """Find the size of the image when it is turned upright, as training will read it."""
    try:
        with Image.open(path) as image:
            is_on_its_side = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            return list(image.size[::-1] if is_on_its_side else image.size)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{path} has no size in the file, and cannot be read ({error}).") from None
