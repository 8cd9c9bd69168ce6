"""`Attempt`: what a job's files say about one training, or one evaluation outside training.

The module also has the arithmetic of the log's time stamps, which have no year and no time zone.
"""

import re
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from ..analysis.redacted_config import RedactedConfig
from ..journal.checkpoints import is_final
from ..journal.rules import Values

WRITE_PERIOD = 20  # The iterations between two turns of detectron2's writers, by default.

# A time in the log, in seconds since the New Year before its first line. Every year counts as 366 days.
Stamp: TypeAlias = int

DAY = 24 * 3600
_YEAR = 366 * DAY
_NEW_YEAR = datetime(2000, 1, 1)  # A leap year, so that a stamp of 29 February can be read.


@dataclass(eq=False)
class LoggedSetup:
    """What detectron2's `default_setup` logs, once for each process."""

    ranks: str = ""  # The world size.
    environment: list[str] = field(default_factory=list)  # The lines of `collect_env_info`.
    arguments: str = ""  # The `argparse.Namespace`, as Python prints it.
    config: list[str] = field(default_factory=list)  # The lines of a yacs config. A LazyConfig is not logged.
    directory: PurePath | None = None  # The output directory, as the job called it.
    could_not_save: bool = False  # Whether the config held something that YAML cannot.


class Line(NamedTuple):
    """A line of the log. To save memory, its text is read from the file again when it is needed."""

    iteration: int  # The last that `CommonMetricPrinter` has printed, on this line or before.
    offset: int
    stamp: Stamp
    loss: str = ""  # The total loss to four significant digits, if this line prints it.


class Row(NamedTuple):
    """A line of `metrics.json`. To save memory, its values are read again when they are needed."""

    iteration: int
    offset: int
    key: int  # Its `scalars_key`.
    loss: str  # The total loss, as a `Line` has it. A row that has one is a training step.
    goes_back: bool  # Whether one of its series had reached this iteration already.
    elapsed: float  # The seconds of training since the file's first row, from the series `time`.
    steps_left: float  # From the series `eta_seconds`, or NaN.
    scores: Values | None  # Those of its values that are results of an evaluation.


class LogPosition(NamedTuple):
    """How far an attempt had come when it logged a save or a result, neither of which states an iteration."""

    stamp: Stamp
    printed: int  # The iteration that was printed last.
    inferences: int  # The number of evaluations that have begun since that print.
    is_after_loop: bool


class LoggedError(NamedTuple):
    """An exception that has left the training loop."""

    stamp: Stamp
    traceback: list[str]
    rank: str = ""  # Empty for rank 0.


class LoggedSave(NamedTuple):
    """The log's message that a checkpoint is being saved."""

    attempt: "Attempt"
    path: PurePath  # Relative to the output directory, which may have moved since.
    position: LogPosition
    line: int  # The message's index among the attempt's lines.

    @property
    def iteration(self) -> int:
        """The last iteration that the saved weights were trained for."""
        if is_final(self.path):
            return (self.attempt.max_iteration or self.attempt.iteration + 1) - 1
        numbered = numbered_iteration(self.path)
        if numbered is None:
            return self.attempt.iteration_at(self.position)
        return numbered


class LoadedCheckpoint(NamedTuple):
    """The checkpoint that an attempt has loaded. The defaults stand for none."""

    path: PurePath = PurePath()
    is_foreign: bool = False  # Whether it lies outside the output directory.
    save: LoggedSave | None = None  # None if the log does not show it being saved.

    @property
    def iteration(self) -> int:
        """The checkpoint's iteration, or 0 if neither the log nor the file's name tells it."""
        if self.save:
            return self.save.iteration
        return numbered_iteration(self.path) or 0


class LoggedResult(NamedTuple):
    """One task's scores on one data set, as `print_csv_format` logs them."""

    position: LogPosition
    dataset: str
    task: str
    weights: LoadedCheckpoint
    per_class: list[str]  # The lines of `COCOEvaluator`'s table of classes.
    csv: list[str]  # A line with the names of the scores, and then one with their values.


@dataclass(eq=False)
class Attempt:
    """One training, or one evaluation outside training.

    It has lines of the log, rows of `metrics.json`, or both. A *logged* attempt has lines, and a `name`.
    """

    # From the log.
    name: str = ""  # The time of its first line, and a number. A later import recognises the attempt by it.
    first_stamp: Stamp = 0
    last_stamp: Stamp = 0
    setup: LoggedSetup = field(default_factory=LoggedSetup)
    lines: list[Line] = field(default_factory=list)
    longest_pause: int = 0  # Between two messages, in seconds.
    line_patterns: list[str] = field(default_factory=list)  # They match its journal, if it was tracked.
    mentions_tracking: bool = False  # Whether our own logger has written a line.
    weights: LoadedCheckpoint = LoadedCheckpoint()

    # Its training.
    trains: bool = False
    start: int = 0  # The first iteration.
    start_stamp: Stamp = 0
    has_hooks: bool = False  # Whether detectron2's `TrainerBase` runs the loop, and not a plain script.
    scaled: dict[str, int] = field(default_factory=dict)  # The parameters that `auto_scale_workers` changed.
    prints: list[Line] = field(default_factory=list)  # The lines of `CommonMetricPrinter`.
    printed: int = -1  # The iteration of the last print, or else the one before `start`.
    has_saved_final: bool = False
    has_left_loop: bool = False
    error: LoggedError | None = None

    # Its evaluations.
    results: list[LoggedResult] = field(default_factory=list)
    has_evaluated: bool = False
    inferences: int = 0  # The number of evaluations that have begun since the last print.
    is_evaluating: bool = False
    lacks_evaluator: bool = False

    # From `metrics.json`.
    rows: list[Row] = field(default_factory=list)
    scores: dict[int, Values] = field(default_factory=dict)  # The rows' scores, by iteration.
    first_row: str = ""  # A digest, by which a later import recognises an attempt that has no log.

    config: RedactedConfig | None = None  # From the log or from `config.yaml`.

    @property
    def id(self) -> str:
        return self.name or self.first_row

    @property
    def last_step(self) -> Row | None:
        """The last row that has a total loss."""
        return next((row for row in reversed(self.rows) if row.loss), None)

    @property
    def iteration(self) -> int:
        """The last iteration that is known to have been trained."""
        step = self.last_step
        if step:
            return step.iteration
        if self.name or not self.rows:
            return self.printed
        return self.rows[-1].iteration

    @property
    def max_iteration(self) -> int | None:
        """The `max_iter` of the training, or None if it is unknown.

        It is the config's, unless the ETA has run out. Older versions of detectron2 end on an ETA of one
        step, so that counts as run out too, except where the config says that exactly one step is left.
        """
        limit = self.parameter("SOLVER.MAX_ITER", "train.max_iter")
        step = self.last_step
        if step and step.steps_left < 2 and limit != step.iteration + 2:
            return step.iteration + 1
        return limit

    @property
    def has_no_step_left(self) -> bool:
        """Whether the attempt has resumed at its config's last iteration or beyond, and so only evaluates."""
        return self.trains and not self.last_step and 0 < (self.max_iteration or 0) <= self.start

    @property
    def has_trained_to_the_end(self) -> bool:
        """Whether the final checkpoint was saved, or `max_iteration` was reached and the ETA agrees."""
        step = self.last_step
        has_steps_left = step and step.steps_left >= 2
        return self.has_saved_final or (self.iteration + 1 == self.max_iteration and not has_steps_left)

    def parameter(self, *keys: str) -> int | None:
        """Return the value of the first of these config keys that holds an integer, or None."""
        parameters = self.config.parameters if self.config else {}
        for key in keys:
            value = self.scaled.get(key, parameters.get(key))
            if isinstance(value, int):
                return value
        return None

    def test_sets(self) -> list[str]:
        return self.config.datasets("test") if self.config else []

    def print_from(self, iteration: int) -> Line | None:
        """Return the first print at or after an iteration, or None if there is none yet."""
        index = bisect_left(self.prints, (iteration,))
        return self.prints[index] if index < len(self.prints) else None

    def has_written_since(self, position: LogPosition) -> bool:
        """Return whether `metrics.json` is sure to have what was put in the storage before a position.

        That takes two more prints, since the first comes before `JSONWriter` has had its turn.
        """
        return len(self.prints) > 1 and self.prints[-2].iteration > position.printed

    def iteration_at(self, position: LogPosition) -> int:
        """Return the iteration of the latest evaluation before a position. The log does not state it."""
        if position.is_after_loop and self.max_iteration and self.has_trained_to_the_end:
            if self.has_hooks and self.has_left_loop:
                return self.max_iteration  # `EvalHook` stamps the final evaluation one after the last step.
            return self.max_iteration - 1
        if not position.inferences:
            return max(position.printed, 0)
        next_print = self.print_from(position.printed + 1)
        period = self.parameter("TEST.EVAL_PERIOD", "train.eval_period")
        if period:
            # Each time that an evaluation is due, inference runs once for each test set.
            earlier_rounds = (position.inferences - 1) // max(1, len(self.test_sets()))
            due = ((position.printed + 1) // period + 1 + earlier_rounds) * period - 1
            latest = next_print.iteration if next_print else position.printed + WRITE_PERIOD
            if due <= latest:
                return due
        return next_print.iteration if next_print else max(position.printed, 0)


def numbered_iteration(checkpoint: PurePath) -> int | None:
    """Return the iteration in a name of `PeriodicCheckpointer`'s, such as `model_0000019.pth`, or None."""
    found = re.search(r"_(\d{7,})\.pth$", checkpoint.name)
    return found and int(found[1])


def likely_start(first_written: int, period: int = WRITE_PERIOD) -> int:
    """Estimate the first iteration of a training that does not log it, from the first that it has written."""
    if period > 1 and first_written <= period:
        return 0
    return first_written - first_written % period


def scalars_key(iteration: int, values: Values) -> int:
    """Return a key that tells a record of scalars from the others of its attempt.

    It is made of the iteration and the first value. That is rounded to the log's four decimals, so that a
    result has the same key whether it was read from the log or from `metrics.json`.
    """
    return hash(f"{iteration} {next(iter(values.values()), 0):.4f}")


@lru_cache(maxsize=16)
def parse_stamp(text: str) -> Stamp | None:
    """Read "MM/DD HH:MM:SS" as a stamp in the log's first year. Return None if there is no such date."""
    with suppress(ValueError):
        date = datetime.fromisoformat("2000-" + text.replace("/", "-"))
        return int((date - _NEW_YEAR).total_seconds())
    return None


def stamp_after(stamp: Stamp, earlier: Stamp) -> Stamp:
    """Move a stamp to the first year in which it follows `earlier`. Clocks may step back by up to a day."""
    return earlier - DAY + (stamp - earlier + DAY) % _YEAR


def time_of(stamp: Stamp, first_year: int) -> float:
    """Return a stamp as seconds since the epoch, reading it in this machine's time zone."""
    years, seconds = divmod(stamp, _YEAR)
    date = _NEW_YEAR + timedelta(seconds=seconds)
    return time.mktime((first_year + years, *date.timetuple()[1:6], 0, 0, -1))


def first_year_of(stamp: Stamp, moment: float) -> int:
    """Return the year in which a log begins, given that one of its stamps was written by `moment`.

    That is the latest year that puts the stamp at most a day after `moment`. The day allows for time zones.
    """
    year = time.localtime(moment + DAY).tm_year - stamp // _YEAR
    if time_of(stamp, year) > moment + DAY:
        return year - 1
    return year
