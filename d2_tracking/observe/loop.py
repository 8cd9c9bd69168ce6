"""What is known of one `with EventStorage(...)` block."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import PeriodicCheckpointer
from torch.nn import Module

from ..compat import frames, storages
from ..compat.models import held_by
from .errors import error_in_flight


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
            return held_by([self.trainer, *storages.hooks(self.trainer)], depth=2)
        return held_by(frames.values_in(self.frame) if self.frame else [], depth=1)

    def periodic_checkpointers(self) -> list[PeriodicCheckpointer]:
        """Return those of this rank. As a rule only the main process's trainer has one."""
        found = storages.hooks(self.trainer) if self.trainer else [self.periodic]
        return [each for each in found if isinstance(each, PeriodicCheckpointer)]

    @property
    def max_iteration(self) -> int | None:
        limit = getattr(self.trainer or self.periodic, "max_iter", None)
        return None if limit is None else int(limit)
