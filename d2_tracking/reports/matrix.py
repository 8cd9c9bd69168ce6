"""A confusion matrix of a size that trackers can show."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..journal.records import Confusion

WIDEST_MATRIX = 100


def commonest(sizes: Any, count: int) -> list[int]:
    """Return the largest classes, in the data set's order and alike at every evaluation."""
    return sorted(np.argsort(-np.asarray(sizes), kind="stable")[:count].tolist())


def confusion(
    name: str, iteration: int, classes: Sequence[str], counts: Any, threshold: float | None = None
) -> Confusion:
    """Let the rarest classes share a row and a column. A further one in `counts` is the background's."""
    shown = commonest(counts.sum(axis=1)[: len(classes)], WIDEST_MATRIX)
    labels = [classes[place] for place in shown]
    places = np.full(len(counts), len(shown))
    places[shown] = range(len(shown))
    if others := len(classes) - len(shown):
        labels.append(f"{others} other classes" if others > 1 else "1 other class")
    if len(counts) > len(classes):
        places[-1] = len(labels)
        labels.append("background")
    merged = np.zeros((len(labels), len(labels)), np.int64)
    rows, columns = np.nonzero(counts)
    np.add.at(merged, (places[rows], places[columns]), counts[rows, columns])
    return Confusion(
        iteration=iteration, name=name, labels=labels, counts=merged.tolist(), threshold=threshold
    )
