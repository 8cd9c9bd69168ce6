"""The events that come from `Job` itself, and from other ranks."""

from dataclasses import dataclass

from ..journal.folder import RunFolder
from ..observe.events import Event
from .evaluation import Evaluation
from .names import Values
from .outcome import Outcome
from .tracked_run import TrackedRun


@dataclass(frozen=True)
class RunUsed(Event):
    """A training or an evaluation goes into this run."""

    folder: RunFolder


@dataclass(frozen=True)
class ResultsRecorded(Event):
    """An evaluation has its run, iteration and name. `values` are its series, as the run calls them."""

    run: TrackedRun
    iteration: int
    values: Values
    evaluation: Evaluation
    weights: str  # The mark of those that were evaluated.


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
class QuestionHeard(Event):
    """Another rank asks something, for `Questions.answer`. This comes on a thread that must not wait."""

    question: str
