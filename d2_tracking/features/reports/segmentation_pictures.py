"""Choosing and drawing the pictures of a segmentation: image, truth, prediction and errors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from ...capture.drawing import MISTAKE, Colour, Panel, class_colour, sheet, with_legend
from ...capture.media import Picture
from ...core.segment_writer import SegmentWriter
from ...journal.redaction import redact
from .photos import read_photo, shown_size
from .report import PICTURE_BYTES, PICTURES, spread

MOST_PIXELS = 500_000_000  # That are searched for the worst images, since each file must be read once more.
_NO_CLASS, _UNMATCHED = (0, 0, 0), (255, 190, 0)
_MOST_NAMES = 24


@dataclass(frozen=True)
class Maps:
    """One image's classes, pixel by pixel. The number after the last class stands for none."""

    truth: Any
    predicted: Any
    # For a panoptic segmentation, each pixel's segment:
    true_segments: Any = None
    predicted_segments: Any = None
    crowds: Sequence[int] = ()


@dataclass(frozen=True)
class Sample:
    file: str
    read: Callable[[], Maps]


@dataclass(frozen=True)
class Classes:
    names: Sequence[str]
    colours: Sequence[Colour]


def searchable(pixels: Sequence[int]) -> list[int]:
    """Return the places of the images to search: all, or as many at even distances as the limit allows."""
    return spread(range(len(pixels)), max(PICTURES, len(pixels) * MOST_PIXELS // max(1, sum(pixels))))


def count_pixels(sample: Sample, classes: Classes) -> tuple[int, int]:
    """Return how many pixels have a label, and how many of those have it predicted."""
    maps = sample.read()
    is_labelled = maps.truth < len(classes.names)
    is_right = is_labelled & (maps.truth == maps.predicted)
    return int(np.count_nonzero(is_labelled)), int(np.count_nonzero(is_right))


def add_pictures(
    segment: SegmentWriter,
    stem: str,
    iteration: int,
    samples: Sequence[Sample],
    counts: Sequence[tuple[int, int]],
    classes: Classes,
) -> None:
    """Add the fixed images, and those with the highest share of wrong pixels. `counts` are the samples'."""
    wrong = {place: 1 - right / labelled for place, (labelled, right) in enumerate(counts) if labelled}
    worst = sorted(filter(wrong.get, wrong), key=lambda place: -wrong[place])[:PICTURES]
    for kind, places in (("predictions", spread(list(wrong))), ("worst images", worst)):
        for number, place in enumerate(places, 1):
            draw = partial(_draw, samples[place], classes, wrong[place])
            segment.add_image(f"{stem}/{kind}/{number}", iteration, draw, PICTURE_BYTES)


def _draw(sample: Sample, classes: Classes, wrong: float) -> Picture:
    maps, count = sample.read(), len(classes.names)
    height, width = maps.truth.shape
    photo = read_photo(sample.file, shown_size((width, height)))
    grid = np.ix_(
        *(np.arange(new) * old // new for new, old in ((photo.height, height), (photo.width, width)))
    )
    palette = np.array([*classes.colours, _NO_CLASS], np.uint8)

    def painted(labels: Any, segments: Any) -> Image.Image:
        pixels = palette[labels[grid]]
        if segments is not None:
            ids = segments[grid]
            pixels[1:][ids[1:] != ids[:-1]] = pixels[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
        return Image.fromarray(pixels)

    errors = np.asarray(photo.convert("L").convert("RGB")) // 2 + 40
    key = "red: wrong class"
    if maps.true_segments is not None:
        errors[_unmatched(maps)[grid]], key = _UNMATCHED, f"{key}; amber: right class, wrong segment"
    errors[(maps.truth != maps.predicted)[grid]] = MISTAKE
    errors[maps.truth[grid] == count] = _NO_CLASS
    panels = [
        Panel("Image", PurePath(redact(sample.file)).name, photo),
        Panel("Ground truth", "black: no label", painted(maps.truth, maps.true_segments)),
        Panel("Prediction", "", painted(maps.predicted, maps.predicted_segments)),
        Panel(f"Errors: {wrong:.1%} of the labelled pixels", key, Image.fromarray(errors)),
    ]
    sizes = np.bincount(np.append(maps.truth[grid], maps.predicted[grid]), minlength=count)
    largest = np.argsort(-sizes[:count], kind="stable")[:_MOST_NAMES]
    legend = [(classes.names[label], classes.colours[label]) for label in largest if sizes[label]]
    return Picture(with_legend(sheet(panels), legend))


def _unmatched(maps: Maps) -> Any:
    """Find the pixels of true segments that panoptic quality counts as missed. Segment 0 is the void."""
    true, predicted = (each.astype(np.int64) for each in (maps.true_segments, maps.predicted_segments))
    true_areas, predicted_areas = (
        dict(zip(*np.unique(each, return_counts=True), strict=True)) for each in (true, predicted[true > 0])
    )
    agree = (maps.truth == maps.predicted) & (true > 0)
    matched = [0, *maps.crowds]
    for pair, shared in zip(
        *np.unique(true[agree] << 32 | predicted[agree], return_counts=True), strict=True
    ):
        if 2 * shared > true_areas[pair >> 32] + predicted_areas[pair & 0xFFFFFFFF] - shared:
            matched.append(pair >> 32)
    return ~np.isin(true, matched)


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
