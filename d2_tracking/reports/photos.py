"""Reading a data set's image for display, whatever its bit depth and its number of channels."""

from typing import IO, Any

import numpy as np
import numpy.ma  # `np.percentile` would import it late; see `Image.init` below.
import tifffile
from detectron2.utils.file_io import PathManager
from PIL import Image, ImageOps, UnidentifiedImageError

from ..delivery.boundary import contain
from ..plumbing.messages import warn_once

_CLIPPED_PERCENT = 0.5  # At each end, so that a few hot pixels do not blacken the rest.

# Pillow imports most formats at first use. A loader worker that is forked while the report's thread does so
# would wait for that import for ever.
Image.init()


def read_photo(file: str, size: tuple[int, int]) -> Image.Image:
    """Return it upright, in RGB and at this size. One that cannot be read is grey."""
    with contain("read an image", _warn_of_unreadable), PathManager.open(file, "rb") as stream:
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
        with contain("read all bits", lambda error: None):  # Some compressions need a further package.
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
        values = pixels.astype(np.float32)
        finite = values[np.isfinite(values)]
        low, high = np.percentile(finite, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
        low, high = (low, high) if low < high else (finite.min(), finite.max())
        pixels = (np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
