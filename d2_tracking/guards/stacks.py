"""What a thread is doing, read from its stack. That costs training nothing, and needs no hooks."""

import linecache
import os
import sys
from dataclasses import dataclass
from types import FrameType

from ..compat import frames

_LIBRARIES = {"torch", "torchvision", "detectron2", "fvcore", "iopath", "d2_tracking", "numpy", "PIL", "cv2"}
_PLUMBING = ("d2_tracking.compat", "d2_tracking.guards", "d2_tracking.launching", "multiprocessing.spawn")
_DEPTH = 30


@dataclass(frozen=True)
class Position:
    phase: str | None  # "data", "evaluation" or "checkpoint", if the stack tells.
    waiting: str | None  # The collective that it is in, or "backward".
    in_inference: bool  # So the weights are those of a finished step.
    calls: list[tuple[str, str, int, str]]  # Module, file, line and function; the innermost first.

    @classmethod
    def of_thread(cls, ident: int) -> "Position":
        return cls.of_frame(sys._current_frames().get(ident))

    @classmethod
    def of_frame(cls, frame: FrameType | None) -> "Position":
        calls = []
        while frame:
            code = frame.f_code
            calls.append(
                (str(frame.f_globals.get("__name__")), code.co_filename, frame.f_lineno or 0, code.co_name)
            )
            frame = frame.f_back
        names = [(module, function) for module, _, _, function in calls]
        phases = {frames.phase(*name) for name in names}
        phase = next((phase for phase in ("checkpoint", "evaluation", "data") if phase in phases), None)
        waiting = next(filter(None, (frames.collective(*name) for name in names)), None)
        return cls(
            phase, waiting, phase == "evaluation" and any(frames.is_inference(*name) for name in names), calls
        )

    def is_within(self, packages: tuple[str, ...]) -> bool:
        """Whether one of them is running, itself or through the standard library."""
        for module, *_ in self.calls:
            if module.startswith(packages):
                return True
            if module.partition(".")[0] not in sys.stdlib_module_names:
                break
        return False

    def user_line(self) -> str:
        """The innermost line that is not a library's."""
        own = (call for call in self.calls if not _is_library(call[0]))
        _, file, line, _ = next(own, self.calls[0] if self.calls else ("", "?", 0, ""))
        return f"{os.path.basename(file)}:{line}"

    def stack(self) -> str:
        calls = [call for call in self.calls if not call[0].startswith(_PLUMBING)][:_DEPTH]
        lines = []
        for _, file, line, function in reversed(calls):
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source := linecache.getline(file, line).strip():
                lines.append(f"    {source[:160]}")
        return "\n".join(lines)


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names
