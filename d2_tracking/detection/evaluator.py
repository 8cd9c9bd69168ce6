"""`TrackingEvaluator`."""

from functools import partial
from numbers import Integral
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..capture import registry
from ..compat import evaluators
from ..compat.evaluators import Annotation
from ..delivery.boundary import contain
from . import scoring
from .report import Report


class TrackingEvaluator(DatasetEvaluator):
    """Records a per-class table, precision-recall curves, a confusion matrix and pictures of predictions.

    List it on every rank, anywhere among your own evaluators. It adds nothing to their results. Beside a
    `COCOEvaluator` or `LVISEvaluator` it uses that one's matching; otherwise it gathers and matches itself.
    """

    def __init__(self, dataset_name: str, source: Any = None, iteration: int | None = None) -> None:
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
        if source is not None:
            registry.examine(source)
        self._dataset_name = dataset_name
        self._new_report = partial(
            Report, dataset_name, source=source, iteration=None if iteration is None else int(iteration)
        )
        self._report = self._new_report(None)
        self._partner: Any = None
        self._predicted: list[Annotation] | None = []  # None after a fault: half a report would mislead.
        self._truth: Any = None

    def reset(self) -> None:
        self._report, self._partner, self._predicted = self._new_report(None), None, []
        with contain("find the other evaluators"):
            listed, model = evaluators.surroundings()
            self._report = self._new_report(model)
            for other in filter(evaluators.does_matching, listed):
                if self._partner is None and evaluators.dataset_name(other) == self._dataset_name:
                    self._partner = other
                    _FollowOnce(other, self._report)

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
                if None not in shares and (follower := self._report.follower()):
                    self._match(
                        [each for share in shares for each in share], follower.recorder.description.cfg
                    )
        self._predicted = []
        return {}

    def _match(self, predicted: list[Annotation], cfg: Any) -> None:
        self._truth = self._truth or scoring.load_truth(self._dataset_name)
        sigmas = (cfg.get("TEST") or {}).get("KEYPOINT_OKS_SIGMAS", ()) if cfg is not None else ()
        for task, evaluation in scoring.evaluations(self._dataset_name, self._truth, predicted, sigmas):
            self._report.add(self._truth, task, evaluation)
        self._report.record()


class _FollowOnce:
    """Stands in for an evaluator's next `evaluate()`, which may come before ours or after it."""

    def __init__(self, evaluator: Any, report: Report) -> None:
        own = vars(evaluator).get("evaluate")
        self._own: Any = own._own if isinstance(own, _FollowOnce) else own  # Left by a failed inference.
        self._evaluator, self._report = evaluator, report
        evaluator.evaluate = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del self._evaluator.evaluate
        if self._own:
            self._evaluator.evaluate = self._own
        results = self._report.follow(self._evaluator, partial(self._evaluator.evaluate, *args, **kwargs))
        self._report.record()
        return results
