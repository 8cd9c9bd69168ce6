"""The base class of evaluation reports, and the helpers that several tasks' reports share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.evaluation import DatasetEvaluator

from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.records import Confusion
from ...upstream.side_effects import random_state_preserved

T = TypeVar("T")

PICTURES = 4  # The number of pictures of each kind, such as "predictions" and "worst images".
PICTURE_BYTES = 1 << 20  # The memory charged for a queued picture, which holds only its annotations.
WIDEST_MATRIX = 100  # The most classes that get a row and a column of their own in a confusion matrix.

_DOING = "report an evaluation"


class Report(ABC):
    """Tables, charts and pictures of one evaluator's results on one data set.

    A report is an `Attachment` of its evaluation, and is used in this order:

        report.note_files(inputs)  # For each batch.
        with report.following(evaluator):
            evaluator.evaluate()
        if report:
            report.record(run, iteration, name)

    All ranks wait for the training thread. So that thread only copies what the evaluator has computed and
    records the per-class table, and leaves the rest to `finish_later`. No public method raises.
    """

    follows: ClassVar[tuple[type[DatasetEvaluator], ...]]  # The evaluators it supports, subclasses included.

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self.has_failed = False

    @abstractmethod
    def __bool__(self) -> bool:
        """Return whether there is anything to record."""

    @abstractmethod
    def following(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        """Return a context that collects what the evaluator's `evaluate()` computes inside it."""

    @abstractmethod
    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        """Do the work of `record`, which logs any error."""

    def note_files(self, inputs: Any) -> None:  # noqa: B027
        """Remember the image files in one of this rank's batches, if the report needs them."""

    def record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        """Add the report to a run, under the name that its evaluation has been given."""
        with self.logging_errors():
            self._record(run, iteration, name)

    def finish_later(self, run: TrackedRun, work: Callable[[SegmentWriter], None]) -> None:
        """Queue `work` on the run's reporter thread. It is passed the segment that is open at this call."""
        segment = run.segment
        segment.reports.submit(_DOING, lambda: work(segment))

    @contextmanager
    def logging_errors(self) -> Iterator[None]:
        """Swallow an error in the block, and set `has_failed`.

        Each type of error gives one warning, however many tasks and evaluations raise it.
        """
        had_failed = self.has_failed
        self.has_failed = True  # Stands unless the block runs to its end.
        with log_errors(_DOING):
            yield
            self.has_failed = had_failed


def dataset_records(dataset: str) -> Any:
    """Load a data set's records without advancing the random generators. An unregistered one has none."""
    if dataset not in DatasetCatalog:
        return []
    with random_state_preserved():
        return DatasetCatalog.get(dataset)


def evenly_spaced(items: Sequence[T], count: int = PICTURES) -> list[T]:
    """Return at most `count` items at even distances. Every evaluation thus picks the same ones."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def commonest_classes(sizes: Any, count: int) -> list[int]:
    """Return the indices of the `count` largest classes, ascending. The earlier class wins a tie."""
    largest_first = np.argsort(-sizes, kind="stable")
    return sorted(largest_first[:count].tolist())


def confusion_matrix(
    name: str, iteration: int, classes: Sequence[str], counts: Any, threshold: float | None = None
) -> Confusion:
    """Make a confusion matrix in which the classes beyond `WIDEST_MATRIX` share a row and a column.

    For C classes, `counts` is (C, C), by true and predicted class. It is (C + 1, C + 1) if it ends with a
    row and a column for the background.
    """
    class_sizes = counts.sum(axis=1)[: len(classes)]  # (C,)
    shown = commonest_classes(class_sizes, WIDEST_MATRIX)
    labels = [classes[index] for index in shown]
    merged_index = np.full(len(counts), len(shown))  # Where each row or column of `counts` goes.
    merged_index[shown] = range(len(shown))

    others = len(classes) - len(shown)
    if others == 1:
        labels.append("1 other class")
    elif others:
        labels.append(f"{others} other classes")
    if len(counts) > len(classes):
        merged_index[-1] = len(labels)
        labels.append("background")

    merged = np.zeros((len(labels), len(labels)), np.int64)
    rows, columns = np.nonzero(counts)
    np.add.at(merged, (merged_index[rows], merged_index[columns]), counts[rows, columns])
    return Confusion(
        iteration=iteration, name=name, labels=labels, counts=merged.tolist(), threshold=threshold
    )
