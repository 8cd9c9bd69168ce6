"""The trackers, and whether their SDKs are ones that we can work with.

Only an uploader imports the packages that `TRACKERS` names.
"""

import os
import re
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import NamedTuple

from ..journal import records
from ..journal.redaction import redact
from .base import Backend

_SIGNATURE = re.compile(r"unexpected keyword argument|required (positional|keyword-only) argument")
_SETTING = re.compile(r"type=extra_forbidden|object has no field")  # pydantic's words, for W&B's settings.


class Sdk(NamedTuple):
    """One SDK. `pyproject.toml` has the same lower bounds."""

    module: str
    oldest: str
    other_distributions: tuple[str, ...] = ()  # Those that bring the module under another name.

    def check(self, label: str) -> None:
        """Raise `ImportError` if it is missing or too old. It is not imported."""
        if self._folder() is None:
            raise ModuleNotFoundError(
                f"{label}'s SDK is not installed. Run `pip install {self.module}`.", name=self.module
            )
        name, version = self._installed()
        if _release(version) and _release(version) < _release(self.oldest):
            raise ImportError(
                f"{label}'s SDK is too old: {name} {version} is installed, and d2_tracking needs "
                f"{self.oldest} or later. Run `pip install '{name}>={self.oldest}'`.",
                name=self.module,
            )

    def explain(self, error: BaseException) -> str | None:
        """Describe an error that comes from a name which the SDK lacks. Return None for any other."""
        if isinstance(error, ImportError):
            owner = error.name or ""
        elif isinstance(error, AttributeError):
            holder = error.obj if isinstance(error.obj, type) else type(error.obj)
            owner = error.obj.__name__ if isinstance(error.obj, ModuleType) else holder.__module__
        else:
            owner = self.module if is_wrong_call(error) else ""
        if owner.partition(".")[0] != self.module:
            return None
        name, version = self._installed()
        lack = re.sub(r" \(/.*\)$", "", " ".join(str(error).split()))  # Python adds the module's file.
        return (
            f"{name} {version} lacks a name that d2_tracking uses ({lack}). Upgrade d2_tracking, or install "
            f"an earlier {name}, from {self.oldest} on; `d2-tracking sync` then delivers the run"
        )

    def _folder(self) -> Path | None:
        spec = find_spec(self.module)
        # A folder of logs called `wandb` in the working directory is found too, but has no origin.
        return Path(spec.origin).parents[1] if spec and spec.origin else None

    def _installed(self) -> tuple[str, str]:
        """Return the distribution and version of the copy that would be imported."""
        names = self.module, *self.other_distributions
        beside = (d for name in names for d in metadata.distributions(name=name, path=[str(self._folder())]))
        anywhere = (d for name in names for d in metadata.distributions(name=name))  # An editable install.
        found = next(beside, None) or next(anywhere, None)
        return (found.name, found.version) if found else (self.module, "of unknown version")


def is_wrong_call(error: BaseException) -> bool:
    """Return whether a backend has used a parameter or a setting that the SDK does not have."""
    callers = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    if isinstance(error, TypeError):
        return bool(_SIGNATURE.search(str(error)) and callers and callers[-1].startswith(__package__))
    return isinstance(error, ValueError) and bool(_SETTING.search(str(error)))


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version or "")
    return tuple(int(part or 0) for part in found.groups()) if found else ()


Kinds = tuple[type[records.Record], ...]

# Images and checkpoints often go to different stores, so each has a queue. A user's files may be as large as
# checkpoints, and go to the same stores.
UPLOADS: dict[str, Kinds] = {"files": (records.Image,), "checkpoints": (records.Checkpoint, records.Artifact)}
# MLflow keeps these in its artifact store, which may be broken or slow while its metrics arrive.
_MLFLOW_DOCUMENTS = (
    *(records.Config, records.Origin, records.Log, records.End, records.Text, records.Table),
    *(records.Histogram, records.PrecisionRecall, records.Confusion),
)


@dataclass(frozen=True)
class Tracker:
    """A tracker that runs can be delivered to. `uploads` names each queue of files, with what it takes."""

    label: str
    sdk: Sdk
    backend: str
    uploads: dict[str, Kinds]


TRACKERS = {
    "clearml": Tracker("ClearML", Sdk("clearml", "1.18"), "ClearMLBackend", UPLOADS),
    "tensorboard": Tracker(
        "TensorBoard",
        Sdk("tensorboard", "2.2.2", ("tb-nightly",)),
        "TensorBoardBackend",
        UPLOADS | {"checkpoints": (records.Artifact,)},
    ),
    "wandb": Tracker("W&B", Sdk("wandb", "0.31"), "WandbBackend", UPLOADS),
    "mlflow": Tracker(
        "MLflow",
        Sdk("mlflow", "2.17.2", ("mlflow-skinny",)),
        "MLflowBackend",
        UPLOADS | {"documents": _MLFLOW_DOCUMENTS},
    ),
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
