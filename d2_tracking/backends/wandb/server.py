"""Reading a run back from W&B's server.

`wandb.Api` sends its requests through wandb-core, which retries for minutes and is the very part whose
health is in question. These are the SDK's own queries, sent directly, once, with a time limit.
"""

import json
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import requests

from ..base import Busy, Unavailable
from . import internals
from .ledger import Marks, Seen, parse_marks
from .pace import Pace

_SECONDS = 8
_MOST_FILES = 500
_RUN = """query Progress($entity: String!, $project: String!, $run: String!%s) {
  project(name: $project, entityName: $entity) { run(name: $run) { %s } }
}"""
_PROGRESS = f'state historyTail logLineCount wandbConfig(keys: ["{internals.STAMP}"])'
_FILES = f" files(names: $fileNames, first: {_MOST_FILES}) {{ edges {{ node {{ name sizeBytes }} }} }}"
_SAMPLE = " sampledHistory(specs: [$spec])"
_TYPES = {"fileNames": "[String]", "spec": "JSONString!"}


class Server:
    """Asks W&B's server how far one run has come, and can end that run."""

    def __init__(self, settings: Any, pace: Pace, project: str, run: str, mark: str) -> None:
        self._settings = settings
        self._pace = pace
        self._mark = mark
        self._lock = threading.Lock()
        self._marks: Marks = {}
        self._searched = -1  # No row up to this step has later marks.
        self._is_shared = False  # Whether the run has had rows that are not ours.
        self._seconds = max(_SECONDS, settings.x_graphql_timeout_seconds or 0)
        self._place = {"entity": "", "project": project, "run": run}

    def choose_entity(self, entity: str) -> None:
        self._place["entity"] = entity

    def account(self) -> tuple[str | None, bool]:
        """Return the login's default entity, and whether its settings on the server allow saving code."""
        viewer = self._query("query Viewer { viewer { entity flags } }", {})["viewer"]
        if not viewer:
            raise self._bad_login()
        return viewer["entity"], json.loads(viewer.get("flags") or "{}").get(
            "code_saving_enabled"
        ) is not False

    def read(self) -> Seen:
        """Return exactly how far the run has come."""
        with self._lock:
            seen, end = self._read([], patient=True)
            # The last row is the user's. A sample may leave ours out, so ask until nothing is left.
            while self._searched < end and self._note(self._run(_SAMPLE, **self._sample_variables())):
                pass
            return replace(seen, marks=self._marks)

    def glance(self, files: Collection[str] = ()) -> Seen:
        """Return how far the run has come at least, by one request. Raise `Busy` rather than wait."""
        with self._lock:
            return self._read(list(files)[:_MOST_FILES], patient=False)[0]

    def check_stream(self) -> None:
        """Raise `Busy` if the server limits the run's stream. It does so apart from queries."""
        self._post(self._stream, {"complete": False, "failed": False}, patient=False)  # The SDK's heartbeat.

    def _read(self, names: list[str], patient: bool) -> tuple[Seen, int]:
        """Return what was seen, and the step of the run's last row."""
        fields, variables = _PROGRESS, {}
        if self._is_shared:
            fields, variables = fields + _SAMPLE, self._sample_variables()
        if names:
            fields, variables = fields + _FILES, variables | {"fileNames": names}
        if (run := self._run(fields, patient, **variables)) is None:
            return Seen(), -1
        self._note(run)
        last = json.loads(["{}", *json.loads(run["historyTail"] or "[]")][-1])
        if self._mark in last:
            self._marks, self._searched = parse_marks(last[self._mark]), last["_step"]
        elif last:
            self._is_shared = True
        nodes = [edge["node"] for edge in run["files"]["edges"]] if names else []
        seen = Seen(
            state=run["state"],
            marks=self._marks,
            log_lines=run["logLineCount"] or 0,
            stamp=json.loads(run["wandbConfig"] or "{}").get(internals.STAMP) or 0,
            files={node["name"] for node in nodes if node["sizeBytes"]},
        )
        return seen, last.get("_step", -1)

    def sdk_config(self) -> dict[str, Any]:
        """The part of the run's config that the SDK keeps for itself."""
        config = json.loads((self._run("config") or {}).get("config") or "{}")
        return dict(config.get("_wandb", {}).get("value", {}))

    def end(self, exit_code: int, preempted: bool) -> None:
        """Send the last message of a run's stream, which wandb-core holds back until every upload is done."""
        if preempted:
            self._post(self._stream, {"preempting": True})
        self._post(self._stream, {"complete": True, "exitcode": exit_code})

    @property
    def _stream(self) -> str:
        return "files/{entity}/{project}/{run}/file_stream".format_map(self._place)

    def _sample_variables(self) -> dict[str, Any]:
        spec = {"keys": ["_step", self._mark], "minStep": self._searched + 1, "samples": 500}
        return {"spec": json.dumps(spec)}

    def _note(self, run: dict[str, Any] | None) -> bool:
        """Take the marks from a sample of our rows, and return whether it had later ones."""
        rows = [row for row in (run or {}).get("sampledHistory", [[]])[0] if row["_step"] > self._searched]
        if rows:
            row = max(rows, key=lambda row: row["_step"])
            self._marks, self._searched = parse_marks(row[self._mark]), row["_step"]
        return bool(rows)

    def _run(self, fields: str, patient: bool = True, **variables: Any) -> dict[str, Any] | None:
        declarations = "".join(f", ${name}: {_TYPES[name]}" for name in variables)
        project = self._query(_RUN % (declarations, fields), self._place | variables, patient)["project"]
        return project["run"] if project else None

    def _query(self, query: str, variables: dict[str, Any], patient: bool = True) -> Any:
        reply = self._post("graphql", {"query": query, "variables": variables}, patient)
        if reply.get("errors"):
            cause = reply["errors"][0].get("message")
            raise Unavailable(f"the server said: {cause}. Check WANDB_ENTITY and your access to the project")
        return reply["data"]

    def _post(self, path: str, content: dict[str, Any], patient: bool = True) -> Any:
        """A patient request sits out the pauses that the server asks for, unless they add up to too long."""
        while patient:
            self._pace.wait()
            self._pace.note_request(is_look=False)
            with suppress(Busy):
                return self._post_once(path, content)
        self._pace.note_request(is_look=True)
        return self._post_once(path, content)

    def _post_once(self, path: str, content: dict[str, Any]) -> Any:
        settings = self._settings
        given = {"http": settings.http_proxy, "https": settings.https_proxy}
        proxies = (settings.x_proxies or {}) | {scheme: url for scheme, url in given.items() if url}
        try:
            reply = requests.post(
                f"{settings.base_url}/{path}",
                json=content,
                auth=("api", settings.api_key) if settings.api_key else self._with_token,
                headers=settings.x_extra_http_headers,
                proxies=proxies,
                verify=not settings.insecure_disable_ssl,
                timeout=self._seconds,
            )
            if reply.status_code == 429:
                raise self._pace.hold(reply.headers)
            self._pace.note_answer()
            if reply.status_code in (401, 403):
                raise self._bad_login()
            if reply.ok:
                return reply.json()
            cause = f"answered HTTP {reply.status_code}"
        except requests.Timeout:
            cause = f"did not answer within {self._seconds:.0f} s"
        except requests.RequestException as error:
            cause = f"cannot be reached ({type(error).__name__})"
        raise Unavailable(f"{settings.base_url} {cause}. Check the server, the network and WANDB_BASE_URL")

    def _with_token(self, request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {internals.access_token(self._settings, _SECONDS)}"
        return request

    def _bad_login(self) -> Unavailable:
        return Unavailable(
            f"{self._settings.base_url} refused the credentials. "
            "Run `wandb login --relogin`, or correct WANDB_API_KEY"
        )
