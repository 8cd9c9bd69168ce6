"""Reading from a thread's stack what it is doing. That costs training nothing, and needs no hooks."""

import linecache
import os
import sys
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from types import FrameType
from typing import NamedTuple

from detectron2.engine import HookBase

from ..journal.redaction import redact
from ..upstream import frames, trainers
from ..upstream.observer import Observer

_LIBRARIES = {"torch", "torchvision", "detectron2", "fvcore", "iopath", "numpy", "PIL", "cv2"}
_FRAMEWORK = {"detectron2", "fvcore"}
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_CALLS_SHOWN = 30


class Call(NamedTuple):
    """One frame of a stack."""

    module: str
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class StackPosition:
    """A thread's stack at one moment, and what the stack shows the thread to be doing."""

    phase: str | None  # "data", "evaluation" or "checkpoint", if the stack tells.
    waiting: str | None  # The collective that the thread is in, or "backward".
    in_inference: bool  # If so, the weights are those of a finished step.
    calls: list[Call]  # The innermost first.
    hooks: list[HookBase]  # The trainer's hooks, so that a call can be named as a hook's method.

    @classmethod
    def of_thread(cls, ident: int, observer: Observer) -> "StackPosition":
        """Return the position of the thread that has this identifier."""
        return cls.of_frame(sys._current_frames().get(ident), observer)

    @classmethod
    def of_frame(cls, frame: FrameType | None, observer: Observer) -> "StackPosition":
        """Return the position of the stack whose innermost frame is `frame`."""
        calls = []
        while frame:
            module = str(frame.f_globals.get("__name__"))
            code = frame.f_code
            # This runs in our signal handler, which a second signal may interrupt. `is_in_own_code` must hold
            # there, and would not in the generated code of `Call(...)`.
            calls.append(Call._make([module, code.co_filename, frame.f_lineno or 0, code.co_name]))
            frame = frame.f_back
        names = [(call.module, call.function) for call in calls]
        phases = {frames.phase_of(*name) for name in names}
        if observer.evaluations:
            phases.add("evaluation")
        phase = next((phase for phase in ("checkpoint", "evaluation", "data") if phase in phases), None)
        collectives = (frames.collective(*name) for name in names)
        waiting = next(filter(None, collectives), None)
        in_inference = phase == "evaluation" and any(frames.is_inference(*name) for name in names)
        loop = observer.loops.training
        hooks = trainers.hooks(loop.trainer) if loop else []
        return cls(phase, waiting, in_inference, calls, hooks)

    @classmethod
    def of_recorded(cls, recorded: list[tuple[str, int, str]], hooks: list[HookBase]) -> "StackPosition":
        """Return the position of a stack from torch's flight recorder, which names files and no modules."""
        module_of_file = {}
        for name, module in list(sys.modules.items()):
            namespace = getattr(module, "__dict__", {})
            module_of_file[str(namespace.get("__file__"))] = name
        calls = []
        for file, line, function in recorded:
            default = "importlib" if file.startswith("<frozen") else ""
            calls.append(Call(module_of_file.get(file, default), file, line, function))
        return cls(None, None, False, calls, hooks)

    @property
    def is_logging(self) -> bool:
        """Whether the thread is inside `logging`, with only the standard library's calls further in."""
        return any(call.module.startswith("logging") for call in takewhile(_is_standard, self.calls))

    @property
    def is_in_own_code(self) -> bool:
        """Whether the innermost call outside the standard library is in this package."""
        call = next(dropwhile(_is_standard, self.calls), None)
        return call is not None and _is_own(call)

    def place(self) -> str:
        """Return the innermost line of the user's code, as in "train.py:88 (write_metrics)".

        The brackets name the running hook, or else the innermost function of detectron2 or fvcore that the
        line has called. If the stack has none of the user's code, its innermost line is given.
        """
        if not self.calls:
            return ""
        call = next(dropwhile(_is_library, self.calls), self.calls[0])
        place = f"{os.path.basename(call.file)}:{call.line}"
        name = self._hook_method()
        if not name and not self.waiting:
            name = self._framework_function()
        return f"{place} ({name})" if name else place

    def stack(self) -> str:
        """Return the stack as a traceback shows it, without the frames in which we only pass a call on."""
        calls = list(takewhile(lambda call: _is_own(call) or _is_standard(call), self.calls))
        for call in self.calls[len(calls) :]:
            if not _is_own(call) and call.module != "multiprocessing.spawn":
                calls.append(call)
        lines = []
        for _, file, line, function in reversed(calls[:_MOST_CALLS_SHOWN]):
            lines.append(f'  File "{file}", line {line}, in {function}')
            source = linecache.getline(file, line).strip()
            if source:
                lines.append(f"    {redact(source)[:160]}")
        return "\n".join(lines)

    def _hook_method(self) -> str:
        """Return the outermost hook method on the stack, such as "EvalHook.after_step", or ""."""
        for _, file, line, function in reversed(self.calls):
            name = frames.hook_method(self.hooks, file, line, function)
            if name:
                return name
        return ""

    def _framework_function(self) -> str:
        """Return the innermost named function of detectron2 or fvcore below the user's code, or ""."""
        for call in takewhile(_is_library, self.calls):
            if _package(call) in _FRAMEWORK and call.function.isidentifier():
                return call.function
        return ""


def _package(call: Call) -> str:
    return call.module.partition(".")[0]


def _is_own(call: Call) -> bool:
    return call.file.startswith(_OWN_CODE)


def _is_standard(call: Call) -> bool:
    return _package(call) in sys.stdlib_module_names


def _is_library(call: Call) -> bool:
    return _package(call) in _LIBRARIES or _is_standard(call) or _is_own(call)
