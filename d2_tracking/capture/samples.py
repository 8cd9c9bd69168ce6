"""Reading the samples in a batch that a model was given, and drawing them with their labels."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances, PolygonMasks
from numpy.typing import NDArray
from PIL import Image

from ..journal.redaction import redact
from ..util import printable
from .drawing import (
    MISTAKE,
    MOST_LABELS,
    DrawnObject,
    Panel,
    class_colour,
    draw_figures,
    scaled_size,
    sheet,
    stretched,
)
from .media import is_on_host, to_array

Sample = Mapping[str, Any]
Inputs = tuple[Any, ...]  # All arguments of one call of the model.

NAMELESS = "a sample without a name"

_LISTS = (list, tuple)
_MAPPINGS = (dict, Mapping)  # A dict is recognised much faster than a `Mapping`.

_SIDE = 400  # The longer side of each sample's picture, in pixels.
_COLUMNS = 4
_MOST_SAMPLES = 8
_MOST_INSTANCES = 500


def samples_in(inputs: Inputs) -> Sequence[Sample]:
    """Return detectron2's list of dicts among a model's inputs. Any other batch counts as one sample."""
    for each in inputs:
        if isinstance(each, _LISTS) and each and isinstance(each[0], _MAPPINGS):
            return each
    if inputs and isinstance(inputs[0], Mapping):
        return [inputs[0]]
    parts: Sequence[Any] = inputs
    if len(inputs) == 1 and isinstance(inputs[0], _LISTS):
        parts = inputs[0]
    return [{f"input {number}": part for number, part in enumerate(parts)}]


def name_of(sample: Sample) -> str:
    """Name a sample by its file, or else by its id, or else by the shapes of its tensors."""
    file = sample.get("file_name")
    if file:
        if isinstance(file, _LISTS):
            file = ", ".join(map(str, file))
        return quotable(str(file))
    image_id = sample.get("image_id")
    if image_id is not None and is_on_host(image_id):
        return quotable(f"image_id {image_id}")
    shapes = [f"{key} {tuple(value.shape)}" for key, value in sample.items() if torch.is_tensor(value)]
    if shapes:
        return quotable(f"a sample with {', '.join(shapes[:3])}")
    return NAMELESS


def size_of(sample: Sample) -> tuple[int, int] | None:
    """Return the height and width of the image that the model gets, or None if the sample has no image."""
    shape: Sequence[int] = getattr(sample.get("image"), "shape", ())
    return (shape[-2], shape[-1]) if len(shape) > 1 else None


def instances_of(sample: Sample) -> dict[str, Any]:
    """Return the fields of the sample's ground truth, such as `gt_boxes`."""
    instances = sample.get("instances")
    return instances.get_fields() if isinstance(instances, Instances) else {}


def count_of(sample: Sample) -> int | None:
    """Return the number of ground-truth instances, or None if the sample has no such fields."""
    return next(map(len, instances_of(sample).values()), None)


def as_array(value: Any, may_use_device: bool) -> NDArray[Any] | None:
    """Convert a tensor, or a structure around a tensor such as `Boxes`, to an array on the host.

    Return None if the value is no tensor or array, or is on a device that may not be used.
    """
    tensor = value
    if not torch.is_tensor(value):
        tensor = getattr(value, "tensor", value)
    if isinstance(tensor, np.ndarray):
        return tensor
    if torch.is_tensor(tensor) and (may_use_device or is_on_host(tensor)):
        return to_array(tensor)
    return None


def quotable(text: str) -> str:
    """Make a user's text, such as a file name, fit for a report: without secrets or terminal codes."""
    return printable(redact(text))


class Marked(NamedTuple):
    """A sample to draw, with what is wrong with it."""

    sample: Sample
    caption: str = ""
    flawed: Collection[int] = ()  # The indices of the instances that are drawn in red.


class SamplePainter:
    """Draws samples as the model got them. It reads no tensor on a device that may not be used."""

    def __init__(self, classes: Sequence[str], is_rgb: bool, may_use_device: bool) -> None:
        self._is_rgb = is_rgb
        self._may_use_device = may_use_device
        self._classes = dict(enumerate(classes))

    def sheet_of(self, samples: Iterable[Marked]) -> Image.Image | None:
        """Draw the first few samples side by side. Return None if no image can be read."""
        panels = []
        for sample, caption, flawed in islice(samples, _MOST_SAMPLES):
            image = self._paint(sample, flawed)
            if image:
                name = os.path.basename(name_of(sample).partition("?")[0])  # Without a URL's query.
                panels.append(Panel(name, caption, image, MISTAKE))
        return sheet(panels, _COLUMNS, _SIDE) if panels else None

    def _paint(self, sample: Sample, flawed: Collection[int]) -> Image.Image | None:
        """Draw a sample's image with its labels. Return None if the image cannot be read."""
        pixels = self._array(sample["image"])
        if pixels is None or pixels.ndim not in (2, 3) or not pixels.size:
            return None
        height, width = pixels.shape[-2:]
        image = self._image(pixels.reshape(-1, height, width), scaled_size((width, height), _SIDE))
        labels = self._array(sample.get("sem_seg"))
        if labels is not None and labels.ndim == 2:
            class_ids, indices = np.unique(labels, return_inverse=True)
            colours = np.array([class_colour(int(each)) for each in np.nan_to_num(class_ids)], np.uint8)
            painted = Image.fromarray(colours[indices.reshape(labels.shape)])
            image = Image.blend(image, painted.resize(image.size), 0.4)
        return draw_figures(image, _SIDE / max(width, height), self._figures(instances_of(sample), flawed))

    def _image(self, pixels: NDArray[Any], size: tuple[int, int]) -> Image.Image:
        """Convert a (C, H, W) array to an RGB image of this size, with its non-finite pixels in red."""
        if len(pixels) < 3:
            channels = pixels[[0, 0, 0]]
        elif self._is_rgb:
            channels = pixels[[0, 1, 2]]
        else:
            channels = pixels[[2, 1, 0]]
        is_finite = np.isfinite(channels)
        finite = channels[is_finite]
        if not (finite.min(initial=0) >= 0 and 8 < finite.max(initial=0) <= 255):
            channels = stretched(channels)  # The mapper has normalised the image.
        image = Image.fromarray(np.where(is_finite, channels, 0).astype(np.uint8).transpose(1, 2, 0))
        non_finite = Image.fromarray((~np.isfinite(pixels).all(axis=0)).astype(np.float32))
        marked = np.array(image.resize(size))  # Marked after resizing, so that a single pixel still shows.
        marked[np.array(non_finite.resize(size, Image.Resampling.BOX)) > 0] = MISTAKE
        return Image.fromarray(marked)

    def _figures(self, fields: dict[str, Any], flawed: Collection[int]) -> list[DrawnObject]:
        """Return a figure for each instance, the flawed ones first."""
        boxes = self._array(fields.get("gt_boxes"))
        if boxes is None:
            return []
        classes = self._array(fields.get("gt_classes"))
        masks = self._masks(fields.get("gt_masks"))
        keypoints = self._array(fields.get("gt_keypoints"))
        figures: list[DrawnObject] = []
        flawed_first = sorted(range(len(boxes)), key=lambda index: index not in flawed)
        for index in flawed_first[:_MOST_INSTANCES]:
            class_id, label = self._class_at(classes, index)
            mask = None
            if masks and len(figures) < MOST_LABELS:  # Masks are slow to draw.
                mask = masks[index]
            points = None
            if keypoints is not None and keypoints.shape[2:] == (3,):
                points = keypoints[index]
            figures.append(
                DrawnObject(boxes[index], class_id, label, index in flawed, mask=mask, keypoints=points)
            )
        return figures

    def _class_at(self, classes: NDArray[Any] | None, index: int) -> tuple[int, str]:
        """Return an instance's class id and label. Without readable classes, it has no label."""
        if classes is None or classes.ndim != 1:
            return 0, ""
        class_id = int(np.nan_to_num(classes[index]))
        return class_id, quotable(self._classes.get(class_id, f"class {class_id}"))

    def _masks(self, masks: Any) -> list[Any]:
        """Return each instance's polygons or bitmap, or an empty list if they cannot be read."""
        if isinstance(masks, PolygonMasks):
            return list(masks.polygons)
        bitmaps = self._array(masks)
        if bitmaps is None or bitmaps.ndim != 3:
            return []
        return list(bitmaps)

    def _array(self, value: Any) -> NDArray[Any] | None:
        return as_array(value, self._may_use_device)
