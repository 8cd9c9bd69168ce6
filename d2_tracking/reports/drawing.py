"""Predictions beside ground truth.

Drawn with Pillow: detectron2's `Visualizer` draws from NumPy's global generator, which on another thread
would change training.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.data.detection_utils import read_image
from PIL import Image, ImageDraw
from pycocotools import mask as masks

from ..compat.evaluators import Annotation
from ..delivery.boundary import contain
from ..journal.records import Box
from ..plumbing.messages import warn_once
from ..recording.image_store import Picture
from ..recording.pens import MISTAKE, Colour, class_colour, draw_label, font
from .matching import ImageOutcome

_SIDE = (480, 800)  # A panel's longer side, at least and at most.
_HEADER, _GAP = 40, 6
_MOST_LABELS = 50  # More would hide the image.


@dataclass(frozen=True)
class Style:
    names: Mapping[int, str]  # By category id, in the order of the model's classes.
    threshold: float
    masks: bool
    keypoints: bool
    limbs: Mapping[int, Sequence[Sequence[int]]]  # By category id, pairs of keypoints counted from 0.


def _warn_of_unreadable(error: Exception) -> None:
    warn_once(f"Predictions are drawn on grey, since their image cannot be read ({error}).", __name__)


def compare(file: str, size: tuple[int, int], outcome: ImageOutcome, style: Style) -> Picture:
    """Draw the truth beside the predictions, on the image's file. The annotations refer to `size`."""
    scale = min(max(max(size), _SIDE[0]), _SIDE[1]) / max(size)
    width, height = (max(1, round(side * scale)) for side in size)
    plain = Image.new("RGB", (width, height), "gray")
    with contain("read an image", _warn_of_unreadable):
        plain = Image.fromarray(read_image(file, "RGB")).resize((width, height))
    predictions = outcome.found + outcome.false
    panels = [
        (f"Ground truth: {len(outcome.missed)} of {len(outcome.truths)} missed", os.path.basename(file)),
        (f"Predictions: {len(outcome.false)} of {len(predictions)} false", f"score ≥ {style.threshold:.2f}"),
    ]
    column = max(width, 280)
    sheet = Image.new("RGB", (2 * column + _GAP, height + _HEADER), (30, 30, 30))
    for place, (shown, wrong) in enumerate([(outcome.truths, outcome.missed), (predictions, outcome.false)]):
        panel = Image.new("RGB", (column, height + _HEADER), (30, 30, 30))
        panel.paste(_panel(plain, size, shown, wrong, style), (0, _HEADER))
        ImageDraw.Draw(panel).text((4, 3), panels[place][0], "white", font(15))
        ImageDraw.Draw(panel).text((4, 22), " ".join(panels[place][1].split()), "silver", font(12))
        sheet.paste(panel, (place * (column + _GAP), 0))
    layers = {"ground_truth": outcome.truths, "predictions": predictions}
    return Picture(sheet, plain, {name: _boxes(shown, scale, style) for name, shown in layers.items()})


def _panel(
    plain: Image.Image, size: tuple[int, int], shown: list[Annotation], wrong: list[Annotation], style: Style
) -> Image.Image:
    image, scale = plain.copy(), max(plain.size) / max(size)
    boxes = _boxes(shown, scale, style)
    colours = [class_colour(box["class_id"]) for box in boxes]
    for each, colour in zip(shown, colours, strict=True):
        if style.masks and (mask := _mask(each, size)):
            image.paste(colour, mask=mask.resize(image.size))
    draw = ImageDraw.Draw(image)
    mistakes = set(map(id, wrong))
    for each, box, colour in zip(shown, boxes, colours, strict=True):
        draw.rectangle(box["xyxy"], outline=MISTAKE if id(each) in mistakes else colour, width=2)
        if style.keypoints:
            _draw_keypoints(draw, each, scale, colour, style)
    for each, box, colour in reversed(list(zip(shown, boxes, colours, strict=True))[:_MOST_LABELS]):
        text = " ".join(box["label"].split()) + ("" if box["score"] is None else f" {box['score']:.2f}")
        draw_label(image, box["xyxy"], text, MISTAKE if id(each) in mistakes else colour)
    return image


def _boxes(shown: list[Annotation], scale: float, style: Style) -> list[Box]:
    classes = {category: place for place, category in enumerate(style.names)}
    boxes = []
    for each in shown:
        x, y, width, height = (float(value) * scale for value in each["bbox"])
        corners = [min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)]
        category = each["category_id"]
        boxes.append(
            Box(
                xyxy=[round(value, 2) for value in corners],
                class_id=classes[category],
                label=style.names[category],
                score=round(float(each["score"]), 4) if "score" in each else None,
            )
        )
    return boxes


def _mask(each: Annotation, size: tuple[int, int]) -> Image.Image | None:
    if not (mask := each.get("segmentation")):
        return None
    if isinstance(mask, list):
        mask = masks.merge(masks.frPyObjects(mask, size[1], size[0]))
    elif isinstance(mask["counts"], list):
        mask = masks.frPyObjects(mask, *mask["size"])
    return Image.fromarray(np.ascontiguousarray(masks.decode(mask)) * np.uint8(120))


def _draw_keypoints(draw: Any, each: Annotation, scale: float, colour: Colour, style: Style) -> None:
    points = np.reshape(each.get("keypoints") or [], (-1, 3))
    least = 0.05 if "score" in each else 0  # A prediction's third value is a score; detectron2 cuts there.
    seen = {
        place: ((x + 0.5) * scale, (y + 0.5) * scale)
        for place, (x, y, visibility) in enumerate(points.tolist())
        if visibility > least
    }
    for one, other in style.limbs.get(each["category_id"], ()):
        if one in seen and other in seen:
            draw.line([seen[one], seen[other]], colour, 2)
    for x, y in seen.values():
        draw.ellipse([x - 3, y - 3, x + 3, y + 3], "white", "black")
