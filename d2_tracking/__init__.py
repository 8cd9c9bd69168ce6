"""Send detectron2 training to ClearML, TensorBoard, W&B and MLflow, from any number of GPUs."""

import importlib as _importlib
import typing as _typing

from .integrations import clearml_local_jobs as _local_jobs

if _typing.TYPE_CHECKING:
    from .analysis.comparison import compare
    from .analysis.run import Run
    from .features.validation_loss import ValidationLossHook
    from .integrations.clearml_init import init_clearml
    from .launching.launch import launch
    from .tracking.evaluator import TrackingEvaluator
    from .tracking.hooks import DiagnosisHook, EarlyStoppingHook, PreemptionHook, WatchdogHook
    from .tracking.puts import put_figure, put_file, put_table, put_text
    from .tracking.track import track
    from .writers import ClearMLWriter, MLflowWriter, TensorBoardWriter, WandbWriter

__version__ = "0.2.0"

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
    "ClearMLWriter": "writers",
    "DiagnosisHook": "tracking.hooks",
    "EarlyStoppingHook": "tracking.hooks",
    "MLflowWriter": "writers",
    "PreemptionHook": "tracking.hooks",
    "Run": "analysis.run",
    "TensorBoardWriter": "writers",
    "TrackingEvaluator": "tracking.evaluator",
    "ValidationLossHook": "features.validation_loss",
    "WandbWriter": "writers",
    "WatchdogHook": "tracking.hooks",
    "compare": "analysis.comparison",
    "init_clearml": "integrations.clearml_init",
    "launch": "launching.launch",
    "put_figure": "tracking.puts",
    "put_file": "tracking.puts",
    "put_table": "tracking.puts",
    "put_text": "tracking.puts",
    "track": "tracking.track",
}

_local_jobs.install()


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .upstream.imports import needing_detectron2

    with needing_detectron2(f"d2_tracking.{name}"):
        if name not in ("Run", "compare"):
            # `d2-tracking run` imports most of us at this moment, so none of us may be half imported.
            _importlib.import_module("detectron2")
        return getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
