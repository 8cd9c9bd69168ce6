"""Deciding when a saved checkpoint is offered to the trackers, and with which metrics."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..capture.facts import Description
from ..journal import clock
from ..journal.checkpoints import is_final
from ..journal.folder import Save
from ..journal.records import Checkpoint
from ..journal.rules import Values, checkpoint_metrics, is_headline, iterations_of_weights

_MOST_ITERATIONS = 50  # Scores are kept for this many of the latest iterations that have any.


@dataclass(frozen=True)
class _Scores:
    """The metrics of one evaluation."""

    values: Values
    weights: str  # The digest of the evaluated weights. Empty if that is not known.
    is_plain: bool  # Whether the names are `EvalHook`'s, which say nothing about the model.


@dataclass(frozen=True)
class _Waiting:
    """A checkpoint that waits for its results."""

    save: Save
    record: Checkpoint  # It will offer the checkpoint, once the results have joined its metrics.
    test_sets: int  # On how many the final checkpoint is expected to be evaluated.


class Checkpoints:
    """Holds a run's saved checkpoints back until they can be recorded with their metrics.

    A checkpoint is often saved before it is evaluated. An instance is true while any checkpoint waits.
    """

    def __init__(self) -> None:
        self._waiting: dict[Path, _Waiting] = {}
        self._scores: dict[int, list[_Scores]] = {}  # By iteration.

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def saved(self, file: Path, save: Save, record: Checkpoint, test_sets: int) -> None:
        """Have a checkpoint wait for its results, in place of an earlier save of its file. See `_Waiting`."""
        self._waiting[file] = _Waiting(save, record, test_sets)

    def forget_scores(self) -> None:
        self._scores.clear()

    def evaluated(self, iteration: int, values: Values, weights: str = "", is_plain: bool = False) -> None:
        """Note results for the checkpoints of an iteration. See `_Scores` for the arguments.

        A loop may put sparse series at every write, so the metrics are picked only once a checkpoint asks.
        """
        values = dict(values)
        values.pop("eta_seconds", None)
        if values:
            self._scores.setdefault(iteration, []).append(_Scores(values, weights, is_plain))
        if len(self._scores) > _MOST_ITERATIONS:
            del self._scores[min(self._scores)]

    def take(self, now: float, keep_final: bool) -> Iterator[Checkpoint]:
        """Remove the checkpoints that have their results or can expect none, and yield their records.

        Args:
            now: the iteration that training has reached, or infinity once it has ended. Until then, the
                final checkpoint waits for a result on each test set.
            keep_final: have it wait for those even longer, since scripts evaluate it after training.
        """
        for file, waiting in list(self._waiting.items()):
            save = waiting.save
            scores = self._scores_of(file, save)
            metrics = _metrics(save, scores)
            evaluated = _count_test_sets(metrics, scores)
            expected = waiting.test_sets
            if is_final(file) and keep_final:
                is_ready = evaluated >= expected
            elif is_final(file) and now < math.inf:
                is_ready = save.iteration < now and evaluated >= max(1, expected)
            else:
                is_ready = evaluated > 0 or save.iteration < now
            if is_ready:
                del self._waiting[file]
                metrics = checkpoint_metrics(waiting.record.metrics | metrics)
                yield replace(waiting.record, time=clock.now(), metrics=metrics)

    def _scores_of(self, file: Path, save: Save) -> list[_Scores]:
        """Return the scores of a checkpoint's weights, with only the values that describe a checkpoint."""
        scores = []
        for iteration in iterations_of_weights(save.iteration, is_final(file)):
            for each in self._scores.get(iteration, []):
                scores.append(replace(each, values=checkpoint_metrics(each.values)))
        return [each for each in scores if each.values]


def checkpoint_record(
    folder: Path, file: Path, save: Save, description: Description, metrics: Values
) -> Checkpoint:
    """Return the record that offers a file to the trackers of the run in this folder."""
    config = description.config.text if description.config else ""
    return Checkpoint(
        iteration=save.iteration,
        name=file.stem,
        path=os.path.relpath(file.resolve(), folder),
        fingerprint=save.fingerprint,
        config=config,
        classes=description.classes,
        metrics=checkpoint_metrics(metrics),
    )


def _count_test_sets(metrics: Values, scores: list[_Scores]) -> int:
    """Return on how many test sets a checkpoint has been evaluated."""
    # A headline is called "DATASET/TASK/AP", or for a run's only test set, "TASK/AP".
    datasets = {name.rpartition("/")[0].rpartition("/")[0] for name in filter(is_headline, metrics)}
    return max(len(datasets), sum(each.is_plain for each in scores))


def _metrics(save: Save, scores: list[_Scores]) -> Values:
    """Return a checkpoint's metrics, which are all the results of its iteration.

    If its own weights were evaluated, another model's results under a plain name are left out, since they
    would pass for its own.
    """
    metrics: Values = {}
    for each in scores:
        metrics |= each.values
    if not any(each.weights == save.weights for each in scores):
        return metrics
    own = ("", save.weights, *save.others)
    of_others = [each for each in scores if each.is_plain and each.weights not in own]
    left_out = {name for each in of_others for name in each.values}
    return {name: value for name, value in metrics.items() if name not in left_out}
