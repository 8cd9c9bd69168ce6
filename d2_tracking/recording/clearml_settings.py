"""What a job has told ClearML's SDK, which an uploader or a later `sync` could not find out by itself."""

import base64
import binascii
import os

from ..backends.clearml import agent, privacy
from ..compat import clearml_sdk
from ..journal.redaction import redactor, without_credentials
from ..plumbing.files import state_directory
from ..plumbing.messages import warn_once

_VARIABLES = (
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
_CHOICES = {"add": "Task.add_requirements", "requirements": "The requirements file"}


def variable(name: str) -> str | None:
    """Return CLEARML_`name`, which the SDK also accepts under its former prefix."""
    return os.environ.get(f"CLEARML_{name}", os.environ.get(f"TRAINS_{name}"))


def is_set(name: str) -> bool:
    return (variable(name) or "").lower() not in ("", "0", "false", "no", "off")


def journal_under_agent(directory: str) -> str | None:
    """Return a lasting place for the journal, if this job's agent is going to delete the output directory."""
    task = os.environ.get("CLEARML_TASK_ID")
    if task and not is_set("SIMULATE_REMOTE_TASK") and agent.is_wiped(directory, os.getcwd()):
        return os.path.realpath(state_directory() / "agent" / task)
    return None


def recorded() -> dict[str, str]:
    """Return them for `TrackerSettings.extra`. One that holds a secret is empty, with a warning."""
    found = {f"CLEARML_{name}": value for name in _VARIABLES if (value := variable(name)) is not None}
    if url := found.get("CLEARML_VCS_REPO_URL"):
        found["CLEARML_VCS_REPO_URL"] = without_credentials(url)
    if diff := found.get("CLEARML_VCS_DIFF"):
        found["CLEARML_VCS_DIFF"] = _decoded(diff)
    found |= clearml_sdk.choices() | privacy.choices()
    for name, value in found.items():
        # A diff is code, in which `token = read()` is no secret.
        if redactor.finds_secret_in(value) or (name != "CLEARML_VCS_DIFF" and redactor.text(value) != value):
            warn_once(f"{_CHOICES.get(name.partition(':')[0], name)} is not recorded: it holds a secret.")
            found[name] = ""
    return {name: value for name, value in found.items() if redactor.text(name) == name}


def _decoded(diff: str) -> str:
    try:
        return base64.b64decode(diff).decode()
    except (binascii.Error, ValueError):
        warn_once("No diff is recorded in ClearML: CLEARML_VCS_DIFF must be UTF-8 text in base64.")
        return ""
