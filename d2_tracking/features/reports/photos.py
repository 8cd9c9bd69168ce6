"""Finding a data set's images, and reading them at any depth and with any number of channels."""

import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import tifffile
from detectron2.data import MetadataCatalog
from detectron2.utils.file_io import PathManager
from PIL import Image, ImageOps, UnidentifiedImageError

from ...capture.drawing import scaled_size, stretched
from ...delivery.faults import log_errors
from ...upstream.evaluators import Annotation
from ...util import warn_once

_SMALLEST_SIDE = 480  # Of the longer side, as an image is shown.
_LARGEST_SIDE = 800
_CLIPPED_PERCENT = 0.5  # At each end, so that a few hot pixels do not blacken the rest.

# Pillow imports most formats at first use. A loader worker that is forked while the report's thread does so
# would wait for that import for ever.
Image.init()


class ImageFiles:
    """Gives the path and the size of an image by its id.

    `entries` are the COCO file's images, and `seen` the paths that this rank has read, both by id.
    """

    def __init__(self, dataset: str, entries: Mapping[Any, Annotation], seen: Mapping[Any, str]) -> None:
        self._entries, self._seen = entries, seen
        self._root = str(MetadataCatalog.get(dataset).get("image_root") or "")
        for image, path in seen.items():
            if image in entries and (name := self.name(image)) and path.endswith(name):
                self._root = path.removesuffix(name)
                break

    def name(self, image: Any) -> str:
        entry = self._entries[image]
        # LVIS gives only an address, which ends in COCO's folder and file name.
        return str(entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:]))

    def path(self, image: Any) -> str:
        return self._seen.get(image) or os.path.join(self._root, self.name(image))

    def size(self, image: Any) -> tuple[int, int]:
        return int(self._entries[image]["width"]), int(self._entries[image]["height"])


def shown_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height at which an image of this size is shown."""
    return scaled_size(size, min(max(*size, _SMALLEST_SIDE), _LARGEST_SIDE))


def read_photo(file: str, size: tuple[int, int]) -> Image.Image:
    """Return a data set's image upright, in RGB and at this size. One that cannot be read is grey."""
    with log_errors("read an image", _warn_of_unreadable), PathManager.open(file, "rb") as stream:
        pixels = np.load(stream) if file.lower().endswith(".npy") else _decode(stream)
        return (pixels if isinstance(pixels, Image.Image) else _to_rgb(pixels)).resize(size)
    return Image.new("RGB", size, "gray")


def _warn_of_unreadable(error: Exception) -> None:
    warn_once(f"Predictions are drawn on grey, since their image cannot be read ({error}).", __name__)


def _decode(stream: IO[bytes]) -> Any:
    """Return an ordinary image as it is, and any other as an array."""
    try:
        image = Image.open(stream)
    except UnidentifiedImageError:  # Pillow knows few of the layouts that satellites and microscopes write.
        stream.seek(0)
        return tifffile.imread(stream)
    has_deep_colours = ";16" in str(image.tile) and len(image.getbands()) > 1  # Pillow keeps the high byte.
    if has_deep_colours and image.format == "TIFF":
        stream.seek(0)
        with log_errors("read all bits", lambda error: None):  # Some compressions need a further package.
            return tifffile.imread(stream)
    upright: Any = ImageOps.exif_transpose(image)
    if has_deep_colours:
        return np.asarray(upright, np.uint16)
    return np.asarray(upright) if image.mode[0] in "IF" else upright.convert("RGB")


def _to_rgb(pixels: Any) -> Image.Image:
    """Show the first three channels, or else the first. All but bytes are stretched to the full range."""
    pixels = np.atleast_3d(np.squeeze(pixels))
    if pixels.shape[0] < min(pixels.shape[1:]):
        pixels = np.moveaxis(pixels, 0, -1)
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:
        pixels = stretched(pixels, _CLIPPED_PERCENT)
    return Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
