"""How far one tracker has got with one run."""

import copy
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..util import replace_file
from .folder import RunFolder


@dataclass
class Progress:
    """What one tracker has confirmed of a run. Its uploader saves this beside the run."""

    key: str  # See `Target`.
    id: str | None = None
    url: str | None = None
    adopted: bool = False
    given_id: str | None = None  # The last id that the training process handed over.
    # For each queue and segment, the offset up to which the tracker has confirmed.
    # The queues are "points", "files" (images), "checkpoints" and, for MLflow, "documents".
    cursors: dict[str, dict[str, int]] = field(default_factory=lambda: {"points": {}, "files": {}})
    # While the tracker is in an offline mode of its own: where the cursors stood for its server.
    server_cursors: dict[str, dict[str, int]] | None = None
    status: str = ""  # The last one sent, as "<segment>:<status>".
    settled: bool = False  # Whether nothing was sent after a final status.
    refused: dict[str, int] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # By queue, while they last.
    gone: bool = False  # Whether the problem is that the tracker's run was deleted or locked.
    aborted: int | None = None  # The segment during which a user aborted the run.
    moves: int = 0  # Once the job waits for delivery, this grows for as long as that makes progress.
    uploading: str = ""  # What is on its way then, for the log.
    headline: dict[str, dict[str, float]] = field(default_factory=dict)  # {series: {iteration: value}}
    memory: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for cursors in filter(None, [self.cursors, self.server_cursors]):
            # Checkpoints once shared the images' queue.
            cursors.setdefault("checkpoints", dict(cursors.get("files", {})))

    @classmethod
    def load(cls, folder: RunFolder, tracker: str) -> "Progress":
        """Without a readable file, delivery starts over, which backends make harmless."""
        try:
            content = json.loads(progress_path(folder, tracker).read_bytes())
            return cls(**{item.name: content[item.name] for item in fields(cls) if item.name in content})
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return cls(key=folder.id)

    def cursor(self, queue: str) -> dict[str, int]:
        """Return a queue's cursor, which is changed in place.

        Documents once went with the points, and are known to have arrived only if the run is `settled`.
        Otherwise they start over, which replaces each file with its like.
        """
        return self.cursors.setdefault(queue, dict(self.cursors["points"] if self.settled else {}))

    def main_problem(self) -> str:
        """Return the problem to tell the user of, if any. When points fail, that explains the files too."""
        return (self.problems.get("points") or next(iter(self.problems.values()), "")).rstrip(".")

    def turn_to(self, offline: bool) -> bool:
        """Returns whether the cursors have gone back."""
        if offline:
            self.server_cursors = self.server_cursors or copy.deepcopy(self.cursors)
        if offline or self.server_cursors is None:
            return False
        self.go_back_to(self.server_cursors)
        return True

    def go_back_to(self, cursors: dict[str, dict[str, int]]) -> None:
        """A queue that is not given starts over. In place, since the queues hold these very cursors."""
        for queue, cursor in self.cursors.items():
            cursor.clear()
            cursor.update(cursors.get(queue, {}))
        self.server_cursors, self.status, self.settled = None, "", False

    def save(self, folder: RunFolder, tracker: str) -> None:
        path = progress_path(folder, tracker)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps(vars(self)))


def progress_path(folder: RunFolder, tracker: str) -> Path:
    return folder.path / "delivery" / tracker / "progress.json"


def urls_of(folder: RunFolder) -> dict[str, str]:
    """Return the run's address in each tracker that has been reached."""
    found = {name: Progress.load(folder, name).url for name in folder.trackers()}
    return {name: url for name, url in found.items() if url}
