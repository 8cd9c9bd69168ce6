"""Reading stacks: what upstream's functions say about a rank, and exceptions that nobody passes to us."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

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
    return (module, function) in _INFERENCE


def phase_of(module: str, function: str) -> str | None:
    """Return "checkpoint", "evaluation" or "data", if a call of this function belongs to one."""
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
    """Return a name such as "MyHook.after_step" if the line is in a method of one of the hooks."""
    for kind in {kind for hook in hooks for kind in type(hook).__mro__} if function in _HOOK_METHODS else ():
        code = getattr(inspect.unwrap(vars(kind).get(function, int)), "__code__", None)
        if code and code.co_filename == file and any(line == each[2] for each in code.co_lines()):
            return f"{kind.__name__}.{function}"
    return ""


def values_in(frame: FrameType) -> list[object]:
    """Return the values of a running frame's variables, without keeping any alive.

    Before Python 3.13, a function's `f_locals` is a copy that stays with the frame. It is emptied again,
    unless the function holds it too, as it does after calling `locals()`.
    """
    variables, code = frame.f_locals, frame.f_code
    values = list(variables.values())
    if code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict and sys.getrefcount(variables) == 3:
        for name in code.co_varnames:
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
    """In an exit handler, return the exception that ends the process, if one can be seen."""
    return error_in_flight() or (None if is_interactive() else getattr(sys, "last_value", None))


def identity_of(error: BaseException | None) -> object:
    """Return a value by which an error is known again. Keeping the error would keep a step's activations."""
    return id(error), type(error), str(error)  # Built-in exceptions take no weak reference.


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that have led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def frames_of(error: BaseException | None) -> list[FrameType]:
    """Return the frames that an error has left so far, the outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]


def is_interactive() -> bool:
    """Return whether this process is a notebook's kernel or a shell, which outlives its errors and jobs."""
    return hasattr(sys, "ps1")
