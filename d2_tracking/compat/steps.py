"""The private side of a training step, in torch and in detectron2."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.optim import optimizer

# While torch's compiler traces a function, our wrappers in it must do nothing, or they would break its graph.
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None),
    "is_dynamo_compiling",
    getattr(torch._utils, "is_compiling", lambda: False),
)
_is_exporting: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def is_tracing() -> bool:
    """Return whether `torch.jit.trace` or `torch.export` records this call, and would record ours with it."""
    return bool(torch.jit.is_tracing() or _is_exporting())


def after_own_gradients(call: Callable[[], None]) -> None:
    """In a backward pass, have `call` made once this rank has computed, before DDP waits for others."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def before_optimizer_steps(call: Callable[[], None]) -> AbstractContextManager[object]:
    """Have `call` made before the step of any optimizer. torch 1.13 cannot."""
    register = getattr(optimizer, "register_optimizer_step_pre_hook", None)
    return register(lambda *_: None if is_compiling() else call()) if register else nullcontext()


def gathered_losses(frames: list[FrameType]) -> list[dict[str, float]]:
    """Return each rank's losses, if these are the frames of the trainer's error about their average."""
    is_trainers = frames and frames[-1].f_code.co_name in ("write_metrics", "_write_metrics")
    gathered = frames[-1].f_locals.get("all_metrics_dict", ()) if is_trainers else ()
    return [{str(name): float(value) for name, value in losses.items()} for losses in gathered]


def failed_to_fetch(frames: list[FrameType]) -> bool:
    """Return whether an error has come out of whatever a stock trainer takes its batches from."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("detectron2.engine.train_loop", "run_step")
        and "start" in frame.f_locals
        and "data" not in frame.f_locals
        for frame in frames
    )


def evaluated_inputs(frames: list[FrameType]) -> Any:
    """Return the batch that `inference_on_dataset` was at, or None."""
    inferring = (frame for frame in frames if frame.f_code.co_name == "inference_on_dataset")
    return next((frame.f_locals["inputs"] for frame in inferring if "inputs" in frame.f_locals), None)


def is_of_proposals(frames: list[FrameType]) -> bool:
    """Return whether an error is the RPN's about predictions that are not finite."""
    return bool(frames) and frames[-1].f_code.co_name in ("find_top_rpn_proposals", "find_top_rrpn_proposals")
