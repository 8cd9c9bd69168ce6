"""A task's status and progress, and what it means when someone else has changed the status."""

import time

from ...journal.records import Status
from .api import Json
from .task import Task

_ENDPOINTS = {"running": "started", "completed": "completed", "failed": "failed", "stopped": "stopped"}
_OURS = "Reported by d2_tracking"  # The status message that tells our own stop from an Abort.
_PING_SECONDS = 30


class TaskStatus:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._pinged = -float("inf")
        # An agent ends the task itself, and kills the job if the task ends before the process does.
        self._is_ours = not (task.target.adopted or task.target.extra.get("agent"))

    def set(self, status: Status, reason: str, progress: int | None) -> None:
        state = self._task.state()
        self._show_progress(state, progress)
        if not self._is_ours:
            return
        message = _OURS
        if status != "running" and self._is_aborted(state):
            # The message says who aborted it, and keeps it recognisable as aborted.
            status, message = "stopped", state.get("status_message", "")
        if status == "running" and state["status"] == "in_progress" and not self._is_aborted(state):
            return
        wanted = {"status": status, "status_reason": reason, "status_message": message}
        if any(state.get(field, "") != value for field, value in wanted.items()):
            self._change(state, status, reason, message)

    def forget_abort(self) -> None:
        """For a resume that is delivered after it has ended, and so is never reported as running."""
        if self._is_ours and self._is_aborted(state := self._task.state()):
            self._change(state, "running")

    def poll(self, progress: int | None) -> bool:
        state = self._task.state()
        if self._is_aborted(state):
            return True
        if _is_non_responsive(state) and not self._task.target.adopted:
            self._change(state, "running")
        self._show_progress(state, progress)
        if time.monotonic() - self._pinged > _PING_SECONDS:
            self._task.call("tasks.ping")  # Reading a task does not keep it alive.
            self._pinged = time.monotonic()
        return False

    def _is_aborted(self, state: Json) -> bool:
        message = state.get("status_message", "")
        if state["status"] == "in_progress":
            return bool(message == "stopping")
        if state["status"] != "stopped" or message == _OURS or _is_non_responsive(state):
            return False
        # Users also stop a task of their own from its script, which is no reason to end training.
        return not self._task.target.adopted or message.startswith("Stopped by")

    def _change(self, state: Json, status: Status, reason: str = "", message: str = _OURS) -> None:
        # Without force the server refuses a task that was published since `state` was read.
        force = state["status"] not in ("in_progress", "stopped", status)
        endpoint = f"tasks.{_ENDPOINTS[status]}"
        self._task.call(endpoint, status_reason=reason, status_message=message, force=force)

    def _show_progress(self, state: Json, progress: int | None) -> None:
        runtime = state.get("runtime", {})
        if progress is not None and runtime.get("progress") != str(progress):
            self._task.call("tasks.edit", force=True, runtime=runtime | {"progress": str(progress)})


def _is_non_responsive(state: Json) -> bool:
    return state["status"] == "stopped" and "non-responsive" in state.get("status_message", "")
