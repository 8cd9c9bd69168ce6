"""Choosing and drawing the pictures of a segmentation: image, ground truth, prediction and errors."""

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
from .report import PICTURE_BYTES, PICTURES, evenly_spaced

# The search for the worst images covers at most so many pixels, since it reads each label file once more.
MOST_PIXELS = 500_000_000
_NO_CLASS = (0, 0, 0)
_UNMATCHED = (255, 190, 0)
_MOST_LEGEND_ENTRIES = 24


@dataclass(frozen=True)
class LabelMaps:
    """One image's true and predicted class for each pixel. The index after the last class means no class."""

    truth: Any  # (H, W)
    predicted: Any  # (H, W)
    # For a panoptic segmentation only. Segment 0 is the void.
    true_segments: Any = None  # (H, W) Each pixel's segment id.
    predicted_segments: Any = None  # (H, W)
    crowds: Sequence[int] = ()  # The ids of the true segments that are crowds.


@dataclass(frozen=True)
class Sample:
    """An image that may be pictured. Its label maps are large, so they are read only when needed."""

    file: str
    read_maps: Callable[[], LabelMaps]


@dataclass(frozen=True)
class Classes:
    """The name and the colour of each class."""

    names: Sequence[str]
    colours: Sequence[Colour]


def searchable(image_sizes: Sequence[int]) -> list[int]:
    """Return the indices of the images to search for the worst ones, given each image's number of pixels.

    That is all of them, or as many at even distances as `MOST_PIXELS` allows.
    """
    affordable = len(image_sizes) * MOST_PIXELS // max(1, sum(image_sizes))
    return evenly_spaced(range(len(image_sizes)), max(PICTURES, affordable))


def count_pixels(sample: Sample, classes: Classes) -> tuple[int, int]:
    """Return how many of an image's pixels have a label, and how many of those are predicted correctly."""
    maps = sample.read_maps()
    is_labelled = maps.truth < len(classes.names)
    is_correct = is_labelled & (maps.truth == maps.predicted)
    return int(np.count_nonzero(is_labelled)), int(np.count_nonzero(is_correct))


def add_pictures(
    segment: SegmentWriter,
    prefix: str,
    iteration: int,
    samples: Sequence[Sample],
    counts: Sequence[tuple[int, int]],
    classes: Classes,
) -> None:
    """Queue the pictures of a few fixed images, and of those with the highest share of wrong pixels.

    `counts` has the result of `count_pixels` for each sample.
    """
    error_rates = {
        index: 1 - correct / labelled for index, (labelled, correct) in enumerate(counts) if labelled
    }
    imperfect = [index for index in error_rates if error_rates[index]]
    worst = sorted(imperfect, key=lambda index: -error_rates[index])[:PICTURES]
    for kind, indices in (("predictions", evenly_spaced(list(error_rates))), ("worst images", worst)):
        for number, index in enumerate(indices, 1):
            draw = partial(_draw, samples[index], classes, error_rates[index])
            segment.add_image(f"{prefix}/{kind}/{number}", iteration, draw, PICTURE_BYTES)


def _draw(sample: Sample, classes: Classes, error_rate: float) -> Picture:
    """Draw one image's four panels, with a legend of its largest classes."""
    maps = sample.read_maps()
    num_classes = len(classes.names)
    height, width = maps.truth.shape
    photo = read_photo(sample.file, shown_size((width, height)))
    # Indexing a map with `grid` resizes it from (H, W) to the photo's (h, w), by the nearest neighbour.
    rows = np.arange(photo.height) * height // photo.height
    columns = np.arange(photo.width) * width // photo.width
    grid = np.ix_(rows, columns)
    colours = np.array([*classes.colours, _NO_CLASS], np.uint8)  # (num_classes + 1, 3)

    def paint(labels: Any, segments: Any) -> Image.Image:
        """Colour each pixel by its class, and outline any segments in white."""
        pixels = colours[labels[grid]]  # (h, w, 3)
        if segments is not None:
            ids = segments[grid]  # (h, w)
            pixels[1:][ids[1:] != ids[:-1]] = 255
            pixels[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
        return Image.fromarray(pixels)

    errors = np.asarray(photo.convert("L").convert("RGB")) // 2 + 40  # (h, w, 3) The photo in dull grey.
    colour_key = "red: wrong class"
    if maps.true_segments is not None:
        errors[_unmatched_pixels(maps)[grid]] = _UNMATCHED
        colour_key += "; amber: right class, wrong segment"
    errors[(maps.truth != maps.predicted)[grid]] = MISTAKE
    errors[maps.truth[grid] == num_classes] = _NO_CLASS

    panels = [
        Panel("Image", PurePath(redact(sample.file)).name, photo),
        Panel("Ground truth", "black: no label", paint(maps.truth, maps.true_segments)),
        Panel("Prediction", "", paint(maps.predicted, maps.predicted_segments)),
        Panel(f"Errors: {error_rate:.1%} of the labelled pixels", colour_key, Image.fromarray(errors)),
    ]
    class_sizes = np.bincount(np.append(maps.truth[grid], maps.predicted[grid]), minlength=num_classes)
    largest = np.argsort(-class_sizes[:num_classes], kind="stable")[:_MOST_LEGEND_ENTRIES]
    legend = [(classes.names[label], classes.colours[label]) for label in largest if class_sizes[label]]
    return Picture(with_legend(sheet(panels), legend))


def _unmatched_pixels(maps: LabelMaps) -> Any:
    """Return (H, W): whether each pixel is in a true segment that panoptic quality counts as missed."""
    true = maps.true_segments.astype(np.int64)
    predicted = maps.predicted_segments.astype(np.int64)
    is_labelled = true > 0
    true_areas = _count_values(true)
    predicted_areas = _count_values(predicted[is_labelled])  # Pixels on the void do not add to the union.
    is_correct = is_labelled & (maps.truth == maps.predicted)
    pair_ids = true[is_correct] << 32 | predicted[is_correct]  # Both segment ids in one number.

    matched = [0, *maps.crowds]  # The void and the crowds are never missed.
    for pair_id, intersection in _count_values(pair_ids).items():
        true_id, predicted_id = divmod(pair_id, 1 << 32)
        union = true_areas[true_id] + predicted_areas[predicted_id] - intersection
        if 2 * intersection > union:
            matched.append(true_id)
    return ~np.isin(true, matched)


def _count_values(values: Any) -> dict[Any, Any]:
    """Return how often each value occurs in an array."""
    return dict(zip(*np.unique(values, return_counts=True), strict=True))


def colour_at(colours: Any, index: int | None) -> Any:
    """Return an entry of a list such as the metadata's `stuff_colors`, or None if there is no such entry."""
    if index is not None:
        with suppress(TypeError, LookupError):
            return colours[index]
    return None


def palette(given: Sequence[Any]) -> list[Colour]:
    """Return each class's colour as three bytes. A class with no readable colour gets a default.

    A given colour is text such as "#ff8000", or numbers from 0 to 255. If no number in any colour is above
    1, they are all taken for fractions.
    """
    parsed = list(map(_parse_colour, given))
    are_bytes = any(rgb is not None and rgb.max() > 1 for rgb in parsed)
    scale = 1 if are_bytes else 255
    colours = []
    for index, rgb in enumerate(parsed):
        if rgb is None:
            colours.append(class_colour(index))
        else:
            colours.append(tuple(round(value * scale) for value in rgb.tolist()))
    return colours


def _parse_colour(colour: Any) -> Any:
    """Return red, green and blue as an array of floats, or None if the value is no colour."""
    with suppress(TypeError, ValueError):
        if isinstance(colour, str):
            colour = ImageColor.getrgb(colour)
        values = np.asarray(colour, float)
        if values.shape in ((3,), (4,)) and ((values >= 0) & (values <= 255)).all():
            return values[:3]
    return None
