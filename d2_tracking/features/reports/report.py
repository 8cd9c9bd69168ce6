"""What the reports on all tasks have in common."""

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

PICTURES = 4  # Of each kind, such as the fixed images and the worst.
PICTURE_BYTES = 1 << 20  # Until it is drawn, a picture holds only its annotations.
_DOING = "report an evaluation"

WIDEST_MATRIX = 100


class Report(ABC):
    """The report on what one evaluator has found in one data set. It is an `Attachment` of its evaluation.

    All ranks wait for the training thread, so that only copies what the evaluator has computed and records
    the per-class table. The rest is left to `finish_later`. No public method raises.
    """

    follows: ClassVar[tuple[type[DatasetEvaluator], ...]]  # With their subclasses.

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self.has_failed = False

    @abstractmethod
    def __bool__(self) -> bool:
        """Return whether there is anything to record."""

    @abstractmethod
    def following(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        """Return a block in which the evaluator's `evaluate()` is to be called."""

    @abstractmethod
    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None: ...

    def note_files(self, inputs: Any) -> None:  # noqa: B027
        """Is given each of this rank's batches."""

    def record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        with self.logging_errors():
            self._record(run, iteration, name)

    def finish_later(self, run: TrackedRun, work: Callable[[SegmentWriter], None]) -> None:
        """Have `work` called on another thread, with the segment that is open now."""
        segment = run.segment
        segment.reports.submit(_DOING, lambda: work(segment))

    @contextmanager
    def logging_errors(self) -> Iterator[None]:
        """Return a block whose fault is one warning, however many tasks and evaluations share it."""
        had_failed, self.has_failed = self.has_failed, True
        with log_errors(_DOING):
            yield
            self.has_failed = had_failed


def dataset_records(dataset: str) -> Any:
    """Load a data set's records without advancing the random generators. An unregistered one has none."""
    if dataset not in DatasetCatalog:
        return []
    with random_state_preserved():
        return DatasetCatalog.get(dataset)


def spread(items: Sequence[T], count: int = PICTURES) -> list[T]:
    """Choose at most this many at even distances, and so the same ones at every evaluation."""
    count = min(count, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def commonest_classes(sizes: Any, count: int) -> list[int]:
    """Return the largest classes, in the data set's order and alike at every evaluation."""
    return sorted(np.argsort(-np.asarray(sizes), kind="stable")[:count].tolist())


def confusion_matrix(
    name: str, iteration: int, classes: Sequence[str], counts: Any, threshold: float | None = None
) -> Confusion:
    """Let the rarest classes share a row and a column. A further one in `counts` is the background's."""
    shown = commonest_classes(counts.sum(axis=1)[: len(classes)], WIDEST_MATRIX)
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
