"""Evaluation reports and validation loss for whatever evaluates inside `track`."""

from detectron2.data.samplers import InferenceSampler

from ..compat import configs, evaluators, models, storages, validation
from ..journal.run import REPORT_ADVICE
from ..observe.evaluators import seeing_inputs
from ..observe.events import EvaluationEnded, EvaluationStarted
from ..plumbing.messages import warn_once
from ..recording.job import job
from ..recording.names import validation_series
from ..recording.subscribers import Order, Subscriber, on
from . import loss_data, losses
from .evaluator import TrackingEvaluator
from .kinds import reports_for
from .report import Report
from .validation_loss import ValidationLossHook


class AddReports(Subscriber):
    """Fills reports from what detectron2's evaluators gather and compute anyway."""

    order, purpose = Order.REPORTS, "add the evaluation report"

    def __init__(self) -> None:
        self._reports: list[Report] | None = None  # None unless it is for this subscriber to report.

    @on(EvaluationStarted)
    def _started(self, event: EvaluationStarted) -> None:
        listed = list(evaluators.members(event.evaluator))
        if job.records() and not any(isinstance(each, TrackingEvaluator) for each in listed):
            self._reports = []
            for report, evaluator in reports_for(listed):
                self._reports.append(report)
                event.during.enter_context(seeing_inputs(evaluator, report.note_files))
                event.during.enter_context(report.following(evaluator))

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        reports, self._reports = self._reports, None
        if reports is None or not (evaluation := job.evaluations.current):
            return
        evaluation.attachments += filter(None, reports)
        if event.results and not any(report or report.has_failed for report in reports):
            kinds = dict.fromkeys(type(each).__name__ for each in evaluators.members(event.start.evaluator))
            warn_once(f"The results of {' and '.join(kinds)} get no evaluation report. {REPORT_ADVICE}")


class AddValidationLoss(Subscriber):
    """Follows each evaluation with the loss on the same images.

    It decides only by what every rank knows, since all of them must join the collective, or none.
    """

    order, purpose = Order.REPORTS, "record the validation loss"

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        start, loop = event.start, job.observer.loops.training
        trainer = loop.trainer if loop else None
        has_hook = storages.has_hook(trainer, ValidationLossHook)
        if event.error or has_hook or start.evaluator is None or models.is_tta(start.model):
            return
        if trainer and job.is_unwinding:  # `EvalHook` evaluates even after an error in the last step.
            return
        cfg = next((each for each in (configs.of(trainer), start.cfg) if each is not None), job.cfg)
        # Someone who evaluates on one rank alone gives it all the images, or tells the evaluator.
        sampler = getattr(getattr(start.loader, "batch_sampler", None), "sampler", None)
        together = isinstance(sampler, InferenceSampler) and all(
            map(evaluators.is_distributed, evaluators.members(start.evaluator))
        )
        validation.await_metrics(trainer)
        means = losses.validation_losses(
            start.model,
            lambda: {
                "": loss_data.with_targets(start.loader, trainer or job.observer.loops.last_trainer(), cfg)
            },
            int(loop.storage.iter) if loop else 0,
            together,
        )
        # Hooks such as `BestCheckpointer` read the storage before the evaluation has its name.
        is_one_of_several = cfg is not None and start.dataset and len(configs.test_sets(cfg)) > 1
        early = validation_series(means[""], start.dataset if is_one_of_several else None) if means else {}
        if not (loop and loop.has_started) or early.keys() & storages.put_now(loop.storage).keys():
            early = {}
        elif early:
            loop.storage.put_scalars(**early, smoothing_hint=False)
        if evaluation := job.evaluations.current:
            evaluation.losses, evaluation.provisional = means.get("", {}), list(early)
