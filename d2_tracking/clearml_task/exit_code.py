"""Learning the code with which a script exits. Python shows its exit handlers no `SystemExit`."""

import dis
import sys
import threading
from types import FrameType
from typing import Any, NoReturn


class ExitWatch:
    """Stands in for `sys.exit` until it is closed."""

    def __init__(self) -> None:
        self._exit, sys.exit = sys.exit, self._note_exit
        self._raised: SystemExit | None = None
        self._script = _outermost_frame()

    def fatal_exit(self) -> SystemExit | None:
        """Return the last `SystemExit`, unless the script caught it or still runs."""
        return self._raised if _has_ended_by_exception(self._script) else None

    def close(self) -> None:
        if sys.exit == self._note_exit:
            sys.exit = self._exit

    def _note_exit(self, code: Any = None, /) -> NoReturn:
        try:
            self._exit(code)
        except SystemExit as error:
            self._raised = error
            raise


def _outermost_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def _has_ended_by_exception(script: FrameType | None) -> bool:
    """Go by its last instruction, since before Python 3.12 an uncaught `SystemExit` leaves no traceback."""
    if script is None or script is _outermost_frame():
        return False
    return not dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN")
