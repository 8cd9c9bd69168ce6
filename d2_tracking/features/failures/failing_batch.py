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
from PIL import Image, ImageDraw

from ...capture.drawing import MISTAKE, class_colour, draw_label, font
from ...journal.redaction import redact
from ...upstream import models
from ...util import replacing
from .batches import Batch, Inputs, Sample, as_array, instances_of, name_of, printable, samples_in, size_of
from .evidence import Flaws, Inspector

_SIDE, _HEADER, _GAP = 400, 40, 6
_COLUMNS, _MOST_SAMPLES = 4, 8
_MOST_INSTANCES, _MOST_LABELS = 500, 50
_FARTHEST = 10_000  # In pixels. On a polygon that reaches far beyond, Pillow stalls every thread or crashes.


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
    drawn = [(each, flaws, painter.paint(each, flaws)) for each, flaws in found[:_MOST_SAMPLES]]
    if not (panels := [(each, flaws, image) for each, flaws, image in drawn if image]):
        return None
    width, height = _SIDE + _GAP, max(image.height for _, _, image in panels) + _HEADER + _GAP
    rows = -(-len(panels) // _COLUMNS)
    sheet = Image.new("RGB", (width * min(len(panels), _COLUMNS) - _GAP, height * rows - _GAP), (30, 30, 30))
    for place, (sample, flaws, image) in enumerate(panels):
        panel = Image.new("RGB", (_SIDE, height - _GAP), (30, 30, 30))
        panel.paste(image, (0, _HEADER))
        name = os.path.basename(name_of(sample).partition("?")[0])  # Without a URL's query.
        ImageDraw.Draw(panel).text((4, 3), name, "white", font(15))
        ImageDraw.Draw(panel).text((4, 22), "; ".join(flaws.texts), MISTAKE, font(12))
        sheet.paste(panel, (place % _COLUMNS * width, place // _COLUMNS * height))
    return sheet


class _Painter:
    def __init__(self, batch: Batch, classes: Sequence[str], may_use_device: bool) -> None:
        self._is_rgb, self._may_use_device = models.takes_rgb(batch.model), may_use_device
        self._classes = dict(enumerate(classes))

    def paint(self, sample: Sample, flaws: Flaws) -> Image.Image | None:
        pixels = self._array(sample["image"])
        if pixels is None or pixels.ndim not in (2, 3) or not pixels.size:
            return None
        scale = _SIDE / max(pixels.shape[-2:])
        size = max(1, round(pixels.shape[-1] * scale)), max(1, round(pixels.shape[-2] * scale))
        image = self._image(pixels.reshape(-1, *pixels.shape[-2:]), size)
        if (labels := self._array(sample.get("sem_seg"))) is not None and labels.ndim == 2:
            known, places = np.unique(labels, return_inverse=True)
            colours = np.array([class_colour(int(each)) for each in np.nan_to_num(known)], np.uint8)
            image = Image.blend(
                image, Image.fromarray(colours[places.reshape(labels.shape)]).resize(size), 0.4
            )
        self._paint_instances(image, instances_of(sample), scale, flaws)
        return image

    def _image(self, pixels: NDArray[Any], size: tuple[int, int]) -> Image.Image:
        channels = pixels[[0, 0, 0] if len(pixels) < 3 else [0, 1, 2] if self._is_rgb else [2, 1, 0]]
        finite = np.isfinite(channels)
        low, high = (float(each(channels[finite])) for each in (np.min, np.max)) if finite.any() else (0, 0)
        if not (low >= 0 and 8 < high <= 255):  # The mapper has normalised it.
            channels = (channels.astype(np.float64) - low) * (255 / (high - low or 1))
        image = Image.fromarray(np.where(finite, channels, 0).astype(np.uint8).transpose(1, 2, 0)).resize(
            size
        )
        wrong = Image.fromarray((~np.isfinite(pixels).all(axis=0)).astype(np.float32))
        marked = np.array(image)  # After resizing, so that a single pixel still shows.
        marked[np.array(wrong.resize(size, Image.Resampling.BOX)) > 0] = MISTAKE
        return Image.fromarray(marked)

    def _paint_instances(
        self, image: Image.Image, fields: dict[str, Any], scale: float, flaws: Flaws
    ) -> None:
        boxes, classes = self._array(fields.get("gt_boxes")), self._array(fields.get("gt_classes"))
        if boxes is None:
            return
        masks, draw = fields.get("gt_masks"), ImageDraw.Draw(image)
        bitmaps = self._array(masks)
        places = sorted(range(len(boxes)), key=lambda place: place not in flaws.instances)[:_MOST_INSTANCES]
        for number, place in reversed(list(enumerate(places))):
            label = int(np.nan_to_num(classes[place])) if classes is not None and classes.ndim == 1 else 0
            colour = MISTAKE if place in flaws.instances else class_colour(label)
            if isinstance(masks, PolygonMasks):
                for polygon in (each for each in masks.polygons[place] if np.isfinite(each).all()):
                    near = polygon.clip(-_FARTHEST / scale, _FARTHEST / scale)
                    draw.polygon((near * scale).tolist(), outline=colour)
            elif bitmaps is not None and bitmaps.ndim == 3 and number < _MOST_LABELS:
                image.paste(
                    colour, mask=Image.fromarray((bitmaps[place] > 0) * np.uint8(90)).resize(image.size)
                )
            corners = np.clip(np.nan_to_num(_corners(boxes[place])) * scale, 0, np.array(image.size) - 1)
            draw.line([*map(tuple, corners.tolist()), tuple(corners[0].tolist())], colour, 2)
            if number < _MOST_LABELS and classes is not None:
                text = printable(self._classes.get(label, f"class {label}"))
                draw_label(image, corners.min(axis=0).tolist(), text, colour)

    def _array(self, value: Any) -> NDArray[Any] | None:
        return as_array(value, self._may_use_device)


def _corners(box: NDArray[Any]) -> NDArray[np.float64]:
    """Return the four corners of a box, or of a rotated one, whose angle is counter-clockwise in degrees."""
    box = np.clip(np.nan_to_num(box.astype(np.float64)), -1e6, 1e6)
    if len(box) == 4:
        return np.asarray(box[[[0, 1], [2, 1], [2, 3], [0, 3]]])
    cos, sin = np.cos(np.radians(box[4])), np.sin(np.radians(box[4]))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * box[2:4] / 2
    return np.asarray(box[:2] + offsets @ np.array([[cos, -sin], [sin, cos]]))
