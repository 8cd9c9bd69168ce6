"""Logs a run's history rows (`History`), and reads back from the server how many have arrived (`Server`).

W&B acknowledges nothing. So each of our rows carries a marker, such as `p1.3fa2:5120 f1.3fa2:980`: for
points and for images in each segment of the journal, the offset that has been logged. The last marker
that can be read back says what the server has, and keeps a row from being logged twice.

`wandb.Api` sends its requests through wandb-core, which retries for minutes and is the very part whose
health is in question. So `Server` sends the SDK's own queries, directly and with a time limit.
"""

import json
import threading
import time
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import requests

from ...journal.folder import RunFolder
from ..base import Busy, Gone, Target, Unavailable
from . import names

Marker = dict[str, int]  # An offset in the journal, by `marker_key`.
Row = dict[str, Any]
# The first letter of a marker's keys, for two of the uploader's queues.
POINTS = "p"
IMAGES = "f"

_QUERY_SECONDS = 30  # As in the SDK.
_LOOK_SECONDS = 17  # A team's runs share one limit on requests, and wandb-core sends every 15 s.
_HURRIED_SECONDS = 1  # While a process waits for delivery.
_DEFAULT_PAUSE = 15  # After an HTTP 429 that does not say.
_LONGEST_PAUSE = 60  # A rate limit that lasts longer is reported.
_RUN_QUERY = """query Progress($entity: String!, $project: String!, $run: String!%s) {
  project(name: $project, entityName: $entity) { run(name: $run) { %s } }
}"""


@cache
def marker_key(queue: str, journal: Path, number: int) -> str:
    """Return a marker's key for a queue and a segment's number.

    It ends with digits of the segment's start time, since copies of a journal use the same numbers.
    """
    (start,) = (segment.start for segment in RunFolder(journal).segments() if segment.number == number)
    return f"{queue}{number}.{int(start.time * 1e6) % 16**4:x}"


def _parse_marker(text: str) -> Marker:
    pairs = (part.split(":") for part in text.split())
    return {key: int(offset) for key, offset in pairs}


def _format_marker(marker: Marker) -> str:
    return " ".join(f"{key}:{offset}" for key, offset in marker.items())


def covers(marker: Marker, other: Marker) -> bool:
    """Return whether `marker` has come at least as far as `other`, under every key."""
    return all(marker.get(key, 0) >= offset for key, offset in other.items())


def advance(marker: Marker, other: Marker) -> None:
    """Move `marker` forward in place, until it covers `other`."""
    for key, offset in other.items():
        marker[key] = max(offset, marker.get(key, 0))


class History:
    """Logs our rows, and fits them in between the script's if the script opened the run.

    A run has one step counter. Every committed row advances it, and W&B drops a row whose `step=` is behind
    it. A row of ours would also commit one that the script is still filling. So once a script does either,
    our rows wait, and take the steps that it passes over, or join its rows.

    Tables and pictures come before the first step, when it is not known yet how the script logs. They wait
    for its first call, or for `stop_awaiting_script`.
    """

    def __init__(self, run: Any) -> None:
        self.markers: dict[str, Marker] = {}  # What wandb-core has been given, by the marker's column.
        self.waiting: deque[Row] = deque()  # Our rows that have not been logged yet.
        self._lock = threading.RLock()
        self._free_step: int | None = None  # The next unused step. None unless the script has given a step.
        self._row_is_open = False  # Whether the script's last call had `commit=False`.
        self._awaits_script = False  # Whether the script's way of logging has yet to show.
        self._log = run.log

    @classmethod
    def shared_with_script(cls, run: Any) -> "History":
        """Return the `History` of the script's own run, and route its `wandb.log` calls through that."""
        # This replaces a private name. `wandb.log` is bound already, so replacing `run.log` would miss it.
        if isinstance(run._log, cls):
            return run._log
        history = cls(run)
        history._awaits_script = True
        history._log = run._log
        run._log = history
        return history

    def add(self, column: str, position: Marker, row: Row) -> None:
        """Log the row of the entry at `position`, unless the marker in `column` has passed it."""
        with self._lock:
            marker = self.markers[column]
            if covers(marker, position):
                return
            marker |= position
            self.waiting.append(row | {column: _format_marker(marker)})
            self._release_if_free()

    def stop_awaiting_script(self) -> None:
        """Take a script that has logged nothing so far for one that gives no steps."""
        with self._lock:
            self._awaits_script = False
            self._release_if_free()

    def release(self) -> None:
        """Log the rows that wait, without regard to the script's steps."""
        with self._lock:
            self._awaits_script = False
            while self.waiting:
                self._log(self.waiting.popleft())
            self._free_step = None
            self._row_is_open = False

    def __call__(self, data: Row, step: int | None = None, commit: bool | None = None) -> None:
        """Log a row of the script's, after those of ours that fit before it. This replaces `run._log`."""
        with self._lock:
            if isinstance(step, int):
                free = step if self._free_step is None else self._free_step
                while self.waiting and free <= step:
                    # At the script's own step our row is not committed, so the script's values join it.
                    self._log(self.waiting.popleft(), free, free < step)
                    free += 1
                self._free_step = max(free, step + 1)
            self._log(data, step, commit)
            self._awaits_script = False
            self._row_is_open = commit is False
            took_next_step = step is None and not self._row_is_open
            if took_next_step and self._free_step is not None:
                self._free_step += 1
            self._release_if_free()

    def _release_if_free(self) -> None:
        if self._free_step is None and not (self._row_is_open or self._awaits_script):
            self.release()


class Server:
    """Asks W&B's server how far one run has come, and can end that run."""

    def __init__(self, target: Target) -> None:
        self.settings: Any = None  # The SDK's, with the login.
        self.offline = False  # Then there is nothing to read.
        self.state: str | None = None  # The run's, at the last read. None if there was no such run.
        self.marker: Marker = {}  # How far the server's rows have come.
        self.read_at = 0.0
        # `look` reads more often soon after this, to find a wrong set-up or the end of an outage.
        self.opened_at = 0.0
        self.slowness = 1  # The factor of every time limit.
        self._target = target
        self._column = names.marker_column(target.key)
        self._step = -1  # Of the row that `marker` is from.
        self._lock = threading.Lock()

    def allow_more_time(self) -> None:
        """Double every time limit, up to eight times its first length."""
        self.slowness = min(2 * self.slowness, 8)

    def account(self) -> tuple[str | None, bool]:
        """Return the login's default entity, and whether its settings on the server allow saving code."""
        viewer = self._query("query Viewer { viewer { entity flags } }")["viewer"]
        if not viewer:
            raise self._bad_login()
        flags = json.loads(viewer.get("flags") or "{}")
        return viewer["entity"], flags.get("code_saving_enabled", True)

    def look(self) -> None:
        """Call `read`, unless the last read is too recent."""
        now = time.monotonic()
        if self._target.hurried:
            interval: float = _HURRIED_SECONDS
        else:
            interval = min(_LOOK_SECONDS, 2 + now - self.opened_at)
        if now - self.read_at > interval:
            self.read()

    def read(self) -> None:
        """Bring `state` and `marker` up to date."""
        if self.offline:
            return
        with self._lock:
            run = self._run("state historyTail")
            self.state = run.get("state")
            tail = json.loads(run.get("historyTail") or "[]")  # Each of its rows is JSON again.
            last = json.loads(tail[-1]) if len(tail) > 0 else {}
            if self._column in last:
                self._note(last)
            # If the last row is the script's, search for ours. The server gives only a sample of the rows, so
            # ask until it has no later one.
            while self._step < last.get("_step", -1):
                spec = {"keys": ["_step", self._column], "minStep": self._step + 1, "samples": 500}
                sample = self._run("sampledHistory(specs: [$spec])", json.dumps(spec))["sampledHistory"][0]
                later = [row for row in sample if row["_step"] > self._step]
                if not later:
                    break
                self._note(max(later, key=lambda row: row["_step"]))
            self.read_at = time.monotonic()

    def axes(self) -> list[dict[str, Any]]:
        """Return what `define_metric` has stored in the run's config."""
        config = json.loads(self._run("config").get("config") or "{}")
        return list(config.get("_wandb", {}).get("value", {}).get("m", []))

    def end(self, exit_code: int, preempted: bool) -> None:
        """End the run on the server. wandb-core holds this message back until every upload is done."""
        stream = "files/{entity}/{project}/{run}/file_stream".format_map(self.place())
        if preempted:
            self._post(stream, {"preempting": True})
        self._post(stream, {"complete": True, "exitcode": exit_code})

    def place(self) -> dict[str, Any]:
        """Return the run's address, with the keys "run", "entity" and "project"."""
        return {"run": self._target.id, **self._target.memory["place"]}

    def _note(self, row: Row) -> None:
        advance(self.marker, _parse_marker(row[self._column]))
        self._step = row["_step"]

    def _run(self, fields: str, spec: str = "") -> dict[str, Any]:
        """Return GraphQL fields of the run, or {} if it has not been created yet. `spec` is for `$spec`."""
        variables = self.place()
        declaration = ""
        if spec:
            variables["spec"] = spec
            declaration = ", $spec: JSONString!"
        query = _RUN_QUERY % (declaration, fields)
        for pause in (0, 1, 2, 4, 8):  # A run that was made a moment ago may not show yet.
            time.sleep(pause)
            project = self._query(query, **variables)["project"]
            if project and project["run"]:
                self._target.memory["created"] = True
                return dict(project["run"])
            if not self._target.memory["created"]:
                return {}
            if not project:  # W&B answers so for a missing project, and for one that the login cannot read.
                raise Unavailable(
                    f"this login cannot see the project {variables['project']}. Check your access. "
                    "If it was deleted, run `d2-tracking sync --new-run`"
                )
            self._target.answered()
        raise Gone(f"run {self._target.id} was deleted")

    def _query(self, query: str, **variables: Any) -> Any:
        reply = self._post("graphql", {"query": query, "variables": variables})
        if reply.get("errors"):
            cause = reply["errors"][0].get("message")
            raise Unavailable(f"the server said: {cause}. Check WANDB_ENTITY and your access to the project")
        return reply["data"]

    def _post(self, path: str, content: dict[str, Any]) -> Any:
        """Return the answer to a request. Wait out a rate limit, or raise `Busy` if it lasts too long."""
        paused = 0
        reply = self._request(path, content)
        while reply.status_code == 429:
            header = reply.headers.get("Retry-After") or reply.headers.get("RateLimit-Reset", "")
            pause = max(1, int(header)) if header.isdecimal() else _DEFAULT_PAUSE
            paused += pause
            if paused > _LONGEST_PAUSE:
                raise Busy("the server limits the rate of your team's requests (HTTP 429)", pause)
            for _ in range(pause):
                self._target.answered()
                time.sleep(1)
            reply = self._request(path, content)
        if reply.status_code in (401, 403):
            raise self._bad_login()
        if not reply.ok:
            raise self._failure(f"answered HTTP {reply.status_code}")
        return reply.json()

    def _request(self, path: str, content: dict[str, Any]) -> requests.Response:
        """Send one request with the login, proxies, headers and TLS setting that the SDK would use."""
        settings = self.settings
        seconds = (settings.x_graphql_timeout_seconds or _QUERY_SECONDS) * self.slowness
        auth = ("api", settings.api_key) if settings.api_key else self._with_token
        by_scheme = {"http": settings.http_proxy, "https": settings.https_proxy}
        proxies = (settings.x_proxies or {}) | {scheme: url for scheme, url in by_scheme.items() if url}
        try:
            return requests.post(
                f"{settings.base_url}/{path}",
                json=content,
                auth=auth,
                headers=settings.x_extra_http_headers,
                proxies=proxies,
                verify=not settings.insecure_disable_ssl,
                timeout=seconds,
            )
        except requests.Timeout as error:
            self.allow_more_time()
            raise self._failure(f"did not answer within {seconds:.0f} s") from error
        except requests.RequestException as error:
            raise self._failure(f"cannot be reached ({type(error).__name__})") from error

    def _with_token(self, request: Any) -> Any:
        """Sign a request for a login by identity token, for which the SDK has no public call."""
        from wandb.apis.public.service_api import ServiceApi

        token = ServiceApi(self.settings, timeout=_QUERY_SECONDS).access_token()
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    def _failure(self, cause: str) -> Unavailable:
        return Unavailable(
            f"{self.settings.base_url} {cause}. Check the server, the network and WANDB_BASE_URL"
        )

    def _bad_login(self) -> Unavailable:
        return Unavailable(
            f"{self.settings.base_url} refused the credentials. "
            "Run `wandb login --relogin`, or correct WANDB_API_KEY"
        )
