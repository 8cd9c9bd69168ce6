"""The feature that attaches a report to an evaluation for each supported evaluator in it."""

from collections.abc import Iterable

from detectron2.evaluation import DatasetEvaluator

from ...core.dispatcher import on
from ...core.events import Evaluation
from ...core.feature import EvaluationFeature
from ...journal.run import REPORT_ADVICE
from ...upstream import evaluators
from ...upstream.evaluators import seeing_inputs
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
        self._reports: list[Report] = []
        for report, evaluator in reports_for(evaluators.members(call.evaluator)):
            self._reports.append(report)
            call.during.enter_context(seeing_inputs(evaluator, report.note_files))
            call.during.enter_context(report.following(evaluator))

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        self.evaluation.attachments += [report for report in self._reports if report]
        if event.results and not any(report or report.has_failed for report in self._reports):
            kinds = dict.fromkeys(type(each).__name__ for each in evaluators.members(event.start.evaluator))
            warn_once(f"The results of {' and '.join(kinds)} get no evaluation report. {REPORT_ADVICE}")


def reports_for(listed: Iterable[DatasetEvaluator]) -> list[tuple[Report, DatasetEvaluator]]:
    """Pair the first evaluator of each supported kind on each data set with a new report."""
    pairs: dict[tuple[type[Report], str], tuple[Report, DatasetEvaluator]] = {}
    for evaluator in listed:
        for kind in (DetectionReport, SemanticReport, PanopticReport):
            if not isinstance(evaluator, kind.follows):
                continue
            dataset = evaluators.dataset_name(evaluator)
            if dataset:
                pairs.setdefault((kind, dataset), (kind(dataset), evaluator))
    return list(pairs.values())
