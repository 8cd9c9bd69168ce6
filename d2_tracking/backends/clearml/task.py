"""One ClearML task: finding or creating it, reading it, and sending it events."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..base import DEFAULT_PROJECT, Gone, Target, Unavailable
from . import names
from .api import Api, Json, Rejected
from .settings import Settings

# A runtime property, since a clone of the task inherits its tags and parameters but not these.
_KEY = "d2_tracking_key"
_STATE = ("id", "name", "project", "status", "status_reason", "status_message", "runtime")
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
        self._console_may_repeat = False

    def open(self) -> None:
        self.api.connect()
        self._console_may_repeat = self.target.id is not None
        if self.target.id is None:
            project = self._project()
            self.target.id = self._find(project) or self._create(project)
        else:
            project = self.state().get("project") or "*"
        self.target.url = self._url(project)

    def state(self, *fields: str) -> Json:
        """Raises `Gone`. Forced calls also reach a published task, and reopen it, so this precedes each."""
        found = self.api.call("tasks.get_all", id=[self.target.id], only_fields=[*_STATE, *fields])["tasks"]
        if not found:
            raise Gone(f"task {self.target.id} was deleted, or is on another server")
        if found[0]["status"] in ("published", "publishing"):
            raise Gone(f"task {self.target.id} was published, which locks it")
        return dict(found[0])

    def call(self, endpoint: str, /, **request: Any) -> Json:
        try:
            return self.api.call(endpoint, task=self.target.id, **request)
        except Rejected as rejection:
            raise self._explain(rejection) from None

    def notify(self, text: str) -> None:
        """Have the training log show a warning, once."""
        if text not in (notices := self.target.memory["notices"]):
            self.target.memory["notices"] = [*notices, text]

    def add_events(self, events: Sequence[Json]) -> None:
        lines = [event for event in events if event["type"] == "log"]
        if lines:
            fresh = self._not_yet_stored(lines) if self._console_may_repeat else lines
            events = [event for event in events if event["type"] != "log"] + fresh
            self._console_may_repeat = True
        try:
            if events:
                self.api.add_events([event | {"task": self.target.id} for event in events])
        except Rejected as rejection:
            raise self._explain(rejection) from None
        if lines:
            self._console_may_repeat = len(fresh) < len(lines)

    def _not_yet_stored(self, lines: list[Json]) -> list[Json]:
        """Other events overwrite themselves when they are sent again, but console lines would show twice."""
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
        fresh = []
        for line in lines:
            stored[line["timestamp"], line["msg"]] -= 1
            if stored[line["timestamp"], line["msg"]] < 0:
                fresh.append(line)
        return fresh

    def _explain(self, rejection: Rejected) -> Exception:
        if rejection.subcode not in _ABOUT_THE_TASK:
            return rejection
        self.state()
        return Unavailable(str(rejection))  # Its status changed under us. The next attempt allows for that.

    def _project(self) -> str:
        name = names.project_name(self.target.project or "") or DEFAULT_PROJECT
        if id := self._find_project(name):
            return id
        try:
            return str(self.api.call("projects.create", name=name, description="")["id"])
        except Rejected as rejection:
            if rejection.subcode == _PROJECT_EXISTS and (id := self._find_project(name)):
                return id  # Another job was quicker.
            raise Unavailable(f"{rejection}. Choose another project than {name!r}") from None

    def _find_project(self, name: str) -> str | None:
        pattern = f"^{re.escape(name)}$"
        reply = self.api.call(
            "projects.get_all", name=pattern, only_fields=["id", "name"], search_hidden=True
        )
        return next((project["id"] for project in reply["projects"] if project["name"] == name), None)

    def _find(self, project: str) -> str | None:
        """The task of an earlier attempt whose reply was lost."""
        query = {"project": [project], f"runtime.{_KEY}": self.target.key}
        for task in self.api.call("tasks.get_all", only_fields=_STATE, **query)["tasks"]:
            if task.get("runtime", {}).get(_KEY) == self.target.key:
                if task["status"] == "created":
                    self.api.call("tasks.started", task=task["id"])
                self._console_may_repeat = True
                return str(task["id"])
        return None

    def _create(self, project: str) -> str:
        id = self.api.call(
            "tasks.create",
            name=names.task_name(self.target.name),
            project=project,
            type="training",
            tags=self.target.tags,
            system_tags=["development"],  # As for any task that no agent runs.
            comment=f"d2_tracking run {self.target.run_id}",
            runtime={_KEY: self.target.key},
        )["id"]
        self.api.call("tasks.started", task=id)
        return str(id)

    def _url(self, project: str) -> str:
        session = self.api.session
        try:
            web = session.get_app_server_host(session.config)
        except ValueError:  # Not configured, and not to be guessed from the API's address.
            return f"task {self.target.id} on {session.host}"
        pages = "tasks" if session.check_min_api_server_version("2.31") else "experiments"
        return f"{web}/projects/{project}/{pages}/{self.target.id}/output/log"
