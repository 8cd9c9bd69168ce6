"""Handing entries to the SDK, and noting what must then be read back."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any

from ...journal import records
from ...journal.records import Entry
from ...journal.redaction import without_credentials
from .. import display
from ..base import Target
from ..sdks import is_wrong_call
from . import content, internals, names
from .ledger import FILES, MODELS, POINTS, Expected, Lane, Ledger
from .link import Link
from .sessions import Session

# What the SDK raises for data that it cannot represent.
_BAD_DATA = (ValueError, TypeError)


class Writing:
    """Turns entries into calls of the SDK, for the length of one connection."""

    def __init__(self, target: Target, ledger: Ledger, session: Session, link: Link) -> None:
        self._target = target
        self._ledger = ledger
        self._session = session
        self._run = session.run
        self._link = link
        self._mark = link.mark
        self._axis = names.ADOPTED_AXIS if target.adopted else names.AXIS
        self._labels: dict[str, dict[int, str]] = {}
        self._config_changed = False
        self._globs = self._run.settings.ignore_globs

    def points(self, entries: Sequence[Entry]) -> Expected:
        expected = Expected()
        # A derived `Summary` shares its place with another entry, so the two share a row.
        for _, group in groupby(entries, lambda entry: (entry.segment, entry.offset)):
            row: dict[str, Any] | None = None
            for entry in group:
                try:
                    if (values := self._write(entry, expected)) is not None:
                        row = (row or {}) | values
                except _BAD_DATA as error:
                    if is_wrong_call(error):  # The record is sound, and must wait for an SDK that suits.
                        raise
                    self._target.refuse(f"{entry.record.kind} that W&B cannot show: {error}", 1)
            if row is not None:
                self._add_row(POINTS, entry, row, expected)
        return self._stamped(expected)

    def image(self, entry: Entry, file: Path) -> Expected:
        record, expected = entry.record, Expected()
        assert isinstance(record, records.Image)
        labels = self._labels.setdefault(record.name, {})
        values = content.image(record, file, self._target.directory, labels)
        self._config_changed |= len(values) > 1
        self._add_row(FILES, entry, self._bind(values, record.iteration, expected), expected)
        return self._stamped(expected)

    def mark_upload(self, entry: Entry) -> Expected:
        expected = Expected()
        self._add_row(MODELS, entry, {}, expected)
        return expected

    def _write(self, entry: Entry, expected: Expected) -> dict[str, Any] | None:
        """Returns the entry's part of a row. An empty one only vouches for what went before it."""
        privacy = self._link.preferences.of(entry.segment)
        record = privacy.applied_to(self._with_given_git(entry.record))
        has_log = not self._target.adopted and "log" not in privacy.withheld  # W&B captures the user's own.
        match record:
            case records.Summary():
                self._run.summary.update({names.series(k): v for k, v in display.summary(record).items()})
                return {}
            case records.End() if self._session.shared:
                self._session.shared.release()
            case records.Config():
                tree = content.nested(record.parameters)
                # The top level of an adopted run's config is the user's, or a sweep's.
                internals.update_config(self._run, {"detectron2": tree} if self._target.adopted else tree)
                self._config_changed = True
                if not privacy.ignores(path := f"detectron2/config-{entry.segment:03}.yaml", "config.yaml"):
                    self._save(path, record.text, expected)
            case records.Origin():
                self._describe(record)
                path = f"detectron2/diff-{entry.segment:03}.patch"
                if not self._target.adopted and not privacy.ignores(path, "diff.patch"):
                    self._save(path, record.diff, expected)
            case records.Log() if has_log:
                self._log(entry, record.text, expected)
            case records.End() if has_log and display.reason_details(record.reason):
                self._log(entry, display.ending(record.status, record.reason), expected)
            case records.Event() if values := content.values(record, self._run.id):
                if isinstance(record, records.Scalars):
                    return self._on_axis(values, record.iteration)
                self._config_changed |= isinstance(record, records.PrecisionRecall | records.Confusion)
                return self._bind(values, record.iteration, expected)
        return None

    def _with_given_git(self, record: records.Record) -> records.Record:
        if not isinstance(record, records.Origin):
            return record
        commit, repository = self._link.git
        repository = without_credentials(repository) if repository else record.repository
        return replace(record, commit=commit or record.commit, repository=repository)

    def _describe(self, origin: records.Origin) -> None:
        if not self._target.adopted:
            internals.set_origin(self._run, origin)
        if origin.environment:  # In the config, by which the table of runs can filter and group.
            self._run.config.update({names.ENVIRONMENT: origin.environment}, allow_val_change=True)
        self._config_changed = True

    def _log(self, entry: Entry, text: str, expected: Expected) -> None:
        if lines := self._ledger.new_lines(entry, text):
            self._run.write_logs("".join(line + "\n" for line in lines))
        expected.log_lines = self._ledger.log_lines

    def _bind(self, values: dict[str, Any], iteration: int, expected: Expected) -> dict[str, Any]:
        """Also for a row that the server has: its files travel apart from it, and may have been lost."""
        bound = internals.bind(self._run, values, iteration)
        expected.files.update(path for path in internals.paths(bound) if not self._is_ignored(path))
        return self._on_axis(bound, iteration)

    def _is_ignored(self, path: str) -> bool:
        """Return whether wandb-core leaves a file out. For it, `*` stops at a slash."""
        return any(glob.count("/") == path.count("/") and fnmatchcase(path, glob) for glob in self._globs)

    def _on_axis(self, values: dict[str, Any], iteration: int) -> dict[str, Any]:
        # One by one: a wildcard would take the user's own series along.
        for key in values.keys() - self._session.defined:
            if not self._session.defined:
                self._run.define_metric(self._axis, hidden=True)
            self._run.define_metric(key, step_metric=self._axis)
            self._session.defined.add(key)
            self._config_changed = True
        return values | {self._axis: iteration}

    def _add_row(self, lane: Lane, entry: Entry, row: dict[str, Any], expected: Expected) -> None:
        if not self._ledger.has(lane, entry):
            row = row | {"_timestamp": entry.record.time, self._mark: self._ledger.mark(lane, entry)}
            (self._session.shared.add if self._session.shared else self._run.log)(row)
        expected.marks |= self._ledger.place(lane, entry)

    def _save(self, name: str, text: str, expected: Expected) -> None:
        if text:
            file = Path(self._run.dir, name)
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8")
            internals.publish_file(self._run, name)
            expected.files.add(name)

    def _stamped(self, expected: Expected) -> Expected:
        if self._config_changed:
            self._config_changed = False
            self._ledger.stamp += 1
            internals.stamp(self._run, self._ledger.stamp)
        expected.stamp = self._ledger.stamp
        return expected
