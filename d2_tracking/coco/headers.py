"""Reading the size and the EXIF orientation of many images, without their pixels."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from .objects import Entry, Warn, number

Size = tuple[int, int]  # The width and the height.

_EXIF_ORIENTATION = 274
_THREADS = 32  # They wait for a network disk.
_BATCH = 32


class Header(NamedTuple):
    stored: Size
    orientation: int = 1

    @property
    def upright(self) -> Size:
        """The size that detectron2 reads. Orientations from 5 on are a quarter turn."""
        return (self.stored[1], self.stored[0]) if self.orientation >= 5 else self.stored


def stated_size(image: Entry) -> Size | None:
    try:
        width, height = (round(number(image.get(side) or 0)) for side in ("width", "height"))
    except ValueError as error:
        raise ValueError(f"the size of {image['file_name']!r}: {error}") from None
    return (width, height) if min(width, height) > 0 else None


def read_headers(images: list[Entry], root: str, warn: Warn) -> list[Header]:
    """Read a header for each image. One that Pillow cannot open keeps its size, for a mapper that can."""
    failures: dict[str, str] = {}

    def read(image: Entry) -> Header:
        path, stated = os.path.join(root, image["file_name"]), stated_size(image)
        try:
            return _read(path, stated)
        except Exception as error:  # noqa: BLE001 (Each of Pillow's formats has errors of its own.)
            cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else str(error)
            if stated is None:
                raise ValueError(f"{path} has no size in the file, and cannot be read ({cause}).") from None
            failures[image["file_name"]] = cause
            return Header(stated)

    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        warnings.simplefilter("ignore")  # The loader gives the same ones.
        headers = [each for batch in pool.map(lambda batch: [*map(read, batch)], batches) for each in batch]
    if failures:
        warn(
            f"{len(failures)} of its {len(images)} images cannot be opened, such as {min(failures)!r} "
            f"({failures[min(failures)]}). Unless your script can read them, replace or remove them."
        )
    return headers


def _read(path: str, stated: Size | None) -> Header:
    # From a stream, as detectron2 reads it: given a path, Pillow turns some TIFFs differently.
    with open(path, "rb") as stream, Image.open(stream) as image:
        orientation = 1
        with suppress(Exception):  # detectron2 ignores damaged EXIF too.
            # A PNG's own method decodes the pixels, to see whether EXIF follows them.
            exif = Image.Image.getexif(image) if image.size == stated else image.getexif()
            orientation = int(tag) if (tag := exif.get(_EXIF_ORIENTATION, 1)) in range(1, 9) else 1
        if image.format == "TIFF" and orientation >= 5:
            image.load()  # Pillow turns a TIFF itself, and some versions change its size only now.
        return Header(image.size, orientation)
