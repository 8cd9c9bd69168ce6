"""The evaluation report: on boxes, masks and keypoints, and on semantic and panoptic segmentation."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from detectron2.evaluation import DatasetEvaluator

from ...analysis.run import REPORT_ADVICE
from ...core.dispatcher import on
from ...core.events import Evaluation
from ...core.feature import EvaluationFeature
from ...upstream import evaluators
from ...upstream.evaluators import around_each_evaluate, seeing_inputs
from ...upstream.events import EvaluationEnded, EvaluationStarted
from ...util import warn_once
from .detection import DetectionReport
from .panoptic import PanopticReport
from .report import Report
from .semantic import SemanticReport


class Reports(EvaluationFeature):
    """Makes the reports of one `inference_on_dataset` call from what its evaluators compute anyway."""

    purpose = "add the evaluation report"

    def __init__(self, evaluation: Evaluation, call: EvaluationStarted) -> None:
        super().__init__(evaluation)
        self._reports: list[Report[Any]] = []
        for evaluator, report in reports_for(evaluators.members(call.evaluator)):
            if report not in self._reports:
                self._reports.append(report)
                call.during.enter_context(seeing_inputs(evaluator, report.note_files))
            call.during.enter_context(around_each_evaluate(evaluator, partial(report.follow, evaluator)))

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        if event.error:
            return
        for report in self._reports:
            # The results' names are not those of an evaluator that is listed for a further data set.
            report.choose_passes(event.results if report.dataset == self.evaluation.dataset else {})
        self.evaluation.attachments += [report for report in self._reports if report]
        if event.results and not any(report or report.has_failed for report in self._reports):
            kinds = dict.fromkeys(type(each).__name__ for each in evaluators.members(event.start.evaluator))
            warn_once(f"The results of {' and '.join(kinds)} get no evaluation report. {REPORT_ADVICE}")


def reports_for(listed: Iterable[DatasetEvaluator]) -> list[tuple[DatasetEvaluator, Report[Any]]]:
    """Pair each supported evaluator with a new report. Those of one kind on one data set share theirs."""
    reports: dict[tuple[type, str], Report[Any]] = {}
    pairs = []
    for evaluator in listed:
        for kind in (DetectionReport, SemanticReport, PanopticReport):
            if not isinstance(evaluator, kind.follows):
                continue
            dataset = evaluators.dataset_name(evaluator)
            if dataset:
                pairs.append((evaluator, reports.setdefault((kind, dataset), kind(dataset))))
    return pairs
