"""The trackers. Only an uploader imports the modules that this table names."""

import os
from dataclasses import dataclass
from importlib import import_module

from .base import Backend
from .sdks import Sdk


@dataclass(frozen=True)
class Tracker:
    label: str
    sdk: Sdk
    backend: str
    stores_checkpoints: bool = True


TRACKERS = {
    "clearml": Tracker("ClearML", Sdk("clearml", "1.18"), "ClearMLBackend"),
    "tensorboard": Tracker(
        "TensorBoard",
        Sdk("tensorboard", "2.9", ("tb-nightly",)),
        "TensorBoardBackend",
        stores_checkpoints=False,
    ),
    "wandb": Tracker("W&B", Sdk("wandb", "0.32"), "WandbBackend"),
    "mlflow": Tracker("MLflow", Sdk("mlflow", "3", ("mlflow-skinny",)), "MLflowBackend"),
}
WANDB_OFFLINE_MODES = ("offline", "dryrun")


def check_name(name: str) -> None:
    if name not in TRACKERS:
        raise ValueError(f"Unknown tracker {name!r}. Choose from: {', '.join(TRACKERS)}.")


def check_installed(name: str) -> None:
    """Raise `ImportError` if the tracker's SDK is missing or too old. It is not imported."""
    TRACKERS[name].sdk.check(TRACKERS[name].label)


def is_told_to_stay_offline(name: str) -> bool:
    """For a tracker that then writes files of its own."""
    return name == "wandb" and os.environ.get("WANDB_MODE", "").lower() in WANDB_OFFLINE_MODES


def load(name: str) -> type[Backend]:
    backend: type[Backend] = getattr(import_module(f".{name}", __name__), TRACKERS[name].backend)
    return backend
