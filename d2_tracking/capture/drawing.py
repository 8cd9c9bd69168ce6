"""What all pictures are drawn with: a data set's images, colours, labels, and panels laid out as one picture.

All is drawn with Pillow: detectron2's `Visualizer` draws from NumPy's global generator, which on another
thread would change training.
"""

import colorsys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.ma  # `np.percentile` would import it late; see `Image.init` below.
import tifffile
from detectron2.utils.file_io import PathManager
from PIL import Image, ImageDraw, ImageFont, ImageOps, UnidentifiedImageError

from ..delivery.faults import log_errors
from ..journal.redaction import redact
from ..util import warn_once

MISTAKE = (255, 40, 40)
Colour = tuple[int, ...]

DARK = (30, 30, 30)
_SIDE = (480, 800)  # A panel's longer side, at least and at most.
_HEADER, _GAP, _NARROWEST = 40, 6, 280

_CLIPPED_PERCENT = 0.5  # At each end, so that a few hot pixels do not blacken the rest.


def class_colour(class_id: int) -> Colour:
    """Neighbouring classes get distant hues, and none gets the red of mistakes."""
    hue = 0.11 + 0.72 * ((0.3 + class_id * 0.382) % 1)
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))


def draw_label(image: Image.Image, corner: Sequence[float], text: str, colour: Colour) -> None:
    """Draw a box's label above its top left corner, or as near to that as the image has room for."""
    draw = ImageDraw.Draw(image)
    length = draw.textlength(text, font(11)) + 4
    x, y = max(0, min(corner[0], image.width - length)), max(0, corner[1] - 13)
    draw.rectangle([x, y, x + length, y + 13], colour)
    draw.text((x + 2, y), text, "white" if colour == MISTAKE else "black", font(11))


@cache
def font(size: int) -> Any:
    """matplotlib, which detectron2 depends on, ships a font with far more letters than Pillow's."""
    spec = find_spec("matplotlib")
    file = Path(spec.origin or "" if spec else "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(str(file) if file.exists() else file.name, size)
    except OSError:
        return ImageFont.load_default()


class Panel(NamedTuple):
    title: str
    subtitle: str
    image: Image.Image


def panel_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height at which an image of this size is shown."""
    scale = min(max(max(size), _SIDE[0]), _SIDE[1]) / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def one_line(text: str) -> str:
    return " ".join(redact(text).split())


def sheet(panels: Sequence[Panel]) -> Image.Image:
    """Put panels of one size in rows of two."""
    width, height = max(panels[0].image.width, _NARROWEST), panels[0].image.height + _HEADER
    whole = Image.new("RGB", (2 * width + _GAP, (len(panels) + 1) // 2 * height), DARK)
    for place, (title, subtitle, image) in enumerate(panels):
        cell = Image.new("RGB", (width, height), DARK)
        cell.paste(image, (0, _HEADER))
        ImageDraw.Draw(cell).text((4, 3), one_line(title), "white", font(15))
        ImageDraw.Draw(cell).text((4, 22), one_line(subtitle), "silver", font(12))
        whole.paste(cell, (place % 2 * (width + _GAP), place // 2 * height))
    return whole


# Pillow imports most formats at first use. A loader worker that is forked while the report's thread does so
# would wait for that import for ever.
Image.init()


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
        values = pixels.astype(np.float32)
        finite = values[np.isfinite(values)]
        low, high = np.percentile(finite, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
        low, high = (low, high) if low < high else (finite.min(), finite.max())
        pixels = (np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
