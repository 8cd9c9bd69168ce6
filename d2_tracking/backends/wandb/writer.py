"""Turning entries of the journal into calls of the SDK."""

import glob
import json
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ...journal import records
from ...journal.folder import RunFolder
from ...journal.records import Entry
from .. import display, is_wrong_call
from ..base import Target
from . import content, names
from .connection import Connection
from .history import IMAGES, POINTS, Marker, Row, covers, marker_key
from .privacy import PrivacyByAttempt

_LOG_HEAD_START = 0.05  # Seconds. wandb-core holds log lines back for 10 ms, and no marker may pass them.


class Writer:
    """Writes entries to one connection. Each method returns the marker that will confirm its entries."""

    def __init__(
        self, target: Target, connection: Connection, privacy: PrivacyByAttempt, had: Marker
    ) -> None:
        self._target = target
        self._run = connection.run
        self._history = connection.history
        self._privacy = privacy
        self._column = names.marker_column(target.key)
        self._axis = names.ADOPTED_AXIS if target.adopted else names.AXIS
        self.axes: dict[str, str] = {}  # Of the keys that have been logged.
        self._labels: dict[str, dict[int, str]] = {}
        # What the run has, or wandb-core has been given.
        self.marker = self._history.markers.setdefault(self._column, dict(had))

    def restore(self, axes: list[dict[str, Any]]) -> None:
        """Give the run what a marker does not vouch for, and an earlier connection may have lost."""
        for metric in axes:  # Resuming drops them. They are `MetricRecord`s, by field number.
            axis = axes[metric["5"] - 1].get("1") if "5" in metric else metric.get("4")
            is_hidden = 2 in metric.get("6", [])
            self._run.define_metric(metric.get("1") or metric["2"], step_metric=axis, hidden=is_hidden)
        for file in filter(Path.is_file, Path(self._run.dir).rglob("*")):
            self._upload(file)
        descriptions = [
            entry
            for segment in RunFolder(self._target.directory).segments()
            for _, entries in segment.read(0, (records.Config.kind, records.Origin.kind))
            for entry in entries
            if isinstance(entry.record, records.Config | records.Origin)
        ]
        self.points(descriptions)

    def points(self, entries: Sequence[Entry]) -> Marker:
        logged = {(entry.segment, entry.offset) for entry in entries if self._write_log(entry)}
        if logged:
            time.sleep(_LOG_HEAD_START)
        expected: Marker = {}
        # A derived `Summary` shares its place with another entry, so the two share a row.
        for place, group in groupby(entries, lambda entry: (entry.segment, entry.offset)):
            row: Row = {}
            needs_row = place in logged
            for entry in group:
                try:
                    row |= self._write(entry)
                except (ValueError, TypeError) as error:  # The SDK cannot represent the data.
                    if is_wrong_call(error):  # The record is sound, and must wait for an SDK that suits.
                        raise
                    self._target.refuse(f"{entry.record.kind} that W&B cannot show: {error}", 1)
                needs_row |= isinstance(entry.record, records.Summary)
            if row or needs_row:
                expected |= self._add_row(POINTS, entry, row)
        return expected

    def image(self, entry: Entry, file: Path) -> Marker:
        record = entry.record
        assert isinstance(record, records.Image)
        labels = self._labels.setdefault(record.name, {})
        values = content.image(record, file, self._target.directory, labels)
        return self._add_row(IMAGES, entry, self._row(values, record.iteration))

    def _add_row(self, queue: str, entry: Entry, row: Row) -> Marker:
        position = self._position(queue, entry)
        self._history.add(self._column, position, row | {"_timestamp": entry.record.time})
        return position

    def _position(self, queue: str, entry: Entry) -> Marker:
        return {marker_key(queue, self._target.directory, entry.segment): entry.offset}

    def _write_log(self, entry: Entry) -> bool:
        """Write the entry's lines of the log, and return whether it has any."""
        if self._target.adopted or "log" in self._privacy.of(entry.segment).withheld:
            return False  # W&B captures the log of the user's own run.
        text = display.log_text(entry.record)
        if text is None:
            return False
        if not covers(self.marker, self._position(POINTS, entry)):
            self._run.write_logs(text)
        return True

    def _write(self, entry: Entry) -> Row:
        """Write what goes beside the history, and return the entry's part of a row."""
        privacy = self._privacy.of(entry.segment)
        record = privacy.applied_to(entry.record)
        adopted = self._target.adopted
        match record:
            case records.Summary():
                self._run.summary.update({names.series(k): v for k, v in display.summary(record).items()})
            case records.End():
                self._history.release()
            case records.Config():
                tree = content.nested(record.parameters)
                # The top level of an adopted run's config is the user's, or a sweep's.
                self._run.config.update({"detectron2": tree} if adopted else tree, allow_val_change=True)
                path = f"detectron2/config-{entry.segment:03}.yaml"
                if not privacy.ignores(path, "config.yaml"):
                    self._save(path, record.text)
            case records.Origin():
                if record.environment:  # In the config, by which the table of runs can filter and group.
                    self._run.config.update({names.ENVIRONMENT: record.environment}, allow_val_change=True)
                if not adopted:
                    metadata = content.metadata(record, self._run.settings)
                    self._save("wandb-metadata.json", json.dumps(metadata))
                    path = f"detectron2/diff-{entry.segment:03}.patch"
                    if not privacy.ignores(path, "diff.patch"):
                        self._save(path, record.diff)
            case records.IterationRecord():
                return self._row(content.values(record), record.iteration)
        return {}

    def _row(self, values: Row, iteration: int) -> Row:
        """Return the values as a row on our axis, with their files on their way."""
        for key, value in values.items():
            key = content.bind(self._run, key, value, iteration)
            if key not in self.axes:  # One by one: a wildcard would take the user's own series along.
                if not self.axes:
                    self._run.define_metric(self._axis, hidden=True)
                self._run.define_metric(key, step_metric=self._axis)
                self.axes[key] = self._axis
        return values and values | {self._axis: iteration}

    def _save(self, name: str, text: str) -> None:
        if text:
            file = Path(self._run.dir, name)
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8")
            self._upload(file)

    def _upload(self, file: Path) -> None:
        self._run.save(glob.escape(str(file)), base_path=self._run.dir, policy="now")
