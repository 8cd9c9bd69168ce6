"""What a thread is doing, read from its stack. That costs training nothing, and needs no hooks."""

import linecache
import os
import sys
from dataclasses import dataclass
from itertools import dropwhile, islice, takewhile
from types import FrameType

from detectron2.engine import HookBase

from ..journal.redaction import redact
from ..upstream import frames, trainers
from ..upstream.observer import Observer

_LIBRARIES = {"torch", "torchvision", "detectron2", "fvcore", "iopath", "numpy", "PIL", "cv2"}
_FRAMEWORK = {"detectron2", "fvcore"}
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEPTH = 30

Call = tuple[str, str, int, str]  # Module, file, line and function.


@dataclass(frozen=True)
class StackPosition:
    """Where a thread is at one moment: its calls, and what they show it to be doing."""

    phase: str | None  # "data", "evaluation" or "checkpoint", if the stack tells.
    waiting: str | None  # The collective that it is in, or "backward".
    in_inference: bool  # So the weights are those of a finished step.
    calls: list[Call]  # The innermost first.
    hooks: list[HookBase]  # The trainer's, so that a call can be named as a hook's method.

    @classmethod
    def of_thread(cls, ident: int, observer: Observer) -> "StackPosition":
        return cls.of_frame(sys._current_frames().get(ident), observer)

    @classmethod
    def of_frame(cls, frame: FrameType | None, observer: Observer) -> "StackPosition":
        calls = []
        while frame:
            code = frame.f_code
            calls.append(
                (str(frame.f_globals.get("__name__")), code.co_filename, frame.f_lineno or 0, code.co_name)
            )
            frame = frame.f_back
        names = [(module, function) for module, _, _, function in calls]
        phases = {frames.phase_of(*name) for name in names} | {"evaluation" if observer.evaluations else None}
        phase = next((phase for phase in ("checkpoint", "evaluation", "data") if phase in phases), None)
        waiting = next(filter(None, (frames.collective(*name) for name in names)), None)
        in_inference = phase == "evaluation" and any(frames.is_inference(*name) for name in names)
        loop = observer.loops.training
        hooks = trainers.hooks(loop.trainer) if loop and loop.trainer else []
        return cls(phase, waiting, in_inference, calls, hooks)

    @classmethod
    def of_recorded(cls, recorded: list[tuple[str, int, str]], hooks: list[HookBase]) -> "StackPosition":
        """Take the frames that torch's flight recorder has kept, which name files and no modules."""
        spaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
        modules = {str(space.get("__file__")): name for name, space in spaces.items()}
        calls = [
            (modules.get(file, "importlib" if file.startswith("<frozen") else ""), file, line, function)
            for file, line, function in recorded
        ]
        return cls(None, None, False, calls, hooks)

    @property
    def is_logging(self) -> bool:
        return any(module.startswith("logging") for module, *_ in takewhile(_is_standard, self.calls))

    @property
    def is_in_own_code(self) -> bool:
        """Whether code of ours is running, itself or through the standard library."""
        return any(map(_is_own, islice(dropwhile(_is_standard, self.calls), 1)))

    def place(self) -> str:
        """Return the innermost line that is not a library's, with the hook or detectron2's function there."""
        if not self.calls:
            return ""
        inner = list(takewhile(_is_library, self.calls))
        _, file, line, _ = self.calls[len(inner) % len(self.calls)]
        functions = (call[3] for call in inner if call[0].partition(".")[0] in _FRAMEWORK)
        inside = self._hook() or ("" if self.waiting else next(filter(str.isidentifier, functions), ""))
        return f"{os.path.basename(file)}:{line}" + (f" ({inside})" if inside else "")

    def stack(self) -> str:
        """Return the calls as a traceback shows them, without those in which we only pass a call on."""
        inner = list(takewhile(lambda call: _is_own(call) or _is_standard(call), self.calls))
        outer = [c for c in self.calls[len(inner) :] if not _is_own(c) and c[0] != "multiprocessing.spawn"]
        calls = [*inner, *outer][:_DEPTH]
        lines = []
        for _, file, line, function in reversed(calls):
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source := linecache.getline(file, line).strip():
                lines.append(f"    {redact(source)[:160]}")
        return "\n".join(lines)

    def _hook(self) -> str:
        names = (frames.hook_method(self.hooks, *call[1:]) for call in reversed(self.calls))
        return next(filter(None, names), "")


def _is_own(call: Call) -> bool:
    return call[1].startswith(_OWN_CODE)


def _is_standard(call: Call) -> bool:
    return call[0].partition(".")[0] in sys.stdlib_module_names


def _is_library(call: Call) -> bool:
    return call[0].partition(".")[0] in _LIBRARIES or _is_standard(call) or _is_own(call)
