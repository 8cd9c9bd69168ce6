"""Routes each record to its place in a ClearML task."""

from collections.abc import Sequence
from pathlib import Path

from ...journal.records import Checkpoint, Config, End, Entry, Image, Log, Origin, Scalars, Start, Status
from ..base import Backend, Target
from . import description
from .api import Api
from .events import to_events
from .files import Files
from .status import TaskStatus
from .task import Task


class ClearMLBackend(Backend):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._task = Task(Api(), target)
        self._status = TaskStatus(self._task)
        self._files = Files(self._task)
        # Another thread may be saving the memory at any time, so its keys are all there from the start.
        for key in ("training_segment", "max_iteration", "progress", "notices", "highest_iteration"):
            target.memory.setdefault(key, None)

    def open(self) -> None:
        self._task.open()
        # By default `Task.init` resets the script's last task and reuses its id.
        if highest := self.target.memory["highest_iteration"]:
            self.target.emptied = (self._task.state("last_iteration").get("last_iteration") or 0) < highest

    def send(self, entries: Sequence[Entry]) -> None:
        records = [entry.record for entry in entries]
        if self.target.extra.get("agent") or self.target.extra.get("console_captured"):
            records = [record for record in records if not isinstance(record, Log)]  # It would show twice.
        events, left_out = to_events(records)
        for entry in entries:
            self._follow_progress(entry)
        self._task.add_events(events)
        sent = [event["iter"] for event in events if event["type"] == "training_stats_scalar"]
        self.target.memory["highest_iteration"] = max([self.target.memory["highest_iteration"] or 0, *sent])
        for entry in entries:
            self._describe(entry)
        for why, count in left_out.items():
            self.target.refuse(why, count)

    def upload(self, entry: Entry, file: Path) -> None:
        if isinstance(entry.record, Image):
            self._files.add_image(entry.record, file)
        elif isinstance(entry.record, Checkpoint):
            self._files.add_model(entry.record, file)

    def set_status(self, status: Status, reason: str) -> None:
        self._status.set(status, reason, self.target.memory["progress"])

    def poll(self) -> bool:
        return self._status.poll(self.target.memory["progress"])

    def _follow_progress(self, entry: Entry) -> None:
        record, memory = entry.record, self.target.memory
        if isinstance(record, Start) and record.role == "training":
            if memory["training_segment"] is not None and entry.segment > memory["training_segment"]:
                self._status.forget_abort()
            if entry.segment >= (memory["training_segment"] or 0):
                memory.update(training_segment=entry.segment, max_iteration=record.max_iteration)
        if entry.segment != memory["training_segment"] or not memory["max_iteration"]:
            return
        if isinstance(record, Start):
            memory["progress"] = min(100, 100 * record.iteration // memory["max_iteration"])
        elif isinstance(record, Scalars | End) and record.iteration is not None:
            done = min(100, 100 * (record.iteration + 1) // memory["max_iteration"])
            memory["progress"] = max(done, memory["progress"])

    def _describe(self, entry: Entry) -> None:
        # The task describes its latest training. An evaluation of one of its checkpoints leaves that alone.
        if self.target.memory["training_segment"] not in (None, entry.segment):
            return
        if isinstance(entry.record, Config):
            description.set_config(self._task, entry.record)
        elif isinstance(entry.record, Origin) and not (self.target.adopted or self.target.extra.get("agent")):
            description.set_script(self._task, entry.record)
