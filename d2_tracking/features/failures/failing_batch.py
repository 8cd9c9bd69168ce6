"""Saves the failing batch so that it can be replayed, and draws it with its labels and its flaws in red."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import PolygonMasks
from numpy.typing import NDArray
from PIL import Image

from ...capture.drawing import (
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
from ...journal.redaction import redact
from ...upstream import models
from ...util import replacing
from .batches import Batch, Inputs, Sample, as_array, instances_of, name_of, quotable, samples_in, size_of
from .evidence import Flaws, Inspector

_SIDE = 400  # The longer side of each sample's picture, in pixels.
_COLUMNS = 4
_MOST_SAMPLES = 8
_MOST_INSTANCES = 500


class _HostPickler(pickle.Pickler):
    """Pickles tensors as arrays, so that they load on the CPU.

    `torch.save` is avoided, since ClearML's SDK uploads whatever that writes.
    """

    may_use_device = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        array = as_array(value, self.may_use_device)
        if array is None:
            raise ValueError("it is on a device that cannot be read now")
        return torch.from_numpy, (array,)


def save_batch(inputs: Inputs, path: Path, may_use_device: bool) -> None:
    """Pickle the model's only argument, or the tuple of its arguments, with secrets redacted."""
    inputs = tuple(map(_redacted, inputs))
    content = inputs[0] if len(inputs) == 1 else inputs
    with replacing(path) as draft, draft.open("wb") as file:
        pickler = _HostPickler(file, protocol=4)
        pickler.may_use_device = may_use_device
        pickler.dump(content)


def _redacted(value: Any) -> Any:
    """Copy nested lists and dicts, hiding the secrets in file names and other strings."""
    if type(value) is list:
        return [_redacted(item) for item in value]
    if type(value) is dict:
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, str):
        return redact(value)
    return value


def draw_batch(batch: Batch, classes: Sequence[str], may_use_device: bool) -> Image.Image | None:
    """Draw a sheet of a batch's images, the flawed ones first. Return None if no image can be drawn."""
    inspector = Inspector(batch.model, may_use_device)
    painter = _Painter(batch, classes, may_use_device)
    samples = filter(size_of, samples_in(batch.inputs or ()))
    inspected = [(sample, inspector.flaws_of(sample)) for sample in samples]
    inspected.sort(key=lambda pair: not pair[1].texts)
    panels = []
    for sample, flaws in inspected[:_MOST_SAMPLES]:
        image = painter.paint(sample, flaws)
        if image:
            name = os.path.basename(name_of(sample).partition("?")[0])  # Without a URL's query.
            panels.append(Panel(name, "; ".join(flaws.texts), image, MISTAKE))
    return sheet(panels, _COLUMNS, _SIDE) if panels else None


class _Painter:
    """Draws samples as the model got them. It reads no tensor on a device that may not be used."""

    def __init__(self, batch: Batch, classes: Sequence[str], may_use_device: bool) -> None:
        self._is_rgb = models.takes_rgb(batch.model)
        self._may_use_device = may_use_device
        self._classes = dict(enumerate(classes))

    def paint(self, sample: Sample, flaws: Flaws) -> Image.Image | None:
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
        return draw_figures(image, _SIDE / max(width, height), self._figures(instances_of(sample), flaws))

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

    def _figures(self, fields: dict[str, Any], flaws: Flaws) -> list[DrawnObject]:
        """Return a figure for each instance, the flawed ones first."""
        boxes = self._array(fields.get("gt_boxes"))
        if boxes is None:
            return []
        classes = self._array(fields.get("gt_classes"))
        masks = self._masks(fields.get("gt_masks"))
        figures: list[DrawnObject] = []
        flawed_first = sorted(range(len(boxes)), key=lambda index: index not in flaws.instances)
        for index in flawed_first[:_MOST_INSTANCES]:
            class_id, label = self._class_at(classes, index)
            mask = None
            if masks and len(figures) < MOST_LABELS:  # Masks are slow to draw.
                mask = masks[index]
            figures.append(DrawnObject(boxes[index], class_id, label, index in flaws.instances, mask=mask))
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
