"""Reading a data set's class colours, which people and labelling tools write in many ways."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ImageColor

from ...recording.pens import Colour, class_colour


def colour_at(colours: Any, place: int | None) -> Any:
    """Return an entry of a list such as the metadata's `stuff_colors`, or None if there is no such entry."""
    with suppress(TypeError, LookupError):
        return None if place is None else colours[place]
    return None


def palette(given: Sequence[Any]) -> list[Colour]:
    """Return each class's colour as three bytes. A class with no readable colour gets one of ours.

    A colour is text such as "#ff8000", or numbers from 0 to 255. If none is above 1, they are fractions.
    """
    colours = list(map(_channels, given))
    scale = 1 if any(each is not None and each.max() > 1 for each in colours) else 255
    return [
        class_colour(place) if each is None else tuple(round(value * scale) for value in each.tolist())
        for place, each in enumerate(colours)
    ]


def _channels(colour: Any) -> Any:
    with suppress(TypeError, ValueError):
        values = np.asarray(ImageColor.getrgb(colour) if isinstance(colour, str) else colour, float)
        if values.shape in ((3,), (4,)) and ((values >= 0) & (values <= 255)).all():
            return values[:3]
    return None
