"""The trackers. Only an uploader imports the modules that this table names."""

import os
import re
from dataclasses import dataclass
from importlib import import_module

from ..journal.redaction import redact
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
        Sdk("tensorboard", "2.2.2", ("tb-nightly",)),
        "TensorBoardBackend",
        stores_checkpoints=False,
    ),
    "wandb": Tracker("W&B", Sdk("wandb", "0.31"), "WandbBackend"),
    "mlflow": Tracker("MLflow", Sdk("mlflow", "2.17.2", ("mlflow-skinny",)), "MLflowBackend"),
}
WANDB_OFFLINE_MODES = ("offline", "dryrun")
SWEEP_VALUES = "WANDB_SWEEP_PARAM_PATH"  # `wandb agent` names the file of a trial's values in this variable.
# The variables that a journal keeps for a later `sync`, which may run without them. None is a credential.
_KEPT_VARIABLES = {
    "wandb": re.compile(
        r"WANDB_(ENTITY|PROJECT|NAME|TAGS|NOTES|RUN_GROUP|JOB_TYPE|SWEEP_ID|HOST|CONSOLE|IGNORE_GLOBS"
        r"|SAVE_CODE|DISABLE_(CODE|GIT)|X?_DISABLE_(META|STATS|MACHINE_INFO))"
    ),
    "mlflow": re.compile(r"MLFLOW_(EXPERIMENT_(ID|NAME)|WORKSPACE|ENABLE_SYSTEM_METRICS_LOGGING)"),
}


def check_name(name: str) -> None:
    if name not in TRACKERS:
        raise ValueError(f"Unknown tracker {name!r}. Choose from: {', '.join(TRACKERS)}.")


def check_installed(name: str) -> None:
    """Raise `ImportError` if the tracker's SDK is missing or too old. It is not imported."""
    TRACKERS[name].sdk.check(TRACKERS[name].label)


def kept_variables(name: str) -> dict[str, str]:
    """Return those of this process's settings for a tracker that belong to the run."""
    kept = filter(_KEPT_VARIABLES[name].fullmatch, os.environ)
    return {key: redact(os.environ[key]) for key in kept if os.environ[key]}


def is_told_to_stay_offline(name: str) -> bool:
    """For a tracker that then writes files of its own."""
    return name == "wandb" and os.environ.get("WANDB_MODE", "").lower() in WANDB_OFFLINE_MODES


def load(name: str) -> type[Backend]:
    backend: type[Backend] = getattr(import_module(f".{name}", __name__), TRACKERS[name].backend)
    return backend
