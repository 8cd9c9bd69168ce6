"""Send detectron2 training to ClearML, TensorBoard, W&B and MLflow, from any number of GPUs."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from .capture.writers import ClearMLWriter, MLflowWriter, TensorBoardWriter, WandbWriter
    from .detection.evaluator import TrackingEvaluator
    from .detection.validation_loss import ValidationLossHook
    from .guards.preemption import PreemptionHook
    from .guards.watchdog import WatchdogHook
    from .journal.run import Run
    from .launching.clearml_task import init_clearml
    from .launching.launch import launch
    from .launching.track import track

__all__ = [
    "ClearMLWriter",
    "MLflowWriter",
    "PreemptionHook",
    "Run",
    "TensorBoardWriter",
    "TrackingEvaluator",
    "ValidationLossHook",
    "WandbWriter",
    "WatchdogHook",
    "init_clearml",
    "launch",
    "track",
]

# Loaded on first use, so that `Run`, `sync` and the uploaders never import torch.
_HOMES = {
    "ClearMLWriter": "capture.writers",
    "MLflowWriter": "capture.writers",
    "PreemptionHook": "guards.preemption",
    "Run": "journal.run",
    "TensorBoardWriter": "capture.writers",
    "TrackingEvaluator": "detection.evaluator",
    "ValidationLossHook": "detection.validation_loss",
    "WandbWriter": "capture.writers",
    "WatchdogHook": "guards.watchdog",
    "init_clearml": "launching.clearml_task",
    "launch": "launching.launch",
    "track": "launching.track",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat.installation import needing_detectron2

    with needing_detectron2(f"d2_tracking.{name}"):
        if name != "Run":
            # `d2-tracking run` imports most of us at this moment, so none of us may be half imported.
            _importlib.import_module("detectron2")
        return getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
