"""What a job's files say about one training, or about one evaluation outside training."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeAlias

from ..redacted_config import RedactedConfig
from .dates import Stamp

Values: TypeAlias = dict[str, float]

WRITER_PERIOD = 20  # detectron2's default, in iterations.


@dataclass
class Message:
    """A message of the log. `lines` are those after its first, and grow as they are read."""

    stamp: Stamp
    text: str
    lines: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Setup:
    """What `default_setup` logs, once for each process."""

    ranks: str = ""
    environment: Message | None = None
    arguments: str = ""  # The `argparse.Namespace`, as Python prints it.
    source: Message | None = None  # The config file that the user gave.
    config: Message | None = None  # The whole config. A LazyConfig is not logged.
    directory: str | None = None  # The output directory, as the job called it.
    could_not_save: bool = False  # Whether its config was more than YAML can hold.

    def argument(self, name: str) -> Any:
        with suppress(SyntaxError, ValueError, AttributeError):
            call: Any = ast.parse(self.arguments, mode="eval").body
            return next((ast.literal_eval(each.value) for each in call.keywords if each.arg == name), None)
        return None


class Print(NamedTuple):
    """A line of `CommonMetricPrinter`."""

    iteration: int
    stamp: Stamp
    loss: str  # The total, to four digits.


class Position(NamedTuple):
    """How far an attempt had come when it logged something."""

    stamp: Stamp
    prints: int
    inferences: int  # Since the last print.
    is_after_loop: bool


class Row(NamedTuple):
    """A line of `metrics.json`. Its values are read again when they are needed."""

    offset: int
    iteration: int
    loss: str  # As a `Print` has it. It is empty if the row has no total loss.
    goes_back: bool
    elapsed: float  # Seconds of training since the file's first row, by the series `time`.


@dataclass
class LoggedSave:
    path: PurePosixPath
    position: Position
    is_finished: bool = False  # Whether the job has logged anything since.


@dataclass
class LoggedResult:
    """One task's scores on one data set, as `print_csv_format` logs them."""

    position: Position
    dataset: str | None
    task: str
    weights: str  # The checkpoint that was last loaded.
    per_class: Message | None
    values: Values = field(default_factory=dict)


@dataclass(eq=False)
class Attempt:
    """It has lines of the log, rows of `metrics.json`, or both."""

    name: str  # When its log begins, by which a later import knows it. It is empty without a log.
    began: Stamp = 0
    last: Stamp = 0
    setup: Setup = field(default_factory=Setup)
    spans: list[list[int]] = field(default_factory=list)  # Where its parts of the log begin and end.
    longest_pause: int = 0
    marks: list[str] = field(default_factory=list)  # Lines that a tracked job would have in its journal.
    mentions_tracking: bool = False
    loaded: str = ""

    start: int | None = None  # The first iteration, if it trains.
    started: Stamp = 0
    has_hooks: bool = False  # Whether detectron2's own loop runs it.
    scaled_batch: int | None = None  # What `auto_scale_workers` has made of the config's.
    max_iteration: int | None = None
    prints: list[Print] = field(default_factory=list)
    saves: list[LoggedSave] = field(default_factory=list)
    has_saved_final: bool = False
    has_left_loop: bool = False
    error: Message | None = None

    results: list[LoggedResult] = field(default_factory=list)
    has_evaluated: bool = False
    inferences: int = 0  # Since the last print.
    is_evaluating: bool = False
    final_evaluations: int = 0  # Those after the loop that have given their results.

    rows: list[Row] = field(default_factory=list)
    first_row: str = ""  # A digest, by which a later import knows an attempt that has no log.
    scores: dict[int, Values] = field(default_factory=dict)  # The rows' results of evaluations.
    damaged_rows: int = 0

    config: RedactedConfig | None = None

    @property
    def trains(self) -> bool:
        return self.start is not None

    @property
    def iteration(self) -> int:
        """The highest that it is known to have reached."""
        printed = self.prints[-1].iteration if self.prints else self.start or 0
        return max([printed, *(row.iteration for row in self.rows[-WRITER_PERIOD:])])

    @property
    def has_trained_to_the_end(self) -> bool:
        limit = self.max_iteration
        return self.has_saved_final or (limit is not None and self.iteration >= limit - 1)

    def position(self, stamp: Stamp) -> Position:
        is_after_loop = self.has_left_loop or self.has_saved_final or not self.trains
        return Position(stamp, len(self.prints), self.inferences, is_after_loop)

    def parameter(self, *keys: str) -> Any:
        """Return the config's value for the first of these keys that it has."""
        parameters = self.config.parameters if self.config else {}
        return next((parameters[key] for key in keys if key in parameters), None)

    def test_sets(self) -> list[str]:
        return self.config.datasets("test") if self.config else []

    def between(self, position: Position) -> tuple[int, int | None]:
        """Return the printed iterations before and after a position. The second is None until it is known."""
        before = self.prints[position.prints - 1].iteration if position.prints else (self.start or 0) - 1
        return before, self.prints[position.prints].iteration if position.prints < len(self.prints) else None

    def iteration_at(self, position: Position) -> int:
        """Return the iteration of the latest evaluation at a position, which the log does not state."""
        before, after = self.between(position)
        if position.is_after_loop and self.max_iteration and self.has_trained_to_the_end:
            return self.max_iteration if self.has_hooks and self.has_left_loop else self.max_iteration - 1
        if not position.inferences:
            return max(before, 0)
        period = self.parameter("TEST.EVAL_PERIOD", "train.eval_period")
        if isinstance(period, int) and period > 0:
            earlier = (position.inferences - 1) // max(1, len(self.test_sets()))
            due = ((before + 1) // period + 1 + earlier) * period - 1
            if due <= (before + WRITER_PERIOD if after is None else after):
                return due
        return max(before, 0) if after is None else after


def numbered_iteration(checkpoint: str) -> int | None:
    """Return the iteration in a name that `PeriodicCheckpointer` has given."""
    found = re.search(r"_(\d{7,})\.pth$", checkpoint)
    return int(found[1]) if found else None


def likely_start(first_written: int, period: int = WRITER_PERIOD) -> int:
    """Return where a training began that does not say so, from the first iteration that it wrote."""
    return 0 if first_written <= period and period > 1 else first_written - first_written % period
