"""The report on a panoptic segmentation, made from what panopticapi computes for a `COCOPanopticEvaluator`.

An annotation here is one image's entry in a panoptic JSON file. It names a PNG of segment ids, and lists the
segments in `segments_info`.
"""

import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOPanopticEvaluator, DatasetEvaluator
from PIL import Image

from ...capture.datasets import registered_records
from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...journal.records import Cell, Table, per_class_table
from ...upstream.evaluators import Annotation, seeing_panoptic_quality
from .report import Report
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
from .shapes import index_by_key

AnnotationPairs = Sequence[tuple[Annotation, Annotation]]  # Each image's true and predicted annotation.


@dataclass(frozen=True)
class PanopticResult:
    """What a report needs of one call of panopticapi's `pq_compute`."""

    rows: list[list[Cell]]  # Of the per-class table.
    classes: Classes
    samples: list[Sample]


class PanopticReport(Report[PanopticResult]):
    """The report on one panoptic evaluation: each class's PQ, SQ and RQ, and pictures."""

    follows = (COCOPanopticEvaluator,)
    metric = "PQ"

    def _collecting(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        # The evaluator will say that panopticapi is missing, unless it is a subclass that does without.
        with suppress(ImportError):
            return seeing_panoptic_quality(self._add)
        return nullcontext()

    def _add(self, result: Any, *paths: Any) -> None:
        """Take the result and the arguments of panopticapi's `pq_compute`."""
        with self.logging_errors():
            self._read(result, *paths)

    def _read(
        self, result: Any, truth_file: str, predicted_file: str, truth_root: str, predicted_root: str
    ) -> None:
        """Read all that the report needs, since the evaluator is about to delete the predictions' folder."""
        truth = json.loads(Path(truth_file).read_bytes())
        predictions = json.loads(Path(predicted_file).read_bytes())["annotations"]
        prediction_by_image = {each["image_id"]: each for each in predictions}
        pairs = [(true, prediction_by_image[true["image_id"]]) for true in truth["annotations"]]
        categories = {each["id"]: each for each in truth["categories"]}
        names = [str(category.get("name", key)) for key, category in categories.items()]
        classes = Classes(names, palette(list(map(self._given_colour, categories.values()))))
        scored = _scored_categories(pairs, truth_root, predicted_root)
        rows: list[list[Cell]] = []
        for name, (key, category) in zip(names, categories.items(), strict=True):
            qualities = _qualities(result["per_class"][key]) if key in scored else [None] * 3
            rows.append([name, bool(category["isthing"]), *qualities])

        class_index = index_by_key(categories)
        entry_by_image = {each["id"]: each for each in truth.get("images", ())}
        entries = [entry_by_image.get(true["image_id"], {}) for true, _ in pairs]
        sizes = [entry.get("width", 1000) * entry.get("height", 1000) for entry in entries]
        # The records come first, since Cityscapes' panoptic JSON gives the image files other names.
        files = {
            record.get("image_id"): record.get("file_name") for record in registered_records(self.dataset)
        }
        root = str(MetadataCatalog.get(self.dataset).get("image_root", ""))
        samples = []
        for index in searchable(sizes):
            true, predicted = pairs[index]
            true_png = Path(truth_root, true["file_name"])
            predicted_png = Path(predicted_root, predicted["file_name"]).read_bytes()
            file = files.get(true["image_id"]) or os.path.join(root, entries[index].get("file_name", ""))
            read_maps = partial(_label_maps, true_png, true, predicted_png, predicted, class_index)
            samples.append(Sample(str(file), read_maps))
        score = 100 * result["All"]["pq"]
        self._add_pass("panoptic_seg", score, len(pairs), PanopticResult(rows, classes, samples))

    def _given_colour(self, category: Annotation) -> Any:
        """Return a category's colour from the metadata, or else from the JSON file, or else None."""
        metadata = MetadataCatalog.get(self.dataset)
        # Stuff comes first: where its list has the things too, their ids do not fit the things' own list.
        for kind in ("stuff", "thing"):
            index = metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).get(category["id"])
            colour = colour_at(metadata.get(f"{kind}_colors"), index)
            if colour is not None:
                return colour
        return category.get("color")

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        result = self.contents.pop("panoptic_seg")  # The report must not keep the predicted PNGs alive.
        task = name.series("panoptic_seg")
        title = per_class_table(self.dataset, task)
        columns = ["class", "thing", "PQ", "SQ", "RQ"]
        run.record(Table(iteration=iteration, name=title, columns=columns, rows=result.rows))
        self.finish_later(run, partial(_add_pictures, f"{self.dataset}/{task}", iteration, result))


def _add_pictures(prefix: str, iteration: int, result: PanopticResult, segment: SegmentWriter) -> None:
    counts = [count_pixels(sample, result.classes) for sample in result.samples]
    add_pictures(segment, prefix, iteration, result.samples, counts, result.classes)


def _qualities(scores: Mapping[str, float]) -> Sequence[Cell]:
    """Return a class's PQ, SQ and RQ in percent. SQ is the mean IoU of its matches, so it needs a match."""
    pq, sq, rq = (100 * float(scores[metric]) for metric in ("pq", "sq", "rq"))
    return pq, sq if rq else None, rq


def _scored_categories(pairs: AnnotationPairs, truth_root: str, predicted_root: str) -> set[Any]:
    """Return the ids of the categories that enter panopticapi's mean.

    Its results do not tell: a category that is left out gets 0, as does one that is never found. A category
    enters if it has a true segment other than a crowd, or a predicted segment that lies at most half on the
    void and on the category's crowd.
    """
    scored: set[Any] = set()
    for true, _ in pairs:
        scored.update(each["category_id"] for each in true["segments_info"] if not each.get("iscrowd"))
    for true, predicted in pairs:
        undecided = [each for each in predicted["segments_info"] if each["category_id"] not in scored]
        if not undecided:
            continue
        true_ids = _read_segment_ids(Path(truth_root, true["file_name"]))
        predicted_ids = _read_segment_ids(Path(predicted_root, predicted["file_name"]))
        crowds = {each["category_id"]: each["id"] for each in true["segments_info"] if each.get("iscrowd")}
        for segment in undecided:
            ids_beneath = true_ids[predicted_ids == segment["id"]]  # One for each of the segment's pixels.
            if np.isin(ids_beneath, [0, crowds.get(segment["category_id"], 0)]).mean() <= 0.5:
                scored.add(segment["category_id"])
    return scored


def _label_maps(
    true_png: Path,
    true: Annotation,
    predicted_png: bytes,
    predicted: Annotation,
    class_index: Mapping[Any, int],
) -> LabelMaps:
    true_ids = _read_segment_ids(true_png)
    predicted_ids = _read_segment_ids(io.BytesIO(predicted_png))
    return LabelMaps(
        truth=_class_map(true_ids, true, class_index),
        predicted=_class_map(predicted_ids, predicted, class_index),
        true_segments=true_ids,
        predicted_segments=predicted_ids,
        crowds=[each["id"] for each in true["segments_info"] if each.get("iscrowd")],
    )


def _read_segment_ids(file: Path | io.BytesIO) -> Any:
    """Read a panoptic PNG as segment ids (H, W). A pixel's colour is its id, with red as the lowest byte."""
    with Image.open(file) as image:
        pixels = np.asarray(image.convert("RGBX"))  # (H, W, 4) bytes.
        return pixels.view("<u4")[..., 0] & 0xFFFFFF


def _class_map(ids: Any, annotation: Annotation, class_index: Mapping[Any, int]) -> Any:
    """Turn segment ids (H, W) into class indices (H, W). An unknown segment or category gets no class."""
    no_class = len(class_index)
    class_by_segment = {
        each["id"]: class_index.get(each["category_id"], no_class) for each in annotation["segments_info"]
    }
    # Looking up each of the R runs of equal ids is far quicker than looking up each pixel.
    flat = ids.ravel()
    run_starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)  # (R,)
    run_lengths = np.diff(run_starts, append=len(flat))  # (R,)
    segments, segment_of_run = np.unique(flat[run_starts], return_inverse=True)
    segment_classes = np.array([class_by_segment.get(each, no_class) for each in segments.tolist()], np.int32)
    return np.repeat(segment_classes[segment_of_run], run_lengths).reshape(ids.shape)
