"""The events, in the order in which a job gives them.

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

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventStorage, EventWriter, JSONWriter
from fvcore.common.checkpoint import Checkpointer
from torch.nn import Module
from torch.utils.data import DataLoader

from ..compat.configs import Config
from ..compat.models import Model
from .loop import Loop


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
