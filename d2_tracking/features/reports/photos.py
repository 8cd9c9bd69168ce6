"""Finding a data set's image files, and reading them at any bit depth and with any number of channels."""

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

# An image is shown with its longer side in this range.
_SMALLEST_SIDE = 480
_LARGEST_SIDE = 800
_CLIPPED_PERCENT = 0.5  # Clipped at each end of the range, so that a few hot pixels do not blacken the rest.

# Pillow imports most formats at first use. A loader worker that is forked while the report's thread does so
# would wait for that import for ever.
Image.init()


class ImageFiles:
    """Looks up the path and the size of a data set's image by its id.

    `entries` are the images in the COCO file, and `loaded` the paths that this rank has loaded, both by id.
    Other ranks' images are sought under the same root as this rank's, or else under `image_root`.
    """

    def __init__(self, dataset: str, entries: Mapping[Any, Annotation], loaded: Mapping[Any, str]) -> None:
        self._entries = entries
        self._loaded = loaded
        self._root = str(MetadataCatalog.get(dataset).get("image_root") or "")
        for image_id, path in loaded.items():
            if image_id not in entries:
                continue
            name = self.name(image_id)
            if name and path.endswith(name):
                self._root = path.removesuffix(name)
                break

    def name(self, image_id: Any) -> str:
        """Return the image's path relative to the root."""
        entry = self._entries[image_id]
        # LVIS gives only a URL, which ends in COCO's folder and file name.
        return str(entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:]))

    def path(self, image_id: Any) -> str:
        return self._loaded.get(image_id) or os.path.join(self._root, self.name(image_id))

    def size(self, image_id: Any) -> tuple[int, int]:
        entry = self._entries[image_id]
        return int(entry["width"]), int(entry["height"])


def shown_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height at which an image of this size is shown."""
    return scaled_size(size, min(max(*size, _SMALLEST_SIDE), _LARGEST_SIDE))


def read_photo(file: str, size: tuple[int, int]) -> Image.Image:
    """Read an image upright, in RGB and at this size. If that fails, warn once and return a grey image."""
    with log_errors("read an image", _warn_of_unreadable), PathManager.open(file, "rb") as stream:
        image = np.load(stream) if file.lower().endswith(".npy") else _decode(stream)
        if not isinstance(image, Image.Image):
            image = _to_rgb(image)
        return image.resize(size)
    return Image.new("RGB", size, "gray")


def _warn_of_unreadable(error: Exception) -> None:
    warn_once(f"Predictions are drawn on grey, since their image cannot be read ({error}).", __name__)


def _decode(stream: IO[bytes]) -> Any:
    """Return an ordinary 8-bit image as a Pillow image in RGB, and any other as an array."""
    try:
        image = Image.open(stream)
    except UnidentifiedImageError:  # Pillow knows few of the layouts that satellites and microscopes write.
        stream.seek(0)
        return tifffile.imread(stream)
    # Of such an image, Pillow keeps only the high bytes.
    is_16_bit_colour = ";16" in str(image.tile) and len(image.getbands()) > 1
    if is_16_bit_colour and image.format == "TIFF":
        stream.seek(0)
        with log_errors("read all bits", lambda error: None):  # Some compressions need a further package.
            return tifffile.imread(stream)
    upright: Any = ImageOps.exif_transpose(image)
    if is_16_bit_colour:
        return np.asarray(upright, np.uint16)
    if image.mode[0] in "IF":  # One channel of wide integers or floats.
        return np.asarray(upright)
    return upright.convert("RGB")


def _to_rgb(pixels: Any) -> Image.Image:
    """Make an image of an array's first three channels, or of the first if it has fewer.

    Values of any type but bytes are stretched to the full range.
    """
    pixels = np.atleast_3d(np.squeeze(pixels))
    if pixels.shape[0] < min(pixels.shape[1:]):  # (C, H, W)
        pixels = np.moveaxis(pixels, 0, -1)
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]  # (H, W, 3) or (H, W)
    if pixels.dtype != np.uint8:
        pixels = stretched(pixels, _CLIPPED_PERCENT)
    return Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
