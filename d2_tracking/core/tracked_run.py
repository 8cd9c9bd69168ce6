"""This process's part in one run."""

import enum
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..analysis.redacted_config import differences_in_testing
from ..capture.facts import ConfigSnapshot
from ..capture.log import Console
from ..capture.scalars import SeriesLimit
from ..delivery.faults import log_errors
from ..journal import process, records
from ..journal.checkpoints import best_to_offer, fingerprint, is_final, is_offered, save_name
from ..journal.folder import RunFolder, Save
from ..journal.records import Checkpoint, End, IterationRecord, Record, Scalars, Start, TrackerSettings
from ..journal.rules import Values
from ..ranks.outcome import Outcome, shortened
from ..upstream.configs import Config
from ..util import warn_once
from .adoption import Adoption, warn_of_risks
from .checkpoints import Checkpoints, checkpoint_record
from .description import Description
from .naming import EvaluationNames, Results
from .options import Options
from .segment_writer import SegmentWriter

_SECONDS_WHEN_BEHIND = 5


class RunState(enum.Enum):
    """`docs/architecture.md` shows the ways between these. Only `Runs` takes them."""

    CLOSED = enum.auto()  # No segment is open.
    PREPARED = enum.auto()  # `init_clearml` has opened it for the training that is to come.
    TRAINING = enum.auto()
    TRAINING_IN_PIECES = enum.auto()  # The loop opens a new storage for each epoch or step.
    EVALUATING = enum.auto()  # It is open only to take results.
    WAITING = enum.auto()  # It is between two pieces, or `init_clearml` keeps it open.
    ADDING = enum.auto()  # Its work has ended, and the script has put a table, text, figure or file since.


class TrackedRun:
    """Holds a run's open segment, its state and its outcome, for `Runs`, which decides on them."""

    def __init__(self, folder: RunFolder, directory: str, options: Options, results: Results) -> None:
        self.folder, self.directory, self.options = folder, directory, options
        self.state = RunState.CLOSED
        self.outcome: Outcome | None = None  # Of the open segment, or else the last. None stands for success.
        self.why_early = ""  # Why its latest training has completed sooner than planned, if it has.
        self.iteration: int | None = None  # The storage's, when it was last read.
        self.is_behind = False  # Whether the last wait for delivery was in vain.
        self.trackers: dict[str, TrackerSettings] = {}  # Those that this process has asked for.
        self.description = Description(None, ())
        self.results = results
        self.evaluation_names = EvaluationNames(folder)
        self.checkpoints = Checkpoints()
        self.series = SeriesLimit(lambda what, count: self.segment.drop(what, count))
        self._segment: SegmentWriter | None = None
        self._is_described = False  # Whether the open segment records `description`.
        self._has_saved = False  # Whether this process has saved one of its checkpoints.
        self._announced: set[str] = set()

    @property
    def is_training(self) -> bool:
        return self.state in (RunState.TRAINING, RunState.TRAINING_IN_PIECES)

    @property
    def is_idle(self) -> bool:
        return self.state in (RunState.PREPARED, RunState.WAITING, RunState.ADDING)

    @property
    def has_trained(self) -> bool:
        return self.folder.has_training()

    @property
    def segment(self) -> SegmentWriter:
        assert self._segment, "the run is closed"
        return self._segment

    @property
    def patience(self) -> float:
        """How long its end may wait for delivery. A tracker that is down must not slow each evaluation."""
        is_short = self.is_behind and self.segment.role == "evaluation"
        return min(self.options.first_wait, _SECONDS_WHEN_BEHIND) if is_short else self.options.first_wait

    def check_options(self, given: Mapping[str, Any]) -> None:
        """Raise ValueError for options that come too late."""
        changed = {name for name, value in given.items() if getattr(self.options, name) != value}
        if self.state is RunState.PREPARED and changed & {"journal_dir", "disabled"}:
            raise ValueError(
                "init_clearml has begun the run, so give journal_dir and disabled as "
                "D2_TRACKING_JOURNAL_DIR and D2_TRACKING_DISABLED, or to a `track` block around it."
            )
        if self.is_training and changed:
            raise ValueError(f"Options hold for the whole run, which has begun without {dict(given)}.")

    def describe(self, cfg: Config | None, wrapper: tuple[str, ...], hosts: list[str]) -> None:
        """Read the config, the command and the environment. This must come before `open`."""
        with log_errors("read the config"):
            self.description = Description(cfg, wrapper)
        with log_errors("describe the environment"):
            self.description.locate(hosts)

    def open(self, start: Start, console: Console, adoption: Adoption, abort: Callable[[str], None]) -> None:
        trackers, owner = adoption.settings(self.folder, self.trackers), process.identify(os.getpid())
        start = replace(start, trackers=trackers, output_dir=self.directory, process=owner)
        console.attach()
        warn_of_risks(trackers)
        drain = self.options.drain_seconds
        self._segment = SegmentWriter(
            self.folder, start, drain, console, abort, self._announced, self.description.gpus
        )
        self.results.begin_segment(self._segment.number)
        self._is_described = False

    def start_training(self, start: int, revived: list[IterationRecord]) -> None:
        """Forget an earlier training's evaluations, since this one may pass through the same iterations."""
        self.iteration, self.evaluation_names, self.why_early = start, EvaluationNames(self.folder), ""
        self.checkpoints.forget_scores()
        self.results.forget_evaluations()
        self.record(*revived)
        self.record_description(start)

    def record_description(self, iteration: int) -> None:
        self._is_described = True
        self.description.record(self.segment, iteration)
        if config := self.description.config:
            self._note_test_sets(config.datasets("test"))

    def hand_over(self, ends: bool) -> Console:
        """Close the segment for one that follows at once, and return the console for that one."""
        self.record(*self.due_checkpoints() if ends else ())
        segment = self.segment
        segment.hand_over(self._end() if ends else None)
        return segment.console

    def close(self, seconds: float, hurry: bool) -> SegmentWriter:
        """Write the end, and return the segment, whose delivery may take this long."""
        segment, self._segment, self.state = self.segment, None, RunState.CLOSED
        segment.close(self._end(), seconds, hurry)
        return segment

    def record(self, *records: Record) -> None:
        """May be called on any thread. A closed run takes nothing."""
        if segment := self._segment:
            segment.append(*records)

    def record_results(self, iteration: int, values: Values) -> None:
        if values := {name: value for name, value in values.items() if self.series.admit(name, 1)}:
            self.results.add(iteration, values)
            self.record(Scalars(iteration=iteration, values=values))

    def note_saved(self, file: Path, iteration: int, weights: str, others: list[str]) -> None:
        """Remember a checkpoint, so that a later job finds this run by it, and offer it if that is asked."""
        self._has_saved = True
        name = save_name(file, os.path.realpath(file.parent) == self.directory)
        content = fingerprint(file) if file.is_file() else ""
        save = Save(name, iteration=iteration, weights=weights, others=others, fingerprint=content)
        if is_offered(file, self.options.checkpoints) and content:
            self.checkpoints.saved(file, save, self.description)
        elif is_offered(file, self.options.checkpoints):
            warn_once("Checkpoints are not uploaded, since they are not saved to a local directory.")
        with suppress(OSError):
            self.folder.note_saved(save)

    def due_checkpoints(self, now: float = math.inf, keep_final: bool = False) -> list[Checkpoint]:
        """Return what `Checkpoints.take` gives. When the work ends, the best-scoring checkpoint leads them.

        It comes first so that the final model stays the one that a tracker has received last.
        """
        due = list(self.checkpoints.take(self.folder.path, now, keep_final))
        is_ending = now == math.inf or any(is_final(Path(each.path)) for each in due)
        # A job that only evaluates does not know whether the training allowed uploads.
        if is_ending and self._has_saved and self.options.checkpoints == "best":
            with log_errors("find the best checkpoint"):
                due = self._best_checkpoint() + due
        return due

    def is_only_test_set(self, dataset: str) -> bool:
        """Return whether its results go without a prefix. The run decides, not a later job's config."""
        config = self.description.config
        known = self.folder.test_sets()
        return (known or self._note_test_sets((config and config.datasets("test")) or [dataset])) == [dataset]

    def differences_in_testing(self, cfg: Config | None, is_tta: bool) -> str:
        """Say how a config differs from the run's in how it tests the model."""
        if cfg is None:
            return ""
        return differences_in_testing(self._parameters(), ConfigSnapshot(cfg).parameters, is_tta)

    def _best_checkpoint(self) -> list[Checkpoint]:
        if (best := best_to_offer(self.folder)) is None:
            return []
        file = Path(best["path"])
        save = Save(file.name, iteration=best["iteration"], fingerprint=fingerprint(file))
        return [checkpoint_record(self.folder.path, file, save, self.description, best["metrics"])]

    def _parameters(self) -> dict[str, Any]:
        """Return the config of the latest training, or in a run without one, of the first evaluation."""
        if self._is_described:
            return self.description.config.parameters if self.description.config else {}
        for segment in self.folder.config_sources():
            for record in segment.records(records.Config.kind):
                if isinstance(record, records.Config):
                    return record.parameters
        return {}

    def _note_test_sets(self, names: list[str]) -> list[str]:
        if names:
            with suppress(OSError):
                self.folder.note_test_sets(names)
        return names

    def _end(self) -> End:
        if self.outcome is None:
            return End(status="completed", reason=self.why_early, iteration=self.iteration)
        reason = shortened(self.outcome.reason)
        return End(status=self.outcome.status, reason=reason, iteration=self.iteration)
