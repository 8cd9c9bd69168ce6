"""Finding the runs that the user has opened with a tracker's SDK, and the settings given to that SDK.

Such a run is *adopted*: we report to it, but do not set its status. An uploader or a later `sync` could not
find these things out by itself. No SDK is imported here.
"""

import base64
import os
import sys
from collections.abc import Callable
from typing import Any

from ..backends import SWEEP_VALUES, is_switched_off, kept_variables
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
    "VCS_REPO_URL",
    "VCS_BRANCH",
    "VCS_COMMIT_ID",
    "VCS_ROOT",
    "VCS_WORK_DIR",
    "VCS_ENTRY_POINT",
    "VCS_DIFF",
    "DOCKER_IMAGE",
    "DOCKER_BASH_SCRIPT",
    "DEFAULT_OUTPUT_URI",
    "LOG_ENVIRONMENT",
)
# What a warning calls the settings of `clearml_sdk.choices`, by the first part of their keys.
_CLEARML_CHOICES = {"add": "Task.add_requirements", "requirements": "The requirements file"}


class Adoption:
    """Knows which runs exist already in the trackers, and gives each tracker's settings for a segment."""

    def __init__(self) -> None:
        # What the launcher found before it started this rank, and what `init_clearml` made.
        self.handed_over: dict[str, TrackerSettings] = {}
        self.edited_tasks: set[str] = set()  # The ClearML tasks whose edits a config has received.
        self.edited_configs: list[object] = []  # The configs that were set up with those edits.

    def discover(self, tracker: str) -> TrackerSettings:
        """Return what the user has set up for a tracker. It has an `id` if the tracker's run exists.

        What was handed over is preferred, unless this process has opened a different run itself.
        """
        found = _PROBES.get(tracker, TrackerSettings)()
        given = self.handed_over.get(tracker, TrackerSettings())
        if given and found.get("id") in (None, given.get("id")):
            found = given.copy()
        if tracker == "clearml":  # The job's own settings for the SDK take precedence over the launcher's.
            found["extra"] = given.get("extra", {}) | found.get("extra", {}) | _clearml_settings()
        return found

    def settings(self, run: RunFolder, asked: dict[str, TrackerSettings]) -> dict[str, TrackerSettings]:
        """Return the settings of each tracker that a new segment of the run reports to.

        A project, name or tags that were not `asked` for come from the run so far, or else from the other
        trackers. If no tracker is asked for, the run keeps its own, or else gets TensorBoard.
        """
        earlier = run.trackers()
        if not asked:
            asked = dict.fromkeys(earlier or ["tensorboard"], TrackerSettings())
        common = TrackerSettings()
        for naming in reversed(asked.values()):  # The first tracker's naming wins.
            common |= naming
        found = {}
        for tracker, naming in asked.items():
            if is_switched_off(tracker) or self.handed_over.get(tracker) == _SWITCHED_OFF:
                continue
            earlier_naming = naming_of(earlier.get(tracker, TrackerSettings()))
            found[tracker] = common | earlier_naming | naming | self.discover(tracker)
        return found

    def reports_elsewhere(self, run: RunFolder, asked: dict[str, TrackerSettings]) -> bool:
        """Return whether the user has opened a tracker's run other than the one that `run` reports to."""
        return any(
            "id" in settings and Progress.load(run, tracker).id not in (None, settings["id"])
            for tracker, settings in self.settings(run, asked).items()
        )

    def for_ranks(self) -> dict[str, TrackerSettings]:
        """Return what a launcher must hand over to its ranks: the SDKs keep runs and settings in memory."""
        found = {tracker: self.discover(tracker) for tracker in ("mlflow", "wandb")}
        run = _wandb_run()
        if run:
            server = without_credentials(run.settings.base_url)
            found["wandb"]["extra"] |= {"launcher_dir": run.settings.root_dir, "launcher_server": server}
        found = {tracker: settings for tracker, settings in found.items() if settings.get("adopted")}
        clearml_settings = _clearml_settings()
        if clearml_settings:
            found["clearml"] = {"extra": clearml_settings}
        if is_switched_off("wandb"):
            found["wandb"] = _SWITCHED_OFF
        return found | self.handed_over


def warn_of_risks(trackers: dict[str, TrackerSettings]) -> None:
    """Warn once if the run reports to a task that ClearML's own `Task.init` has opened."""
    if trackers.get("clearml", TrackerSettings()).get("adopted"):
        warn_once(
            "Reporting to the ClearML task that Task.init opened. With its defaults, Task.init reseeds the "
            "random generators, forks a reporter, takes over signals, and can deadlock a rank. "
            "d2_tracking.init_clearml(cfg) gives the same Task without that."
        )


def is_offline(tracker: str) -> bool:
    """Return whether to record for this tracker and leave delivery to `sync`."""
    return tracker == "clearml" and _is_clearml_variable_set("OFFLINE_MODE")


def journal_under_agent(directory: str) -> str | None:
    """Return a lasting place for the journal, if a ClearML agent is going to delete the output directory."""
    task = os.environ.get("CLEARML_TASK_ID")
    if not task or _is_clearml_variable_set("SIMULATE_REMOTE_TASK"):
        return None
    if is_wiped_by_agent(directory, os.getcwd()):
        return os.path.realpath(state_directory() / "agent" / task)
    return None


def _probe_clearml() -> TrackerSettings:
    """Return the task that an agent runs, or else the one that `Task.init` has opened."""
    # `Task.init` announces its task to subprocesses this way, as "<pid>:<task id>".
    opened = os.environ.get("CLEARML_PROC_MASTER_ID", "").partition(":")[2]
    extra = {}
    if clearml_sdk.captures_stdout():
        extra["console_captured"] = "1"
    queued = os.environ.get("CLEARML_TASK_ID")
    if queued:
        extra["agent"] = "1"
        # An optimizer or a pipeline that runs its tasks locally stands in for the agent.
        if _is_clearml_variable_set("SIMULATE_REMOTE_TASK"):
            extra["local"] = "1"
        return {"id": queued, "adopted": opened == queued, "extra": extra}
    if not opened or opened.startswith("offline"):
        return {}
    return {"id": opened, "adopted": True, "extra": extra}


def _probe_mlflow() -> TrackerSettings:
    """Return the store that the job would use, and the active run if there is one."""
    settings: TrackerSettings = {"extra": {"cwd": os.getcwd(), **kept_variables("mlflow")}}
    run_id = os.environ.get("MLFLOW_RUN_ID")  # Set by `mlflow run`, which also ends that run.
    mlflow: Any = sys.modules.get("mlflow")
    if hasattr(mlflow, "active_run"):
        settings["extra"]["uri"] = without_credentials(mlflow.get_tracking_uri())
        run = mlflow.active_run()
        if run:
            run_id = run.info.run_id
    if run_id:
        settings |= {"id": run_id, "adopted": True}
    return settings


def _probe_wandb() -> TrackerSettings:
    """Return the user's `wandb.run`, else the run of a sweep's trial, else only W&B's variables."""
    run = _wandb_run()
    if run is not None:
        extra = {"entity": run.entity or "", "project": run.project or ""}
        return {"id": run.id, "adopted": True, "extra": extra}
    # They are kept for a later `sync`, in another environment. They go into `extra`, since other trackers
    # would inherit them from `project`, `name` and `tags`.
    variables = kept_variables("wandb")
    trial = os.environ.get("WANDB_RUN_ID")
    if os.environ.get(SWEEP_VALUES) and trial:  # The sweep has made this run, in its own project.
        return {"id": trial, "extra": variables | {"project": variables.get("WANDB_PROJECT", "")}}
    return {"extra": variables}


_PROBES: dict[str, Callable[[], TrackerSettings]] = {
    "clearml": _probe_clearml,
    "mlflow": _probe_mlflow,
    "wandb": _probe_wandb,
}


def _wandb_run() -> Any | None:
    """Return the user's `wandb.run`, or None if there is none or it is disabled."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled else run


def _clearml_variable(name: str) -> str | None:
    """Return the variable CLEARML_`name`, which the SDK also accepts under its former prefix."""
    return os.environ.get(f"CLEARML_{name}", os.environ.get(f"TRAINS_{name}"))


def _is_clearml_variable_set(name: str) -> bool:
    return (_clearml_variable(name) or "").lower() not in ("", "0", "false", "no", "off")


def _clearml_settings() -> dict[str, str]:
    """Return what the job has told ClearML's SDK. A value that holds a secret is emptied, with a warning."""
    found = {}
    for name in _CLEARML_VARIABLES:
        value = _clearml_variable(name)
        if value and name == "VCS_REPO_URL":
            value = without_credentials(value)
        elif value and name == "VCS_DIFF":
            value = _decoded(value)
        if value is not None:
            found[f"CLEARML_{name}"] = value
    found |= clearml_sdk.choices() | privacy_choices()
    for name, value in found.items():
        is_code = name == "CLEARML_VCS_DIFF"  # In code, `token = read()` is no secret.
        if redactor.finds_secret_in(value) or (not is_code and redactor.text(value) != value):
            label = _CLEARML_CHOICES.get(name.partition(":")[0], name)
            warn_once(f"{label} is not recorded: it holds a secret.")
            found[name] = ""
    return {name: value for name, value in found.items() if redactor.text(name) == name}


def _decoded(diff: str) -> str:
    try:
        return base64.b64decode(diff).decode()
    except ValueError:
        warn_once("No diff is recorded in ClearML: CLEARML_VCS_DIFF must be UTF-8 text in base64.")
        return ""
