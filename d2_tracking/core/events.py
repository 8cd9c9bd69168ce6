"""The events about runs, which come from `Job` and `launch`, and the `Evaluation` that features add to."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..analysis.redacted_config import flatten
from ..journal.records import Dataset
from ..journal.rules import Values
from ..ranks.outcome import Outcome
from ..upstream.configs import Config
from ..upstream.events import EvaluationStarted, Event
from ..upstream.models import Model
from .findings import Mistake
from .naming import Name, validation_series
from .placement import Load
from .tracked_run import TrackedRun


class Attachment(Protocol):
    """Something that is recorded with an evaluation, such as its report."""

    def record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        """Record it, once the evaluation has its run, iteration and name. `name` lacks the data set."""


@dataclass(eq=False)
class Evaluation:
    """One pass of a model over a test set: its results and what features add, until it is recorded."""

    model: Model | None
    dataset: str | None
    cfg: Config | None = None
    directory: str | None = None  # Set only if the user has named the output directory.
    iteration: int | None = None  # Set only if the user has named the iteration.
    records_results: bool = True  # If False, `results` count only if the script puts them in its storage.
    call: EvaluationStarted | None = None  # The call of `inference_on_dataset`, until that returns.
    test_set: Dataset | None = None  # The labels that it is scored against, if they are known.
    # These three are set only outside training.
    load: Load | None = None  # The checkpoint that the model has loaded.
    learnt_classes: list[str] = field(default_factory=list)  # The model's, if some run knows them.
    mistakes: list[Mistake] = field(default_factory=list)
    results: Values = field(default_factory=dict)  # By the evaluator's own names, such as "bbox/AP".
    losses: Values = field(default_factory=dict)  # The validation loss, by the model's own names.
    provisional: list[str] = field(default_factory=list)  # Series that hold `losses` until they are named.
    attachments: list[Attachment] = field(default_factory=list)

    def take_results(self, results: Mapping[str, Any] | None) -> None:
        """Add the numbers among an evaluator's nested results."""
        for name, value in flatten(results or {}, separator="/"):
            with suppress(TypeError, ValueError, RuntimeError):  # Evaluators also return arrays and text.
                self.results[name] = float(value)

    def drop_unwanted_results(self, name: Name, stored: Values) -> None:
        """Unless all results are to be recorded, keep only those that a storage has under this name."""
        if not self.records_results:
            self.results = {key: value for key, value in self.results.items() if name.series(key) in stored}

    @property
    def tasks(self) -> list[str]:
        """The evaluated tasks, such as "bbox". Results without any give their first name, or "model"."""
        tasks = [name.partition("/")[0] for name in self.results if "/" in name]
        return list(dict.fromkeys(tasks or list(self.results)[:1] or ["model"]))

    def result_series(self, name: Name) -> Values:
        """Return the results by the names of their series in a run that calls this evaluation `name`."""
        return {name.series(result): value for result, value in self.results.items()}

    def loss_series(self, name: Name, with_dataset: bool) -> Values:
        """Return the validation losses by the names of their series, as `result_series` does."""
        label = name.without(self.dataset)
        model = label.series(self.tasks[0]) if label != Name() else None
        dataset = self.dataset if with_dataset else None
        return validation_series(self.losses, dataset, model)


@dataclass(frozen=True)
class RunUsed(Event):
    """An open run gets a training that starts at `iteration`, or an evaluation of that iteration."""

    run: TrackedRun
    iteration: int


class RunOpened(Event):
    """A run has been opened, which adds a segment to its journal."""


class RunClosed(Event):
    """A run has ended, and the wait for its delivery is over."""


class LoopRecorded(Event):
    """A loop has ended, and everything in its storage has been recorded."""


@dataclass(frozen=True)
class ResultsRecorded(Event):
    """An evaluation has been recorded. `values` are its results, by the names of their series in the run."""

    run: TrackedRun
    iteration: int
    values: Values
    evaluation: Evaluation
    weights: str  # The digest of the evaluated weights.
    # For each series, the one by which the script knows it, without the number that a new meaning has added.
    # Empty for a further evaluation beside the script's usual one, such as of an EMA or at another size.
    usual_series: dict[str, str]


@dataclass(frozen=True)
class RunClosing(Event):
    """A run is about to end. The handlers of this event and the run's delivery share `seconds`."""

    run: TrackedRun
    seconds: float


@dataclass(frozen=True)
class AbortHeard(Event):
    """Comes just before `AbortRequested`, for subscribers that only take note and do not stop the job."""


@dataclass(frozen=True)
class AbortRequested(Event):
    """A user has aborted the run in a tracker. A handler must stop the job, and runs on a thread of ours."""

    outcome: Outcome


@dataclass(frozen=True)
class RanksSpawning(Event):
    """Our `launch` is about to spawn ranks.

    A handler may append a picklable function to `contexts`. Each rank calls it, and runs `main` inside the
    context manager that it returns.
    """

    contexts: list[Callable[[], AbstractContextManager[Any]]]
