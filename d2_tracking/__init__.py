"""Send detectron2 training to ClearML, TensorBoard, W&B and MLflow, from any number of GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capture.writers import ClearMLWriter, MLflowWriter, TensorBoardWriter, WandbWriter
    from .journal.run import Run

# Loaded on first use, so that `Run`, `sync` and the uploaders never import torch.
_HOMES = {
    "ClearMLWriter": "capture.writers",
    "MLflowWriter": "capture.writers",
    "Run": "journal.run",
    "TensorBoardWriter": "capture.writers",
    "WandbWriter": "capture.writers",
}

__all__ = ["ClearMLWriter", "MLflowWriter", "Run", "TensorBoardWriter", "WandbWriter"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("detectron2", "fvcore", "omegaconf", "torch"):
            raise
        raise ModuleNotFoundError(
            f"d2_tracking.{name} needs detectron2, which is not on PyPI ({error}). Get it with "
            "`conda install -c conda-forge detectron2`, or build it from source: "
            "https://detectron2.readthedocs.io/tutorials/install.html",
            name=error.name,
        ) from None


def __dir__() -> list[str]:
    return list(__all__)
