"""Routes each record to its place in a ClearML task."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...journal.folder import RunFolder
from ...journal.records import (
    Artifact,
    Checkpoint,
    Config,
    End,
    Entry,
    Image,
    Log,
    Origin,
    Scalars,
    Start,
    Status,
    Text,
)
from ...journal.rules import as_series, finite
from ..base import Backend, Target
from . import description, script
from .api import Api
from .events import Charts, to_events
from .files import Files
from .status import TaskStatus, warn_of_wiped_output
from .task import TaskClient

_REMEMBERED = (
    *("training_segment", "max_iteration", "progress", "highest_iteration"),
    *("environment", "split_charts", "written", "folder"),
)


class ClearMLBackend(Backend):
    """Delivers one run to one ClearML task."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._folder = RunFolder(target.directory)
        self._task = TaskClient(Api(), target)
        self._status = TaskStatus(self._task)
        self._files = Files(self._task)
        self._charts = Charts(self._task)
        # Another thread may be saving the memory at any time, so its keys are all there from the start.
        for key in _REMEMBERED:
            target.memory.setdefault(key, None)
        target.memory["notices"] = []  # Those of an earlier attempt may no longer be true.

    def open(self) -> None:
        self._task.open()
        for sentence in self._task.settings.withheld():
            self._task.notify(sentence)
        # By default `Task.init` resets the script's last task and reuses its id.
        if highest := self.target.memory["highest_iteration"]:
            self.target.emptied = (self._task.state("last_iteration").get("last_iteration") or 0) < highest

    def send(self, entries: Sequence[Entry]) -> None:
        records = [entry.record for entry in entries]
        if not self._task.settings.sends_console:
            records = [record for record in records if not isinstance(record, Log)]
        if self._task.settings.is_console_captured:  # It has shown each finding already.
            records = [record for record in records if not (isinstance(record, Text) and record.finding)]
        events, left_out = to_events([*records, *self._later_points(entries)], self._charts)
        for entry in entries:
            self._follow_progress(entry)
        self._task.add_events(events)
        sent = [event["iter"] for event in events if event["type"] == "training_stats_scalar"]
        self.target.memory["highest_iteration"] = max([self.target.memory["highest_iteration"] or 0, *sent])
        for entry in entries:
            if isinstance(entry.record, Config | Origin):
                self._describe(entry.record, entry.segment)
        for why, count in left_out.items():
            self.target.refuse(why, count)

    def upload(self, entry: Entry, file: Path) -> None:
        if isinstance(entry.record, Image):
            self._files.add_image(entry.record, file)
        elif isinstance(entry.record, Checkpoint):
            self._files.add_model(entry.record, file)
        elif isinstance(entry.record, Artifact):
            self._files.add_artifact(entry.record, file)

    def set_status(self, status: Status, reason: str) -> None:
        self._status.set(status, reason)
        if self.target.adopted and not self._task.settings.is_clone:
            script.correct_requirements(self._task)

    def poll(self) -> bool:
        return self._status.poll()

    def _later_points(self, entries: Sequence[Entry]) -> list[Scalars]:
        """Return the last points of the series to which an evaluation of an older checkpoint adds.

        They go again, since ClearML takes the point that has arrived last for a series' last value.
        """
        evaluations = {each.number for each in self._folder.segments() if each.start.role == "evaluation"}
        evaluated = {
            name: entry.record.iteration
            for entry in entries
            if isinstance(entry.record, Scalars) and entry.segment in evaluations
            for name in entry.record.values
        }
        if not evaluated:
            return []
        series = as_series(self._folder.events(Scalars), evaluated.keys())
        last = {name: point for name, points in series.items() for point in finite(points)[-1:]}
        later = ((name, at, value) for name, (at, value) in last.items() if at > evaluated[name])
        return [Scalars(iteration=at, values={name: value}) for name, at, value in later]

    def _follow_progress(self, entry: Entry) -> None:
        record, memory = entry.record, self.target.memory
        if isinstance(record, Start) and record.role == "training":
            if memory["training_segment"] is not None and entry.segment > memory["training_segment"]:
                self._status.forget_earlier_end()
            if entry.segment >= (memory["training_segment"] or 0):
                memory.update(training_segment=entry.segment, max_iteration=record.max_iteration)
        if entry.segment != memory["training_segment"] or not memory["max_iteration"]:
            return
        if isinstance(record, Start):
            memory["progress"] = min(100, 100 * record.iteration // memory["max_iteration"])
        elif isinstance(record, Scalars | End) and record.iteration is not None:
            done = min(100, 100 * (record.iteration + 1) // memory["max_iteration"])
            memory["progress"] = max(done, memory["progress"])

    def _describe(self, record: Config | Origin, segment: int) -> None:
        # The task describes its latest training. An evaluation of one of its checkpoints leaves that alone.
        if self.target.memory["training_segment"] not in (None, segment):
            return
        task, starts = self._task, {s.number: s.start for s in self._folder.segments()}
        # A clone that resumes is sent the earlier attempts too, which knew nothing of its edits.
        if task.settings.is_clone and any(n > segment and s.role == "training" for n, s in starts.items()):
            return
        if isinstance(record, Config):
            return description.set_config(task, record)
        self._status.set_environment(record.environment)
        start = starts.get(segment, Start())
        if task.settings.has_agent:
            warn_of_wiped_output(task, record, start.output_dir)
        if task.settings.is_our_task:
            script.set_execution(task, record, start)
            # An uploader has the environment of the job that started it, and `sync` has not.
            if start.process and start.process["pid"] == os.getppid():
                description.set_variables(task)
