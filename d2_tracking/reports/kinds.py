"""Which evaluator gets which report."""

from collections.abc import Iterable

from detectron2.evaluation import DatasetEvaluator

from ..compat import evaluators
from .detection.report import DetectionReport
from .report import Report
from .segmentation.panoptic import PanopticReport
from .segmentation.semantic import SemanticReport


def reports_for(listed: Iterable[DatasetEvaluator]) -> list[tuple[Report, DatasetEvaluator]]:
    """Return a new report for the first evaluator of each kind on each data set."""
    found: dict[tuple[type[Report], str], tuple[Report, DatasetEvaluator]] = {}
    for evaluator in listed:
        for kind in (DetectionReport, SemanticReport, PanopticReport):
            if isinstance(evaluator, kind.follows) and (dataset := evaluators.dataset_name(evaluator)):
                found.setdefault((kind, dataset), (kind(dataset), evaluator))
    return list(found.values())
