"""When `track` records a training that has no writer to keep step with."""

from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage

from ..capture import taps
from ..compat.patches import Original, Patches

_PERIOD = 20


class TrainerPacer(HookBase):
    def __init__(self, tidy: Callable[[Any], None], write: Callable[[Any], None] | None) -> None:
        self._tidy, self._write = tidy, write

    def before_step(self) -> None:
        self._tidy(self.trainer.storage)

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if self._write and (done % _PERIOD == 0 or done == self.trainer.max_iter):
            self._write(self.trainer.storage)


class LoopPacer:
    """A plain loop's step is over when its storage moves on."""

    def __init__(self, write: Callable[[Any], None]) -> None:
        self.needless = False  # Set once there is a trainer or a `JSONWriter`.
        self._write = write

    def install(self, patches: Patches) -> None:
        patches.wrap(EventStorage, "iter", self._set_iteration)
        patches.wrap(EventStorage, "step", self._step)
        patches.wrap(EventStorage, "__exit__", self._leave)

    def _set_iteration(self, original: Original, storage: Any, iteration: int) -> None:
        if iteration != storage.iter:
            self._step_ends(storage)
        original(storage, iteration)

    def _step(self, original: Original, storage: Any) -> None:
        self._step_ends(storage)
        original(storage)

    def _step_ends(self, storage: Any) -> None:
        if not self.needless and (storage.iter + 1) % _PERIOD == 0:
            self._write(storage)

    def _leave(self, original: Original, storage: Any, kind: Any, error: Any, trace: Any) -> Any:
        try:
            # A storage that never moved was opened only so that a model could be called.
            if not self.needless and error is None and storage.iter != taps.sighting(storage).start:
                self._write(storage)
        finally:
            result = original(storage, kind, error, trace)
        return result
