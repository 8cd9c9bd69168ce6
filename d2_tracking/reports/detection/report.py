"""The report on what a `COCOEvaluator` or an `LVISEvaluator` has matched."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, LVISEvaluator

from ...analysis import matches
from ...compat import cocoeval, evaluators
from ...delivery.boundary import contain
from ...journal.folder import RunFolder
from ...journal.records import Scalars, per_class_table
from ...observe.evaluators import seeing_matches
from ...recording.names import Name
from ...recording.segment_writer import SegmentWriter
from ...recording.tracked_run import TrackedRun
from ..report import PICTURE_BYTES, Report
from . import charts
from .errors import error_kinds
from .files import ImageFiles
from .gallery import Gallery
from .keeping import to_keep
from .matching import Matching
from .suspects import suspects


class DetectionReport(Report):
    follows = (COCOEvaluator, LVISEvaluator)

    def __init__(self, dataset: str) -> None:
        super().__init__(dataset)
        self._seen: dict[Any, str] = {}
        self._matchings: dict[str, Matching] = {}
        self._truth: Any = None

    def __bool__(self) -> bool:
        return bool(self._matchings)

    def note_files(self, inputs: Any) -> None:
        with contain("follow an evaluation's images"):
            for each in inputs:
                if "file_name" in each and "image_id" in each:
                    self._seen[each["image_id"]] = str(each["file_name"])

    def following(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        return seeing_matches(evaluator, partial(self.add, evaluators.ground_truth(evaluator)))

    def add(self, truth: Any, task: str, evaluation: Any) -> None:
        """Take a finished `COCOeval` or `LVISEval`, or None if nothing was predicted."""
        with self.contained():
            self._truth = truth
            finished = cocoeval.of_nothing(truth, task) if evaluation is None else cocoeval.read(evaluation)
            self._matchings[task] = Matching(finished)

    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        # With no prediction to tell them by, evaluators take boxes for the only task.
        if (config := run.description.config) and not any(m.detections for m in self._matchings.values()):
            for task in config.tasks:
                self.add(self._truth, task, None)
        for task, matching in self._matchings.items():
            title = per_class_table(self.dataset, name.series(task))
            run.record(charts.per_class(title, iteration, matching, self._names(matching)))
        recorded = set(run.results.at(iteration))
        self.finish_later(run, partial(self._finish, run.folder, iteration, name, recorded))

    def _finish(
        self, folder: RunFolder, iteration: int, name: Name, recorded: Collection[str], segment: SegmentWriter
    ) -> None:
        """Record all that training need not wait for. `recorded` are the series that the iteration has."""
        tasks, self._matchings = self._matchings, {}
        # Boxes come first, but models such as Mask2Former fill them with zeros.
        ranked = sorted(tasks.values(), key=lambda matching: matching.task == "keypoints")
        lead = next((matching for matching in ranked if (matching.outcome == 1).any()), ranked[0])
        files = ImageFiles(self.dataset, self._truth.imgs, self._seen)
        for task, matching in tasks.items():
            stem, names, doubted = f"{self.dataset}/{name.series(task)}", self._names(matching), []
            segment.append(charts.curves(f"{stem}/precision-recall", iteration, matching, names))
            if matching.positives.any():
                kept = to_keep(
                    matching, self.dataset, name.series(task), iteration, segment.number or 0, names
                )
                with segment.dropping("matches that the disk refused"):
                    matches.keep(folder, kept)
            if matching.is_rotated:
                continue
            if task != "keypoints":
                kinds, doubted = error_kinds(matching), suspects(matching)
                segment.append(charts.errors(f"{stem}/errors", iteration, kinds))
                series = charts.error_series(f"{stem}/errors", kinds)
                if series.keys().isdisjoint(recorded):
                    segment.append(Scalars(iteration=iteration, values=series))
                title = f"{stem}/suspect labels"
                segment.append(charts.suspect_labels(title, iteration, matching, names, doubted, files))
            if matching is lead:
                segment.append(charts.confusion(f"{stem}/confusion matrix", iteration, lead, names))
                for kind, number, draw in Gallery(lead, tasks, names, self._limbs(lead), files).pictures(
                    doubted
                ):
                    segment.add_image(
                        f"{self.dataset}/{kind}{name.suffix}/{number}", iteration, draw, PICTURE_BYTES
                    )

    def _names(self, matching: Matching) -> list[str]:
        """Return the class names that the evaluator's own `AP-` results have."""
        categories = dict(sorted(self._truth.cats.items()))
        names = MetadataCatalog.get(self.dataset).get("thing_classes") or ()
        if len(names) != len(categories):
            names = [category.get("name", key) for key, category in categories.items()]
        by_id = dict(zip(categories, names, strict=True))
        return [str(by_id[key]) for key in matching.categories]

    def _limbs(self, matching: Matching) -> list[list[tuple[int, int]]]:
        metadata = MetadataCatalog.get(self.dataset)
        places = {name: place for place, name in enumerate(metadata.get("keypoint_names") or ())}
        rules = metadata.get("keypoint_connection_rules") or ()
        common = [(places[one], places[other]) for one, other, *_ in rules if {one, other} <= set(places)]
        skeletons = (self._truth.cats[key].get("skeleton") or () for key in matching.categories)
        return [[(one - 1, other - 1) for one, other in skeleton] or common for skeleton in skeletons]
