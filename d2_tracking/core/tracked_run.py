"""`TrackedRun`, through which this process writes to one run, and the states that such a run can be in."""

import enum
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader

from ..analysis.redacted_config import differences_in_testing
from ..capture.facts import ConfigSnapshot, Description, instances_per_class, parameter_count
from ..capture.log import LogBuffer
from ..capture.origin import with_code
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
from .naming import EvaluationNames, Results
from .options import Options
from .segment_writer import SegmentWriter

_SECONDS_WHEN_BEHIND = 5


class RunState(enum.Enum):
    """What a run is open for. Only `Runs` changes it, and `docs/architecture.md` lists the transitions."""

    CLOSED = enum.auto()  # No segment is open.
    PREPARED = enum.auto()  # `init_clearml` has opened the run for the training that is to come.
    TRAINING = enum.auto()
    TRAINING_IN_PIECES = enum.auto()  # The loop opens a new storage for each epoch or step.
    EVALUATING = enum.auto()  # The run is open only to take results.
    WAITING = enum.auto()  # The run is between two such storages, or `init_clearml` keeps it open.
    ADDING = enum.auto()  # The run's work has ended, and the script has since called a `put_*` function.


class TrackedRun:
    """One run, as this process writes it: its folder in the journal, its state, and its open segment.

    `Runs` makes it, and decides when it opens and closes. For a training, the calls come down to:

        run.describe(cfg, wrapper, hosts)  # Read the config, the command and the environment.
        run.open(Start(iteration=0), log_buffer, adoption, on_abort)  # Begin a segment, start its uploaders.
        run.state = RunState.TRAINING
        run.start_training(0, revived=[])  # Record what `describe` has read.

        run.record(Scalars(iteration=19, values={"total_loss": 1.9}))  # At each write.

        run.outcome = None  # Success. Otherwise the `Outcome` of the error or signal.
        segment = run.close(seconds=60, hurry=False)  # Write the `End`.
        segment.await_delivery()
        segment.end_delivery()

    A closed run is opened again for a resume, a later evaluation or a put. Each opening adds a segment.

    Any thread may call `record`, and read `state`, `is_training` and `is_idle`. All other methods are for
    the thread that trains or evaluates, or for one that holds `Runs.lock`. `segment` raises once the run
    is closed, so work for another thread should be handed the `SegmentWriter`.
    """

    def __init__(self, folder: RunFolder, directory: str, options: Options, results: Results) -> None:
        self.folder = folder
        self.directory = directory  # The output directory.
        self.options = options
        self.state = RunState.CLOSED
        self.outcome: Outcome | None = None  # Of the open segment, or else the last. None stands for success.
        self.early_stop_reason = ""  # Why the latest training has completed sooner than planned, if it has.
        self.iteration: int | None = None  # The storage's iteration when it was last read.
        self.is_behind = False  # Whether the last wait for delivery ended before all was delivered.
        self.trackers: dict[str, TrackerSettings] = {}  # The trackers that this process has asked for.
        self.description = Description(None, ())
        self.results = results
        self.evaluation_names = EvaluationNames(folder)
        self.checkpoints = Checkpoints()
        self.series = SeriesLimit(lambda what, count: self.segment.drop(what, count))
        self._segment: SegmentWriter | None = None
        self._is_described = False  # Whether the open segment records `description`.
        self._has_saved = False  # Whether this process has saved one of the run's checkpoints.
        self._announced: set[str] = set()  # See `SegmentWriter`.

    @property
    def is_training(self) -> bool:
        return self.state in (RunState.TRAINING, RunState.TRAINING_IN_PIECES)

    @property
    def is_idle(self) -> bool:
        """Whether the run is open, but neither a training nor an evaluation is being recorded in it."""
        return self.state in (RunState.PREPARED, RunState.WAITING, RunState.ADDING)

    @property
    def has_trained(self) -> bool:
        """Whether the run's journal holds a training, of this process or another."""
        return self.folder.has_training()

    @property
    def segment(self) -> SegmentWriter:
        """The open segment. The run must not be closed."""
        assert self._segment, "the run is closed"
        return self._segment

    @property
    def delivery_seconds(self) -> float:
        """How long to wait for delivery when the open segment ends."""
        if self.is_behind and self.segment.role == "evaluation":
            # A tracker that is down must not slow each evaluation.
            return min(self.options.first_wait, _SECONDS_WHEN_BEHIND)
        return self.options.first_wait

    def check_options(self, given: Mapping[str, Any]) -> None:
        """Raise ValueError if a new client's options would change what the run has begun with."""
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
            self.description.add_environment(hosts)

    def open(
        self, start: Start, log_buffer: LogBuffer, adoption: Adoption, on_abort: Callable[[str], None]
    ) -> None:
        """Begin a segment, and start its uploaders. The caller then sets `state`.

        Args:
            start: the segment's first record. The trackers, directory and process are filled in here.
            log_buffer: collects the log for the segment, and may hold earlier lines.
            adoption: knows which runs the user has opened in the trackers.
            on_abort: is called with the reason if a user aborts the run in a tracker.
        """
        trackers = adoption.settings(self.folder, self.trackers)
        owner = process.identify(os.getpid())
        start = replace(start, trackers=trackers, output_dir=self.directory, process=owner)
        log_buffer.attach()
        warn_of_risks(trackers)
        drain_seconds = self.options.drain_seconds
        self._segment = SegmentWriter(
            self.folder, start, drain_seconds, log_buffer, on_abort, self._announced, self.description.gpus
        )
        self.results.begin_segment(self._segment.number)
        self._is_described = False

    def start_training(self, start: int, revived: list[IterationRecord]) -> None:
        """Record the description, and the `revived` records of `routing.rewind_for`, for a new training.

        An earlier training's evaluations are forgotten, since this one may pass the same iterations.
        """
        self.iteration = start
        self.evaluation_names = EvaluationNames(self.folder)
        self.early_stop_reason = ""
        self.checkpoints.forget_scores()
        self.results.forget_evaluations()
        self.record(*revived)
        self.record_description(start)

    def record_description(self, iteration: int) -> None:
        """Record the config and the code, and make the config's test sets those of the run."""
        self._is_described = True
        description = self.description
        config = description.config
        if config:
            self.segment.append_later("record the config", lambda: config.records(iteration))
        self.segment.append_later("record the code", lambda: [with_code(description.origin)])
        if config:
            self._note_test_sets(config.datasets("test"))

    def record_sizes(self, iteration: int, model: Module | None, loader: DataLoader | None) -> None:
        """Record the model's number of parameters, and the training set's instances per class."""
        if hasattr(model, "parameters"):
            self.segment.append(parameter_count(model))
        if loader is not None:
            classes = self.description.classes
            self.segment.append_later(
                "count the instances", lambda: instances_per_class(loader, classes, iteration)
            )

    def hand_over(self, ends: bool) -> LogBuffer:
        """Close the segment without waiting for delivery, since another opens at once. Return its log buffer.

        With `ends`, the segment gets its waiting checkpoints and an `End`. Without, the next continues it.
        """
        end = None
        if ends:
            self.record(*self.due_checkpoints())
            end = self._end()
        segment = self.segment
        segment.hand_over(end)
        return segment.log_buffer

    def close(self, seconds: float, hurry: bool) -> SegmentWriter:
        """Write the `End`, and return the segment, so that the caller can wait for its delivery.

        The arguments are those of `SegmentWriter.close`.
        """
        segment = self.segment
        self._segment = None
        self.state = RunState.CLOSED
        segment.close(self._end(), seconds, hurry)
        return segment

    def record(self, *records: Record) -> None:
        """Append records to the open segment, from any thread. A closed run ignores them."""
        segment = self._segment  # Read once, since another thread may close the run.
        if segment:
            segment.append(*records)

    def record_results(self, iteration: int, values: Values) -> None:
        """Record an evaluation's values as scalars, within the limits on series."""
        admitted = {name: value for name, value in values.items() if self.series.admit(name, 1)}
        if admitted:
            self.results.add(iteration, admitted)
            self.record(Scalars(iteration=iteration, values=admitted))

    def note_saved(self, file: Path, iteration: int, weights: str, others: list[str]) -> None:
        """Note a saved checkpoint, so that a later job finds this run by it, and queue it for upload.

        The option `checkpoints` says whether it is uploaded. `weights` and `others` are as in `Save`.
        """
        self._has_saved = True
        name = save_name(file, os.path.realpath(file.parent) == self.directory)
        content = fingerprint(file) if file.is_file() else ""
        save = Save(name, iteration=iteration, weights=weights, others=others, fingerprint=content)
        if is_offered(file, self.options.checkpoints):
            if content:
                self.checkpoints.saved(file, save, self.description)
            else:
                warn_once("Checkpoints are not uploaded, since they are not saved to a local directory.")
        with suppress(OSError):
            self.folder.note_saved(save)

    def due_checkpoints(self, now: float = math.inf, keep_final: bool = False) -> list[Checkpoint]:
        """Take the records of the checkpoints that are ready for upload. See `Checkpoints.take`.

        When the work ends, the best-scoring checkpoint on disk is added. It comes first, so that the final
        model stays the one that a tracker has received last.
        """
        due = list(self.checkpoints.take(self.folder.path, now, keep_final))
        is_ending = now == math.inf or any(is_final(Path(each.path)) for each in due)
        # A job that only evaluates does not know whether the training allowed uploads.
        if is_ending and self._has_saved and self.options.checkpoints == "best":
            with log_errors("find the best checkpoint"):
                due = self._best_checkpoint() + due
        return due

    def is_only_test_set(self, dataset: str) -> bool:
        """Return whether a data set is the run's only test set, whose results are named without a prefix.

        The run's own test sets decide, not a later job's config. A run that has none yet takes those of its
        config, or else this data set.
        """
        test_sets = self.folder.test_sets()
        if not test_sets:
            if self.description.config:
                test_sets = self.description.config.datasets("test")
            test_sets = test_sets or [dataset]
            self._note_test_sets(test_sets)
        return test_sets == [dataset]

    def differences_in_testing(self, cfg: Config | None, is_tta: bool) -> str:
        """Say how a config tests the model differently from the run's. The text is empty if it does not."""
        if cfg is None:
            return ""
        return differences_in_testing(self._parameters(), ConfigSnapshot(cfg).parameters, is_tta)

    def _best_checkpoint(self) -> list[Checkpoint]:
        """Return a record for the best-scoring checkpoint, or none if the trackers get a best one anyway."""
        best = best_to_offer(self.folder)
        if best is None:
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

    def _note_test_sets(self, names: list[str]) -> None:
        if names:
            with suppress(OSError):
                self.folder.note_test_sets(names)

    def _end(self) -> End:
        if self.outcome is None:
            return End(status="completed", reason=self.early_stop_reason, iteration=self.iteration)
        reason = shortened(self.outcome.reason)
        return End(status=self.outcome.status, reason=reason, iteration=self.iteration)
