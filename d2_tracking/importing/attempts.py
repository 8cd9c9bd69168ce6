"""What a job's files say about one training or one evaluation outside training, and when that was.

The log's stamps have no year and no time zone.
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

WRITE_PERIOD = 20  # detectron2's default, in iterations.

# What a log's clock shows, in seconds since the New Year before its first line. Every year has 366 days.
Stamp: TypeAlias = int

DAY = 24 * 3600
_YEAR = 366 * DAY
_NEW_YEAR = datetime(2000, 1, 1)  # Of a leap year.


@dataclass(eq=False)
class Setup:
    """What `default_setup` logs, once for each process."""

    ranks: str = ""
    environment: list[str] = field(default_factory=list)
    arguments: str = ""  # The `argparse.Namespace`, as Python prints it.
    config: list[str] = field(default_factory=list)  # The lines of a yacs config. A LazyConfig is not logged.
    directory: PurePath | None = None  # The output directory, as the job called it.
    could_not_save: bool = False  # Whether its config was more than YAML can hold.


class Line(NamedTuple):
    """A line of the log. Its text is read again when it is needed."""

    iteration: int  # The one that `CommonMetricPrinter` has printed last.
    offset: int
    stamp: Stamp
    loss: str = ""  # The total loss to four digits, if this line prints it.


class Row(NamedTuple):
    """A line of `metrics.json`. Its values are read again when they are needed."""

    iteration: int
    offset: int
    key: int  # Its `scalars_key`.
    loss: str  # As a `Line` has it. Only the row of a training step has one.
    goes_back: bool  # Whether one of its series was at this iteration or beyond already.
    elapsed: float  # Seconds of training since the file's first row, by the series `time`.
    steps_left: float  # By the series `eta_seconds`, or NaN.
    scores: Values | None  # The results of evaluations among its values.


class LogPosition(NamedTuple):
    """How far an attempt had come when it logged something."""

    stamp: Stamp
    printed: int  # The iteration of the last print.
    inferences: int  # Since that print.
    is_after_loop: bool


class Error(NamedTuple):
    stamp: Stamp
    traceback: list[str]
    rank: str = ""  # Empty for rank 0.


class LoggedSave(NamedTuple):
    attempt: "Attempt"
    path: PurePath  # Within the output directory, which may have moved since.
    position: LogPosition
    line: int  # Its index among the attempt's lines.

    @property
    def iteration(self) -> int:
        if is_final(self.path):
            return (self.attempt.max_iteration or self.attempt.iteration + 1) - 1
        numbered = numbered_iteration(self.path)
        if numbered is None:
            return self.attempt.iteration_at(self.position)
        return numbered


class LoadedCheckpoint(NamedTuple):
    """A checkpoint that an attempt has loaded."""

    path: PurePath = PurePath()
    is_foreign: bool = False  # Whether it lies outside the output directory.
    save: LoggedSave | None = None

    @property
    def iteration(self) -> int:
        """It is 0 if neither the log nor the name tells."""
        if self.save:
            return self.save.iteration
        return numbered_iteration(self.path) or 0


class LoggedResult(NamedTuple):
    """One task's scores on one data set, as `print_csv_format` logs them."""

    position: LogPosition
    dataset: str
    task: str
    weights: LoadedCheckpoint
    per_class: list[str]  # The lines of `COCOEvaluator`'s table.
    csv: list[str]  # The names of the scores, and then their values.


@dataclass(eq=False)
class Attempt:
    """One training or evaluation, with its lines of the log, its rows of `metrics.json`, or both."""

    name: str = ""  # When its log begins, by which a later import knows it. It is empty without a log.
    began: Stamp = 0
    last: Stamp = 0
    setup: Setup = field(default_factory=Setup)
    lines: list[Line] = field(default_factory=list)
    longest_pause: int = 0
    marks: list[str] = field(default_factory=list)  # Patterns of lines that a tracked job's journal has too.
    mentions_tracking: bool = False
    weights: LoadedCheckpoint = LoadedCheckpoint()

    trains: bool = False
    start: int = 0  # The first iteration.
    started: Stamp = 0
    has_hooks: bool = False  # Whether detectron2's own loop runs it.
    scaled: dict[str, int] = field(default_factory=dict)  # What `auto_scale_workers` has changed, by key.
    prints: list[Line] = field(default_factory=list)
    printed: int = -1  # The iteration of the last print, or else the one before the start.
    has_saved_final: bool = False
    has_left_loop: bool = False
    error: Error | None = None

    results: list[LoggedResult] = field(default_factory=list)
    has_evaluated: bool = False
    inferences: int = 0  # Since the last print.
    is_evaluating: bool = False
    lacks_evaluator: bool = False

    rows: list[Row] = field(default_factory=list)
    scores: dict[int, Values] = field(default_factory=dict)  # Those of the rows, by iteration.
    first_row: str = ""  # A digest, by which a later import knows an attempt that has no log.
    config: RedactedConfig | None = None

    @property
    def id(self) -> str:
        return self.name or self.first_row

    @property
    def last_step(self) -> Row | None:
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
        """The config's, unless the ETA has run out. In older versions the last ETA is that of one step."""
        limit = self.parameter("SOLVER.MAX_ITER", "train.max_iter")
        step = self.last_step
        if step and step.steps_left < 2 and limit != step.iteration + 2:
            return step.iteration + 1
        return limit

    @property
    def has_trained_to_the_end(self) -> bool:
        step = self.last_step
        has_steps_left = step and step.steps_left >= 2
        return self.has_saved_final or (self.iteration + 1 == self.max_iteration and not has_steps_left)

    def parameter(self, *keys: str) -> int | None:
        """Return the config's whole number under the first of these keys that has one."""
        parameters = (self.config.parameters if self.config else {}) | self.scaled
        return next((value for value in map(parameters.get, keys) if isinstance(value, int)), None)

    def test_sets(self) -> list[str]:
        return self.config.datasets("test") if self.config else []

    def print_from(self, iteration: int) -> Line | None:
        """Return the first print at or after an iteration."""
        index = bisect_left(self.prints, (iteration,))
        return self.prints[index] if index < len(self.prints) else None

    def has_written_since(self, position: LogPosition) -> bool:
        """Return whether the writers have had a whole turn since a position."""
        return any(each.iteration > position.printed for each in self.prints[-2:-1])

    def iteration_at(self, position: LogPosition) -> int:
        """Return the iteration of the latest evaluation at a position, which the log does not state."""
        if position.is_after_loop and self.max_iteration and self.has_trained_to_the_end:
            # `EvalHook` stamps the final evaluation one iteration later.
            return self.max_iteration - 1 + (self.has_hooks and self.has_left_loop)
        if not position.inferences:
            return max(position.printed, 0)
        after = self.print_from(position.printed + 1)
        period = self.parameter("TEST.EVAL_PERIOD", "train.eval_period")
        if period:
            earlier = (position.inferences - 1) // max(1, len(self.test_sets()))
            due = ((position.printed + 1) // period + 1 + earlier) * period - 1
            if due <= (after.iteration if after else position.printed + WRITE_PERIOD):
                return due
        return after.iteration if after else max(position.printed, 0)


def numbered_iteration(checkpoint: PurePath) -> int | None:
    """Return the iteration in a name that `PeriodicCheckpointer` has given."""
    found = re.search(r"_(\d{7,})\.pth$", checkpoint.name)
    return found and int(found[1])


def likely_start(first_written: int, period: int = WRITE_PERIOD) -> int:
    """Return where a training began that does not say so, from the first iteration that it wrote."""
    if period > 1 and first_written <= period:
        return 0
    return first_written - first_written % period


def scalars_key(iteration: int, values: Values) -> int:
    """Return what tells a record of scalars from its attempt's others, whichever file it was read from."""
    return hash(f"{iteration} {next(iter(values.values()), 0):.4f}")  # The log has four decimals.


@lru_cache(maxsize=16)
def parse_stamp(text: str) -> Stamp | None:
    """Read "MM/DD HH:MM:SS" as a time in the first year, if there is such a time."""
    with suppress(ValueError):
        return int((datetime.fromisoformat("2000-" + text.replace("/", "-")) - _NEW_YEAR).total_seconds())
    return None


def following(stamp: Stamp, earlier: Stamp) -> Stamp:
    """Put a stamp into the first year in which it follows another. Clocks may step back by up to a day."""
    return earlier - DAY + (stamp - earlier + DAY) % _YEAR


def time_of(stamp: Stamp, first_year: int) -> float:
    """Return a stamp's epoch seconds in this machine's time zone."""
    years, seconds = divmod(stamp, _YEAR)
    date = _NEW_YEAR + timedelta(seconds=seconds)
    return time.mktime((first_year + years, *date.timetuple()[1:6], 0, 0, -1))


def first_year_of(stamp: Stamp, moment: float) -> int:
    """Return the latest year in which a log can begin if a stamp is to be at most a day after a moment."""
    year = time.localtime(moment + DAY).tm_year - stamp // _YEAR
    return year - (time_of(stamp, year) > moment + DAY)
