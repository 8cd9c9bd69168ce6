"""Early stopping and the best model for whatever trains inside `track`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..observe.events import TrainingEnded, TrainingStarted
from ..recording.job import job
from ..recording.notices import ResultsRecorded
from ..recording.subscribers import Order, Subscriber, on
from ..recording.tracked_run import TrackedRun
from ..recording.weights import Weights
from .history import Score
from .judge import Judge
from .rule import Rule
from .subscriber import EarlyStopping


@contextmanager
def stopping_early(rule: Rule) -> Iterator[None]:
    """Follow the rule in every training that starts inside the block."""
    if not rule.has_effect:
        yield
        return
    with job.subscribers.including(_FollowEveryLoop(rule)):
        try:
            yield
        finally:
            EarlyStopping.cancel()


class _FollowEveryLoop(Subscriber):
    """Also judges what is evaluated after a training, as plain loops do with their final model."""

    order, purpose = Order.STOPPING, "follow the scores"

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._judges: dict[TrackedRun, Judge] = {}  # Of the last training, if it has completed.

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        if job.observer.loops.training is event.loop:
            EarlyStopping(event.loop, self._rule)

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        active, runs = job.subscribers.find(EarlyStopping), job.trainings.runs_of(event.loop)
        if runs and active and active.loop is event.loop and active.scoring:
            self._judges = {} if event.error else dict.fromkeys(runs, active.scoring.judge)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        judge, model = self._judges.get(event.run), event.evaluation.model
        if not judge or event.run.is_training or Weights(model).mark != event.weights:
            return
        if (value := judge.value_in(event.values, may_wait=True)) is not None:
            score = Score(event.iteration, value)
            judge.keep_if_best(score, event.iteration, lambda: judge.copy_of(model), [event.run])
            judge.save()
