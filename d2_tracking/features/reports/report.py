"""The base class of evaluation reports, and the helpers that several tasks' reports share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from detectron2.evaluation import DatasetEvaluator

from ...core.naming import Name
from ...core.segment_writer import SegmentWriter
from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.records import Confusion
from ...upstream.evaluators import result_at, scoring_faster
from ...util import warn_once

T = TypeVar("T")

PICTURES = 4  # The number of pictures of each kind, such as "predictions" and "worst images".
PICTURE_BYTES = 1 << 20  # The memory charged for a queued picture, which holds only its annotations.
WIDEST_MATRIX = 100  # The most classes that get a row and a column of their own in a confusion matrix.

_DOING = "report an evaluation"
_ROUNDING = 0.05  # An evaluator may round its results, in percent, to one decimal.


@dataclass(frozen=True)
class Pass(Generic[T]):
    """One scoring of a task. An evaluation has several if it also scores a subset of the images."""

    score: Any  # The AP, mIoU or PQ that the evaluator has taken from it, or None if that is not known.
    size: int  # How many images or pixels were scored.
    content: T  # What the report is made from.

    def distance(self, score: float) -> float:
        """Return how far its score is from another. NaN equals only NaN."""
        if self.score is None or math.isnan(self.score) != math.isnan(score):
            return math.inf
        return 0 if math.isnan(score) else float(abs(self.score - score))


class Report(ABC, Generic[T]):
    """Tables, charts and pictures of the results that one kind of evaluator gives on one data set.

    A report is an `Attachment` of its evaluation, and is used in this order:

        report.note_files(inputs)  # For each batch.
        results = report.follow(evaluator, evaluator.evaluate)  # For each evaluator.
        report.choose_passes(results)
        if report:
            report.record(run, iteration, name)

    All ranks wait for the training thread. So that thread only copies what the evaluator has computed and
    records the per-class table, and leaves the rest to `finish_later`. No error of a report's own is raised.
    """

    follows: ClassVar[tuple[type[DatasetEvaluator], ...]]  # The evaluators it supports, subclasses included.
    metric: ClassVar[str]  # The result by which a pass is recognised, such as "AP".

    def __init__(self, dataset: str) -> None:
        self.dataset = dataset
        self.has_failed = False
        self.contents: dict[str, T] = {}  # By task, that of the chosen pass. `record` takes them out.
        self._passes: dict[str, list[Pass[T]]] = {}  # By task.

    def __bool__(self) -> bool:
        """Return whether there is anything to record."""
        return bool(self.contents)

    @abstractmethod
    def _collecting(self, evaluator: DatasetEvaluator) -> AbstractContextManager[None]:
        """Return a context that calls `_add_pass` for what the evaluator's `evaluate()` scores inside it."""

    @abstractmethod
    def _record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        """Do the work of `record`, which logs any error."""

    def note_files(self, inputs: Any) -> None:
        """Remember the image files in one of this rank's batches, if the report needs them."""

    def follow(self, evaluator: DatasetEvaluator, evaluate: Callable[[], Any]) -> Any:
        """Call an evaluator's `evaluate`, copy what each of its passes computes, and return its results."""
        with ExitStack() as collecting:
            with self.logging_errors():
                collecting.enter_context(self._collecting(evaluator))
                collecting.enter_context(scoring_faster(evaluator))
            return evaluate()

    def choose_passes(self, results: Any) -> None:
        """Keep for each task the pass that gave its score in an evaluation's results. Warn if none did."""
        with self.logging_errors():
            for task, passes in self._passes.items():
                chosen = _pass_that_gave(result_at(results, task, self.metric), passes)
                if chosen:
                    self.contents[task] = chosen.content
                    continue
                self.has_failed = True
                warn_once(
                    f"{self.dataset} gets no report on {task}: the evaluation's results have no "
                    f"{task}/{self.metric} that one of its evaluators' passes gave. Return one pass's "
                    f"results under {task!r} as they are, and any others under names of their own."
                )
        self._passes = {}

    def _add_pass(self, task: str, score: Any, size: int, content: T) -> None:
        self._passes.setdefault(task, []).append(Pass(score, size, content))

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
        with log_errors(_DOING):
            try:
                yield
            except Exception:
                self.has_failed = True
                raise


def _pass_that_gave(score: float | None, passes: Sequence[Pass[T]]) -> Pass[T] | None:
    """Return the pass with this score, or None. Results that name no score fit a task's only pass."""
    if score is None:
        return passes[0] if len(passes) == 1 else None
    # Early in training every pass scores 0. But the number is still the very object that its pass made,
    # since even `deepcopy` keeps a float's identity. Failing that, the fullest of equal passes is taken.
    closest = min(passes, key=lambda each: (each.score is not score, each.distance(score), -each.size))
    return closest if closest.distance(score) <= _ROUNDING else None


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
