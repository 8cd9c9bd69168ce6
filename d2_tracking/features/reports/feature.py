"""`Reports`, which adds a report to an evaluation for each of detectron2's evaluators in it."""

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
    """Fills reports from what detectron2's evaluators gather and compute anyway."""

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
        self.evaluation.attachments += filter(None, self._reports)
        if event.results and not any(report or report.has_failed for report in self._reports):
            kinds = dict.fromkeys(type(each).__name__ for each in evaluators.members(event.start.evaluator))
            warn_once(f"The results of {' and '.join(kinds)} get no evaluation report. {REPORT_ADVICE}")


def reports_for(listed: Iterable[DatasetEvaluator]) -> list[tuple[Report, DatasetEvaluator]]:
    """Return a new report for the first evaluator of each kind on each data set."""
    found: dict[tuple[type[Report], str], tuple[Report, DatasetEvaluator]] = {}
    for evaluator in listed:
        for kind in (DetectionReport, SemanticReport, PanopticReport):
            if isinstance(evaluator, kind.follows) and (dataset := evaluators.dataset_name(evaluator)):
                found.setdefault((kind, dataset), (kind(dataset), evaluator))
    return list(found.values())
