"""Finds the images of a COCO file on disk, and checks their stated sizes against the real ones."""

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
_THREADS = 32  # Many, since on a network disk they mostly wait.
_BATCH = 64
# The share of images whose labels must contradict a stated size, so that one stray box decides nothing.
_LEAST_EVIDENCE = 0.1

_UNREADABLE = "cannot be opened. Unless your script can read them, remove them"
_TURNED = (
    "are turned or mirrored by EXIF, and their labels are taken to be drawn on the upright picture. "
    "If your tool ignores EXIF, remove the orientation from those images"
)


def find_images(images: list[Entry], root: str, warn: Warn) -> None:
    """Replace each `file_name` with the image's path from `root`. Raise ValueError if missing or ambiguous.

    Labelling tools often save the path or the URL that the image had where it was labelled.
    """
    names = [image["file_name"] for image in images]
    paths = _on_threads(partial(_find, root), names)
    given_as: dict[str, str] = {}  # For each path, the `file_name` that led to it.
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
    # A name with other folders than the path's may mean another image. The first example is enough.
    for path, name in given_as.items():
        if path != name and not f"{root}/{path}".endswith("/".join(["", *_parts(name)])):
            _check_namesake(name, root, path)
            warn(f"{name!r} is read from {root}/{path}. If that is another image, correct IMAGES.")
            break


def _on_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """Map a function over items on a pool of threads.

    The items go in batches, since one task of the pool costs as much as looking at one cached file.
    """
    batches = (map(function, items[start : start + _BATCH]) for start in range(0, len(items), _BATCH))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(chain(*pool.map(list, batches)))


def _parts(name: str) -> list[str]:
    """Split a path or a URL into its folders and file name.

    A URL's query is dropped, except for Label Studio's `?d=`, which holds the path.
    """
    return re.findall(r"[^\\/]+", unquote(name.replace("?d=", "/").partition("?")[0]))


def _find(root: str | Path, name: str) -> str:
    """Return the longest ending of `name` that leads to a file in `root`, or "" if none does."""
    endings = []
    for parts in (re.split(r"[\\/]", name), _parts(name)):  # Literally, and as a URL.
        endings += [parts[start:] for start in range(len(parts))]
    for parts in sorted(endings, key=len, reverse=True):
        ending = "/".join(parts)
        for path in (ending, normalize("NFC", ending), normalize("NFD", ending)):  # macOS decomposes accents.
            if os.path.isfile(os.path.join(root, path)):
                return path
    return ""


def _check_namesake(name: str, root: str, path: str) -> None:
    """Raise ValueError if a longer ending of `name` leads to a different image near `root`.

    That happens when the name is `val/0.jpg` and `root` is the folder `train`, which has a `0.jpg` too.
    """
    for above in Path(root).parents[:3]:
        other = _find(above, name)
        if len(other) > len(path) and not filecmp.cmp(above / other, Path(root, path), shallow=False):
            raise ValueError(
                f"{name!r} may be {above / other} or {root}/{path}, which differ. Give the first one's "
                'folder as IMAGES, or correct "file_name".'
            )


class _Header(NamedTuple):
    """An image file's size and EXIF orientation, or why the file cannot be opened."""

    size: Size  # Of the upright image, as detectron2 reads it. After an error, it is the stated size.
    orientation: int = 1  # 1 is upright, 2 to 4 mirror or turn by half, and 5 to 8 exchange the sides.
    error: str = ""


def repair_sizes(content: Entry, root: str, warn: Warn) -> None:
    """Give each image its real size. Raise ValueError unless the labels were drawn on that size."""
    images = content["images"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The data loader will give Pillow's warnings again.
        headers = _on_threads(partial(_read_header, root), images)
    objects = defaultdict(list)
    for annotation in content.get("annotations", []):
        objects[annotation["image_id"]].append(annotation)
    examples_by_warning = defaultdict(list)
    wrong = defaultdict(list)  # Images of a wrong size, by its likely cause.
    for image, (real, orientation, error) in zip(images, headers, strict=True):
        stated = _stated_size(image)
        labelled = _LabelledImage(image["file_name"], stated, real, objects[image["id"]])
        image["width"], image["height"] = real
        if error:
            examples_by_warning[_UNREADABLE].append(error)
        elif not labelled.objects:
            continue
        elif stated not in ((), real):
            # All images with exchanged sides share a cause, and so do all that are given one wrong size.
            cause = "exchanged" if stated == real[::-1] else stated
            wrong[cause].append(labelled)
        elif orientation > 1 and (orientation < 5 or stated in ((), real[::-1])):
            # Nothing shows whether the tool has followed EXIF. Only the right size for a quarter turn of
            # an image that is not square would.
            examples_by_warning[_TURNED].append(labelled.name)
    for warning, examples in examples_by_warning.items():
        warn(f"{len(examples)} of its images {warning}. One is {examples[0]}.")
    for group in wrong.values():
        _check_wrong_size(group, warn)


class _LabelledImage(NamedTuple):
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


def _check_wrong_size(group: list[_LabelledImage], warn: Warn) -> None:
    """Warn if the labels of images with a wrong size fit only the real sizes. Otherwise raise ValueError."""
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
    """Read an image's size and EXIF orientation.

    An image that Pillow cannot open may be meant for a custom mapper, so it is refused only without a size.
    """
    stated = _stated_size(image)
    try:
        # From a stream, as detectron2 reads it: given a path, Pillow turns some TIFFs differently.
        with open(os.path.join(root, image["file_name"]), "rb") as stream, Image.open(stream) as picture:
            orientation = 1
            with suppress(Exception):  # detectron2 ignores damaged EXIF too.
                if picture.size != stated:
                    picture.getexif()  # For a PNG this decodes the pixels, since EXIF may follow them.
                orientation = int(Image.Image.getexif(picture)[_EXIF_ORIENTATION])
            if orientation not in range(5, 9):  # The sides stay as they are.
                return _Header(picture.size, orientation)
            if picture.format == "TIFF":
                picture.load()  # Pillow turns a TIFF itself, and some versions resize it only on loading.
            return _Header(picture.size[::-1], orientation)
    except Exception as error:  # noqa: BLE001 (Each of Pillow's formats has errors of its own.)
        cause = f"{image['file_name']!r} ({error})"
        if not stated:
            raise ValueError(f'cannot open {cause}. Remove it, or give its "width" and "height".') from None
        return _Header(stated, error=cause)
