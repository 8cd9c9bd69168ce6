"""`TrackedRun`, through which this process writes to one run, and the states that such a run can be in."""

import enum
import math
import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.nn import Module

from ..capture.facts import Description, parameter_count
from ..capture.log import LogBuffer
from ..capture.origin import with_code
from ..capture.scalars import SeriesLimit
from ..delivery.faults import log_errors
from ..journal import process, records
from ..journal.checkpoints import best_to_offer, fingerprint, is_final, is_offered, save_name
from ..journal.folder import RunFolder, Save
from ..journal.meanings import SECOND_MODEL, Definition, EvaluationNames, Meaning, settings_in
from ..journal.records import Checkpoint, End, IterationRecord, Record, Scalars, Start, TrackerSettings
from ..journal.redaction import without_credentials
from ..journal.rules import Values
from ..ranks.outcome import Outcome, shortened
from ..upstream.configs import Config
from ..util import logger, warn_once
from .adoption import Adoption, warn_of_risks
from .checkpoints import Checkpoints, checkpoint_record
from .naming import Name, Results
from .options import Options
from .segment_writer import SegmentWriter

_SECONDS_WHEN_BEHIND = 5


class RunState(enum.Enum):
    """What a run is open for. Only `Runs` changes it, as `docs/internals/architecture.md` lists."""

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
        run.start_training(0, revived=[])
        run.record_origin()  # These two record what `describe` has read.
        run.record_config(0)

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
        self.given_names: set[Name] = set()  # Those under which the latest training has put evaluations.
        self.misnumbered: set[str] = set()  # The test sets whose class ids are not the model's.
        self.is_config_due = False  # Whether a resume's config is yet to be recorded, after its first step.
        self.checkpoints = Checkpoints()
        self.series = SeriesLimit(lambda what, count: self.segment.drop(what, count))
        self._segment: SegmentWriter | None = None
        self._is_described = False  # Whether the open segment records the config of `description`.
        self._has_saved = False  # Whether this process has saved one of the run's checkpoints.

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
            self.folder, start, drain_seconds, log_buffer, on_abort, self.description.gpus
        )
        self.results.begin_segment(self._segment.number)
        self._is_described = False

    def start_training(self, start: int, revived: list[IterationRecord]) -> None:
        """Begin a new training, with the `revived` records of `routing.rewind_for`.

        An earlier training's evaluations are forgotten, since this one may pass the same iterations.
        """
        self.iteration = start
        self.given_names = set()
        self.misnumbered = set()
        self.is_config_due = False
        self.early_stop_reason = ""
        self.checkpoints.forget_scores()
        self.results.forget_evaluations()
        self.record(*revived)

    def record_origin(self) -> None:
        """Record the command, the code and the environment."""
        origin = self.description.origin
        self.segment.append_later("record the code", lambda: [with_code(origin)])

    def record_config(self, iteration: int) -> None:
        """Record the config, and make it and its test sets those of the run."""
        self._is_described = True
        self.is_config_due = False
        config = self.description.config
        if config:
            self.segment.append_later("record the config", lambda: config.records(iteration))
            self._note_test_sets(config.datasets("test"))

    def record_weights_url(self, url: str) -> None:
        """Record the URL that the model's weights came from, if any. Its query may hold a signature."""
        if url:
            self.record(records.Loaded(url=without_credentials(url.partition("?")[0])))

    def record_size(self, model: Module | None) -> None:
        """Record the model's number of parameters."""
        if hasattr(model, "parameters"):
            self.segment.append(parameter_count(model))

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

    def define(self, iteration: int, definition: Definition) -> None:
        """Add a new use of a name to the table `evaluations`, and log it unless it is the obvious one."""
        if not self.evaluation_names.add(definition):
            return
        table = self.evaluation_names.table(iteration)
        if table:
            self.record(table)
            if not definition.is_plain or definition.meaning.model == SECOND_MODEL:
                logger.info("At iteration %d, %s", iteration, definition.sentence())

    def claim_for_unseen(self, iteration: int, stem: str, number: str) -> bool:
        """Claim a name for results whose evaluation was not seen, and return whether they may have it.

        All that is known of their meaning is the run's config.
        """
        own = self.own_meaning()
        command = shlex.join(self.description.origin.command)
        definition = Definition([stem + number], own, number, command=command, is_plain=not number)
        definition = self.evaluation_names.relate(definition, own)
        if not self.evaluation_names.claim(definition):
            return False
        if number:
            self.define(iteration, definition)
        return True

    def own_meaning(self, is_tta: bool = False) -> Meaning:
        """Return the meaning that has only the test settings of the run's config.

        Those of test-time augmentation count if `is_tta`, and the config has it enabled.
        """
        parameters = self.parameters()
        return Meaning(settings=settings_in(parameters, is_tta and bool(parameters.get("TEST.AUG.ENABLED"))))

    def parameters(self) -> dict[str, Any]:
        """Return the config of the latest training, or in a run without one, of the first evaluation."""
        if self._is_described:
            return self.description.config.parameters if self.description.config else {}
        for segment in self.folder.config_sources():
            for record in segment.records(records.Config.kind):
                if isinstance(record, records.Config):
                    return record.parameters
        return {}

    def note_saved(self, file: Path, iteration: int, weights: str, others: list[str]) -> None:
        """Note a saved checkpoint, so that a later job finds this run by it, and queue it for upload.

        The option `checkpoints` says whether it is uploaded. `weights` and `others` are as in `Save`.
        """
        self._has_saved = True
        name = save_name(file, os.path.realpath(file.parent) == self.directory)
        content = fingerprint(file) if file.is_file() else ""
        classes = self.description.classes
        save = Save(
            name, iteration=iteration, weights=weights, others=others, fingerprint=content, classes=classes
        )
        if is_offered(file, self.options.checkpoints):
            if content:
                self._await_results(file, save)
            else:
                warn_once("Checkpoints are not uploaded, since they are not saved to a local directory.")
        with suppress(OSError):
            self.folder.note_saved(save)

    def complete_final_checkpoint(self, save: Save, finishes_training: bool) -> None:
        """Have the final checkpoint of an earlier job wait for results, if the trackers have it without any.

        With `finishes_training`, that job was cut off in its final evaluation, and this one takes its place.
        It may then have left some of the results, or not have offered the checkpoint at all.
        """
        file = Path(self.directory, save.name)
        if not (is_final(file) and file.is_file() and fingerprint(file) == save.fingerprint):
            return
        self._has_saved |= finishes_training
        offered = [each for each in self.folder.events(Checkpoint) if each.fingerprint == save.fingerprint]
        if offered and (finishes_training or not offered[-1].metrics):
            self._await_results(file, save, offered[-1])
        elif finishes_training and is_offered(file, self.options.checkpoints):
            self._await_results(file, save)

    def due_checkpoints(self, now: float = math.inf, keep_final: bool = False) -> list[Checkpoint]:
        """Take the records of the checkpoints that are ready for upload. See `Checkpoints.take`.

        When the work ends, the best-scoring checkpoint on disk is added. It comes first, so that the final
        model stays the one that a tracker has received last.
        """
        due = list(self.checkpoints.take(now, keep_final))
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

    def _await_results(self, file: Path, save: Save, record: Checkpoint | None = None) -> None:
        """Have a checkpoint wait for its results. `record` is the one that has offered it before, if any."""
        config = self.description.config
        test_sets = len(config.datasets("test")) if config else 1
        record = record or checkpoint_record(self.folder.path, file, save, self.description, {})
        self.checkpoints.saved(file, save, record, test_sets)

    def _best_checkpoint(self) -> list[Checkpoint]:
        """Return a record for the best-scoring checkpoint, or none if the trackers get a best one anyway."""
        best = best_to_offer(self.folder)
        if best is None:
            return []
        file = Path(best["path"])
        save = Save(file.name, iteration=best["iteration"], fingerprint=fingerprint(file))
        return [checkpoint_record(self.folder.path, file, save, self.description, best["metrics"])]

    def _note_test_sets(self, names: list[str]) -> None:
        if names:
            with suppress(OSError):
                self.folder.note_test_sets(names)

    def _end(self) -> End:
        if self.outcome is None:
            return End(status="completed", reason=self.early_stop_reason, iteration=self.iteration)
        reason = shortened(self.outcome.reason)
        return End(status=self.outcome.status, reason=reason, iteration=self.iteration)
