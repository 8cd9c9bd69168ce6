"""GraphQL operations on runs. Clients ignore the fields that they did not ask for."""

import base64
import hashlib
import json
import re
from urllib.parse import quote

from .store import CONSOLE, EVENTS, HISTORY, SUMMARY, Rejected, StoredRun

ENTITY = "tester"
NOW = "2024-01-01T00:00:00"


def connection(nodes):
    return {
        "totalCount": len(nodes),
        "edges": [{"node": node, "cursor": str(number)} for number, node in enumerate(nodes)],
        "pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False},
    }


def project_node(entity, name):
    return {
        "id": f"{entity}/{name}",
        "internalId": "1",
        "name": name,
        "entity": {"id": entity, "name": entity},
    }


class RunOperations:
    """Methods are named for the operations. Needs `store` and `files_url`."""

    def Viewer(self, query, variables):
        viewer = {"id": "1", "entity": ENTITY, "username": ENTITY, "name": ENTITY, "email": ""}
        return {"viewer": viewer | {"flags": json.dumps(self.account_flags), "teams": connection([])}}

    def ServerFeaturesQuery(self, query, variables):
        return {"serverInfo": {"features": []}}

    def ProjectAcceptsSummaryDelta(self, query, variables):
        return {"project": {"acceptsSummaryDelta": False}}

    def OrganizationCoreWeaveOrganizationID(self, query, variables):
        return {"entity": {"organization": None}}  # With one, the SDK would ask a cloud's metadata address.

    def UpsertBucket(self, query, variables):
        if variables.get("id"):
            run = self.store.by_id(variables["id"])
        else:
            key = variables.get("entity") or ENTITY, variables["project"], variables["name"]
            run = self.store.runs.setdefault(key, StoredRun(f"run{len(self.store.runs)}", *key))
        if run.deleted:
            raise Rejected(409, f"run {run.name} was previously created and deleted; try a new run name")
        inserted = not run.attributes
        run.attributes |= {name: value for name, value in variables.items() if value is not None}
        if run.id in self.resuming:
            self.resuming.discard(run.id)
            run.reopen()
        bucket = self.run_node(run, query, variables) | {"project": project_node(run.entity, run.project)}
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def RunResumeStatus(self, query, variables):
        entity = variables.get("entity") or ENTITY
        run = self.store.find(entity, variables["project"], variables["name"])
        if run:
            self.resuming.add(run.id)  # The upsert that follows sets it running, whatever it was.
        bucket = run and self.run_node(run, query, variables)
        return {"model": project_node(entity, variables["project"]) | {"bucket": bucket}}

    def CreateRunFiles(self, query, variables):
        run = self.store.find(variables["entity"], variables["project"], variables["run"])
        if run is None:
            raise Rejected(404, "run not found")
        files = [{"name": name, "uploadUrl": self.file_url(run, name)} for name in variables["files"]]
        return {"createRunFiles": {"runID": run.id, "uploadHeaders": [], "files": files}}

    def DeleteRun(self, query, variables):
        self.store.by_id(variables["id"]).deleted = True
        return {"deleteRun": {"clientMutationId": None}}

    def StopRun(self, query, variables):
        self.store.by_id(variables["id"]).stop_requested = True
        return {"stopRun": {"success": True}}

    def Runs(self, query, variables):
        place = variables["entity"], variables["project"]
        runs = [run for key, run in self.store.runs.items() if key[:2] == place and not run.deleted]
        nodes = [self.run_node(run, query, variables) for run in runs]
        return {"project": project_node(*place) | {"runCount": len(runs), "runs": connection(nodes)}}

    def read_run(self, query, variables):
        """Any query of the form project { run { ... } }."""
        place = variables["entity"], variables["project"]
        run = self.store.find(*place, variables[re.search(r"run\(name: \$(\w+)", query)[1]])
        return {"project": project_node(*place) | {"run": run and self.run_node(run, query, variables)}}

    def file_url(self, run, name):
        return f"{self.files_url}/storage/{run.id}/{quote(name)}"

    def run_node(self, run, query, variables):
        given = run.attributes
        history, log = run.lines(HISTORY), run.lines(CONSOLE)
        config = given.get("config", "{}")
        costly = {
            "config": lambda: config,
            "wandbConfig": lambda: json.dumps(json.loads(config).get("_wandb", {}).get("value", {})),
            "summaryMetrics": lambda: (run.lines(SUMMARY) or [given.get("summaryMetrics", "{}")])[-1],
            "history": lambda: [
                json.dumps(row)
                for row in run.history(variables.get("minStep", 0), variables.get("maxStep", float("inf")))
            ],
            "sampledHistory": lambda: [
                _sample(run, json.loads(spec)) for spec in variables.get("specs") or [variables["spec"]]
            ],
            "parquetHistory": lambda: {
                "parquetUrls": [],
                "liveData": [{"_step": row["_step"]} for row in run.history()],
            },
            "logLines": lambda: connection(
                [
                    {"number": n, "line": line.partition(" ")[2], "timestamp": NOW}
                    for n, line in enumerate(log)
                ]
            ),
            "files": lambda: connection(
                [self._file_node(run, name) for name in variables.get("fileNames") or run.files]
            ),
            "artifacts": lambda: connection(
                [
                    self.artifact_node(artifact)
                    for artifact in self.store.artifacts.values()
                    if artifact.run is run and artifact.state == "COMMITTED"
                ]
            ),
        }
        return {
            "id": run.id,
            "name": run.name,
            "projectId": "1",
            "state": run.state,
            "stopped": run.stop_requested,
            "displayName": given.get("displayName", run.name),
            "tags": given.get("tags", []),
            "notes": given.get("notes"),
            "commit": given.get("commit"),
            "group": given.get("groupName"),
            "sweepName": given.get("sweep"),
            "createdAt": NOW,
            "fileCount": len(run.files),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "historyKeys": {"lastStep": json.loads(history[-1])["_step"] if history else -1},
            "logLineCount": len(log),
            "eventsLineCount": len(run.lines(EVENTS)),
            "eventsTail": "[]",
        } | {name: make() for name, make in costly.items() if re.search(rf"\b{name}\b", query)}

    def _file_node(self, run, name):
        """A file that was never uploaded is listed too, with no size."""
        content = run.files.get(name, b"")
        url = self.file_url(run, name)
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {
            "id": name,
            "name": name,
            "url": url,
            "directUrl": url,
            "sizeBytes": len(content),
            "md5": digest,
        }


def _sample(run, spec):
    """Rows that have all the keys. A sample need not hold the last one."""
    rows = run.history(spec.get("minStep", 0), spec.get("maxStep", float("inf")))
    rows = [{key: row[key] for key in spec["keys"]} for row in rows if row.keys() >= set(spec["keys"])]
    return rows[:: -(-len(rows) // spec["samples"]) or 1]
