"""A task's status and runtime properties, and what it means when someone else has changed the status.

`clearml-agent daemon` kills an aborted job, and wipes the folder that the job ran in.
"""

import time
from pathlib import Path

from ...journal.records import Origin, Status
from .. import display
from .api import Json
from .task import TaskClient

_ENDPOINTS = {"running": "started", "completed": "completed", "failed": "failed", "stopped": "stopped"}
_OURS = "Reported by d2_tracking"  # The status message that tells our own stop from an Abort.
_USUAL_POLL_SECONDS = 2

# With these runtime properties the daemon gives an aborted job their sum, in seconds, to exit by itself.
TIMEOUT_PROPERTY = "_abort_callback_timeout"
PATIENCE = {TIMEOUT_PROPERTY: 300, "_abort_poll_freq": 5}

_ABORT_SEEN = "Task abort callback timeout set"  # The daemon's console line once it has seen an Abort.
_NOTICE_SECONDS = 12  # It looks every 5 s. `clearml-agent execute` never does.


class TaskStatus:
    """Sets a task's status, keeps the task alive, and notices when a user aborts it."""

    def __init__(self, task: TaskClient) -> None:
        self._task, self._settings = task, task.settings
        self._pinged = self._polled = -float("inf")
        self._began, self._has_waited = time.time(), False

    def set(self, status: Status, reason: str) -> None:
        state = self._task.state()
        self._show_properties(state)
        # An agent ends the task itself, and kills the job if the task ends before the process does.
        if not self._settings.is_our_task:
            if status != "running" and self._settings.is_clone and self._is_aborted(state):
                self._keep_aborted(state)
            return
        if status != "running" and _is_marked_failed(state):
            return
        if status == "completed" and state.get("runtime", {}).get("_publish_on_complete"):
            self._task.notify(
                "publish_on_completion does not hold, since a published task takes no more results or "
                "models. Call task.publish() after task.close()"
            )
        reason, message = display.reason_line(reason), _OURS
        if status != "running" and self._is_aborted(state):
            # The message says who aborted it, and keeps it recognisable as aborted.
            status, message = "stopped", state.get("status_message", "")
        if status == "running" and state["status"] == "in_progress" and not self._is_aborted(state):
            return
        wanted = {"status": status, "status_reason": reason, "status_message": message}
        if any(state.get(field, "") != value for field, value in wanted.items()):
            self._change(state, status, reason, message)

    def forget_earlier_end(self) -> None:
        """For a resume that is delivered after it has ended, and so is never reported as running."""
        if not self._settings.is_our_task:
            return
        state = self._task.state()
        if self._is_aborted(state) or _is_marked_failed(state):
            self._change(state, "running")

    def poll(self) -> bool:
        settings, now = self._settings, time.monotonic()
        period = float(settings.get("development.worker.report_period_sec", 0))
        if period > _USUAL_POLL_SECONDS and now - self._polled < period and not settings.has_agent:
            return False
        state, self._polled = self._task.state(), now
        if self._is_aborted(state):
            return settings.has_agent or bool(settings.get("development.support_stopping", True))
        if _is_non_responsive(state) and not self._task.target.adopted:
            self._change(state, "running")
        self._show_properties(state)
        if now - self._pinged > float(settings.get("development.worker.ping_period_sec", 30)):
            self._task.call("tasks.ping")  # Reading a task does not keep it alive.
            self._pinged = now
        return False

    def set_environment(self, environment: dict[str, str]) -> None:
        """Show where the latest attempt ran. Unlike parameters, runtime properties do not reach a clone."""
        memory = self._task.target.memory
        memory["environment"] = dict.fromkeys(memory["environment"] or ()) | environment
        if memory["environment"]:
            self._show_properties(self._task.state())

    def _is_aborted(self, state: Json) -> bool:
        message = state.get("status_message", "")
        if state["status"] == "in_progress":
            return bool(message == "stopping")
        if state["status"] != "stopped" or message == _OURS or _is_non_responsive(state):
            return False
        # Users also stop a task of their own from its script, which is no reason to end training.
        return not self._task.target.adopted or message.startswith("Stopped by")

    def _keep_aborted(self, state: Json) -> None:
        """Keep whoever runs a clone from taking the job's exit code for a failure."""
        if not self._settings.has_agent:
            # A local optimizer or pipeline looks for the SDK's own words.
            self._change(state, "stopped", "USER ABORTED", state.get("status_message", ""))
        elif state["status"] == "in_progress" and not self._has_waited:
            _wait_until_agent_knows_of_abort(self._task, self._began)
            self._has_waited = True

    def _change(self, state: Json, status: Status, reason: str = "", message: str = _OURS) -> None:
        # Without force the server refuses a task that was published since `state` was read.
        force = state["status"] not in ("in_progress", "stopped", status)
        endpoint = f"tasks.{_ENDPOINTS[status]}"
        self._task.call(endpoint, status_reason=reason, status_message=message, force=force)

    def _show_properties(self, state: Json) -> None:
        """Check them each time: the server replaces them only whole, so the SDK's edits can undo ours."""
        memory, held = self._task.target.memory, state.get("runtime", {})
        wanted = held | (memory["environment"] or {})
        if memory["progress"] is not None:
            wanted["progress"] = str(memory["progress"])
        if self._settings.has_agent:
            wanted |= {key: least for key, least in PATIENCE.items() if float(held.get(key) or 0) < least}
        wanted = {key: value for key, value in wanted.items() if value is not None}
        if wanted != held:
            self._task.call("tasks.edit", force=True, runtime=wanted)


def _is_non_responsive(state: Json) -> bool:
    return state["status"] == "stopped" and "non-responsive" in state.get("status_message", "")


def _is_marked_failed(state: Json) -> bool:
    return bool(state["status"] == "failed" and state.get("status_message") != _OURS)


def _wait_until_agent_knows_of_abort(task: TaskClient, since: float) -> None:
    """Hold back the end of the job. If that exits before the daemon's next look, the task ends as failed."""
    deadline = time.monotonic() + _NOTICE_SECONDS
    while time.monotonic() < deadline:
        lines = task.call("events.get_task_log", batch_size=100)["events"]
        if any(_ABORT_SEEN in line.get("msg", "") and line["timestamp"] >= since * 1000 for line in lines):
            break
        task.target.answered()
        time.sleep(0.5)


def is_wiped_by_agent(directory: str, cwd: str) -> bool:
    """Return whether an agent that runs a job in `cwd` deletes this directory before its next task."""
    # It checks a repository out below the first of these names, and saves a lone script in the second.
    is_beside_script = Path(cwd).name == "code" and Path(directory).is_relative_to(cwd)
    return "task_repository" in Path(directory).parts or is_beside_script


def warn_of_wiped_output(task: TaskClient, origin: Origin, output_dir: str) -> None:
    if is_wiped_by_agent(output_dir, origin.cwd):
        task.notify(
            f"the agent deletes {output_dir} before its next task. The run is kept elsewhere. To keep the "
            "checkpoints that are not uploaded, give the output directory as an absolute path"
        )
