"""Reading a run back from W&B's server.

`wandb.Api` sends its requests through wandb-core, which retries for minutes and is the very part whose
health is in question. These are the SDK's own queries, sent directly, once, with a time limit.
"""

import json
import threading
from collections.abc import Collection
from typing import Any

import requests

from ..base import Unavailable
from . import internals
from .ledger import Marks, Seen, parse_marks

_SECONDS = 8
_MOST_FILES = 100
_RUN = """query Progress($entity: String!, $project: String!, $run: String!%s) {
  project(name: $project, entityName: $entity) { run(name: $run) { %s } }
}"""
_PROGRESS = f'state historyTail logLineCount wandbConfig(keys: ["{internals.STAMP}"])'
_FILES = f" files(names: $fileNames, first: {_MOST_FILES}) {{ edges {{ node {{ name sizeBytes }} }} }}"


class Server:
    def __init__(self, settings: Any, entity: str | None, project: str, run: str, mark: str) -> None:
        self._settings = settings
        self._mark = mark
        self._lock = threading.Lock()
        self._marks: Marks = {}
        self._searched = -1  # No row up to this step has later marks.
        self.entity = entity or self._default_entity()
        self._place = {"entity": self.entity, "project": project, "run": run}

    def read(self, files: Collection[str] = ()) -> Seen:
        with self._lock:
            return self._read(list(files)[:_MOST_FILES])

    def _read(self, names: list[str]) -> Seen:
        if names:
            run = self._run(_PROGRESS + _FILES, ", $fileNames: [String]", fileNames=names)
        else:
            run = self._run(_PROGRESS)
        if run is None:
            return Seen()
        nodes = [edge["node"] for edge in run["files"]["edges"]] if names else []
        return Seen(
            state=run["state"],
            marks=self._last_marks(json.loads(run["historyTail"] or "[]")),
            log_lines=run["logLineCount"] or 0,
            stamp=json.loads(run["wandbConfig"] or "{}").get(internals.STAMP) or 0,
            files={node["name"] for node in nodes if node["sizeBytes"]},
        )

    def sdk_config(self) -> dict[str, Any]:
        """The part of the run's config that the SDK keeps for itself."""
        config = json.loads((self._run("config") or {}).get("config") or "{}")
        return dict(config.get("_wandb", {}).get("value", {}))

    def end(self, exit_code: int, preempted: bool) -> None:
        """Send the last message of a run's stream, which wandb-core holds back until every upload is done."""
        path = "files/{entity}/{project}/{run}/file_stream".format_map(self._place)
        if preempted:
            self._post(path, {"preempting": True})
        self._post(path, {"complete": True, "exitcode": exit_code})

    def _last_marks(self, tail: list[str]) -> Marks:
        last = json.loads(tail[-1]) if tail else {}
        end = last.get("_step", -1)
        if self._mark in last:
            self._marks, self._searched = parse_marks(last[self._mark]), end
        # The last row is the user's. A sample may leave ours out, so ask until nothing is left.
        while self._searched < end:
            spec = {"keys": ["_step", self._mark], "minStep": self._searched + 1, "maxStep": end + 1}
            run = self._run(
                "sampledHistory(specs: [$spec])",
                ", $spec: JSONString!",
                spec=json.dumps(spec | {"samples": 500}),
            )
            rows = [row for row in (run["sampledHistory"][0] if run else []) if row["_step"] > self._searched]
            if not rows:
                break
            row = max(rows, key=lambda row: row["_step"])
            self._marks, self._searched = parse_marks(row[self._mark]), row["_step"]
        return self._marks

    def _default_entity(self) -> str:
        viewer = self._query("query Viewer { viewer { entity } }", {})["viewer"]
        if not viewer:
            raise self._bad_login()
        if not viewer["entity"]:
            raise Unavailable("the account has no default entity. Set WANDB_ENTITY")
        return str(viewer["entity"])

    def _run(self, fields: str, declarations: str = "", **variables: Any) -> dict[str, Any] | None:
        project = self._query(_RUN % (declarations, fields), self._place | variables)["project"]
        return project["run"] if project else None

    def _query(self, query: str, variables: dict[str, Any]) -> Any:
        reply = self._post("graphql", {"query": query, "variables": variables})
        if reply.get("errors"):
            cause = reply["errors"][0].get("message")
            raise Unavailable(f"the server said: {cause}. Check WANDB_ENTITY and your access to the project")
        return reply["data"]

    def _post(self, path: str, content: dict[str, Any]) -> Any:
        settings = self._settings
        proxies = {"http": settings.http_proxy, "https": settings.https_proxy}
        try:
            reply = requests.post(
                f"{settings.base_url}/{path}",
                json=content,
                auth=("api", settings.api_key) if settings.api_key else self._with_token,
                headers=settings.x_extra_http_headers,
                proxies={scheme: url for scheme, url in proxies.items() if url},
                verify=not settings.insecure_disable_ssl,
                timeout=_SECONDS,
            )
            if reply.status_code in (401, 403):
                raise self._bad_login()
            if reply.ok:
                return reply.json()
            cause = f"answered HTTP {reply.status_code}"
        except requests.Timeout:
            cause = f"did not answer within {_SECONDS} s"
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
