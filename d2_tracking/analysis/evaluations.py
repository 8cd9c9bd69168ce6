"""What a run was evaluated on, and its results for each class."""

import math
from dataclasses import dataclass

from ..journal.overview import Overview
from ..journal.records import Cell, per_class_table
from .redacted_config import datasets_in


@dataclass(frozen=True)
class RecordedEvaluation:
    """One task on one data set, over the whole run."""

    run: Overview
    series: str  # Its headline, such as "cells_test/bbox/AP".
    dataset: str | None
    task: str  # As the run names it, such as "bbox_2".

    @property
    def metric(self) -> str:
        return self.series.rpartition("/")[2]

    @property
    def class_metric(self) -> str:
        return self.metric.removeprefix("m")  # mIoU is the mean of IoU.

    @property
    def title(self) -> str:
        return f"{self.dataset}/{self.task}" if self.dataset else self.task

    def per_class(self, iteration: int) -> dict[str, float]:
        """Return each class's result from the report, or else from the evaluator's own series."""
        rows = self.run.table(per_class_table(str(self.dataset), self.task), iteration)
        prefix = f"{self.series.removesuffix(self.metric)}{self.class_metric}-"
        found = {str(row.get("class")): row.get(self.class_metric) for row in rows} or {
            name.removeprefix(prefix): value
            for name, value in self.run.values_at(iteration).items()
            if name.startswith(prefix)
        }
        return {
            label: value
            for label, value in found.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def errors(self, iteration: int) -> list[dict[str, Cell]]:
        """Return the error kinds, if the evaluation at this iteration has a report."""
        return self.run.table(f"{self.title}/errors", iteration)


def evaluations_of(run: Overview) -> list[RecordedEvaluation]:
    """Return one for each headline series. The series of a run's only test set do not name it."""
    known = run.folder.test_sets() or datasets_in(run.config, "test")
    only = known[0] if len(known) == 1 else None
    found = []
    for series in run.headlines:
        stem = series.rpartition("/")[0]
        named = (name for name in sorted(known, key=len, reverse=True) if stem.startswith(f"{name}/"))
        # What else stands in front may be another data set, or a model's name as in "ema/bbox".
        is_other = "/" in stem and run.has_table(per_class_table(*stem.split("/", 1)))
        dataset = next(named, stem.partition("/")[0] if is_other else only)
        found.append(RecordedEvaluation(run, series, dataset, stem.removeprefix(f"{dataset}/")))
    return found
