"""Turning a matplotlib figure or a PIL image into pixels of our own."""

import io
import sys
from typing import Any

import numpy as np
import PIL.Image

from . import limits
from .addition import AddedFigure, LeftOut


def check_figure(figure: object) -> None:
    """Raise TypeError unless it is a matplotlib figure or a PIL image."""
    if isinstance(figure, PIL.Image.Image) or _is_matplotlib(figure):
        return
    cure = ""
    if _is_matplotlib(getattr(figure, "figure", None)):
        cure = " Give its `.figure`."
    elif hasattr(figure, "__array__"):
        cure = " For an array, use PIL.Image.fromarray or EventStorage.put_image."
    raise TypeError(f"figure must be a matplotlib Figure or a PIL image, not {type(figure).__name__}.{cure}")


def picture_of(figure: Any) -> AddedFigure:
    """Draw or copy it now, and leave it as it is. Raises `LeftOut` if it is too large."""
    is_image = isinstance(figure, PIL.Image.Image)
    width, height = figure.size if is_image else figure.get_size_inches() * figure.dpi
    if width * height > limits.IMAGE_PIXELS:
        raise LeftOut(f"images of more than {limits.IMAGE_PIXELS} pixels")
    if not is_image:
        figure.savefig(png := io.BytesIO(), format="png", dpi="figure", pil_kwargs={"compress_level": 0})
        figure = PIL.Image.open(png)
    return AddedFigure(_in_colour(figure))


def _in_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy in RGB, or in RGBA if some of it is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow would cut depths and scores off at 255.
        values = np.array(image, dtype=np.float64)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
        shares = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
        image = PIL.Image.fromarray((255 * shares).round().astype(np.uint8))
    copy = image.convert("RGBA")
    copy.info = {}  # The colour profile of another mode would not fit.
    return copy.convert("RGB") if copy.getchannel("A").getextrema() == (255, 255) else copy


def _is_matplotlib(figure: object) -> bool:
    module = sys.modules.get("matplotlib.figure")  # Whoever has a figure has imported it.
    return module is not None and isinstance(figure, module.Figure)
