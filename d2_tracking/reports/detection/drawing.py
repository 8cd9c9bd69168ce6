"""Drawing an image's predictions beside its ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as masks

from ...coco.objects import as_rle
from ...journal.records import Box
from ...recording.image_store import Picture
from ...recording.pens import MISTAKE, Colour, class_colour, draw_label
from ..photos import read_photo
from ..sheets import Panel, one_line, panel_size, sheet

_MOST_LABELS = 50  # More would hide the image.


@dataclass(frozen=True)
class Figure:
    """An object or a detection, as it is to be drawn."""

    box: Sequence[float]
    class_id: int
    label: str
    score: float | None
    is_marked: bool
    mask: Any
    keypoints: Any
    limbs: Sequence[Sequence[int]]  # Pairs of keypoints, counted from 0.


@dataclass(frozen=True)
class Side:
    title: str
    subtitle: str
    figures: Sequence[Figure]


def compare(file: str, size: tuple[int, int], truth: Side, predicted: Side) -> Picture:
    """Draw both sides on the image's file. The figures refer to `size`."""
    plain = read_photo(file, panel_size(size))
    sides = {"ground_truth": truth, "predictions": predicted}
    panels = [Panel(side.title, side.subtitle, _draw(plain, size, side.figures)) for side in sides.values()]
    layers = {name: [_box(each, plain, size) for each in side.figures] for name, side in sides.items()}
    return Picture(sheet(panels), plain, layers)


def _draw(plain: Image.Image, size: tuple[int, int], figures: Sequence[Figure]) -> Image.Image:
    image, scale = plain.copy(), max(plain.size) / max(size)
    for each in figures:
        if each.mask:
            image.paste(class_colour(each.class_id), mask=_mask(each.mask, size).resize(image.size))
    draw = ImageDraw.Draw(image)
    for each in figures:
        draw.rectangle(_box(each, image, size)["xyxy"], outline=_colour(each), width=2)
        if each.keypoints is not None:
            _draw_keypoints(draw, each, scale, size)
    for each in reversed(sorted(figures, key=lambda each: not each.is_marked)[:_MOST_LABELS]):
        text = one_line(each.label) + ("" if each.score is None else f" {each.score:.2f}")
        draw_label(image, _box(each, image, size)["xyxy"], text, _colour(each))
    return image


def _colour(figure: Figure) -> Colour:
    return MISTAKE if figure.is_marked else class_colour(figure.class_id)


def _box(figure: Figure, image: Image.Image, size: tuple[int, int]) -> Box:
    """Scale the box from `size` to the image, and cut it to that.

    A model that has diverged predicts huge boxes, on which Pillow stalls every thread or crashes the process.
    """
    x, y, width, height = (value * max(image.size) / max(size) for value in figure.box)
    corners = np.nan_to_num([[x, y], [x + width, y + height]]).clip(0, image.size)
    return Box(
        xyxy=[round(value, 2) for value in np.sort(corners, axis=0).ravel().tolist()],
        class_id=figure.class_id,
        label=figure.label,
        score=None if figure.score is None else round(figure.score, 4),
    )


def _mask(mask: Any, size: tuple[int, int]) -> Image.Image:
    pixels = masks.decode(as_rle(mask, size[1], size[0]))
    return Image.fromarray(np.ascontiguousarray(pixels) * np.uint8(120))


def _draw_keypoints(draw: Any, figure: Figure, scale: float, size: tuple[int, int]) -> None:
    """Leave out those that are unlabelled, unsure or far outside the image."""
    # A prediction's third value is a score; detectron2 cuts there.
    least = 0 if figure.score is None else 0.05
    seen = {
        place: ((x + 0.5) * scale, (y + 0.5) * scale)
        for place, (x, y, visibility) in enumerate(np.reshape(figure.keypoints, (-1, 3)).tolist())
        if visibility > least and abs(x) < 2 * size[0] and abs(y) < 2 * size[1]
    }
    for one, other in figure.limbs:
        if one in seen and other in seen:
            draw.line([seen[one], seen[other]], class_colour(figure.class_id), 2)
    for x, y in seen.values():
        draw.ellipse([x - 3, y - 3, x + 3, y + 3], "white", "black")
