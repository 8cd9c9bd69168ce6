"""The list of supported trackers, and the checks that their SDKs are installed and compatible.

Nothing here imports an SDK until `load` is called, which only an uploader does.
"""

import os
import re
import sys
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

_WRONG_ARGUMENTS = re.compile(r"unexpected keyword argument|required (positional|keyword-only) argument")
# pydantic's messages for a setting that W&B does not have.
_UNKNOWN_SETTING = re.compile(r"type=extra_forbidden|object has no field")


class Sdk(NamedTuple):
    """A tracker's Python package, and the oldest version that works. `pyproject.toml` has the same bounds."""

    module: str
    oldest: str
    other_distributions: tuple[str, ...] = ()  # They install the same module, as `mlflow-skinny` does.

    def check(self, label: str) -> None:
        """Raise `ImportError` if the SDK is missing or too old. `label` names the tracker in the message."""
        if self._folder() is None:
            raise ModuleNotFoundError(
                f"{label}'s SDK is not installed. Run `pip install {self.module}`.", name=self.module
            )
        name, version = self._installed()
        release = _release(version)
        if release and release < _release(self.oldest):
            raise ImportError(
                f"{label}'s SDK is too old: {name} {version} is installed, and d2_tracking needs "
                f"{self.oldest} or later. Run `pip install '{name}>={self.oldest}'`.",
                name=self.module,
            )

    def explain(self, error: BaseException) -> str | None:
        """Return the cause and the cure if an error shows that the SDK lacks a name we use, or else None."""
        if not self._is_to_blame(error):
            return None
        name, version = self._installed()
        cause = " ".join(str(error).split())
        cause = re.sub(r" \(/.*\)$", "", cause)  # Python appends the module's file.
        return (
            f"{name} {version} lacks a name that d2_tracking uses ({cause}). Upgrade d2_tracking, or install "
            f"an earlier {name}, from {self.oldest} on; `d2-tracking sync` then delivers the run"
        )

    def _is_to_blame(self, error: BaseException) -> bool:
        """Return whether an error is about a module, attribute, parameter or setting that this SDK lacks."""
        if isinstance(error, ImportError):
            module = error.name or ""
        elif not isinstance(error, AttributeError):
            return is_wrong_call(error)
        elif isinstance(error.obj, ModuleType):
            module = error.obj.__name__
        elif isinstance(error.obj, type):
            module = error.obj.__module__
        else:
            module = type(error.obj).__module__
        return module.partition(".")[0] == self.module

    def _folder(self) -> Path | None:
        """Return the directory from which the SDK would be imported, or None if it is not installed."""
        spec = find_spec(self.module)
        # A folder of logs called `wandb` in the working directory is found too, but has no origin.
        if spec and spec.origin:
            return Path(spec.origin).parents[1]
        return None

    def _installed(self) -> tuple[str, str]:
        """Return the distribution and version of the copy that would be imported."""
        # The metadata is beside the module, except in an editable install.
        for path in ([str(self._folder())], sys.path):
            for name in (self.module, *self.other_distributions):
                for distribution in metadata.distributions(name=name, path=path):
                    return distribution.name, distribution.version
        return self.module, "of unknown version"


def is_wrong_call(error: BaseException) -> bool:
    """Return whether a backend has used a parameter or a setting that the SDK does not have."""
    if not isinstance(error, TypeError):
        return isinstance(error, ValueError) and bool(_UNKNOWN_SETTING.search(str(error)))
    # A call with wrong arguments raises in the caller's frame, so the innermost frame must be a backend's.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return bool(modules and modules[-1].startswith(__package__) and _WRONG_ARGUMENTS.search(str(error)))


def _release(version: str) -> tuple[int, ...]:
    """Return a version's major, minor and patch numbers, or () if it does not begin with a number."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version or "")
    if not match:
        return ()
    return tuple(int(part or 0) for part in match.groups())


Kinds = tuple[type[records.Record], ...]

# Images and checkpoints often go to different stores, so each has a queue. A user's files may be as large as
# checkpoints, and go to the same stores.
UPLOADS: dict[str, Kinds] = {"files": (records.Image,), "checkpoints": (records.Checkpoint, records.Artifact)}
# MLflow keeps these in its artifact store, which may be broken or slow while its metrics arrive.
_MLFLOW_DOCUMENTS = (
    records.Config,
    records.Origin,
    records.Log,
    records.End,
    records.Text,
    records.Table,
    records.Histogram,
    records.PrecisionRecall,
    records.Confusion,
)


@dataclass(frozen=True)
class Tracker:
    """A tracker that runs can be delivered to."""

    label: str  # The name in messages.
    sdk: Sdk
    backend: str  # The name of the `Backend` class, in the package that has the tracker's name.
    uploads: dict[str, Kinds]  # Each upload queue, with the kinds of record that it takes.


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
    """Raise `ValueError` unless there is a tracker of this name."""
    if name not in TRACKERS:
        raise ValueError(f"Unknown tracker {name!r}. Choose from: {', '.join(TRACKERS)}.")


def check_installed(name: str) -> None:
    """Raise `ImportError` if the tracker's SDK is missing or too old. This does not import the SDK."""
    tracker = TRACKERS[name]
    tracker.sdk.check(tracker.label)


def kept_variables(name: str) -> dict[str, str]:
    """Return the environment variables of "wandb" or "mlflow" that the journal keeps for a later `sync`."""
    kept = filter(_KEPT_VARIABLES[name].fullmatch, os.environ)
    return {key: redact(os.environ[key]) for key in kept if os.environ[key]}


def is_switched_off(name: str) -> bool:
    """Return whether the user has disabled a tracker through its SDK. Only W&B has such a mode."""
    if name != "wandb":
        return False
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run:
        return bool(run.disabled)
    return os.environ.get("WANDB_MODE", "").lower() == "disabled"


def is_told_to_stay_offline(name: str) -> bool:
    """Return whether the environment puts a tracker in an offline mode that writes files of its own."""
    return name == "wandb" and os.environ.get("WANDB_MODE", "").lower() in WANDB_OFFLINE_MODES


def load(name: str) -> type[Backend]:
    """Import a tracker's package, and return its backend class."""
    package = import_module(f".{name}", __name__)
    backend: type[Backend] = getattr(package, TRACKERS[name].backend)
    return backend
