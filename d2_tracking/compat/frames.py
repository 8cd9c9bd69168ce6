"""What the functions of torch, detectron2 and fvcore on a stack say about a rank."""

import inspect
import sys
from collections.abc import Iterable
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


def phase(module: str, function: str) -> str | None:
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
