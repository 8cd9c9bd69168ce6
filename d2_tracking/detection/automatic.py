"""Evaluation reports and validation loss for whatever evaluates inside `track`."""

import weakref
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.samplers import InferenceSampler
from detectron2.engine import TrainerBase
from detectron2.evaluation import DatasetEvaluators
from detectron2.evaluation import evaluator as inference

from ..capture import registry
from ..capture.ranks import is_main_process
from ..compat import evaluators, events, validation
from ..compat.patches import Original, Patches, callers_locals
from ..delivery.boundary import contain
from . import loss_data, losses
from .evaluator import TrackingEvaluator
from .report import Report, is_tta
from .validation_loss import ValidationLossHook


def dataset_of(evaluator: Any) -> str | None:
    """In a wrapper of `inference_on_dataset`. An evaluator need not know, but `test` and its copies do."""
    named = next(filter(None, map(evaluators.dataset_name, evaluators.members(evaluator))), None)
    named = named or callers_locals().get("dataset_name")
    return named if isinstance(named, str) else None


def with_report(evaluator: Any, model: Any) -> tuple[Any, Report | None]:
    """An evaluator with the same results and the same collective calls, and the report that it fills."""
    with contain("add the evaluation report"):
        listed = list(evaluators.members(evaluator))
        partner = next(filter(evaluators.does_matching, listed), None)
        dataset = evaluators.dataset_name(partner)
        if dataset and not any(isinstance(each, TrackingEvaluator) for each in listed):
            inner = DatasetEvaluators(evaluator) if isinstance(evaluator, MutableSequence) else evaluator
            report = Report(dataset, model)
            return _Reporting(inner, partner, report), report
    return evaluator, None


class _Reporting(DatasetEvaluators):
    def __init__(self, inner: Any, partner: Any, report: Report) -> None:
        super().__init__([inner])
        self._inner, self._partner, self._report = inner, partner, report

    def process(self, inputs: Any, outputs: Any) -> None:
        self._report.note_files(inputs)
        super().process(inputs, outputs)

    def evaluate(self) -> Any:
        return self._report.follow(self._partner, self._inner.evaluate)


@contextmanager
def validation_losses(get_cfg: Callable[[], Any | None]) -> Iterator[None]:
    """Enter it on every rank. Each evaluation is then followed by the loss on the same images."""
    companion, patches = _Companion(get_cfg), Patches()
    with contain("add the validation loss"):
        patches.wrap(TrainerBase, "train", companion.train)
        patches.wrap(inference, "inference_on_dataset", companion.evaluate)
    try:
        yield
    finally:
        patches.undo()


class _Companion:
    """Decides only by what every rank knows, since all of them must join the collective, or none."""

    def __init__(self, get_cfg: Callable[[], Any | None]) -> None:
        self._get_cfg = get_cfg
        self._trainer: Callable[[], Any] = lambda: None
        self._has_hook = False
        self._first_dataset: str | None = None
        self._moment: int | None = None
        self._done: list[str | None] = []  # The data sets evaluated at that iteration.

    def train(self, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._trainer, self._moment = weakref.ref(trainer), None
        self._has_hook = any(isinstance(hook, ValidationLossHook) for hook in events.hooks(trainer))
        return original(trainer, *args, **kwargs)

    def evaluate(
        self,
        original: Original,
        model: Any,
        data_loader: Any,
        evaluator: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        results = original(model, data_loader, evaluator, *args, **kwargs)
        if not (self._has_hook or is_tta(model) or evaluator is None):
            with contain("record the validation loss"):
                self._validate(model, data_loader, evaluator)
        return results

    def _validate(self, model: Any, loader: Any, evaluator: Any) -> None:
        storage, trainer, cfg = events.current_storage(), self._trainer(), self._get_cfg()
        iteration = None if storage is None else int(storage.iter)
        dataset = dataset_of(evaluator)
        if iteration is None or iteration != self._moment:
            self._moment, self._done = iteration, []
        if dataset is not None and dataset in self._done:
            return  # A second model, such as a moving average of the first, would overwrite its points.
        name = self._name(dataset, cfg)
        self._done.append(dataset)
        # Someone who evaluates on one rank alone gives it all the images, or tells the evaluator.
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        together = isinstance(sampler, InferenceSampler) and all(
            map(evaluators.is_distributed, evaluators.members(evaluator))
        )
        validation.await_metrics(trainer)
        means = losses.validation_losses(
            model, lambda: {name: loss_data.with_targets(loader, trainer, cfg)}, iteration or 0, together
        )
        if storage is not None and storage.histories():
            storage.put_scalars(**means, smoothing_hint=False)
        elif means and is_main_process():
            follower = registry.for_evaluator(None)
            if follower and follower.recorder.active:
                with follower.evaluation(model) as (recording, at):
                    if dataset and not name and not follower.recorder.is_only_test_set(dataset):
                        means = {key.replace("/", f"/{dataset}/", 1): value for key, value in means.items()}
                    follower.record_results(recording, at, means)

    def _name(self, dataset: str | None, cfg: Any) -> str:
        """Empty for the only test set, as in `ValidationLossHook`. The run's own is known to rank 0 alone."""
        configured = list(cfg.DATASETS.TEST) if isinstance(cfg, CfgNode) else []
        if dataset is None and configured:
            dataset = configured[len(self._done) % len(configured)]
        self._first_dataset = self._first_dataset or dataset
        return "" if (configured or [self._first_dataset]) == [dataset] else dataset or ""
