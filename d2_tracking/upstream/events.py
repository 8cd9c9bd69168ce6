"""The events, in the order in which a job gives them, and the `Loop` that most of them are about.

    LaunchCalled
    ConfigChosen, LoggerSetUp, DatasetLoaded, LoaderBuilt, CheckpointerMade, CheckpointLoaded, JsonWriterMade
    StorageEntered
        TrainingStarted
            StepStarted
                MediaPut
                HooksStarted (a trainer's)
                CheckpointSaving, CheckpointSaved
                EvaluationStarted, EvaluationEnded
                StockWriting, MediaClearing
            StepEnded
        HooksStarted (a trainer's, with `final`)
    TrainingEnded

A plain loop has no hooks, and its last step may lack its end. Checkpoints and evaluations may also come
outside training.

An event with a field `during` comes before the call that it is about. A context that a handler enters by
`event.during.enter_context(...)` is left when that call ends. `core/events.py` has the events about runs.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from detectron2.engine import TrainerBase
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventStorage, EventWriter, JSONWriter
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from torch.nn import Module
from torch.utils.data import DataLoader

from . import frames, trainers
from .checkpoints import LoadEffects
from .configs import Config
from .frames import error_in_flight
from .models import Model, held_by, outermost


@dataclass(eq=False)
class Loop:
    """The state of one `with EventStorage(...)` block.

    The block is a trainer's training, a plain loop (one written by hand, without a trainer), or a storage
    that was opened only so that a model can be called.

    The observer keeps the fields current. Subscribers read them, and may enter contexts on `during`.
    `Training.stop` sets `ends_after`, and the block is then left as if the loop had run to its end.
    """

    storage: EventStorage
    start: int
    trainer: TrainerBase | None = None
    model: Module | None = None  # The trainer's, or else that of the checkpointer which saves the loop.
    has_started: bool = False  # Whether there has been a `TrainingStarted`.
    has_ended: bool = False
    first_step: int | None = None  # A loop may set an iteration other than `start` before it begins.
    step: int | None = None  # The iteration of the step that has started and not yet ended.
    steps: int = 0  # How many steps have ended in this block. A resumed training counts from 0 again.
    completed: int | None = None  # The iteration that the weights belong to.
    ends_after: int | None = None  # The last iteration, if that is sooner than the script has planned.
    in_hooks: bool = False  # Whether a trainer is in `after_step` or `after_train`, or has raised there.
    periodic: PeriodicCheckpointer | None = None  # The one that a plain loop steps.
    extra_state: dict[str, Any] = field(default_factory=dict)  # What the loop adds to its checkpoints.
    during: ExitStack = field(default_factory=ExitStack)  # Is closed after `TrainingEnded`.
    frame: FrameType | None = None  # The frame that holds the `with` statement.
    thread: int = field(default_factory=threading.get_ident)
    # Training may be started from an `except` block, whose error is then not the training's.
    earlier_error: BaseException | None = field(default_factory=error_in_flight)

    @property
    def iteration(self) -> int:
        """The iteration that the trainer, or else the storage, is at."""
        return int((self.trainer or self.storage).iter)

    @property
    def true_start(self) -> int:
        """Where training starts. A plain loop may enter its storage at 0, and then jump to a resume."""
        if self.first_step is not None and self.first_step > self.start + 1:
            return self.first_step
        return self.start

    @property
    def is_before_first_step(self) -> bool:
        """Whether this is a trainer's loop in which no step has begun."""
        return self.trainer is not None and self.first_step is None

    @property
    def has_no_step_left(self) -> bool:
        """Whether a trainer has resumed at its `max_iter` or beyond, and so will only evaluate."""
        return self.is_before_first_step and 0 < (self.max_iteration or 0) <= self.start

    def recorded_at(self, iteration: int) -> int:
        """Return the iteration at which a run records what the storage has at this one.

        A trainer counts one further after its loop, even if that had no step.
        """
        if self.has_no_step_left:
            return min(int(iteration), self.start)
        return int(iteration)

    def release(self) -> None:
        """Let go of the script's objects once the loop has ended.

        Features refer to their loop in cycles, which would keep a dropped model on its GPU until a full
        garbage collection.
        """
        self.storage = EventStorage(self.iteration)
        self.trainer = self.model = self.periodic = self.frame = self.earlier_error = None
        self.extra_state = {}

    def models(self) -> list[Module]:
        """Return the models that the trainer and its hooks hold, or those in a plain loop's variables."""
        if self.trainer:
            return held_by([self.trainer, *trainers.hooks(self.trainer)], depth=2)
        return held_by(self.local_values(), depth=1)

    def local_values(self) -> list[object]:
        """Return the values of the variables of the code that has entered the storage."""
        return frames.values_in(self.frame) if self.frame else []

    def global_values(self) -> list[object]:
        """Return the values of the global variables of the code that has entered the storage."""
        return list(self.frame.f_globals.values()) if self.frame else []

    def visible_models(self) -> list[Module]:
        """Return the whole models among `models()` and the global variables, without their parts."""
        return outermost(held_by([*self.models(), *self.global_values()]))

    def periodic_checkpointers(self) -> list[PeriodicCheckpointer]:
        """Return this rank's `PeriodicCheckpointer`s. `DefaultTrainer` has one only on the main process."""
        found = trainers.hooks(self.trainer) if self.trainer else [self.periodic]
        return [each for each in found if isinstance(each, PeriodicCheckpointer)]

    @property
    def max_iteration(self) -> int | None:
        """The `max_iter` of the trainer or of a plain loop's `PeriodicCheckpointer`, if there is one."""
        limit = getattr(self.trainer or self.periodic, "max_iter", None)
        return None if limit is None else int(limit)


class Event:
    """The base class of all events. `core.dispatcher.Subscriber` shows how to handle one."""


@dataclass(frozen=True)
class LaunchCalled(Event):
    """detectron2's `launch` is called. A handler may append a function to `launchers` to run in its place."""

    launchers: list[Callable[..., Any]]


@dataclass(frozen=True)
class ConfigChosen(Event):
    """A config is about to be used, and may still be edited.

    `by_setup` is True if `default_setup` is about to use it, and False if `DefaultTrainer.__init__` is.
    """

    cfg: Config
    by_setup: bool


@dataclass(frozen=True)
class LoggerSetUp(Event):
    """`setup_logger` has given a logger its handlers."""


@dataclass(frozen=True)
class DatasetLoaded(Event):
    """`DatasetCatalog.get` returns. Do not keep `records`: each forked loader worker would copy them."""

    name: str
    records: Any


@dataclass(frozen=True)
class LoaderBuilt(Event):
    """A training loader has been built."""

    loader: DataLoader


@dataclass(frozen=True)
class CheckpointerMade(Event):
    """A `Checkpointer` has been constructed."""

    checkpointer: Checkpointer


@dataclass(frozen=True)
class CheckpointLoaded(Event):
    """A checkpointer has loaded a file into its model.

    Attributes:
        iteration: the one that the file names, if any.
        initial: a training takes only the weights, and not the optimizer's or scheduler's state.
        resumes: a training takes that state too, from a file in the checkpointer's own directory.
        url: the one that the checkpointer was given, or "" if it was given a local path.
    """

    model: Module
    file: Path
    iteration: int | None
    initial: bool
    resumes: bool
    effects: LoadEffects = field(default_factory=LoadEffects)
    url: str = ""


@dataclass(frozen=True)
class JsonWriterMade(Event):
    """A `JSONWriter` has been made outside `DefaultTrainer`: the only sign that a plain loop will follow."""

    writer: JSONWriter


@dataclass(frozen=True)
class StorageEntered(Event):
    """A `with EventStorage(...)` block has begun. Whether it will train is not known yet."""

    loop: Loop


@dataclass(frozen=True)
class TrainingStarted(Event):
    """A trainer is about to call `before_train`, or a plain loop first sets its storage's iteration."""

    loop: Loop


@dataclass(frozen=True)
class StepStarted(Event):
    """The step `loop.step` begins. `storage.iter` is about to be set, and still has its previous value."""

    loop: Loop


@dataclass(frozen=True)
class MediaPut(Event):
    """An image or a histogram is about to be put. `buffer` is the storage's list that it will join."""

    buffer: list[Any]


@dataclass(frozen=True)
class HooksStarted(Event):
    """A trainer is about to call its hooks' `after_step`, or their `after_train` if `final` is set.

    detectron2 also calls `after_train` when training has raised. `error` is then that exception.
    """

    loop: Loop
    final: bool = False
    error: BaseException | None = None


@dataclass(frozen=True)
class CheckpointSaving(Event):
    """This process is about to write a checkpoint.

    A context on `during` that swallows the save's error must call `again`, which repeats the save.
    """

    checkpointer: Checkpointer
    file: Path
    during: ExitStack
    again: Callable[[], object]


@dataclass(frozen=True)
class CheckpointSaved(Event):
    """This process has written a checkpoint. `iteration` is the one saved in it, if any."""

    checkpointer: Checkpointer
    file: Path
    iteration: int | None


@dataclass(frozen=True)
class EvaluationStarted(Event):
    """`inference_on_dataset` is called. `cfg` is the calling function's variable of that name."""

    model: Model
    dataset: str | None
    cfg: Config | None
    visible_configs: list[Config]  # Every config among the caller's locals and globals. Some may be stale.
    loader: DataLoader
    evaluator: DatasetEvaluator | list[DatasetEvaluator] | None
    during: ExitStack


@dataclass(frozen=True)
class EvaluationEnded(Event):
    """`inference_on_dataset` returns or raises. As a rule, only the main process has results."""

    start: EvaluationStarted
    results: Mapping[str, Any]
    error: BaseException | None = None
    follows_error: bool = False  # `EvalHook` evaluates even after an error in the last step.


@dataclass(frozen=True)
class StockWriting(Event):
    """A `JSONWriter` or a `TensorboardXWriter` is about to write."""

    writer: EventWriter
    storage: EventStorage
    during: ExitStack


@dataclass(frozen=True)
class MediaClearing(Event):
    """The storage's images or histograms are about to be cleared."""

    storage: EventStorage


@dataclass(frozen=True)
class StepEnded(Event):
    """The step `loop.completed` is over: the weights are updated, and a trainer's hooks have run.

    A plain loop's step ends when it steps its `PeriodicCheckpointer`, or else when the next step begins.
    So the last step of a plain loop without such a checkpointer gives no `StepEnded`.
    """

    loop: Loop


@dataclass(frozen=True)
class TrainingEnded(Event):
    """A `with EventStorage(...)` block is being left, whether or not it has trained."""

    loop: Loop
    error: BaseException | None
