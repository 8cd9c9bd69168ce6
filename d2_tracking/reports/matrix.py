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
    name: str, iteration: int, labels: Sequence[str], counts: Any, threshold: float | None = None
) -> Confusion:
    """Let the rarest classes share a row and a column. The last label stands for no class, and stays."""
    shown = commonest(counts.sum(axis=1)[:-1], WIDEST_MATRIX)
    names = [labels[place] for place in shown]
    if others := len(labels) - 1 - len(shown):
        names.append(f"{others} other classes" if others > 1 else "1 other class")
    places = np.full(len(labels), len(shown))
    places[shown], places[-1] = range(len(shown)), len(names)
    merged = np.zeros((len(names) + 1,) * 2, np.int64)
    rows, columns = np.nonzero(counts)
    np.add.at(merged, (places[rows], places[columns]), counts[rows, columns])
    return Confusion(
        iteration=iteration,
        name=name,
        labels=[*names, labels[-1]],
        counts=merged.tolist(),
        threshold=threshold,
    )
