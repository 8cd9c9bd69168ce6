"""Finding what the user has set up with a tracker's SDK, without importing any: open runs, and settings.

An uploader or a later `sync` could not find these out by itself.
"""

import base64
import os
import sys
from collections.abc import Callable
from typing import Any

from ..backends import SWEEP_VALUES, kept_variables
from ..backends.clearml.settings import privacy_choices
from ..backends.clearml.status import is_wiped_by_agent
from ..journal.folder import RunFolder
from ..journal.progress import Progress
from ..journal.records import TrackerSettings, naming_of
from ..journal.redaction import redactor, without_credentials
from ..upstream import clearml_sdk
from ..util import state_directory, warn_once

_SWITCHED_OFF = TrackerSettings(extra={"mode": "disabled"})

_CLEARML_VARIABLES = (
    *(
        "VCS_REPO_URL",
        "VCS_BRANCH",
        "VCS_COMMIT_ID",
        "VCS_ROOT",
        "VCS_WORK_DIR",
        "VCS_ENTRY_POINT",
        "VCS_DIFF",
    ),
    *("DOCKER_IMAGE", "DOCKER_BASH_SCRIPT", "DEFAULT_OUTPUT_URI", "LOG_ENVIRONMENT"),
)
_CLEARML_CHOICES = {"add": "Task.add_requirements", "requirements": "The requirements file"}


class Adoption:
    """What this process knows of the trackers' runs that exist already."""

    def __init__(self) -> None:
        # What the launcher found before it started this rank, and what `init_clearml` made.
        self.handed_over: dict[str, TrackerSettings] = {}
        self.edited_tasks: set[str] = set()  # The ClearML tasks whose edits a config has received,
        self.edited_configs: list[object] = []  # and the configs that were set up with them.

    def discover(self, tracker: str) -> TrackerSettings:
        found = _PROBES.get(tracker, TrackerSettings)()
        given = self.handed_over.get(tracker)
        if tracker == "clearml":
            return _with_clearml_settings(found, given or {})
        return given if given and found.get("id") in (None, given.get("id")) else found

    def settings(self, run: RunFolder, asked: dict[str, TrackerSettings]) -> dict[str, TrackerSettings]:
        """Fill in what was not given for a tracker: from the run so far, or else from the other trackers."""
        earlier = run.trackers()
        asked = asked or dict.fromkeys(earlier or ["tensorboard"], TrackerSettings())
        common = TrackerSettings()
        for naming in reversed(asked.values()):
            common |= naming
        return {
            tracker: common
            | naming_of(earlier.get(tracker, TrackerSettings()))
            | naming
            | self.discover(tracker)
            for tracker, naming in asked.items()
            if not is_switched_off(tracker) and self.handed_over.get(tracker) != _SWITCHED_OFF
        }

    def reports_elsewhere(self, run: RunFolder, asked: dict[str, TrackerSettings]) -> bool:
        """Return whether the user has opened another run of some tracker than the one that `run` has."""
        return any(
            "id" in settings and Progress.load(run, name).id not in (None, settings["id"])
            for name, settings in self.settings(run, asked).items()
        )

    def for_ranks(self) -> dict[str, TrackerSettings]:
        """Return what a launcher's ranks cannot see: the SDKs keep active runs and settings in memory."""
        found = {tracker: self.discover(tracker) for tracker in ("mlflow", "wandb")}
        if run := _wandb_run():
            server = without_credentials(run.settings.base_url)
            found["wandb"]["extra"] |= {"launcher_dir": run.settings.root_dir, "launcher_server": server}
        found = {tracker: settings for tracker, settings in found.items() if settings.get("adopted")}
        if choices := _clearml_settings():
            found["clearml"] = {"extra": choices}
        return found | ({"wandb": _SWITCHED_OFF} if is_switched_off("wandb") else {}) | self.handed_over


def warn_of_risks(trackers: dict[str, TrackerSettings]) -> None:
    if trackers.get("clearml", TrackerSettings()).get("adopted"):
        warn_once(
            "Reporting to the ClearML task that Task.init opened. With its defaults, Task.init reseeds the "
            "random generators, forks a reporter, takes over signals, and can deadlock a rank. "
            "d2_tracking.init_clearml(cfg) gives the same Task without that."
        )


def is_switched_off(tracker: str) -> bool:
    if tracker != "wandb":
        return False
    if run := getattr(sys.modules.get("wandb"), "run", None):
        return bool(run.disabled)
    return os.environ.get("WANDB_MODE", "").lower() == "disabled"


def is_offline(tracker: str) -> bool:
    """Return whether to record for this tracker and leave delivery to `sync`."""
    return tracker == "clearml" and _is_clearml_variable_set("OFFLINE_MODE")


def _clearml() -> TrackerSettings:
    # `Task.init` announces its task to subprocesses this way, as "<pid>:<task id>".
    own = os.environ.get("CLEARML_PROC_MASTER_ID", "").partition(":")[2]
    extra = {"console_captured": "1"} if clearml_sdk.captures_stdout() else {}
    if queued := os.environ.get("CLEARML_TASK_ID"):
        # An optimizer or a pipeline that runs its tasks locally stands in for the agent.
        extra |= {"agent": "1"} | ({"local": "1"} if _is_clearml_variable_set("SIMULATE_REMOTE_TASK") else {})
        return {"id": queued, "adopted": own == queued, "extra": extra}
    if not own or own.startswith("offline"):
        return {}
    return {"id": own, "adopted": True, "extra": extra}


def _with_clearml_settings(found: TrackerSettings, given: TrackerSettings) -> TrackerSettings:
    """Add the job's present settings to those that were handed over, with or without a task."""
    chosen = given if "id" in given and found.get("id") in (None, given["id"]) else found
    inherited = {} if "id" in given else given.get("extra", {})
    extra = inherited | chosen.get("extra", {}) | _clearml_settings()
    return chosen | {"extra": extra} if extra else chosen


def _mlflow() -> TrackerSettings:
    settings: TrackerSettings = {"extra": {"cwd": os.getcwd(), **kept_variables("mlflow")}}
    run_id = os.environ.get("MLFLOW_RUN_ID")  # Set by `mlflow run`, which also ends that run.
    mlflow: Any = sys.modules.get("mlflow")
    if hasattr(mlflow, "active_run"):
        settings["extra"]["uri"] = without_credentials(mlflow.get_tracking_uri())
        run_id = run.info.run_id if (run := mlflow.active_run()) else run_id
    return settings | {"id": run_id, "adopted": True} if run_id else settings


def _wandb() -> TrackerSettings:
    if (run := _wandb_run()) is None:
        # For a later `sync`, in another environment. As `name` and so on, other trackers would inherit them.
        naming = kept_variables("wandb")
        if os.environ.get(SWEEP_VALUES) and (trial := os.environ.get("WANDB_RUN_ID")):
            # The sweep has made this run, in its own project.
            return {"id": trial, "extra": naming | {"project": naming.get("WANDB_PROJECT", "")}}
        return {"extra": naming} if naming else {}
    return {
        "id": run.id,
        "adopted": True,
        "extra": {"entity": run.entity or "", "project": run.project or ""},
    }


def _wandb_run() -> Any | None:
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled else run


_PROBES: dict[str, Callable[[], TrackerSettings]] = {"clearml": _clearml, "mlflow": _mlflow, "wandb": _wandb}


def clearml_variable(name: str) -> str | None:
    """Return CLEARML_`name`, which the SDK also accepts under its former prefix."""
    return os.environ.get(f"CLEARML_{name}", os.environ.get(f"TRAINS_{name}"))


def _is_clearml_variable_set(name: str) -> bool:
    return (clearml_variable(name) or "").lower() not in ("", "0", "false", "no", "off")


def journal_under_agent(directory: str) -> str | None:
    """Return a lasting place for the journal, if this job's agent is going to delete the output directory."""
    task = os.environ.get("CLEARML_TASK_ID")
    if (
        task
        and not _is_clearml_variable_set("SIMULATE_REMOTE_TASK")
        and is_wiped_by_agent(directory, os.getcwd())
    ):
        return os.path.realpath(state_directory() / "agent" / task)
    return None


def _clearml_settings() -> dict[str, str]:
    """Return what the job has told ClearML's SDK. A value that holds a secret is empty, with a warning."""
    found = {
        f"CLEARML_{name}": value
        for name in _CLEARML_VARIABLES
        if (value := clearml_variable(name)) is not None
    }
    if url := found.get("CLEARML_VCS_REPO_URL"):
        found["CLEARML_VCS_REPO_URL"] = without_credentials(url)
    if diff := found.get("CLEARML_VCS_DIFF"):
        found["CLEARML_VCS_DIFF"] = _decoded(diff)
    found |= clearml_sdk.choices() | privacy_choices()
    for name, value in found.items():
        # A diff is code, in which `token = read()` is no secret.
        if redactor.finds_secret_in(value) or (name != "CLEARML_VCS_DIFF" and redactor.text(value) != value):
            warn_once(
                f"{_CLEARML_CHOICES.get(name.partition(':')[0], name)} is not recorded: it holds a secret."
            )
            found[name] = ""
    return {name: value for name, value in found.items() if redactor.text(name) == name}


def _decoded(diff: str) -> str:
    try:
        return base64.b64decode(diff).decode()
    except ValueError:
        warn_once("No diff is recorded in ClearML: CLEARML_VCS_DIFF must be UTF-8 text in base64.")
        return ""
