"""What the stand-in keeps. Where the real service's behaviour is unknown, it picks the less convenient."""

import json
from dataclasses import dataclass, field

HISTORY, SUMMARY, CONSOLE, EVENTS = (
    "wandb-history.jsonl",
    "wandb-summary.json",
    "output.log",
    "wandb-events.jsonl",
)


class Rejected(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class StoredRun:
    id: str
    entity: str
    project: str
    name: str
    state: str = "running"
    exit_code: int | None = None
    preempting: bool = False
    stop_requested: bool = False
    deleted: bool = False
    attributes: dict = field(default_factory=dict)  # As UpsertBucket last gave them.
    streams: dict = field(default_factory=dict)  # {file: {line number: text}}
    files: dict = field(default_factory=dict)

    def lines(self, name):
        return [line for _, line in sorted(self.streams.get(name, {}).items())]

    def history(self, first=0, end=float("inf")):
        return [row for row in map(json.loads, self.lines(HISTORY)) if first <= row["_step"] < end]

    def reopen(self):
        self.state, self.exit_code, self.preempting = "running", None, False

    def stream(self, request):
        """Lines are stored by number, so a repeated request changes nothing."""
        for name, chunk in request.get("files", {}).items():
            self.streams.setdefault(name, {}).update(enumerate(chunk["content"], chunk["offset"]))
        if request.get("preempting"):
            self.preempting, self.state = True, "preempting"
        if request.get("complete"):
            self.exit_code = code = request["exitcode"]
            unfinished = "preempted" if self.preempting else "killed" if code == 255 else "failed"
            self.state = unfinished if code else "finished"
        return {"exitcode": None, "limits": {}, "stopped": self.stop_requested}


@dataclass
class StoredArtifact:
    id: str
    run: StoredRun
    given: dict  # CreateArtifact's input.
    version: int
    state: str = "PENDING"

    @property
    def collection(self):
        return self.run.entity, self.run.project, self.given["artifactCollectionName"]


@dataclass
class Store:
    runs: dict = field(default_factory=dict)  # By (entity, project, name), oldest first.
    artifacts: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)  # Artifacts' files and manifests, by URL path.

    def find(self, entity, project, name):
        run = self.runs.get((entity, project, name))
        return None if run is None or run.deleted else run

    def by_id(self, storage_id):
        return next(run for run in self.runs.values() if run.id == storage_id)
