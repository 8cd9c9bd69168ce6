"""Sets a task's status and runtime properties, and notices when a user or the server changes the status.

This module also deals with two habits of `clearml-agent daemon`: it kills an aborted job, and it wipes the
folder that a job ran in.
"""

import math
import time
from pathlib import Path

from ...journal.records import Origin, Status
from .. import display
from .api import Json
from .task import TaskClient

_ENDPOINTS = {"running": "started", "completed": "completed", "failed": "failed", "stopped": "stopped"}
_OUR_MESSAGE = "Reported by d2_tracking"  # The status message that tells our own stop from an Abort.
_USUAL_POLL_SECONDS = 2

# With these runtime properties the daemon gives an aborted job their sum, in seconds, to exit by itself.
TIMEOUT_PROPERTY = "_abort_callback_timeout"
PATIENCE = {TIMEOUT_PROPERTY: 300, "_abort_poll_freq": 5}

_ABORT_SEEN = "Task abort callback timeout set"  # The daemon's console line once it has seen an Abort.
_ABORT_SEEN_SECONDS = 12  # The daemon checks for an Abort every 5 s. `clearml-agent execute` never does.


class TaskStatus:
    """Sets a task's status, keeps the task alive, and notices when a user aborts it."""

    def __init__(self, task: TaskClient) -> None:
        self._task = task
        self._settings = task.settings
        self._pinged_at = -math.inf
        self._polled_at = -math.inf
        self._created_at = time.time()
        self._has_waited_for_agent = False

    def set(self, status: Status, reason: str) -> None:
        """Give the task the run's status, unless the task is not ours.

        A final status does not overwrite an Abort or a `mark_failed`. "running" does, as a resume needs.
        """
        state = self._task.state()
        self._update_properties(state)
        has_ended = status != "running"
        # An agent ends the task itself, and kills the job if the task ends before the process does.
        if not self._settings.is_our_task:
            if has_ended and self._settings.is_clone and self._is_aborted(state):
                self._keep_aborted(state)
            return
        if has_ended and _is_marked_failed(state):
            return
        if status == "completed" and state.get("runtime", {}).get("_publish_on_complete"):
            self._task.notify(
                "publish_on_completion does not hold, since a published task takes no more results or "
                "models. Call task.publish() after task.close()"
            )
        if not has_ended and state["status"] == "in_progress" and not self._is_aborted(state):
            return
        reason = display.reason_line(reason)
        message = _OUR_MESSAGE
        if has_ended and self._is_aborted(state):
            status = "stopped"
            # The message says who aborted the task, and keeps it recognisable as aborted.
            message = state.get("status_message", "")
        wanted = {"status": status, "status_reason": reason, "status_message": message}
        if any(state.get(field, "") != value for field, value in wanted.items()):
            self._change(state, status, reason, message)

    def forget_earlier_end(self) -> None:
        """Restart a task that was aborted or marked as failed, since training has been resumed.

        A resume that is delivered after it has ended is never reported as running, so `set` cannot do this.
        """
        if not self._settings.is_our_task:
            return
        state = self._task.state()
        if self._is_aborted(state) or _is_marked_failed(state):
            self._change(state, "running")

    def poll(self) -> bool:
        """Keep the task alive and its progress up to date. Return True if an Abort is to stop training."""
        settings = self._settings
        now = time.monotonic()
        period = float(settings.get("development.worker.report_period_sec", 0))
        is_too_soon = period > _USUAL_POLL_SECONDS and now - self._polled_at < period
        if is_too_soon and not settings.has_agent:
            return False
        state = self._task.state()
        self._polled_at = now
        if self._is_aborted(state):
            return settings.has_agent or bool(settings.get("development.support_stopping", True))
        if _is_non_responsive(state) and not self._task.target.adopted:
            self._change(state, "running")
        self._update_properties(state)
        if now - self._pinged_at > float(settings.get("development.worker.ping_period_sec", 30)):
            self._task.call("tasks.ping")  # Reading a task does not keep it alive.
            self._pinged_at = now
        return False

    def set_environment(self, environment: dict[str, str]) -> None:
        """Show where the latest attempt ran. Unlike parameters, runtime properties do not reach a clone."""
        memory = self._task.target.memory
        # A property that only an earlier attempt had becomes None, which removes it from the task.
        memory["environment"] = dict.fromkeys(memory["environment"] or ()) | environment
        if memory["environment"]:
            self._update_properties(self._task.state())

    def _is_aborted(self, state: Json) -> bool:
        """Return whether a user has aborted the task."""
        message = state.get("status_message", "")
        if state["status"] == "in_progress":  # A task that an agent runs keeps its status at first.
            return bool(message == "stopping")
        if state["status"] != "stopped" or message == _OUR_MESSAGE or _is_non_responsive(state):
            return False
        # Users also stop a task of their own from its script, which is no reason to end training.
        return not self._task.target.adopted or message.startswith("Stopped by")

    def _keep_aborted(self, state: Json) -> None:
        """Keep the agent, optimizer or pipeline from taking an aborted clone's exit code for a failure."""
        if not self._settings.has_agent:
            # A local optimizer or pipeline looks for the SDK's own words.
            self._change(state, "stopped", "USER ABORTED", state.get("status_message", ""))
        elif state["status"] == "in_progress" and not self._has_waited_for_agent:
            _wait_until_agent_knows_of_abort(self._task, self._created_at)
            self._has_waited_for_agent = True

    def _change(self, state: Json, status: Status, reason: str = "", message: str = _OUR_MESSAGE) -> None:
        # Without force the server refuses a task that was published since `state` was read.
        force = state["status"] not in ("in_progress", "stopped", status)
        endpoint = f"tasks.{_ENDPOINTS[status]}"
        self._task.call(endpoint, status_reason=reason, status_message=message, force=force)

    def _update_properties(self, state: Json) -> None:
        """Put the environment, the progress and the agent's grace period in the task's runtime properties.

        They are checked each time: the server replaces them only whole, so the SDK's edits can undo ours.
        """
        memory = self._task.target.memory
        stored = state.get("runtime", {})
        wanted = stored | (memory["environment"] or {})
        if memory["progress"] is not None:
            wanted["progress"] = str(memory["progress"])
        if self._settings.has_agent:
            wanted |= {key: least for key, least in PATIENCE.items() if float(stored.get(key) or 0) < least}
        wanted = {key: value for key, value in wanted.items() if value is not None}
        if wanted != stored:
            self._task.call("tasks.edit", force=True, runtime=wanted)


def _is_non_responsive(state: Json) -> bool:
    """Return whether the server has stopped the task because it was silent for too long."""
    return state["status"] == "stopped" and "non-responsive" in state.get("status_message", "")


def _is_marked_failed(state: Json) -> bool:
    """Return whether someone else has marked the task as failed, as `Task.mark_failed` does."""
    return bool(state["status"] == "failed" and state.get("status_message") != _OUR_MESSAGE)


def _wait_until_agent_knows_of_abort(task: TaskClient, since: float) -> None:
    """Wait until the console shows that the daemon has seen the Abort.

    If the job exits before that, the daemon ends the task as failed.
    """
    deadline = time.monotonic() + _ABORT_SEEN_SECONDS
    while time.monotonic() < deadline:
        lines = task.call("events.get_task_log", batch_size=100)["events"]
        if any(_ABORT_SEEN in line.get("msg", "") and line["timestamp"] >= since * 1000 for line in lines):
            break
        task.target.answered()
        time.sleep(0.5)


def is_wiped_by_agent(directory: str, cwd: str) -> bool:
    """Return whether an agent that runs a job in `cwd` deletes this directory before its next task."""
    # An agent checks a repository out under `task_repository`, and saves a lone script in `code`.
    is_beside_script = Path(cwd).name == "code" and Path(directory).is_relative_to(cwd)
    return "task_repository" in Path(directory).parts or is_beside_script


def warn_of_wiped_output(task: TaskClient, origin: Origin, output_dir: str) -> None:
    if is_wiped_by_agent(output_dir, origin.cwd):
        task.notify(
            f"the agent deletes {output_dir} before its next task. The run is kept elsewhere. To keep the "
            "checkpoints that are not uploaded, give the output directory as an absolute path"
        )
