"""The state of a run's delivery to a tracker, which is kept in `delivery/TRACKER/progress.json`."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..util import known_fields, replace_file
from .folder import RunFolder


@dataclass
class Progress:
    """What one tracker has confirmed of one run, and what stands in the way of the rest.

    The uploader that holds the lease saves it. The training process, `sync` and `status` read it. The fields
    are the file's keys. `backends.base.Target` describes `key`, `id`, `url`, `adopted` and `memory`.
    """

    key: str
    id: str | None = None
    url: str | None = None
    adopted: bool = False
    given_id: str | None = None  # The last id of a tracker's run that the training process asked for.
    # For each queue and segment, the offset up to which the tracker has confirmed.
    # The queues are "points", "files" (images), "checkpoints" and, for MLflow, "documents".
    cursors: dict[str, dict[str, int]] = field(default_factory=lambda: {"points": {}, "files": {}})
    # Set while the SDK is in its offline mode: the cursors as far as the server has confirmed them.
    server_cursors: dict[str, dict[str, int]] | None = None
    status: str = ""  # The last status that was sent, as "<segment>:<status>".
    settled: bool = False  # Whether nothing was sent after a final status.
    refused: dict[str, int] = field(default_factory=dict)  # Counts by reason.
    problems: dict[str, str] = field(default_factory=dict)  # By queue, while they last.
    gone: bool = False  # Whether the problem is that the tracker's run was deleted or locked.
    aborted: int | None = None  # The segment during which a user aborted the run.
    moves: int = 0  # Once the job waits for delivery, this grows for as long as that makes progress.
    uploading: str = ""  # During that wait, describes the uploads in progress for the log.
    headline: dict[str, dict[str, float]] = field(default_factory=dict)  # {series: {iteration: value}}
    memory: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for cursors in filter(None, [self.cursors, self.server_cursors]):
            # In the files of older releases, the images' cursor also stands for the checkpoints.
            cursors.setdefault("checkpoints", dict(cursors.get("files", {})))

    @classmethod
    def load(cls, folder: RunFolder, tracker: str) -> "Progress":
        """Read a tracker's progress. If the file is missing or damaged, return a fresh one.

        Delivery then starts over, which is harmless because backends show no record twice.
        """
        try:
            content = json.loads(progress_path(folder, tracker).read_bytes())
            return cls(**known_fields(cls, content))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return cls(key=folder.id)

    def cursor(self, queue: str) -> dict[str, int]:
        """Return a queue's cursor, for the caller to change in place.

        Older releases sent documents with the points and saved no cursor for them. Those are known to have
        arrived only if the run is `settled`. Otherwise they are sent again, which rewrites the same files.
        """
        initial = self.cursors["points"] if self.settled else {}
        return self.cursors.setdefault(queue, dict(initial))

    def main_problem(self) -> str:
        """Return the problem to show the user, or "". The points' comes first, as it explains the others."""
        problem = self.problems.get("points") or next(iter(self.problems.values()), "")
        return problem.rstrip(".")

    def turn_to(self, offline: bool) -> bool:
        """Follow the SDK into or out of its offline mode. Return whether the cursors were moved back.

        The server lacks what was sent offline, so going online returns to the server's cursors.
        """
        if offline:
            self.server_cursors = self.server_cursors or copy.deepcopy(self.cursors)
            return False
        if self.server_cursors is None:
            return False
        self.go_back_to(self.server_cursors)
        return True

    def go_back_to(self, cursors: dict[str, dict[str, int]]) -> None:
        """Move the cursors back, so that later records and the status are sent again.

        A queue that is not in `cursors` starts over. The dicts change in place, since the queues share them.
        """
        for queue, cursor in self.cursors.items():
            cursor.clear()
            cursor.update(cursors.get(queue, {}))
        self.server_cursors = None
        self.status = ""
        self.settled = False

    def save(self, folder: RunFolder, tracker: str) -> None:
        path = progress_path(folder, tracker)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps(vars(self)))


def progress_path(folder: RunFolder, tracker: str) -> Path:
    return folder.path / "delivery" / tracker / "progress.json"


def urls_of(folder: RunFolder) -> dict[str, str]:
    """Return the run's address in each tracker that has been reached."""
    found = {name: Progress.load(folder, name).url for name in folder.trackers()}
    events = folder.path / "tensorboard"
    if found.get("tensorboard") and events.is_dir():  # That address moves with the run.
        found["tensorboard"] = str(events)
    return {name: url for name, url in found.items() if url}
