"""Draws boxes, masks and keypoints on images, and lays images out in a grid with titles and a legend.

Everything is drawn with Pillow. detectron2's `Visualizer` takes numbers from NumPy's global random generator,
so using it on another thread would change training. Any coordinate may be huge or NaN, as after divergence.
"""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.ma  # `np.percentile` would import it on a thread, and a worker forked meanwhile would hang.
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pycocotools import mask as masks

from ..coco.objects import as_rle
from ..journal.redaction import redact

Colour = tuple[int, ...]

MISTAKE = (255, 40, 40)  # The colour of a marked figure.
MOST_LABELS = 50  # On one image. More would hide it.

_DARK = (30, 30, 30)
_SILVER = (192, 192, 192)
_MASK_OPACITY = 120
_FARTHEST = 10_000  # In pixels. On a shape that reaches far beyond, Pillow stalls every thread or crashes.
_LEAST_KEYPOINT_SCORE = 0.05  # As in detectron2's `Visualizer`.
_HEADER = 40  # The height of a panel's title and subtitle, in pixels.
_GAP = 6
_LEGEND_LINE = 20


def class_colour(class_id: int) -> Colour:
    """Return a class's colour. Neighbouring classes get distant hues, and none gets the red of mistakes."""
    hue = 0.11 + 0.72 * ((0.3 + class_id * 0.382) % 1)
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))


def stretched(pixels: NDArray[Any], clipped_percent: float = 0) -> NDArray[np.uint8]:
    """Stretch the contrast of pixels of any type to the range from 0 to 255.

    The darkest `clipped_percent` of the pixels become 0, and as many of the brightest become 255.
    """
    finite = pixels[np.isfinite(pixels)]
    if not finite.size:
        return np.zeros(pixels.shape, np.uint8)
    low = high = 0.0
    if clipped_percent:
        low, high = np.percentile(finite.astype(np.float64), [clipped_percent, 100 - clipped_percent])
    if low == high:
        low = float(finite.min())
        high = float(finite.max())
    values = (pixels.astype(np.float64) - low) * (255 / (high - low or 1))
    return np.asarray(np.fmax(values, 0).clip(max=255).round(), np.uint8)  # `fmax` turns NaN into 0.


def scaled_size(size: Sequence[int], longer_side: int) -> tuple[int, int]:
    """Scale a width and a height so that the larger becomes `longer_side`, and keep the aspect ratio."""
    scale = longer_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@dataclass(frozen=True)
class DrawnObject:
    """A labelled object or a detection to draw. Its coordinates are those of the image before any scaling."""

    box: Sequence[float]  # (x0, y0, x1, y1), or if rotated (centre x, centre y, width, height, degrees).
    class_id: int
    label: str
    is_marked: bool  # Whether it is a mistake, and drawn in red.
    score: float | None = None  # None for a labelled object.
    mask: Any = None  # A bitmap, RLE, or a list of polygons.
    keypoints: Any = None  # (x, y, visibility) for each keypoint, or in a detection (x, y, score).
    limbs: Sequence[Sequence[int]] = ()  # The pairs of keypoints to connect, counted from 0.

    @property
    def colour(self) -> Colour:
        return MISTAKE if self.is_marked else class_colour(self.class_id)

    def corners(self, scale: float, size: Sequence[int]) -> NDArray[np.float64]:
        """Return the four corners of the box on a scaled image, cut to that image's size."""
        box = np.nan_to_num(np.asarray(self.box, np.float64)).clip(-1e6, 1e6)
        if len(box) == 4:
            corners = box[[[0, 1], [2, 1], [2, 3], [0, 3]]]
        else:
            angle = np.radians(box[4])  # Counter-clockwise.
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            from_centre = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * box[2:4] / 2
            corners = box[:2] + from_centre @ rotation
        return np.asarray((corners * scale).clip(0, size))


def draw_figures(plain: Image.Image, scale: float, figures: Sequence[DrawnObject]) -> Image.Image:
    """Return a copy of an image with figures drawn on it, the mistakes on top.

    `plain` is `scale` times as large as the image that the figures' coordinates refer to.
    """
    image = plain.copy()
    draw = ImageDraw.Draw(image)
    last_pixel = (image.width - 1, image.height - 1)
    mistakes_first = sorted(figures, key=lambda figure: not figure.is_marked)
    for figure in figures:
        if figure.mask is not None:
            image.paste(class_colour(figure.class_id), mask=_opacity(figure.mask, scale, image.size))
    for figure in reversed(mistakes_first):
        corners = figure.corners(scale, last_pixel)
        draw.line(corners[[0, 1, 2, 3, 0]].ravel().tolist(), figure.colour, 2)
        if figure.keypoints is not None:
            _draw_keypoints(draw, figure, scale)
    for figure in reversed(mistakes_first[:MOST_LABELS]):
        _draw_label(image, figure, *figure.corners(scale, last_pixel).min(axis=0))
    return image


def _opacity(mask: Any, scale: float, size: tuple[int, int]) -> Image.Image:
    """Return a mask as the alpha channel with which its colour is pasted on a scaled image."""
    if isinstance(mask, list):
        alpha = Image.new("L", size)
        for polygon in mask:
            clipped = np.nan_to_num(polygon).clip(-_FARTHEST / scale, _FARTHEST / scale)
            ImageDraw.Draw(alpha).polygon((clipped * scale).tolist(), _MASK_OPACITY)
        return alpha
    if isinstance(mask, dict):
        mask = masks.decode(as_rle(mask))
    return Image.fromarray(np.ascontiguousarray(mask > 0) * np.uint8(_MASK_OPACITY)).resize(size)


def _draw_keypoints(draw: ImageDraw.ImageDraw, figure: DrawnObject, scale: float) -> None:
    """Draw the keypoints that are labelled, or predicted with some confidence, and the limbs between them."""
    threshold = 0 if figure.score is None else _LEAST_KEYPOINT_SCORE
    visible = {
        index: ((x + 0.5) * scale, (y + 0.5) * scale)
        for index, (x, y, visibility) in enumerate(np.reshape(figure.keypoints, (-1, 3)).tolist())
        if visibility > threshold and (abs(x) + abs(y)) * scale < _FARTHEST
    }
    for one, other in figure.limbs:
        if one in visible and other in visible:
            draw.line([visible[one], visible[other]], class_colour(figure.class_id), 2)
    for x, y in visible.values():
        draw.ellipse([x - 3, y - 3, x + 3, y + 3], "white", "black")


def _draw_label(image: Image.Image, figure: DrawnObject, left: float, top: float) -> None:
    """Draw a figure's label above its top left corner, or as near to that as the image has room for."""
    text = _one_line(figure.label)
    if figure.score is not None:
        text += f" {figure.score:.2f}"
    draw = ImageDraw.Draw(image)
    length = draw.textlength(text, _font(11)) + 4
    x = max(0, min(left, image.width - length))
    y = max(0, top - 13)
    draw.rectangle([x, y, x + length, y + 13], figure.colour)
    text_colour = "white" if figure.is_marked else "black"
    draw.text((x + 2, y), text, text_colour, _font(11))


class Panel(NamedTuple):
    """An image with two lines of text above it."""

    title: str
    subtitle: str
    image: Image.Image
    subtitle_colour: Colour = _SILVER


def sheet(panels: Sequence[Panel], columns: int = 2, narrowest: int = 280) -> Image.Image:
    """Lay panels out in a grid. Each cell is at least `narrowest` pixels wide, so that its text has room."""
    width = max(narrowest, *(panel.image.width for panel in panels))
    height = _HEADER + max(panel.image.height for panel in panels)
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    whole = Image.new("RGB", (columns * (width + _GAP) - _GAP, rows * height), _DARK)
    for index, panel in enumerate(panels):
        cell = Image.new("RGB", (width, height), _DARK)
        cell.paste(panel.image, (0, _HEADER))
        draw = ImageDraw.Draw(cell)
        draw.text((4, 3), _one_line(panel.title), "white", _font(15))
        draw.text((4, 22), _one_line(panel.subtitle), panel.subtitle_colour, _font(12))
        row, column = divmod(index, columns)
        whole.paste(cell, (column * (width + _GAP), row * height))
    return whole


def with_legend(picture: Image.Image, classes: Sequence[tuple[str, Colour]]) -> Image.Image:
    """Return a picture with these classes' names and colours below it."""
    entries = []
    x = 4.0
    y = picture.height + _GAP
    for name, colour in classes:
        text = _one_line(name)[:40]
        length = _font(13).getlength(text) + 32
        if x + length > picture.width:
            x = 4
            y += _LEGEND_LINE
        entries.append((x, y, text, colour))
        x += length
    whole = Image.new("RGB", (picture.width, y + _LEGEND_LINE), _DARK)
    whole.paste(picture)
    draw = ImageDraw.Draw(whole)
    for x, y, text, colour in entries:
        draw.rectangle([x, y, x + 14, y + 14], colour, _SILVER)
        draw.text((x + 19, y), text, "white", _font(13))
    return whole


def _one_line(text: str) -> str:
    return " ".join(redact(text).split())


@cache
def _font(size: int) -> Any:
    """Return DejaVu Sans, which has far more letters than Pillow's own font.

    It comes with matplotlib, which detectron2 needs. If the file is missing, Pillow tries the system's fonts.
    """
    matplotlib = getattr(find_spec("matplotlib"), "origin", None) or ""
    file = Path(matplotlib).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(str(file), size)
    except OSError:
        return ImageFont.load_default()
