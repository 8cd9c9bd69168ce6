"""The trackers. Only an uploader imports the modules that this table names."""

import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from .base import Backend


@dataclass(frozen=True)
class Tracker:
    label: str
    sdk: str
    backend: str
    stores_checkpoints: bool = True


TRACKERS = {
    "clearml": Tracker("ClearML", "clearml", "ClearMLBackend"),
    "tensorboard": Tracker("TensorBoard", "tensorboard", "TensorBoardBackend", stores_checkpoints=False),
    "wandb": Tracker("W&B", "wandb", "WandbBackend"),
    "mlflow": Tracker("MLflow", "mlflow", "MLflowBackend"),
}
WANDB_OFFLINE_MODES = ("offline", "dryrun")


def check_name(name: str) -> None:
    if name not in TRACKERS:
        raise ValueError(f"Unknown tracker {name!r}. Choose from: {', '.join(TRACKERS)}.")


def check_installed(name: str) -> None:
    """Look for the tracker's SDK without importing it."""
    tracker = TRACKERS[name]
    spec = find_spec(tracker.sdk)
    # A folder of logs called `wandb` or `tensorboard` in the working directory is found too, with no origin.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"{tracker.label}'s SDK is not installed. Run `pip install {tracker.sdk}`.", name=tracker.sdk
        )


def is_told_to_stay_offline(name: str) -> bool:
    """For a tracker that then writes files of its own."""
    return name == "wandb" and os.environ.get("WANDB_MODE", "").lower() in WANDB_OFFLINE_MODES


def load(name: str) -> type[Backend]:
    backend: type[Backend] = getattr(import_module(f".{name}", __name__), TRACKERS[name].backend)
    return backend
