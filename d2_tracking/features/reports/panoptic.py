"""The report on what a `COCOPanopticEvaluator` has panopticapi compute."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOPanopticEvaluator, DatasetEvaluator
from PIL import Image

from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...journal.records import Cell, Table, per_class_table
from ...upstream.evaluators import Annotation, seeing_panoptic_quality
from .report import Report, dataset_records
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
from .shapes import index_by_key


class PanopticReport(Report):
    """Takes each class's PQ and a few images from one panoptic evaluation, and reports on them."""

    follows = (COCOPanopticEvaluator,)

    def __init__(self, dataset: str) -> None:
        super().__init__(dataset)
        self._rows: list[list[Cell]] = []
        self._samples: list[Sample] = []
        self._classes = Classes([], [])

    def __bool__(self) -> bool:
        return bool(self._rows)

    @contextmanager
    def following(self, evaluator: DatasetEvaluator) -> Iterator[None]:
        with ExitStack() as stack:
            # The evaluator will say that panopticapi is missing, unless it is a subclass that does without.
            with suppress(ImportError):
                stack.enter_context(seeing_panoptic_quality(self._add))
            yield

    def _add(self, result: Any, *paths: Any) -> None:
        with self.logging_errors():
            self._read(result["per_class"], *paths)

    def _read(
        self, scores: Any, truth_file: str, predicted_file: str, truth_root: str, predicted_root: str
    ) -> None:
        """Take what is needed now, since the evaluator deletes the predictions' folder."""
        truth = json.loads(Path(truth_file).read_bytes())
        predicted = {
            each["image_id"]: each for each in json.loads(Path(predicted_file).read_bytes())["annotations"]
        }
        pairs = [(each, predicted[each["image_id"]]) for each in truth["annotations"]]
        scored = _scored_categories(pairs, truth_root, predicted_root)
        categories = {each["id"]: each for each in truth["categories"]}
        names = [str(each.get("name", key)) for key, each in categories.items()]
        for name, (key, category) in zip(names, categories.items(), strict=True):
            values = [
                100 * float(scores[key][part]) if key in scored else None for part in ("pq", "sq", "rq")
            ]
            self._rows.append([name, bool(category["isthing"]), *values])

        self._classes = Classes(names, palette(list(map(self._given_colour, categories.values()))))
        places = index_by_key(categories)
        images = {each["id"]: each for each in truth.get("images", ())}
        # Cityscapes' panoptic JSON gives the images' files other names.
        files = {record.get("image_id"): record.get("file_name") for record in dataset_records(self.dataset)}
        entries = [images.get(true["image_id"], {}) for true, _ in pairs]
        root = str(MetadataCatalog.get(self.dataset).get("image_root", ""))
        for at in searchable([each.get("width", 1000) * each.get("height", 1000) for each in entries]):
            true, found = pairs[at]
            png = Path(predicted_root, found["file_name"]).read_bytes()
            file = files.get(true["image_id"]) or os.path.join(root, entries[at].get("file_name", ""))
            read = partial(_maps, Path(truth_root, true["file_name"]), true, png, found, places)
            self._samples.append(Sample(str(file), read))

    def _given_colour(self, category: Annotation) -> Any:
        metadata = MetadataCatalog.get(self.dataset)
        # Stuff comes first: where its list has the things too, their ids do not fit the things' own list.
        for kind in ("stuff", "thing"):
            at = metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).get(category["id"])
            if (colour := colour_at(metadata.get(f"{kind}_colors"), at)) is not None:
                return colour
        return category.get("color")

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        task, columns = name.series("panoptic_seg"), ["class", "thing", "PQ", "SQ", "RQ"]
        title = per_class_table(self.dataset, task)
        run.record(Table(iteration=iteration, name=title, columns=columns, rows=self._rows))
        self.finish_later(run, partial(self._draw, f"{self.dataset}/{task}", iteration))

    def _draw(self, stem: str, iteration: int, segment: SegmentWriter) -> None:
        samples, self._samples = self._samples, []
        counts = [count_pixels(sample, self._classes) for sample in samples]
        add_pictures(segment, stem, iteration, samples, counts, self._classes)


def _scored_categories(
    pairs: Sequence[tuple[Annotation, Annotation]], truth_root: str, predicted_root: str
) -> set[Any]:
    """Return those in panopticapi's mean. It gives the others 0, as it does to one that is never found.

    A category with no label is in it once a prediction of it lies at most half on the void and its crowd.
    """
    labelled = (each for true, _ in pairs for each in true["segments_info"] if not each.get("iscrowd"))
    scored = {each["category_id"] for each in labelled}
    for true, found in pairs:
        if doubtful := [each for each in found["segments_info"] if each["category_id"] not in scored]:
            true_ids = _segment_ids(Path(truth_root, true["file_name"]))
            found_ids = _segment_ids(Path(predicted_root, found["file_name"]))
            crowds = {
                each["category_id"]: each["id"] for each in true["segments_info"] if each.get("iscrowd")
            }
            for each in doubtful:
                beneath = true_ids[found_ids == each["id"]]
                if np.isin(beneath, [0, crowds.get(each["category_id"], 0)]).mean() <= 0.5:
                    scored.add(each["category_id"])
    return scored


def _maps(
    truth_file: Path, true: Annotation, png: bytes, found: Annotation, places: Mapping[Any, int]
) -> Maps:
    true_ids, found_ids = _segment_ids(truth_file), _segment_ids(io.BytesIO(png))
    crowds = [each["id"] for each in true["segments_info"] if each.get("iscrowd")]
    return Maps(
        _labels(true_ids, true, places), _labels(found_ids, found, places), true_ids, found_ids, crowds
    )


def _segment_ids(file: Path | io.BytesIO) -> Any:
    """A panoptic PNG holds each id in its three colours, red being the lowest byte."""
    with Image.open(file) as image:
        return np.asarray(image.convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF


def _labels(ids: Any, annotation: Annotation, places: Mapping[Any, int]) -> Any:
    known = {each["id"]: places.get(each["category_id"], len(places)) for each in annotation["segments_info"]}
    flat = ids.ravel()  # Looking up each run of equal ids is far quicker than looking up each pixel.
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    distinct, runs = np.unique(flat[starts], return_inverse=True)
    labels = np.array([known.get(key, len(places)) for key in distinct.tolist()], np.int32)[runs]
    return np.repeat(labels, np.diff(starts, append=len(flat))).reshape(ids.shape)
