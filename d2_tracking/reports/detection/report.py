"""The report on what a `COCOEvaluator` or an `LVISEvaluator` has matched."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, LVISEvaluator

from ...compat import cocoeval, evaluators
from ...delivery.boundary import contain
from ...journal.records import per_class_table
from ...observe.evaluators import seeing_matches
from ...recording.names import Name
from ...recording.tracked_run import TrackedRun
from ..report import Report
from . import charts
from .files import ImageFiles
from .finishing import Finishing
from .limbs import limbs_of
from .matching import Matching


class DetectionReport(Report):
    """Takes the matches of one evaluation of boxes, masks or keypoints, and reports on them."""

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
        tasks, self._matchings = self._matchings, {}
        categories = next(iter(tasks.values())).categories
        names, metadata = self._names(categories), MetadataCatalog.get(self.dataset)
        limbs = [limbs_of(self._truth.cats.get(key, {}), metadata) for key in categories]
        for task, matching in tasks.items():
            title = per_class_table(self.dataset, name.series(task))
            run.record(charts.per_class(title, iteration, matching, names))
        files, recorded = ImageFiles(self.dataset, self._truth.imgs, self._seen), run.results.at(iteration)
        rest = Finishing(run.folder, self.dataset, iteration, name, recorded, tasks, names, limbs, files)
        self.finish_later(run, rest.record)

    def _names(self, ids: list[Any]) -> list[str]:
        """Return the class names that the evaluator's own `AP-` results have, unless it ignores classes."""
        categories = dict(sorted(self._truth.cats.items()))
        names = MetadataCatalog.get(self.dataset).get("thing_classes") or ()
        if len(names) != len(categories):
            names = [category.get("name", key) for key, category in categories.items()]
        by_id = dict(zip(categories, names, strict=True))
        return [str(by_id.get(key, "all classes")) for key in ids]
