"""The report on a semantic segmentation, made from the pixel counts of a `SemSegEvaluator`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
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
    LabelMaps,
    Sample,
    add_pictures,
    colour_at,
    count_pixels,
    palette,
    searchable,
)

Regions = Sequence[tuple[int, Any]]  # An image's predicted classes, each with its mask as RLE.


def read_labels(file: str, dtype: Any = None) -> Any:
    """Read a label image as an array (H, W)."""
    with PathManager.open(file, "rb") as stream:
        return np.array(Image.open(stream), dtype)


@dataclass(frozen=True)
class SemanticResult:
    """The predictions of a semantic segmentation on a data set, and their confusion matrix."""

    class_names: Sequence[str]
    ignore_label: int
    counts: Any  # (C, C) for C classes: the pixels by true and predicted class.
    truth_files: Mapping[str, str]  # By image file.
    predicted: Mapping[str, Regions]  # By image file.
    read_labels: Callable[..., Any] = read_labels

    def label_maps(self, file: str) -> LabelMaps:
        """Read an image's labels and decode its predictions."""
        num_classes = len(self.class_names)
        truth = self.read_labels(self.truth_files[file], dtype=np.int32)
        # In Fortran order, as pycocotools decodes masks.
        predicted = np.zeros(truth.shape, np.min_scalar_type(num_classes), order="F")
        for label, mask in self.predicted[file]:
            predicted += masks.decode(mask) * predicted.dtype.type(label)
        return LabelMaps(np.where(truth == self.ignore_label, num_classes, truth), predicted)

    def num_pixels(self, file: str) -> int:
        """Return the size of an image that has predictions, without reading it."""
        _, mask = self.predicted[file][0]
        return int(np.prod(mask["size"]))


class SemanticReport(Report[SemanticResult]):
    """The report on one semantic evaluation: a per-class table, a confusion matrix and pictures."""

    follows = (SemSegEvaluator,)
    metric = "mIoU"

    def follow(self, evaluator: DatasetEvaluator, evaluate: Callable[[], Any]) -> Any:
        """Count each `super().evaluate()` of a subclass as a pass. Without any, the whole call is one."""
        earlier = len(self._passes.get("sem_seg", ()))
        results = super().follow(evaluator, evaluate)
        if len(self._passes.get("sem_seg", ())) == earlier:
            self._add(results, evaluator)
        return results

    def _collecting(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        return evaluators.seeing_semantic_scores(self._add)

    def _add(self, results: Any, evaluator: SemSegEvaluator, /, *args: Any, **kwargs: Any) -> None:
        with self.logging_errors():
            result = SemanticResult(
                *evaluators.semantic_classes(evaluator),
                evaluators.pixel_counts(evaluator),
                evaluator.input_file_to_gt_file,
                evaluators.predicted_regions(evaluator),
                getattr(evaluator, "sem_seg_loading_fn", read_labels),  # detectron2 0.6 has none.
            )
            score = evaluators.result_at(results, "sem_seg", self.metric)
            self._add_pass("sem_seg", score, int(result.counts.sum()), result)

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        result = self.contents.pop("sem_seg")
        task = name.series("sem_seg")
        prefix = f"{self.dataset}/{task}"
        run.record(
            _class_table(per_class_table(self.dataset, task), iteration, result),
            confusion_matrix(f"{prefix}/confusion matrix", iteration, result.class_names, result.counts),
        )
        self.finish_later(run, partial(self._add_pictures, prefix, iteration, result))

    def _add_pictures(
        self, prefix: str, iteration: int, result: SemanticResult, segment: SegmentWriter
    ) -> None:
        """Add the pictures, unless the label maps turn out to disagree with the evaluator's counts."""
        stuff_colours = MetadataCatalog.get(self.dataset).get("stuff_colors")
        colours = palette([colour_at(stuff_colours, index) for index in range(len(result.class_names))])
        classes = Classes(result.class_names, colours)
        files = [file for file in result.truth_files if file in result.predicted]
        searched = [files[index] for index in searchable(list(map(result.num_pixels, files)))]
        samples = [Sample(file, partial(result.label_maps, file)) for file in searched]
        counts = [count_pixels(sample, classes) for sample in samples]
        # The totals can be compared only if every image was searched.
        if len(searched) == len(files) and sum(correct for _, correct in counts) != result.counts.trace():
            warn_once(
                f"The report on {self.dataset} has no pictures: its evaluator does not keep its predictions, "
                "reads the labels in a way of its own, or is given an image twice."
            )
        else:
            add_pictures(segment, prefix, iteration, samples, counts, classes)


def _class_table(name: str, iteration: int, result: SemanticResult) -> Table:
    totals = zip(
        result.class_names,
        result.counts.diagonal().tolist(),
        result.counts.sum(axis=1).tolist(),
        result.counts.sum(axis=0).tolist(),
        strict=True,
    )
    rows: list[list[Cell]] = []
    for label, correct, true, predicted in totals:
        precision = 100 * correct / predicted if predicted else None
        iou = recall = dice = None  # For a class with no true pixel, the evaluator's IoU is NaN.
        if true:
            iou = 100 * correct / (true + predicted - correct)
            recall = 100 * correct / true
            dice = 200 * correct / (true + predicted)
        rows.append([label, true, iou, precision, recall, dice])
    columns = ["class", "pixels", "IoU", "precision", "recall", "Dice"]
    return Table(iteration=iteration, name=name, columns=columns, rows=rows)
