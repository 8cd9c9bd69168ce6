"""The events that come from `Job` and `launch`, and the `Evaluation` that one of them carries."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..analysis.redacted_config import flatten
from ..journal.rules import Values
from ..ranks.outcome import Outcome
from ..upstream.configs import Config
from ..upstream.events import Event
from ..upstream.models import Model
from .naming import Name, validation_series
from .tracked_run import TrackedRun


class Attachment(Protocol):
    def record(self, run: TrackedRun, iteration: int, name: Name) -> None:
        """Is called once the evaluation has its run, iteration and name. The name lacks the data set."""


@dataclass(eq=False)
class Evaluation:
    """Collects an evaluation's results, and what features add to them, until it is recorded."""

    model: Model | None
    dataset: str | None
    cfg: Config | None = None
    directory: str | None = None  # Set if the user has said where it goes,
    iteration: int | None = None  # or at which iteration.
    records_results: bool = True  # Otherwise they serve only to find its name.
    visible_configs: list[Config] = field(default_factory=list)  # See `EvaluationStarted`.
    results: Values = field(default_factory=dict)  # By the evaluator's own names, such as "bbox/AP".
    losses: Values = field(default_factory=dict)  # The validation loss, by the model's own names.
    provisional: list[str] = field(default_factory=list)  # Series that hold `losses` until they are named.
    attachments: list[Attachment] = field(default_factory=list)

    def take_results(self, results: Mapping[str, Any] | None) -> None:
        for name, value in flatten(results or {}, separator="/"):
            with suppress(TypeError, ValueError, RuntimeError):  # Evaluators also return arrays and text.
                self.results[name] = float(value)

    @property
    def tasks(self) -> list[str]:
        """The first parts of the results' names, such as "bbox". There is always one."""
        tasks = [name.partition("/")[0] for name in self.results if "/" in name]
        return list(dict.fromkeys(tasks or list(self.results)[:1] or ["model"]))

    def result_series(self, name: Name) -> Values:
        return {name.series(result): value for result, value in self.results.items()}

    def loss_series(self, name: Name, with_dataset: bool) -> Values:
        label = name.without(self.dataset)
        model = label.series(self.tasks[0]) if label != Name() else None
        return validation_series(self.losses, self.dataset if with_dataset else None, model)


@dataclass(frozen=True)
class RunUsed(Event):
    """A training from this iteration, or an evaluation at it, goes into this open run."""

    run: TrackedRun
    iteration: int


class RunOpened(Event):
    """A segment has been begun."""


class RunClosed(Event):
    """A run has ended, and the wait for its delivery is over."""


class LoopRecorded(Event):
    """All of a loop that has ended is in its runs."""


@dataclass(frozen=True)
class ResultsRecorded(Event):
    """An evaluation has its run, iteration and name. `values` are its series, as the run calls them."""

    run: TrackedRun
    iteration: int
    values: Values
    evaluation: Evaluation
    weights: str  # The digest of those that were evaluated.


@dataclass(frozen=True)
class RunClosing(Event):
    """A run is about to end. Its subscribers and its delivery have `seconds` between them."""

    run: TrackedRun
    seconds: float


@dataclass(frozen=True)
class AbortHeard(Event):
    """Comes just before `AbortRequested`, for those who want to know of it and will not stop the job."""


@dataclass(frozen=True)
class AbortRequested(Event):
    """A user has aborted the run in a tracker. This comes on a thread of ours."""

    outcome: Outcome


@dataclass(frozen=True)
class RanksSpawning(Event):
    """Our `launch` is about to spawn ranks. Each enters what the functions in `contexts` return."""

    contexts: list[Callable[[], AbstractContextManager[Any]]]
