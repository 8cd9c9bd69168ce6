"""`TrackingEvaluator`."""

from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..compat import evaluators
from ..compat.configs import Config
from ..compat.evaluators import Annotation
from ..delivery.boundary import contain
from ..observe.evaluators import around_next_evaluate
from ..plumbing.messages import warn_once
from ..recording.clients import Source, examine
from ..recording.evaluation import Evaluation
from ..recording.job import job
from . import scoring
from .report import Report


class TrackingEvaluator(DatasetEvaluator):
    """Records a per-class table, precision-recall curves, a confusion matrix and pictures of predictions.

    List it on every rank, anywhere among your own evaluators. It adds nothing to their results. Beside a
    `COCOEvaluator` or `LVISEvaluator` it uses that one's matching; otherwise it gathers and matches itself.
    """

    def __init__(self, dataset_name: str, source: Source | None = None, iteration: int | None = None) -> None:
        """
        Args:
            dataset_name: a registered data set.
            source: a trainer, a config or an output directory. By default the open run's.
            iteration: where the report goes. By default training's iteration, or else the checkpoint's.
        """
        if not isinstance(dataset_name, str):
            raise TypeError(f"dataset_name must be a data set's name, not {type(dataset_name).__name__}.")
        if dataset_name not in DatasetCatalog and dataset_name not in MetadataCatalog:
            raise ValueError(f"No data set is registered as {dataset_name!r}.")
        if iteration is not None and (not isinstance(iteration, int | Integral) or iteration < 0):
            raise ValueError(f"iteration must be a whole number, 0 or more, not {iteration!r}.")
        given: tuple[str | None, Config | None] = (None, None) if source is None else examine(source)
        self._directory, self._cfg = given
        self._dataset_name, self._iteration = dataset_name, None if iteration is None else int(iteration)
        self._report = Report(dataset_name)
        self._model = self._callers_cfg = None
        self._partner: DatasetEvaluator | None = None
        self._following = ExitStack()
        self._predicted: list[Annotation] | None = []  # None after a fault: half a report would mislead.
        self._truth: Any = None

    def reset(self) -> None:
        self._following.close()  # It is left open by an inference that failed.
        self._report, self._partner, self._predicted = Report(self._dataset_name), None, []
        with contain("find the other evaluators"):
            listed, self._model, self._callers_cfg = evaluators.surroundings()
            for other in filter(evaluators.does_matching, listed):
                if self._partner is None and evaluators.dataset_name(other) == self._dataset_name:
                    self._partner = other
                    self._following = around_next_evaluate(other, self._follow_partner)

    def process(self, inputs: Any, outputs: Any) -> None:
        self._report.note_files(inputs)
        if self._partner is None and (predicted := self._predicted) is not None:
            self._predicted = None
            with contain("collect predictions for the report"):
                for image, output in zip(inputs, outputs, strict=False):
                    if "instances" not in output:
                        return  # Not a detector, so there is nothing to report.
                    predicted += scoring.detections(output["instances"], image["image_id"])
                self._predicted = predicted

    def evaluate(self) -> dict[str, Any]:
        if self._partner is None:
            with contain("report an evaluation"):
                # Every rank gets here whatever went wrong before, and whether or not there is a run.
                shares = comm.gather(self._predicted)
                if None not in shares and self._has_a_run():
                    self._match([each for share in shares for each in share])
                    self._hand_in({})
        self._predicted = []
        return {}

    def _follow_partner(self, evaluate: Callable[[], Any]) -> Any:
        """Stands in for the other evaluator's `evaluate()`, which may come before ours or after it."""
        with ExitStack() as following:
            with contain("follow an evaluator"):
                if self._has_a_run():
                    following.enter_context(self._report.following(self._partner))
            results = evaluate()
        with contain("report an evaluation"):
            self._hand_in(results)
        return results

    def _has_a_run(self) -> bool:
        is_known = self._directory or job.directory or job.clients.block
        if job.is_main and not is_known:
            warn_once(
                "TrackingEvaluator has no run to report to. Evaluate under `track`, add one of "
                "d2_tracking's writers, or give it `source=cfg`."
            )
        return bool(is_known) and job.records(self._directory or job.directory)

    def _match(self, predicted: list[Annotation]) -> None:
        self._truth = self._truth or scoring.load_truth(self._dataset_name)
        cfg = job.config_of(job.directory_in_use()) if self._cfg is None else self._cfg
        sigmas = (cfg.get("TEST") or {}).get("KEYPOINT_OKS_SIGMAS", ()) if cfg is not None else ()
        for task, evaluation in scoring.evaluations(self._dataset_name, self._truth, predicted, sigmas):
            self._report.add(self._truth, task, evaluation)

    def _hand_in(self, results: Any) -> None:
        """Add the report to the evaluation that `track` records, or else make it one of its own."""
        model, self._model = self._model, None
        if not self._report:
            return
        observed = job.evaluations.current
        if observed and self._iteration is None and self._directory in (None, job.directory_in_use()):
            observed.attachments.append(self._report)
            return
        cfg = self._callers_cfg if self._cfg is None else self._cfg
        evaluation = Evaluation(model, self._dataset_name, cfg, self._directory, self._iteration, False)
        evaluation.take_results(results)
        evaluation.attachments.append(self._report)
        job.evaluations.start(evaluation)
        job.evaluations.finish(evaluation)
