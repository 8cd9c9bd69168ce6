"""The colours, the font and the labels of all pictures with boxes."""

import colorsys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

MISTAKE = (255, 40, 40)
Colour = tuple[int, ...]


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
