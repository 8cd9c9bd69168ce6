"""What the evaluations of one step have given, and with which weights."""

from collections.abc import Callable

from detectron2.utils.events import EventStorage

from ..compat import storages
from ..compat.models import Model
from ..journal.rules import is_loss
from ..recording.evaluation import Evaluation
from ..recording.names import Name, Values
from ..recording.weights import Weights
from .best_model import WeightsCopy

_OF_WRITERS = ("eta_seconds",)


class StepResults:
    """Holds one step's evaluations until they are judged, with their weights if the best model is kept."""

    def __init__(self, copy_of: Callable[[Model | None], WeightsCopy | None]) -> None:
        self._copy_of = copy_of
        self.recorded: Values = {}  # By the names that they have in the run, if there is one.
        self._evaluations: dict[Evaluation, WeightsCopy | None] = {}

    def add(self, evaluation: Evaluation, with_weights: bool) -> None:
        """Take an evaluation that is just ending. A moving average is swapped out again right after it."""
        self._evaluations[evaluation] = None
        if with_weights:
            mark = Weights(evaluation.model).mark
            known = (each for each in self._evaluations.values() if each and mark and each.mark == mark)
            self._evaluations[evaluation] = next(known, None) or self._copy_of(evaluation.model)

    def values(self, storage: EventStorage, follows_evaluation: bool) -> Values:
        """Return the series of this step's evaluations, without those that every step puts."""
        stored = {
            name: value
            for name, value in storages.put_now(storage).items()
            if name not in _OF_WRITERS and (follows_evaluation or is_occasional(storage, name))
        }
        return (self.recorded or self._unrecorded()) | stored

    def weights_for(self, series: str, value: float, trained: Model | None) -> WeightsCopy | None:
        """Return the weights that have earned a score, which the script may have renamed or derived."""
        last_part = series.rpartition("/")[2]
        for evaluation, copy in self._evaluations.items():
            given = (*evaluation.results.items(), *evaluation.losses.items())
            if any(each == value and last_part.endswith(name.rpartition("/")[2]) for name, each in given):
                return copy or self._copy_of(trained)
        first = None if is_loss(series) else next(iter(self._evaluations.values()), None)
        return first or self._copy_of(trained)

    def _unrecorded(self) -> Values:
        """Name results as `DefaultTrainer.test` would, for want of a run. The first of each name stands."""
        has_several = len({evaluation.dataset for evaluation in self._evaluations}) > 1
        values: Values = {}
        for evaluation in self._evaluations:
            name = Name(f"{evaluation.dataset}/" if has_several else "")
            values |= {key: v for key, v in evaluation.result_series(name).items() if key not in values}
        return values


def is_occasional(storage: EventStorage, series: str) -> bool:
    """Return whether a series has been put at the storage's iteration, and not at the one before."""
    if storage.latest().get(series, (0, None))[1] != storage.iter:
        return False
    earlier = (at for _, at in reversed(storage.history(series).values()) if at != storage.iter)
    return bool(next(earlier, None) != storage.iter - 1)
