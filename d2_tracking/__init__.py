"""Send detectron2 training to ClearML, TensorBoard, W&B and MLflow, from any number of GPUs."""

import importlib as _importlib
import typing as _typing

from .clearml_task import local_jobs as _local_jobs

if _typing.TYPE_CHECKING:
    from .analysis.comparing.comparison import compare
    from .clearml_task.init import init_clearml
    from .guards.preemption import PreemptionHook
    from .guards.watchdog import WatchdogHook
    from .journal.run import Run
    from .launching.launch import launch
    from .recording.additions import put_figure, put_file, put_table, put_text
    from .recording.writers import ClearMLWriter, MLflowWriter, TensorBoardWriter, WandbWriter
    from .reports.evaluator import TrackingEvaluator
    from .reports.validation_loss import ValidationLossHook
    from .stopping.hook import EarlyStoppingHook
    from .tracking.diagnosis_hook import DiagnosisHook
    from .tracking.track import track

__all__ = [
    "ClearMLWriter",
    "DiagnosisHook",
    "EarlyStoppingHook",
    "MLflowWriter",
    "PreemptionHook",
    "Run",
    "TensorBoardWriter",
    "TrackingEvaluator",
    "ValidationLossHook",
    "WandbWriter",
    "WatchdogHook",
    "compare",
    "init_clearml",
    "launch",
    "put_figure",
    "put_file",
    "put_table",
    "put_text",
    "track",
]

# Loaded on first use, so that `Run`, `sync` and the uploaders never import torch.
_HOMES = {
    "ClearMLWriter": "recording.writers",
    "DiagnosisHook": "tracking.diagnosis_hook",
    "EarlyStoppingHook": "stopping.hook",
    "MLflowWriter": "recording.writers",
    "PreemptionHook": "guards.preemption",
    "Run": "journal.run",
    "TensorBoardWriter": "recording.writers",
    "TrackingEvaluator": "reports.evaluator",
    "ValidationLossHook": "reports.validation_loss",
    "WandbWriter": "recording.writers",
    "WatchdogHook": "guards.watchdog",
    "compare": "analysis.comparing.comparison",
    "init_clearml": "clearml_task.init",
    "launch": "launching.launch",
    "put_figure": "recording.additions",
    "put_file": "recording.additions",
    "put_table": "recording.additions",
    "put_text": "recording.additions",
    "track": "tracking.track",
}

_local_jobs.install()


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .compat.installation import needing_detectron2

    with needing_detectron2(f"d2_tracking.{name}"):
        if name not in ("Run", "compare"):
            # `d2-tracking run` imports most of us at this moment, so none of us may be half imported.
            _importlib.import_module("detectron2")
        return getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
