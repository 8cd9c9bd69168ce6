"""Finds or creates a run's ClearML task, reads its state, and sends it events."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..base import DEFAULT_PROJECT, Gone, Target, Unavailable
from . import names
from .api import Api, Json, Rejected
from .settings import Settings

# Holds `Target.key`. It is a runtime property, since a clone would inherit a tag or a parameter.
_KEY = "d2_tracking_key"
_STATE = ("id", "name", "project", "status", "status_reason", "status_message", "runtime")
# The server's subcodes for a rejection.
_PROJECT_EXISTS = 801
# Invalid id, invalid task id, invalid task status, status changed meanwhile, events not added.
_ABOUT_THE_TASK = {10, 101, 110, 121, 131}
_CONSOLE_PAGE = 5000


class TaskClient:
    """Makes the requests about one task. It is not the SDK's class of that name."""

    def __init__(self, api: Api, target: Target) -> None:
        self.api = api
        self.target = target
        self.settings = Settings(api, target)
        self._console_may_repeat = False  # Whether the server may have the next console lines already.

    def open(self) -> None:
        """Log in, find or create the task, and set the target's id and URL."""
        self.api.connect()
        self._console_may_repeat = self.target.id is not None
        if self.target.id is None:
            project = self._project()
            self.target.id = self._find(project) or self._create(project)
        else:
            project = self.state().get("project") or "*"
        self.target.url = self._url(project)

    def state(self, *fields: str) -> Json:
        """Read the task's basic fields and these further ones. Raise `Gone` if it is deleted or published.

        Call this before each request with `force`, which would also reach a published task and reopen it.
        """
        tasks = self.api.call("tasks.get_all", id=[self.target.id], only_fields=[*_STATE, *fields])["tasks"]
        if not tasks:
            raise Gone(f"task {self.target.id} was deleted, or is on another server")
        if tasks[0]["status"] in ("published", "publishing"):
            raise Gone(f"task {self.target.id} was published, which locks it")
        return dict(tasks[0])

    def call(self, endpoint: str, /, **request: Any) -> Json:
        """Send a request about this task, and return the reply's data."""
        try:
            return self.api.call(endpoint, task=self.target.id, **request)
        except Rejected as rejection:
            raise self._explain(rejection) from None

    def notify(self, text: str) -> None:
        """Have the training log show a warning, once."""
        notices = self.target.memory["notices"]
        if text not in notices:
            self.target.memory["notices"] = [*notices, text]

    def add_events(self, events: Sequence[Json]) -> None:
        """Send events to the task, without the console lines that it has already.

        Other events overwrite themselves when they are sent again, but console lines would show twice.
        """
        lines = [event for event in events if event["type"] == "log"]
        if lines:
            new_lines = self._not_yet_stored(lines) if self._console_may_repeat else lines
            events = [event for event in events if event["type"] != "log"] + new_lines
            self._console_may_repeat = True  # Until the reply has come.
        try:
            if events:
                self.api.add_events([event | {"task": self.target.id} for event in events])
        except Rejected as rejection:
            raise self._explain(rejection) from None
        if lines:
            self._console_may_repeat = len(new_lines) < len(lines)

    def _not_yet_stored(self, lines: list[Json]) -> list[Json]:
        """Return the console lines that the server lacks. Lines are recognised by their time and text."""
        stored: Counter[tuple[int, str]] = Counter()
        after = min(line["timestamp"] for line in lines) - 1
        while after < max(line["timestamp"] for line in lines):
            page = self.call(
                "events.get_task_log", navigate_earlier=False, from_timestamp=after, batch_size=_CONSOLE_PAGE
            )["events"]
            stored.update((line["timestamp"], line.get("msg")) for line in page)
            if len(page) < _CONSOLE_PAGE:
                break
            after = page[-1]["timestamp"]
        new_lines = []
        for line in lines:
            key = line["timestamp"], line["msg"]
            if stored[key]:
                stored[key] -= 1
            else:
                new_lines.append(line)
        return new_lines

    def _explain(self, rejection: Rejected) -> Exception:
        """Return the error to raise. A rejection about the task must not count against the records."""
        if rejection.subcode not in _ABOUT_THE_TASK:
            return rejection
        self.state()  # Raises `Gone` if the task was deleted or published.
        return Unavailable(str(rejection))  # Its status changed under us. The next attempt allows for that.

    def _project(self) -> str:
        """Return the id of the run's project, and create the project if need be."""
        name = names.project_name(self.target.project or "") or DEFAULT_PROJECT
        project = self._find_project(name)
        if project:
            return project
        try:
            return str(self.api.call("projects.create", name=name, description="")["id"])
        except Rejected as rejection:
            if rejection.subcode == _PROJECT_EXISTS:  # Another job was quicker.
                project = self._find_project(name)
            if project:
                return project
            raise Unavailable(f"{rejection}. Choose another project than {name!r}") from None

    def _find_project(self, name: str) -> str | None:
        pattern = f"^{re.escape(name)}$"
        reply = self.api.call(
            "projects.get_all", name=pattern, only_fields=["id", "name"], search_hidden=True
        )
        return next((project["id"] for project in reply["projects"] if project["name"] == name), None)

    def _find(self, project: str) -> str | None:
        """Return the id of a task that was created for this run although the reply was lost, or None."""
        query = {"project": [project], f"runtime.{_KEY}": self.target.key}
        for task in self.api.call("tasks.get_all", only_fields=_STATE, **query)["tasks"]:
            if task.get("runtime", {}).get(_KEY) == self.target.key:
                if task["status"] == "created":
                    self.api.call("tasks.started", task=task["id"])
                self._console_may_repeat = True
                return str(task["id"])
        return None

    def _create(self, project: str) -> str:
        """Create and start the task, and return its id."""
        task_id = self.api.call(
            "tasks.create",
            name=names.task_name(self.target.name),
            project=project,
            type="training",
            tags=self.target.tags,
            system_tags=["development"],  # As for any task that no agent runs.
            comment=f"d2_tracking run {self.target.run_id}",
            runtime={_KEY: self.target.key},
        )["id"]
        self.api.call("tasks.started", task=task_id)
        return str(task_id)

    def _url(self, project: str) -> str:
        """Return the address of the task's page, or a description if the web server is unknown."""
        session = self.api.session
        try:
            web = session.get_app_server_host(session.config)
        except ValueError:  # Not configured, and not to be guessed from the API's address.
            return f"task {self.target.id} on {session.host}"
        pages = "tasks" if session.check_min_api_server_version("2.31") else "experiments"
        return f"{web}/projects/{project}/{pages}/{self.target.id}/output/log"
