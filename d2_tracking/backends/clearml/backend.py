"""The ClearML backend, which routes each record to its place in a task.

Scalars, plots and the log become events (`events.py`). The config becomes parameters (`description.py`), and
the origin becomes the Execution section (`script.py`). Images, models and artifacts go through `files.py`.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from ...journal.folder import RunFolder
from ...journal.overview import findings_in
from ...journal.records import (
    Artifact,
    Checkpoint,
    Config,
    End,
    Entry,
    Image,
    Loaded,
    Log,
    Origin,
    Record,
    Scalars,
    Start,
    Status,
    Text,
)
from ...journal.rules import as_series, finite
from ..base import Backend, Target
from . import description, script
from .api import Api
from .events import SCALAR, Charts, findings_events, to_events
from .files import Files
from .status import TaskStatus, warn_of_wiped_output
from .task import TaskClient

# What this package keeps in `Target.memory`. Each is None until it is known.
_MEMORY_KEYS = (
    "training_segment",  # The number of the latest segment that trained.
    "max_iteration",  # That training's `max_iter`.
    "progress",  # That training's progress, in percent.
    "highest_iteration",  # The highest at which a scalar was sent.
    "environment",  # The runtime properties that say where the latest attempt ran.
    "split_charts",  # For each chart that was split, the series at which its parts begin.
    "written",  # Checksums of what we last wrote to the fields of the Execution section.
    "folder",  # Where the task's files go on a store.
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
        for key in _MEMORY_KEYS:
            target.memory.setdefault(key, None)
        target.memory["notices"] = []  # Those of an earlier attempt may no longer be true.

    def open(self) -> None:
        self._task.open()
        for notice in self._task.settings.privacy_notices():
            self._task.notify(notice)
        # The task may have lost its points, since by default `Task.init` resets and reuses the last task.
        highest_sent = self.target.memory["highest_iteration"]
        if highest_sent:
            highest_stored = self._task.state("last_iteration").get("last_iteration") or 0
            self.target.emptied = highest_stored < highest_sent

    def send(self, entries: Sequence[Entry]) -> None:
        records = [entry.record for entry in entries]
        if not self._task.settings.sends_console:
            records = [record for record in records if not isinstance(record, Log)]
        if self._task.settings.is_console_captured:  # The console has shown each finding already.
            records = [record for record in records if not (isinstance(record, Text) and record.finding)]
        events, left_out = to_events([*records, *self._later_points(entries)], self._charts)
        for entry in entries:
            self._follow_progress(entry)
        if any(_may_change_findings(entry.record) for entry in entries):
            events += findings_events(self._folder)
        self._task.add_events(events)
        sent = [event["iter"] for event in events if event["type"] == SCALAR]
        self.target.memory["highest_iteration"] = max([self.target.memory["highest_iteration"] or 0, *sent])
        for entry in entries:
            if isinstance(entry.record, Config | Origin):
                self._describe(entry.record, entry.segment)
            elif isinstance(entry.record, Loaded):
                self._files.add_input_model(entry.record.url)
        if left_out:
            self.target.refuse("NaN, infinite or beyond 32-bit floats, which ClearML cannot store", left_out)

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
        """Return the last point of each series to which these entries add an older checkpoint's result.

        It is sent again, since ClearML takes the point that arrived last for a series' last value.
        """
        evaluations = {each.number for each in self._folder.segments() if each.start.role == "evaluation"}
        evaluated_at: dict[str, int] = {}
        for entry in entries:
            if isinstance(entry.record, Scalars) and entry.segment in evaluations:
                evaluated_at |= dict.fromkeys(entry.record.values, entry.record.iteration)
        if not evaluated_at:
            return []
        later = []
        for name, points in as_series(self._folder.events(Scalars), evaluated_at.keys()).items():
            for iteration, value in finite(points)[-1:]:
                if iteration > evaluated_at[name]:
                    later.append(Scalars(iteration=iteration, values={name: value}))
        return later

    def _follow_progress(self, entry: Entry) -> None:
        """Keep track of which segment is the latest training, and how far that has come."""
        record = entry.record
        memory = self.target.memory
        if isinstance(record, Start) and record.role == "training":
            previous = memory["training_segment"]
            if previous is not None and entry.segment > previous:
                self._status.forget_earlier_end()
            if entry.segment >= (previous or 0):
                memory.update(training_segment=entry.segment, max_iteration=record.max_iteration)
        if entry.segment != memory["training_segment"] or not memory["max_iteration"]:
            return
        if isinstance(record, Start):
            memory["progress"] = min(100, 100 * record.iteration // memory["max_iteration"])
        elif isinstance(record, Scalars | End) and record.iteration is not None:
            done = min(100, 100 * (record.iteration + 1) // memory["max_iteration"])
            memory["progress"] = max(done, memory["progress"])

    def _describe(self, record: Config | Origin, segment: int) -> None:
        """Write a config or an origin to the task, if it is the latest training's or nothing has trained."""
        # The task describes its latest training. An evaluation of one of its checkpoints leaves that alone.
        if self.target.memory["training_segment"] not in (None, segment):
            return
        task = self._task
        starts = {each.number: each.start for each in self._folder.segments()}
        trains_later = any(number > segment and start.role == "training" for number, start in starts.items())
        # A clone that resumes is sent the earlier attempts too, which knew nothing of its edits.
        if task.settings.is_clone and trains_later:
            return
        if isinstance(record, Config):
            description.set_config(task, record)
            return
        self._status.set_environment(record.environment)
        start = starts.get(segment, Start())
        if task.settings.has_agent:
            warn_of_wiped_output(task, record, start.output_dir)
        if task.settings.is_our_task:
            script.set_execution(task, record, start)
            # An uploader has the environment of the job that started it, and `sync` has not.
            if start.process and start.process["pid"] == os.getppid():
                description.set_variables(task)


def _may_change_findings(record: Record) -> bool:
    """Return whether a record is a finding, or begins a resume that may abandon some."""
    if isinstance(record, Start):
        return record.rewind is not None
    return isinstance(record, Text) and bool(findings_in([record]))
