"""Which saved checkpoints are offered to the trackers, and with which metrics."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..journal.checkpoints import is_final
from ..journal.folder import Save
from ..journal.records import Checkpoint
from ..journal.rules import Values, checkpoint_metrics, is_headline, iterations_of_weights
from .description import Description

_MOST_ITERATIONS = 50


@dataclass(frozen=True)
class _Scores:
    values: Values
    weights: str  # The digest of those that were evaluated. Empty if that is not known.
    is_plain: bool  # Whether the names say nothing about the model.


class Checkpoints:
    """A checkpoint is often saved before its evaluation, so it waits here for the results."""

    def __init__(self) -> None:
        self._waiting: dict[Path, tuple[Save, Description]] = {}
        self._scores: dict[int, list[_Scores]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def saved(self, file: Path, save: Save, description: Description) -> None:
        self._waiting[file] = save, description

    def forget_scores(self) -> None:
        self._scores.clear()

    def evaluated(self, iteration: int, values: Values, weights: str = "", is_plain: bool = False) -> None:
        values = checkpoint_metrics(values)
        values.pop("eta_seconds", None)
        if values:
            self._scores.setdefault(iteration, []).append(_Scores(values, weights, is_plain))
        for old in sorted(self._scores)[:-_MOST_ITERATIONS]:
            del self._scores[old]

    def take(self, folder: Path, now: float, keep_final: bool) -> Iterator[Checkpoint]:
        """Yield those that have their results, or that can expect none once training is at `now`.

        With `keep_final`, the final one waits for a result on each test set, since scripts evaluate it
        after training.
        """
        for file, (save, description) in list(self._waiting.items()):
            config, scores = description.config, self._scores_of(file, save)
            metrics = _metrics(save, scores)
            tested = {name.rpartition("/")[0].rpartition("/")[0] for name in filter(is_headline, metrics)}
            count = max(len(tested), sum(each.is_plain for each in scores))
            expected = len(config.datasets("test")) if config else 1
            if is_final(file) and (keep_final or now < math.inf):
                is_ready = (
                    count >= expected if keep_final else save.iteration < now and count >= max(1, expected)
                )
            else:
                is_ready = count > 0 or save.iteration < now
            if is_ready:
                del self._waiting[file]
                yield checkpoint_record(folder, file, save, description, metrics)

    def _scores_of(self, file: Path, save: Save) -> list[_Scores]:
        iterations = iterations_of_weights(save.iteration, is_final(file))
        return [scores for iteration in iterations for scores in self._scores.get(iteration, [])]


def checkpoint_record(
    folder: Path, file: Path, save: Save, description: Description, metrics: Values
) -> Checkpoint:
    """Return the record that offers a file to the trackers of the run in this folder."""
    return Checkpoint(
        iteration=save.iteration,
        name=file.stem,
        path=os.path.relpath(file.resolve(), folder),
        fingerprint=save.fingerprint,
        config=description.config.text if description.config else "",
        classes=description.classes,
        metrics=checkpoint_metrics(metrics),
    )


def _metrics(save: Save, scores: list[_Scores]) -> Values:
    """Return the results of a checkpoint's iteration, but for another model's that would pass for its own."""
    is_evaluated, own = any(each.weights == save.weights for each in scores), ("", save.weights, *save.others)
    left_out = {
        n
        for each in scores
        if is_evaluated and each.is_plain and each.weights not in own
        for n in each.values
    }
    return {name: value for each in scores for name, value in each.values.items() if name not in left_out}
