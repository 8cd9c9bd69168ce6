"""The events, in the order in which a job gives them, and the `Loop` that most of them are about.

    LaunchCalled
    ConfigChosen, LoggerSetUp, LoaderBuilt, CheckpointerMade, CheckpointLoaded, JsonWriterMade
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

A trainer and a plain loop give the same ones. Checkpoints and evaluations may also come outside training.
An event with `during` comes before its call, which runs inside the contexts that subscribers enter there.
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
from .configs import Config
from .frames import error_in_flight
from .models import Model, held_by


@dataclass(eq=False)
class Loop:
    """A trainer's training, a plain loop, or a storage that was opened only so that a model can be called.

    The observer keeps the fields current. Subscribers read them, and may add to `during`. One that sets
    `ends_after` at `StepStarted` or `StepEnded` has the block left, as if the loop had run to its end.
    """

    storage: EventStorage
    start: int
    trainer: TrainerBase | None = None
    model: Module | None = None  # The trainer's, or else that of the checkpointer which saves the loop.
    has_started: bool = False  # Whether there has been a `TrainingStarted`.
    has_ended: bool = False
    first_step: int | None = None  # A loop may set an iteration other than `start` before it begins.
    step: int | None = None  # The iteration of the step that has started and not yet ended.
    steps: int = 0  # How many have ended.
    completed: int | None = None  # The iteration that the weights belong to.
    ends_after: int | None = None  # The last iteration, if that is sooner than the script has planned.
    in_hooks: bool = False  # Whether a trainer's hooks run after a step, or have been broken off there.
    periodic: PeriodicCheckpointer | None = None  # The one that a plain loop steps.
    extra_state: dict[str, Any] = field(default_factory=dict)  # What the loop adds to its checkpoints.
    during: ExitStack = field(default_factory=ExitStack)  # Is closed after `TrainingEnded`.
    frame: FrameType | None = None  # That of the `with` statement.
    thread: int = field(default_factory=threading.get_ident)
    # Training may be started from an `except` block, whose error is then not the training's.
    earlier_error: BaseException | None = field(default_factory=error_in_flight)

    @property
    def iteration(self) -> int:
        return int((self.trainer or self.storage).iter)

    def release(self) -> None:
        """Let go of the script's objects once the loop has ended.

        Features refer to their loop in cycles, which would keep a dropped model on its GPU until a full
        garbage collection.
        """
        self.storage = EventStorage(self.iteration)
        self.trainer = self.model = self.periodic = self.frame = self.earlier_error = None
        self.extra_state = {}

    def models(self) -> list[Module]:
        """Return the models that the trainer and its hooks hold, or else the code around the loop."""
        if self.trainer:
            return held_by([self.trainer, *trainers.hooks(self.trainer)], depth=2)
        return held_by(frames.values_in(self.frame) if self.frame else [], depth=1)

    def periodic_checkpointers(self) -> list[PeriodicCheckpointer]:
        """Return those of this rank. As a rule only the main process's trainer has one."""
        found = trainers.hooks(self.trainer) if self.trainer else [self.periodic]
        return [each for each in found if isinstance(each, PeriodicCheckpointer)]

    @property
    def max_iteration(self) -> int | None:
        limit = getattr(self.trainer or self.periodic, "max_iter", None)
        return None if limit is None else int(limit)


class Event:
    """Something that has happened, or is about to."""


@dataclass(frozen=True)
class LaunchCalled(Event):
    """detectron2's `launch` is called. A function that is added to `launchers` is called in its place."""

    launchers: list[Callable[..., Any]]


@dataclass(frozen=True)
class ConfigChosen(Event):
    """`default_setup`, or else `DefaultTrainer`, is about to use a config. It may still be edited."""

    cfg: Config
    by_setup: bool


@dataclass(frozen=True)
class LoggerSetUp(Event):
    """`setup_logger` has given a logger its handlers."""


@dataclass(frozen=True)
class LoaderBuilt(Event):
    """A training loader has been built."""

    loader: DataLoader


@dataclass(frozen=True)
class CheckpointerMade(Event):
    checkpointer: Checkpointer


@dataclass(frozen=True)
class CheckpointLoaded(Event):
    """`initial` says that a training starts from these weights without taking the rest of the state.

    `resumes` says that it takes the rest too, from a file in the checkpointer's own directory.
    """

    model: Module
    file: Path
    iteration: int | None
    initial: bool
    resumes: bool


@dataclass(frozen=True)
class JsonWriterMade(Event):
    """A `JSONWriter` has been made outside `DefaultTrainer`. That is all that announces a plain loop."""

    writer: JSONWriter


@dataclass(frozen=True)
class StorageEntered(Event):
    """A storage's block has begun. Whether it will train is not known yet."""

    loop: Loop


@dataclass(frozen=True)
class TrainingStarted(Event):
    """A trainer is about to call its hooks, or a plain loop moves its storage for the first time."""

    loop: Loop


@dataclass(frozen=True)
class StepStarted(Event):
    """The storage is about to move on, and is still at the iteration before."""

    loop: Loop


@dataclass(frozen=True)
class MediaPut(Event):
    """An image or a histogram is about to be put."""

    buffer: list[Any]


@dataclass(frozen=True)
class HooksStarted(Event):
    """A trainer is about to call `after_step`, or if `final`, `after_train`, which also follows an error."""

    loop: Loop
    final: bool = False
    error: BaseException | None = None


@dataclass(frozen=True)
class CheckpointSaving(Event):
    """This process is about to write a checkpoint. A context that swallows its error must call `again`."""

    checkpointer: Checkpointer
    file: Path
    during: ExitStack
    again: Callable[[], object]


@dataclass(frozen=True)
class CheckpointSaved(Event):
    checkpointer: Checkpointer
    file: Path
    iteration: int | None


@dataclass(frozen=True)
class EvaluationStarted(Event):
    """`inference_on_dataset` is called. `cfg` is the calling function's variable of that name."""

    model: Model
    dataset: str | None
    cfg: Config | None
    visible_configs: list[Config]  # All that the caller has, also as globals, which may be stale.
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
    """The weights are those of `loop.completed`, and a trainer's hooks have run.

    A plain loop's step ends when it steps its `PeriodicCheckpointer`, or else when its storage moves on.
    """

    loop: Loop


@dataclass(frozen=True)
class TrainingEnded(Event):
    """A storage's block is being left, also one that never trained."""

    loop: Loop
    error: BaseException | None
