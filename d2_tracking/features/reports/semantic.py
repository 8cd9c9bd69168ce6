"""The report on what a `SemSegEvaluator` has counted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator, SemSegEvaluator
from detectron2.utils.file_io import PathManager
from PIL import Image
from pycocotools import mask as masks

from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...journal.records import Cell, Table, per_class_table
from ...upstream import evaluators
from ...util import warn_once
from .report import Report, confusion_matrix
from .segmentation_pictures import (
    Classes,
    Maps,
    Sample,
    add_pictures,
    colour_at,
    count_pixels,
    palette,
    searchable,
)

Regions = Sequence[tuple[int, Any]]  # An image's predicted classes, each with its mask as RLE.


def read_labels(file: str, dtype: Any = None) -> Any:
    with PathManager.open(file, "rb") as stream:
        return np.array(Image.open(stream), dtype)


@dataclass(frozen=True)
class Pixels:
    """A semantic segmentation of a data set."""

    names: Sequence[str]
    ignore_label: int
    counts: Any  # By true and predicted class.
    truth_files: Mapping[str, str]  # By the image's file, like the next.
    predicted: Mapping[str, Regions]
    read_labels: Callable[..., Any] = read_labels

    def maps(self, file: str) -> Maps:
        truth = self.read_labels(self.truth_files[file], dtype=np.int32)
        predicted = np.zeros(truth.shape, np.min_scalar_type(len(self.names)), order="F")
        for label, mask in self.predicted[file]:
            predicted += masks.decode(mask) * predicted.dtype.type(label)
        return Maps(np.where(truth == self.ignore_label, len(self.names), truth), predicted)


class SemanticReport(Report):
    """Takes the pixel counts of one semantic evaluation, and reports on them."""

    follows = (SemSegEvaluator,)
    pixels: Pixels | None = None

    def __bool__(self) -> bool:
        return self.pixels is not None

    @contextmanager
    def following(self, evaluator: DatasetEvaluator) -> Iterator[None]:
        yield
        with self.logging_errors():
            self.pixels = Pixels(
                *evaluators.semantic_classes(evaluator),
                evaluators.pixel_counts(evaluator),
                evaluator.input_file_to_gt_file,
                evaluators.predicted_regions(evaluator),
                getattr(evaluator, "sem_seg_loading_fn", read_labels),  # The 0.6 release has none.
            )

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        pixels, task, self.pixels = self.pixels, name.series("sem_seg"), None
        assert pixels
        stem = f"{self.dataset}/{task}"
        run.record(
            _per_class(per_class_table(self.dataset, task), iteration, pixels),
            confusion_matrix(f"{stem}/confusion matrix", iteration, pixels.names, pixels.counts),
        )
        self.finish_later(run, partial(self._draw, stem, iteration, pixels))

    def _draw(self, stem: str, iteration: int, pixels: Pixels, segment: SegmentWriter) -> None:
        colours = MetadataCatalog.get(self.dataset).get("stuff_colors")
        classes = Classes(pixels.names, palette([colour_at(colours, at) for at in range(len(pixels.names))]))
        files = [file for file in pixels.truth_files if file in pixels.predicted]
        sizes = [int(np.prod(pixels.predicted[file][0][1]["size"])) for file in files]
        samples = [Sample(files[at], partial(pixels.maps, files[at])) for at in searchable(sizes)]
        counts = [count_pixels(sample, classes) for sample in samples]
        if len(samples) == len(files) and sum(right for _, right in counts) != pixels.counts.trace():
            warn_once(
                f"The report on {self.dataset} has no pictures: its evaluator does not keep its predictions, "
                "reads the labels in a way of its own, or is given an image twice."
            )
        else:
            add_pictures(segment, stem, iteration, samples, counts, classes)


def _per_class(name: str, iteration: int, pixels: Pixels) -> Table:
    counts = pixels.counts
    sums = (each.tolist() for each in (counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)))
    rows: list[list[Cell]] = []
    for label, right, true, predicted in zip(pixels.names, *sums, strict=True):
        precision = 100 * right / predicted if predicted else None
        if true:
            iou, dice = 100 * right / (true + predicted - right), 200 * right / (true + predicted)
            rows.append([label, true, iou, precision, 100 * right / true, dice])
        else:  # The evaluator's IoU is NaN.
            rows.append([label, 0, None, precision, None, None])
    columns = ["class", "pixels", "IoU", "precision", "recall", "Dice"]
    return Table(iteration=iteration, name=name, columns=columns, rows=rows)
