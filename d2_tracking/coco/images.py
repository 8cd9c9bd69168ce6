"""Finding the images of a COCO file, and holding the sizes that it gives against the real ones."""

import filecmp
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from PIL import Image

from .objects import Entry, Warn, number, overhangs

Size = tuple[int, ...]  # The width and the height.

_EXIF_ORIENTATION = 274
_THREADS = 32  # They wait for a network disk.
_BATCH = 64
_LEAST_EVIDENCE = 0.1  # The share of images that must agree, so that one stray box decides nothing.


def find_images(images: list[Entry], root: str, warn: Warn) -> None:
    """Make each `file_name` a path from `root`. It may be the image's path where it was labelled."""
    names = [image["file_name"] for image in images]
    paths = _on_threads(partial(_find, root), names)
    given_as: dict[str, str] = {}
    for image, name, path in zip(images, names, paths, strict=True):
        if not path:
            raise ValueError(
                f"{paths.count('')} of its {len(images)} images are not in {root}, such as {name!r}. Give "
                "their folder as IMAGES (CVAT's is inside images/), and mind the case of letters."
            )
        if given_as.setdefault(path, name) != name:
            raise ValueError(f"{given_as[path]!r} and {name!r} both lead to {path!r}. Correct IMAGES.")
        image["file_name"] = path
    if len(given_as) < len(images):
        warn("lists an image under several ids. Each counts as an image, with only the objects of its id.")
    for path, name in given_as.items():
        if path != name and not f"{root}/{path}".endswith("/".join(["", *_parts(name)])):
            _check_namesake(name, root, path)
            warn(f"{name!r} is read from {root}/{path}. If that is another image, correct IMAGES.")
            break


def _on_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """Map a function over items, in batches, since a task costs as much as a look at a cached file."""
    batches = (map(function, items[start : start + _BATCH]) for start in range(0, len(items), _BATCH))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(chain(*pool.map(list, batches)))


def _parts(name: str) -> list[str]:
    """Split a path or a URL. A URL may end in a query, and Label Studio's has the path in one."""
    return re.findall(r"[^\\/]+", unquote(name.replace("?d=", "/").partition("?")[0]))


def _find(root: str | Path, name: str) -> str:
    """Return the longest ending of `name` that leads to a file in `root`, or "" if none does."""
    spellings = [re.split(r"[\\/]", name), _parts(name)]
    endings = [parts[start:] for parts in spellings for start in range(len(parts))]
    for parts in sorted(endings, key=len, reverse=True):
        ending = "/".join(parts)
        for path in (ending, normalize("NFC", ending), normalize("NFD", ending)):  # macOS decomposes accents.
            if os.path.isfile(os.path.join(root, path)):
                return path
    return ""


def _check_namesake(name: str, root: str, path: str) -> None:
    """Raise ValueError if more of `name` leads to another image nearby, as `val/0.jpg` beside `train`."""
    for above in Path(root).parents[:3]:
        other = _find(above, name)
        if len(other) > len(path) and not filecmp.cmp(above / other, Path(root, path), shallow=False):
            raise ValueError(
                f"{name!r} may be {above / other} or {root}/{path}, which differ. Give the first one's "
                'folder as IMAGES, or correct "file_name".'
            )


class _Header(NamedTuple):
    """What an image file says of itself, or why it cannot be opened."""

    size: Size  # As detectron2 reads the image, which is upright.
    orientation: int = 1
    error: str = ""


def repair_sizes(content: Entry, root: str, warn: Warn) -> None:
    """Give each image its real size. Raise ValueError unless the labels were drawn on that size."""
    images = content["images"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The loader gives the same ones.
        headers = _on_threads(partial(_read_header, root), images)
    objects = defaultdict(list)
    for annotation in content.get("annotations", []):
        objects[annotation["image_id"]].append(annotation)
    doubts = defaultdict(list)  # For each warning, the images that it is about.
    wrong = defaultdict(list)  # Images of a wrong size, by its likely cause.
    for image, (real, orientation, error) in zip(images, headers, strict=True):
        stated = _stated_size(image)
        labelled = _Labelled(image["file_name"], stated, real, objects[image["id"]])
        image["width"], image["height"] = real
        if error:
            doubts["cannot be opened. Unless your script can read them, remove them"].append(error)
        elif labelled.objects and stated not in ((), real):
            # These share a cause: all whose sides are exchanged, or all that are given one size.
            wrong[stated == real[::-1] or stated].append(labelled)
        elif labelled.objects and orientation > 1 and (orientation < 5 or stated in ((), real[::-1])):
            # Only a quarter turn of an oblong image, whose size is given, shows that the tool follows EXIF.
            doubts[
                "are turned or mirrored by EXIF, and their labels are taken to be drawn on the upright "
                "picture. If your tool ignores EXIF, remove the orientation from those images"
            ].append(labelled.name)
    for doubt, examples in doubts.items():
        warn(f"{len(examples)} of its images {doubt}. One is {examples[0]}.")
    for group in wrong.values():
        _check_wrong_size(group, warn)


class _Labelled(NamedTuple):
    """An image with its objects, the size that the COCO file states, and its real size."""

    name: str
    stated: Size
    real: Size
    objects: list[Entry]

    def fits(self, size: Size) -> bool:
        """Return whether the objects can have been drawn on an image of this size."""
        return not any(overhangs(each["bbox"], *size) or has_other_size(each, *size) for each in self.objects)


def has_other_size(annotation: Entry, width: int, height: int) -> bool:
    """Return whether an object has an RLE mask that was made for an image of another size."""
    mask = annotation.get("segmentation")
    return bool(mask) and isinstance(mask, dict) and mask["size"] != [height, width]


def _check_wrong_size(group: list[_Labelled], warn: Warn) -> None:
    name, stated, real, _ = group[0]
    fact = f"{len(group)} of its images are not of the size that it gives. {name!r} is {real}, not {stated}."
    evidence = sum(not image.fits(image.stated) for image in group)
    if evidence < _LEAST_EVIDENCE * len(group) or not all(image.fits(image.real) for image in group):
        raise ValueError(
            f'{fact} If the labels were drawn on these images as a viewer shows them, remove "width" and '
            '"height" from the file. If your tool ignored their EXIF orientation, remove that, as with '
            "`exiftool -Orientation= FILE`. If they were resized or cropped, give the originals as IMAGES."
        )
    warn(f"{fact} The labels fit only the real sizes, so those are used.")


def _stated_size(image: Entry) -> Size:
    """Return the size that the COCO file gives, or () if it gives none."""
    try:
        size = tuple(round(number(image.get(side) or 0)) for side in ("width", "height"))
    except (ValueError, TypeError):
        raise ValueError(f'"width" and "height" must be numbers, in {image}.') from None
    if min(size) > 0:
        return size
    return ()


def _read_header(root: str, image: Entry) -> _Header:
    """Read an image's size and EXIF orientation. One that Pillow cannot open may be for a custom mapper."""
    stated = _stated_size(image)
    try:
        # From a stream, as detectron2 reads it: given a path, Pillow turns some TIFFs differently.
        with open(os.path.join(root, image["file_name"]), "rb") as stream, Image.open(stream) as picture:
            orientation = 1
            with suppress(Exception):  # detectron2 ignores damaged EXIF too.
                if picture.size != stated:
                    picture.getexif()  # For a PNG this decodes the pixels, since EXIF may follow them.
                orientation = int(Image.Image.getexif(picture)[_EXIF_ORIENTATION])
            if orientation not in range(5, 9):  # Those are the quarter turns.
                return _Header(picture.size, orientation)
            if picture.format == "TIFF":
                picture.load()  # Pillow turns a TIFF itself, and some versions change its size only now.
            return _Header(picture.size[::-1], orientation)
    except Exception as error:  # noqa: BLE001 (Each of Pillow's formats has errors of its own.)
        cause = f"{image['file_name']!r} ({error})"
        if not stated:
            raise ValueError(f'cannot open {cause}. Remove it, or give its "width" and "height".') from None
        return _Header(stated, error=cause)
