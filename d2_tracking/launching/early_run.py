"""A run that is open before there is a trainer, and stays open after it, with or without a writer."""

import dis
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from detectron2.utils.events import EventStorage

from ..capture import registry, taps
from ..capture.weights import mark_of
from ..compat.patches import Patches
from ..journal.records import TrackerSettings
from . import session


class EarlyRun:
    """The follower takes it for a writer, which keeps the follower for the writers that come later."""

    def __init__(self, cfg: Any, tracker: str, naming: TrackerSettings, resume: bool) -> None:
        directory = registry.examine(cfg)[0]
        block = session.current()
        self._follower = block.use(block.hold(directory)) if block else registry.obtain(directory, {})
        self._follower.held = True
        self._follower.writers.add(self)
        self.recorder = self._follower.recorder
        self.recorder.description.cfg = cfg
        self.recorder.add_tracker(tracker, naming)
        # By the convention of `default_argument_parser`. An evaluation leaves a training's status alone.
        self.recorder.begin_early(resume, "evaluation" if "--eval-only" in sys.argv else "training")
        taps.listen(self)
        self._patches = Patches()
        self._patches.wrap(EventStorage, "iter", self._step)
        self._exit, sys.exit = sys.exit, self._note_exit
        self._exited: SystemExit | None = None
        self._script = _outermost_frame()

    def note_exit_code(self) -> None:
        """At exit. Python shows its exit handlers no `SystemExit`."""
        if self._exited and _has_ended_by_exception(self._script):  # Or the script caught it.
            self.recorder.note_error(self._exited)

    def end(self) -> None:
        if sys.exit == self._note_exit:
            sys.exit = self._exit
        self._patches.undo()
        taps.stop_listening(self)
        self._follower.writers.discard(self)
        if session.current():
            self.recorder.finish(sys.exc_info()[1])
        else:
            self._follower.held = False
            self._follower.finish(sys.exc_info()[1])

    def storage_clearing(self, storage: Any) -> bool:
        return False

    def storage_exiting(self, storage: Any, error: BaseException | None) -> None:
        pass

    def checkpoint_saved(self, checkpointer: Any, file: Path, iteration: int | None) -> None:
        """So that a resume finds this run, though no writer saw the checkpoint."""
        recorder = self.recorder
        if recorder.is_early and recorder.folder and recorder.place.holds(file):
            recorder.folder.note_saved(file.name, iteration or 0, mark_of(checkpointer.model))

    def _step(self, original: Callable[..., None], storage: Any, iteration: int) -> None:
        original(storage, iteration)
        self._follower.interrupt_if_aborted()

    def _note_exit(self, code: Any = None, /) -> NoReturn:
        try:
            self._exit(code)
        except SystemExit as error:
            self._exited = error
            raise


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def _has_ended_by_exception(script: FrameType | None) -> bool:
    """By its last instruction: before Python 3.12, an uncaught `SystemExit` gets no traceback to tell by."""
    if script is None or script is _outermost_frame():
        return False
    return not dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN")
