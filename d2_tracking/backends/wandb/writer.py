"""Turns entries of the journal into calls of the SDK."""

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
from .settings import PrivacyByAttempt

_LOG_HEAD_START = 0.05  # Seconds. wandb-core holds log lines back for 10 ms, and no marker may pass them.

# A run's config stores each call of `define_metric` as a `MetricRecord`, by the numbers of its fields.
NAME = "1"
_GLOB_NAME = "2"
STEP_METRIC = "4"
_STEP_METRIC_INDEX = "5"  # Counts from 1.
_OPTIONS = "6"
_HIDDEN = 2  # Among the options.


class Writer:
    """Writes entries to the run of one connection. `delivered` is the marker of what the run has already."""

    def __init__(
        self, target: Target, connection: Connection, privacy: PrivacyByAttempt, delivered: Marker
    ) -> None:
        self._target = target
        self._run = connection.run
        self._history = connection.history
        self._privacy = privacy
        self._column = names.marker_column(target.key)
        self._axis = names.ADOPTED_AXIS if target.adopted else names.AXIS
        self.axes: dict[str, str] = {}  # The x-axis of each key that has been logged.
        self._labels: dict[str, dict[int, str]] = {}  # By an image's name, the class names of its boxes.
        # What the run has, or wandb-core has been given.
        self.marker = self._history.markers.setdefault(self._column, dict(delivered))

    def restore(self, axes: list[dict[str, Any]]) -> None:
        """Send the run's axes, files, configs and origins again, at the start of a connection.

        Resuming drops the axes. An earlier connection may have lost the rest, for which no marker vouches.
        """
        for metric in axes:
            if _STEP_METRIC_INDEX in metric:
                axis = axes[metric[_STEP_METRIC_INDEX] - 1].get(NAME)
            else:
                axis = metric.get(STEP_METRIC)
            is_hidden = _HIDDEN in metric.get(_OPTIONS, [])
            self._run.define_metric(
                metric.get(NAME) or metric[_GLOB_NAME], step_metric=axis, hidden=is_hidden
            )
        for file in filter(Path.is_file, Path(self._run.dir).rglob("*")):
            self._upload(file)
        descriptions = []
        for segment in RunFolder(self._target.directory).segments():
            entries = segment.entries(records.Config.kind, records.Origin.kind)
            descriptions += [e for e in entries if isinstance(e.record, records.Config | records.Origin)]
        self.points(descriptions)

    def points(self, entries: Sequence[Entry]) -> Marker:
        """Write entries that are not files, and return the marker that will confirm them."""
        logged = set()  # The places of the entries that add to the log. Each needs a row, for its marker.
        for entry in entries:
            if self._write_log(entry):
                logged.add((entry.segment, entry.offset))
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
                if isinstance(entry.record, records.Summary):
                    needs_row = True
            if row or needs_row:
                expected |= self._add_row(POINTS, entry, row)
        return expected

    def image(self, entry: Entry, file: Path) -> Marker:
        """Write an image, and return the marker that will confirm it."""
        record = entry.record
        assert isinstance(record, records.Image)
        labels = self._labels.setdefault(record.name, {})
        # W&B's own images are PNGs, so a user who keeps those here means our JPEGs too.
        as_png = any("png" in glob for glob in self._privacy.globs())
        values = content.image(record, file, self._target.directory, labels, as_png)
        return self._add_row(IMAGES, entry, self._row(values, record.iteration))

    def _add_row(self, queue: str, entry: Entry, row: Row) -> Marker:
        """Log an entry's row, and return the entry's position as a marker."""
        position = self._position(queue, entry)
        self._history.add(self._column, position, row | {"_timestamp": entry.record.time})
        return position

    def _position(self, queue: str, entry: Entry) -> Marker:
        return {marker_key(queue, self._target.directory, entry.segment): entry.offset}

    def _write_log(self, entry: Entry) -> bool:
        """Write the entry's lines of the log, unless the run has them. Return whether it has any to send."""
        if self._target.adopted or "log" in self._privacy.of(entry.segment).withheld:
            return False  # W&B captures the log of the user's own run.
        text = display.log_text(entry.record)
        if text is None:
            return False
        if not covers(self.marker, self._position(POINTS, entry)):
            self._run.write_logs(text)
        return True

    def _write(self, entry: Entry) -> Row:
        """Write what an entry adds to the summary, config or files, and return what it adds to its row."""
        record = self._privacy.of(entry.segment).applied_to(entry.record)
        match record:
            case records.Summary():
                values = display.summary(record)
                self._run.summary.update({names.series(name): value for name, value in values.items()})
            case records.End():
                self._history.release()
            case records.Config():
                self._write_config(record, entry.segment)
            case records.Origin():
                self._write_origin(record, entry.segment)
            case records.IterationRecord():
                if isinstance(record, records.Scalars):  # Steps have been trained by now.
                    self._history.stop_awaiting_script()
                return self._row(content.values(record), record.iteration)
        return {}

    def _write_config(self, config: records.Config, segment: int) -> None:
        tree = content.nested(config.parameters)
        if self._target.adopted:  # The top level of the run's config is the user's, or a sweep's.
            tree = {"detectron2": tree}
        self._run.config.update(tree, allow_val_change=True)
        path = f"detectron2/config-{segment:03}.yaml"
        if not self._privacy.of(segment).ignores(path, "config.yaml"):
            self._save(path, config.text)

    def _write_origin(self, origin: records.Origin, segment: int) -> None:
        if origin.environment:  # It goes in the config, by which the table of runs can filter and group.
            self._run.config.update({names.ENVIRONMENT: origin.environment}, allow_val_change=True)
        if self._target.adopted:  # The code and the command are left to W&B's own capture.
            return
        metadata = content.metadata(origin, self._run.settings)
        self._save("wandb-metadata.json", json.dumps(metadata))
        path = f"detectron2/diff-{segment:03}.patch"
        if not self._privacy.of(segment).ignores(path, "diff.patch"):
            self._save(path, origin.diff)

    def _row(self, values: Row, iteration: int) -> Row:
        """Return values as a row that is plotted against the iteration, and start uploading their files."""
        if not values:
            return {}
        for key, value in values.items():
            key = content.bind(self._run, key, value, iteration)
            if key not in self.axes:  # One by one: a wildcard would take the user's own series along.
                if not self.axes:
                    self._run.define_metric(self._axis, hidden=True)
                self._run.define_metric(key, step_metric=self._axis)
                self.axes[key] = self._axis
        return values | {self._axis: iteration}

    def _save(self, name: str, text: str) -> None:
        """Upload a text as one of the run's files, unless it is empty."""
        if text:
            file = Path(self._run.dir, name)
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8")
            self._upload(file)

    def _upload(self, file: Path) -> None:
        self._run.save(glob.escape(str(file)), base_path=self._run.dir, policy="now")
