"""The colours and the font of all pictures with boxes."""

import colorsys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import ImageFont

MISTAKE = (255, 40, 40)
Colour = tuple[int, ...]


def class_colour(class_id: int) -> Colour:
    """Neighbouring classes get distant hues, and none gets the red of mistakes."""
    hue = 0.11 + 0.72 * ((0.3 + class_id * 0.382) % 1)
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))


@cache
def font(size: int) -> Any:
    """matplotlib, which detectron2 depends on, ships a font with far more letters than Pillow's."""
    spec = find_spec("matplotlib")
    file = Path(spec.origin or "" if spec else "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(str(file) if file.exists() else file.name, size)
    except OSError:
        return ImageFont.load_default()
