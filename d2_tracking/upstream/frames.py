"""Reading stack frames and exceptions.

The names of upstream's functions on a stack show what a rank is doing. detectron2 passes no exception to
hooks or writers, so the one that ends a training has to be read from the interpreter.
"""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

_HOOK_METHODS = ("before_train", "before_step", "after_backward", "after_step", "after_train")
_INFERENCE = {
    ("detectron2.evaluation.evaluator", "inference_on_dataset"),
    ("detectron2.engine.hooks", "_do_eval"),
}
_EVALUATION = _INFERENCE | {
    ("detectron2.engine.defaults", "test"),
    ("fvcore.nn.precise_bn", "update_bn_stats"),
}
_COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "gather",
    "init_process_group",
    "monitored_barrier",
    "new_group",
    "recv",
    "reduce",
    "scatter",
    "send",
)
_DDP_COLLECTIVES = {
    "_distributed_broadcast_coalesced",
    "_sync_module_states",
    "_verify_param_shape_across_processes",
}


def is_inference(module: str, function: str) -> bool:
    """Return whether the function is `inference_on_dataset` or the method by which `EvalHook` evaluates."""
    return (module, function) in _INFERENCE


def phase_of(module: str, function: str) -> str | None:
    """Return what a rank inside this function is busy with: "checkpoint", "evaluation", "data" or None."""
    if (module, function) in (("fvcore.common.checkpoint", "save"), ("torch.serialization", "save")):
        return "checkpoint"
    # `do_test` is what detectron2's tools, and their many copies, call it.
    if (module, function) in _EVALUATION or function == "do_test":
        return "evaluation"
    if module.startswith(("torch.utils.data", "detectron2.data")):
        return "data"
    return None


def collective(module: str, function: str) -> str | None:
    """Return the name of the collective that this function waits in, "backward", or None."""
    if module == "torch.distributed.distributed_c10d" and function.startswith(_COLLECTIVES):
        return function
    if module.startswith(("torch.distributed", "torch.nn.parallel")) and function in _DDP_COLLECTIVES:
        return "DistributedDataParallel"
    return "backward" if (module, function) == ("torch.autograd", "backward") else None


def hook_method(hooks: Iterable[object], file: str, line: int, function: str) -> str:
    """Return a name such as "MyHook.after_step" if the line is in a method of one of the hooks, else ""."""
    if function not in _HOOK_METHODS:
        return ""
    for kind in {kind for hook in hooks for kind in type(hook).__mro__}:
        method = inspect.unwrap(vars(kind).get(function, int))  # `int` stands for none: it has no code.
        code = getattr(method, "__code__", None)
        if code and code.co_filename == file and any(line == number for _, _, number in code.co_lines()):
            return f"{kind.__name__}.{function}"
    return ""


def function_locals(frame: FrameType | None) -> Mapping[str, Any]:
    """Return a function's local variables. Code at a module's top level has none: its names may be stale."""
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    return frame.f_locals


def values_in(frame: FrameType) -> list[object]:
    """Return the values of a running frame's variables, without keeping any alive.

    Before Python 3.13, a function's `f_locals` is a copy that stays with the frame. It is emptied again,
    unless the function holds it too, as it does after calling `locals()`.
    """
    variables = frame.f_locals
    values = list(variables.values())
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_copy and sys.getrefcount(variables) == 3:  # The frame's reference, ours, and this call's.
        for name in frame.f_code.co_varnames:
            variables.pop(name, None)
    return values


class EndOfLoop(SystemExit):
    """Ends a training loop early, where no `break` can reach it.

    It is no error: the `with EventStorage(...)` block around the loop swallows it.
    """


def error_in_flight() -> BaseException | None:
    """Return the exception that the calling thread is handling, in an `except` or `finally` block."""
    error = sys.exc_info()[1]
    return error.__context__ if isinstance(error, EndOfLoop) else error


def fatal_error() -> BaseException | None:
    """Return the exception that ends the process, if an exit handler can see one."""
    uncaught = None if is_interactive() else getattr(sys, "last_value", None)
    return error_in_flight() or uncaught


def identity_of(error: BaseException | None) -> object:
    """Return a value that recognises an error later, without keeping its frames and their tensors alive."""
    return id(error), type(error), str(error)  # Built-in exceptions take no weak reference.


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, then its cause or context, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def frames_of(error: BaseException | None) -> list[FrameType]:
    """Return the frames of an error's traceback, the outermost first."""
    trace = error.__traceback__ if error else None
    return [frame for frame, _ in traceback.walk_tb(trace)]


def is_interactive() -> bool:
    """Return whether this process is a notebook's kernel or a shell, which outlives its errors and jobs."""
    return hasattr(sys, "ps1")
