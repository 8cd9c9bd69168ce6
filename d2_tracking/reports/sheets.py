"""Laying panels out as one picture.

All is drawn with Pillow: detectron2's `Visualizer` draws from NumPy's global generator, which on another
thread would change training.
"""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from ..journal.redaction import redact
from ..recording.pens import font

DARK = (30, 30, 30)
_SIDE = (480, 800)  # A panel's longer side, at least and at most.
_HEADER, _GAP, _NARROWEST = 40, 6, 280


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
