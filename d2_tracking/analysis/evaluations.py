"""Finding a run's evaluations among its series: their data sets, tasks and reports."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from ..journal.meanings import (
    A_SECOND_MODEL,
    SECOND_MODEL,
    UNEXPLAINED,
    EvaluationNames,
    Meaning,
    settings_in,
)
from ..journal.overview import Overview, rows_of
from ..journal.records import Confusion, Image, Table, per_class_table
from .redacted_config import datasets_in

_DETECTION_TASK = re.compile(r"(?P<before>.*)(?:bbox|segm|keypoints)(?P<after>.*)")


@dataclass(frozen=True, eq=False)
class RecordedEvaluation:
    """A run's evaluations of one task on one data set, at all iterations."""

    run: Overview
    series: str  # The headline series, such as "cells_test/bbox/AP".
    dataset: str | None  # None if the run does not tell.
    task: str  # As the run names it, such as "bbox_2".
    meaning: Meaning
    names: EvaluationNames  # Those of the run.

    @property
    def name(self) -> str:
        """The series without its metric, such as "cells_test/bbox"."""
        return self.series.rpartition("/")[0]

    @property
    def metric(self) -> str:
        """The headline's metric: "AP", "mIoU" or "PQ"."""
        return self.series.rpartition("/")[2]

    @property
    def class_metric(self) -> str:
        """The metric of a single class. mIoU is the mean of IoU."""
        return self.metric.removeprefix("m")

    @property
    def title(self) -> str:
        return f"{self.dataset}/{self.task}" if self.dataset else self.task

    @cached_property
    def explanation(self) -> str:
        """What a numbered name stands for, such as "INPUT.MIN_SIZE_TEST = 400, not 800". Else empty."""
        return self.names.explain(self.name, self.run.headlines)

    @property
    def other_model(self) -> str:
        """Which model was evaluated, if that is not the trained one. Else empty."""
        if self.meaning.model == SECOND_MODEL:
            return A_SECOND_MODEL
        return self.meaning.model or ""

    @property
    def labels(self) -> str:
        """The digest of the labels that it was scored against. Empty if the run does not tell."""
        return self.meaning.labels

    def means_the_same_as(self, other: "RecordedEvaluation") -> bool:
        """Return whether another run's evaluation is of this task, model and test settings.

        Settings in which only the two runs' configs differ do not count, since those are what is being
        compared. The data is left to the caller: see `dataset` and `labels`.
        """
        if self._usual_task != other._usual_task or self.metric != other.metric:
            return False
        if UNEXPLAINED in (self.explanation, other.explanation):
            return False
        models = self.names.models_of(self.name)
        other_models = other.names.models_of(other.name)
        if models and other_models and models.isdisjoint(other_models):
            return False
        if not (self.meaning.settings and other.meaning.settings):
            return self._differences == other._differences
        changed_keys = self.meaning.changed_keys(other.meaning)
        return (self._overridden_keys | other._overridden_keys).isdisjoint(changed_keys)

    @cached_property
    def _usual_task(self) -> str:
        return self.task.removesuffix(self.names.number_in(self.name, self.run.headlines))

    @property
    def _differences(self) -> str:
        """How the test settings differ from the usual ones, in words. Older runs know no more than that."""
        return next((definition.differences for definition in self.names.uses_of(self.name)), "")

    @cached_property
    def _overridden_keys(self) -> set[str]:
        """The test settings that are not those of the run's config, or not those of the usual name."""
        usual = self.names.meaning_of(self.name.removesuffix(self.task) + self._usual_task)
        own = Meaning(settings=settings_in(self.run.config))
        return {*self.meaning.changed_keys(own), *self.meaning.changed_keys(usual)}

    def table(self, part: str, iteration: int) -> Table | None:
        """Return one of the report's tables, such as "errors", or None if it has no such table."""
        return self.run.find(Table, f"{self.title}/{part}", iteration)

    def rows(self, part: str, iteration: int) -> list[dict[str, Any]]:
        """Return the rows of `table`, if there are any."""
        table = self.table(part, iteration)
        return rows_of(table) if table else []

    def per_class(self, iteration: int) -> dict[str, float]:
        """Return each class's finite result, from the report's table or else from the evaluator's series."""
        rows = self.rows("per class", iteration)
        results = {str(row.get("class")): row.get(self.class_metric) for row in rows}
        if not results:
            prefix = f"{self.name}/{self.class_metric}-"  # Such as "bbox/AP-".
            results = {
                name.removeprefix(prefix): value
                for name, value in self.run.values_at(iteration).items()
                if name.startswith(prefix)
            }
        return {
            label: value
            for label, value in results.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def best_threshold(self, iteration: int) -> dict[str, Any] | None:
        """Return the row of the table of thresholds with the best F1. None if no threshold finds an object.

        Of equal rows it is the highest. `is_lowest_seen` is added, and says that the evaluation's own
        threshold has hidden the rows below, of which one may be better.
        """
        rows = self.rows("thresholds", iteration)
        useful = [row for row in rows if row["F1"]]
        if not useful:
            return None
        best = max(reversed(useful), key=lambda row: row["F1"])
        is_lowest_seen = rows[0]["F1"] is None and useful[0]["F1"] == best["F1"]
        return {**best, "is_lowest_seen": is_lowest_seen}

    def confusion(self, iteration: int) -> Confusion | None:
        """Return the confusion matrix. Boxes, masks and keypoints have only one between them."""
        return self.run.find(Confusion, f"{self.title}/confusion matrix", iteration)

    def pictures(self, kind: str, iteration: int) -> list[Image]:
        """Return the report's pictures of one kind, such as "worst images"."""
        prefix = f"{self.title}/{kind}"
        # Boxes, masks and keypoints share their pictures, which are listed with the task that chose them.
        if self.metric == "AP" and self.confusion(iteration):
            prefix = f"{self.dataset}/{kind}{self._picture_suffix}"
        pictures = []
        for number in count(1):
            picture = self.run.find(Image, f"{prefix}/{number}", iteration)
            if picture is None:
                break
            pictures.append(picture)
        return pictures

    @property
    def _picture_suffix(self) -> str:
        """The `Name.suffix` that the pictures were recorded with, such as "_ema_2" for "ema/bbox_2"."""
        task = _DETECTION_TASK.fullmatch(self.task)
        if task is None:  # The script's name for the evaluation has replaced the task.
            return f"_{self.task}"
        if not task["before"]:
            return task["after"]
        return f"_{task['before'].strip('/_')}{task['after']}"


def evaluations_of(run: Overview) -> list[RecordedEvaluation]:
    """Return a `RecordedEvaluation` for each of a run's headline series."""
    test_sets = run.test_sets or datasets_in(run.config, "test")
    names = EvaluationNames(run.folder)
    evaluations = []
    for series in run.headlines:
        prefix = series.rpartition("/")[0]
        meaning = names.meaning_of(prefix)
        dataset = meaning.dataset or _dataset_of(run, prefix, test_sets)
        task = prefix.removeprefix(f"{dataset}/")
        evaluations.append(RecordedEvaluation(run, series, dataset, task, meaning, names))
    return evaluations


def _dataset_of(run: Overview, prefix: str, test_sets: list[str]) -> str | None:
    """Return the data set of the series that begin with a prefix such as "val/bbox", or None if unknown."""
    for name in sorted(test_sets, key=len, reverse=True):
        if prefix.startswith(f"{name}/"):
            return name
    # Any other first part may be a further data set, or a model's name as in "ema/bbox". A table tells.
    first, slash, rest = prefix.partition("/")
    if slash and run.has_table(per_class_table(first, rest)):
        return first
    # The series of a run's only test set do not name it.
    return test_sets[0] if len(test_sets) == 1 else None
