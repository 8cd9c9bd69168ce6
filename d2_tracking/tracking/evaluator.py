"""`TrackingEvaluator`, which records the evaluation report without `track`, or beside any evaluator."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..capture.datasets import describe_test_set
from ..core.clients import Source, resolve_source
from ..core.events import Evaluation
from ..core.job import job
from ..delivery.faults import log_errors
from ..features.reports import reports_for
from ..features.reports.detection import DetectionReport
from ..features.reports.report import Report
from ..features.reports.semantic import SemanticReport
from ..features.reports.standalone_scoring import Scorer, Share
from ..journal.records import Dataset
from ..upstream import evaluators
from ..upstream.configs import Config
from ..upstream.evaluators import around_next_evaluate
from ..util import warn_once

_NEEDS = (
    'It needs outputs with "instances" or "sem_seg", and their labels in the data set. '
    "A panoptic segmentation needs a COCOPanopticEvaluator beside it."
)


class TrackingEvaluator(DatasetEvaluator):
    """Records the evaluation report: a per-class table, charts of the errors and pictures of predictions.

    List it on every rank, anywhere among your own evaluators. It adds nothing to their results. It uses
    what detectron2's COCO, LVIS, semantic and panoptic evaluators beside it compute. Without a COCO or LVIS
    one, it gathers the predictions and scores them itself.
    """

    def __init__(self, dataset_name: str, source: Source | None = None, iteration: int | None = None) -> None:
        """
        Args:
            dataset_name: a registered data set.
            source: a trainer, a config or an output directory. By default the report goes to the run of
                the training, or of the weights.
            iteration: where the report goes. By default training's iteration, or else the checkpoint's.
        """
        if not isinstance(dataset_name, str):
            raise TypeError(f"dataset_name must be a data set's name, not {type(dataset_name).__name__}.")
        if dataset_name not in DatasetCatalog and dataset_name not in MetadataCatalog:
            raise ValueError(f"No data set is registered as {dataset_name!r}.")
        if iteration is not None and (not isinstance(iteration, int | Integral) or iteration < 0):
            raise ValueError(f"iteration must be a whole number, 0 or more, not {iteration!r}.")
        given: tuple[str | None, Config | None] = (None, None) if source is None else resolve_source(source)
        self._directory, self._cfg = given
        self._dataset_name = dataset_name
        self._iteration = None if iteration is None else int(iteration)
        self._model = self._callers_cfg = None
        self._test_set: Dataset | None = None
        self._scorer = Scorer(dataset_name)
        self._following = ExitStack()
        # This rank's predictions. None after an error in collecting them, since half a report would mislead.
        self._share: Share | None = None
        self._begin([])

    def __getstate__(self) -> dict[str, Any]:
        """Leave the wrappers on other evaluators out of a copy. Its `reset` makes its own."""
        return vars(self) | {"_following": ExitStack()}

    def reset(self) -> None:
        listed: list[DatasetEvaluator] = []
        loader = None
        partners = []
        with log_errors("find the other evaluators"):
            listed, self._model, loader, self._callers_cfg = evaluators.surroundings()
            partners = [pair for pair in reports_for(listed) if pair[1].dataset == self._dataset_name]
        self._test_set = None
        with log_errors("describe the test set"):
            if job.records(self._directory or job.directory) and not self._observed():
                self._test_set = describe_test_set(self._dataset_name, listed, loader)
        self._begin(partners)

    def process(self, inputs: Any, outputs: Any) -> None:
        self._detection.note_files(inputs)
        share = self._share
        if self._gathers and share:
            self._share = None
            with log_errors("collect predictions for the report"):
                for image, output in zip(inputs, outputs, strict=False):
                    share.add(image, output)
                self._share = share

    def evaluate(self) -> dict[str, Any]:
        share = self._share
        self._share = None
        with log_errors("report an evaluation"):
            # Every rank gets here whatever went wrong before, and whether or not there is a run.
            shares = comm.gather(share) if self._gathers else []
            if shares and all(shares) and self._has_a_run():
                self._reports += self._scorer.reports(shares, self._detection, self._sigmas())
                if not self._has_partners and not any(each or each.has_failed for each in self._reports):
                    warn_once(f"TrackingEvaluator has nothing to report on {self._dataset_name}. {_NEEDS}")
        self._count_one_done({})
        return {}

    def _begin(self, partners: list[tuple[DatasetEvaluator, Report[Any]]]) -> None:
        """Prepare for an evaluation. `partners` are the evaluators beside this one, each with its report."""
        self._following.close()  # It is left open by an inference that failed.
        followed = {type(report): report for _, report in partners}
        self._reports = list(followed.values())
        self._detection: Any = followed.get(DetectionReport, DetectionReport(self._dataset_name))
        self._has_partners = bool(partners)
        self._gathers = DetectionReport not in followed  # No partner scores detections, so we do.
        self._share = Share(self._dataset_name, wants_pixels=SemanticReport not in followed)
        self._results: dict[str, Any] = {}
        self._awaited = len(partners) + 1  # Calls of `evaluate()`: theirs and ours, in any order.
        for other, report in partners:
            self._following.enter_context(around_next_evaluate(other, partial(self._follow, report, other)))

    def _follow(self, report: Report[Any], other: DatasetEvaluator, evaluate: Callable[[], Any]) -> Any:
        """Run a partner's `evaluate()` while its report copies what that computes."""
        with log_errors("follow an evaluator"):
            if self._has_a_run():
                evaluate = partial(report.follow, other, evaluate)
        results = evaluate()
        self._count_one_done(results)
        return results

    def _count_one_done(self, results: Any) -> None:
        """Note that an `evaluate()` has returned. After the last, hand the reports in."""
        with log_errors("report an evaluation"):
            self._awaited -= 1
            self._results |= results or {}
            if not self._awaited:
                for report in self._reports:
                    report.choose_passes(self._results)
                self._hand_in([report for report in self._reports if report])

    def _has_a_run(self) -> bool:
        """Return whether this process would record a report. Warn if nothing says where it should go."""
        is_known = self._directory or job.directory or job.clients.block
        if job.ranks.is_main and not is_known:
            warn_once(
                "TrackingEvaluator has no run to report to. Evaluate under `track`, add one of "
                "d2_tracking's writers, or give it `source=cfg`."
            )
        return bool(is_known) and job.records(self._directory or job.directory)

    def _sigmas(self) -> Sequence[float]:
        """Return the config's tolerances for keypoints. They are empty for COCO's own."""
        cfg = job.config_of(job.directory_in_use()) if self._cfg is None else self._cfg
        if cfg is None:
            return ()
        test_settings = cfg.get("TEST") or {}
        return test_settings.get("KEYPOINT_OKS_SIGMAS", ())  # type: ignore[no-any-return]

    def _observed(self) -> Evaluation | None:
        """Return the evaluation that `track` or a writer follows, unless the reports are to go elsewhere."""
        if self._iteration is None and self._directory in (None, job.directory_in_use()):
            return job.evaluation
        return None

    def _hand_in(self, reports: list[Report[Any]]) -> None:
        """Add the reports to the evaluation that is being followed, or else record them as a new one."""
        model = self._model
        self._model = None
        if not reports:
            return
        observed = self._observed()
        if observed:
            observed.attachments += reports
            return
        cfg = self._callers_cfg if self._cfg is None else self._cfg
        evaluation = Evaluation(
            model, self._dataset_name, cfg, self._directory, self._iteration, records_results=False
        )
        evaluation.test_set = self._test_set
        evaluation.take_results(self._results)
        evaluation.attachments += reports
        job.start_evaluation(evaluation)
        job.finish_evaluation(evaluation)
