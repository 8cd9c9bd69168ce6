"""The failing batch, saved so that it can be replayed, and drawn with its labels and its flaws in red."""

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
    Figure,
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

_SIDE = 400
_COLUMNS = 4
_MOST_SAMPLES = 8
_MOST_INSTANCES = 500


class _HostPickler(pickle.Pickler):
    """Tensors load on the CPU. `torch.save` is avoided, since ClearML's SDK uploads whatever that writes."""

    may_use_device = False

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        array = as_array(value, self.may_use_device)
        if array is None:
            raise ValueError("it is on a device that cannot be read now")
        return torch.from_numpy, (array,)


def save_batch(inputs: Inputs, path: Path, may_use_device: bool) -> None:
    """Pickle the model's argument, or a tuple if it has several."""
    inputs = tuple(map(_redacted, inputs))
    with replacing(path) as draft, draft.open("wb") as file:
        pickler = _HostPickler(file, protocol=4)
        pickler.may_use_device = may_use_device
        pickler.dump(inputs[0] if len(inputs) == 1 else inputs)


def _redacted(value: Any) -> Any:
    """Return a list of samples with the secrets hidden in their file names and other texts."""
    if type(value) is list:
        return [_redacted(item) for item in value]
    if type(value) is dict:
        return {key: _redacted(item) for key, item in value.items()}
    return redact(value) if isinstance(value, str) else value


def draw_batch(batch: Batch, classes: Sequence[str], may_use_device: bool) -> Image.Image | None:
    """Return None if the batch has no image. Of a large batch, the samples with flaws come first."""
    inspector, painter = Inspector(batch.model, may_use_device), _Painter(batch, classes, may_use_device)
    samples = filter(size_of, samples_in(batch.inputs or ()))
    found = [(sample, inspector.flaws_of(sample)) for sample in samples]
    found.sort(key=lambda pair: not pair[1].texts)
    panels = []
    for sample, flaws in found[:_MOST_SAMPLES]:
        if image := painter.paint(sample, flaws):
            name = os.path.basename(name_of(sample).partition("?")[0])  # Without a URL's query.
            panels.append(Panel(name, "; ".join(flaws.texts), image, MISTAKE))
    return sheet(panels, _COLUMNS, _SIDE) if panels else None


class _Painter:
    """Draws a sample as the model got it. It reads no tensor on a device that may not be used."""

    def __init__(self, batch: Batch, classes: Sequence[str], may_use_device: bool) -> None:
        self._is_rgb = models.takes_rgb(batch.model)
        self._may_use_device = may_use_device
        self._classes = dict(enumerate(classes))

    def paint(self, sample: Sample, flaws: Flaws) -> Image.Image | None:
        pixels = self._array(sample["image"])
        if pixels is None or pixels.ndim not in (2, 3) or not pixels.size:
            return None
        height, width = pixels.shape[-2:]
        image = self._image(pixels.reshape(-1, height, width), scaled_size((width, height), _SIDE))
        labels = self._array(sample.get("sem_seg"))
        if labels is not None and labels.ndim == 2:
            known, indices = np.unique(labels, return_inverse=True)
            colours = np.array([class_colour(int(each)) for each in np.nan_to_num(known)], np.uint8)
            painted = Image.fromarray(colours[indices.reshape(labels.shape)])
            image = Image.blend(image, painted.resize(image.size), 0.4)
        return draw_figures(image, _SIDE / max(width, height), self._figures(instances_of(sample), flaws))

    def _image(self, pixels: NDArray[Any], size: tuple[int, int]) -> Image.Image:
        """Return channels as an image of this size, with each pixel that is not finite in red."""
        channels = pixels[[0, 0, 0] if len(pixels) < 3 else [0, 1, 2] if self._is_rgb else [2, 1, 0]]
        is_finite = np.isfinite(channels)
        finite = channels[is_finite]
        if not (finite.min(initial=0) >= 0 and 8 < finite.max(initial=0) <= 255):
            channels = stretched(channels)  # The mapper has normalised it.
        image = Image.fromarray(np.where(is_finite, channels, 0).astype(np.uint8).transpose(1, 2, 0))
        wrong = Image.fromarray((~np.isfinite(pixels).all(axis=0)).astype(np.float32))
        marked = np.array(image.resize(size))  # After resizing, so that a single pixel still shows.
        marked[np.array(wrong.resize(size, Image.Resampling.BOX)) > 0] = MISTAKE
        return Image.fromarray(marked)

    def _figures(self, fields: dict[str, Any], flaws: Flaws) -> list[Figure]:
        """Return a sample's instances, the flawed ones first. Only the first have masks, which take time."""
        boxes = self._array(fields.get("gt_boxes"))
        if boxes is None:
            return []
        classes = self._array(fields.get("gt_classes"))
        masks = self._masks(fields.get("gt_masks"))
        figures: list[Figure] = []
        flawed_first = sorted(range(len(boxes)), key=lambda index: index not in flaws.instances)
        for index in flawed_first[:_MOST_INSTANCES]:
            class_id, label = self._class_at(classes, index)
            mask = masks[index] if masks and len(figures) < MOST_LABELS else None
            figures.append(Figure(boxes[index], class_id, label, index in flaws.instances, mask=mask))
        return figures

    def _class_at(self, classes: NDArray[Any] | None, index: int) -> tuple[int, str]:
        """Return an instance's class id and label. Without readable classes, it has no label."""
        if classes is None or classes.ndim != 1:
            return 0, ""
        class_id = int(np.nan_to_num(classes[index]))
        return class_id, quotable(self._classes.get(class_id, f"class {class_id}"))

    def _masks(self, masks: Any) -> list[Any]:
        """Return each instance's polygons or bitmap, or nothing if they cannot be read."""
        if isinstance(masks, PolygonMasks):
            return list(masks.polygons)
        bitmaps = self._array(masks)
        return list(bitmaps) if bitmaps is not None and bitmaps.ndim == 3 else []

    def _array(self, value: Any) -> NDArray[Any] | None:
        return as_array(value, self._may_use_device)
