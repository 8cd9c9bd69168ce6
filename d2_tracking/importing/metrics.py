"""Parses detectron2's `metrics.json` into rows, and decides which attempt wrote each.

Every job in an output directory appends to the same file, and nothing in it marks where a new one begins.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from ..journal.rules import Values, evaluated_tasks
from ..util import digest
from .attempts import WRITE_PERIOD, Attempt, Row, likely_start, scalars_key
from .growing_file import GrowingFile, to_text


def parse_row(line: str) -> tuple[int, Values, bool]:
    """Return a line's iteration, its numbers by series, and whether it is damaged.

    A damaged line may still have some numbers. An empty line has none, and is not damaged.
    """
    # A resumed job appends its first row to whatever a killed one has left of its last.
    for text in (line, line[line.rfind('{"') :]):
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            content = json.loads(text, parse_int=float)
            iteration = float(content.pop("iteration"))
            values = {name: value for name, value in content.items() if isinstance(value, float)}
            if iteration.is_integer() and iteration >= 0:
                is_damaged = text != line or len(values) < len(content)
                return int(iteration), values, is_damaged
    return 0, {}, bool(line.strip())


class MetricsReader:
    """Reads `metrics.json` into rows, and splits those into attempts."""

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.rows: list[Row] = []
        self.damaged: list[tuple[int, int]] = []  # The number and the offset of each damaged line.
        self._line_number = 0
        self._latest: dict[str, int] = {}  # Each series' latest iteration. Cleared when one goes back.
        self._elapsed = 0.0

    def read(self) -> None:
        """Add the file's new lines to the rows."""
        file = self.file
        for offset, line in file.new_lines():
            self._add_line(offset, line)
        # A whole JSON object cannot be the beginning of a longer one, so it need not wait for its newline.
        tail = to_text(file.tail)
        _, values, _ = parse_row(tail)
        if values:
            self._add_line(file.offset, tail)
            file.offset += len(file.tail)
            file.tail = b""

    def split(self, trainings: list[Attempt], was_joined: Callable[[str, int], bool]) -> list[Attempt]:
        """Add each row to an attempt, and return the attempts that have got rows, in order.

        A row goes to the next of the logged `trainings` that has reached its iteration. Rows that fit none
        make attempts without a log. Such an attempt begins where iterations go back, where training goes on
        after a logged loop has ended, or after a write out of turn.

        A write out of turn is ignored if an earlier import has not split there. `was_joined` tells that, from
        the attempt's `first_row` and the iteration that follows the write.
        """
        rows = self.rows
        schedule = _WriteSchedule(rows)
        spans = _spans(trainings, schedule)
        # Either file may have lost whole trainings, whose iterations look like any other's. So a row does not
        # go to a training that has printed another loss at its iteration. But if no loss agrees at all, the
        # printer smooths in its own way, and losses prove nothing.
        are_comparable = any(_printed_loss(each, row) == row.loss for row in rows for each in trainings)
        attempts: list[Attempt] = []
        digests: Counter[str] = Counter()  # Two attempts may have the same first row.
        current = Attempt()
        for row in rows:
            slack = 0 if row.loss else 1  # The final evaluation is stamped one iteration after the last step.
            if row.goes_back or not current.name or row.iteration > spans[current][1] + slack:
                fitting = [
                    each for each in trainings if spans[each][0] <= row.iteration <= spans[each][1] + slack
                ]
                if are_comparable:
                    fitting = [each for each in fitting if _printed_loss(each, row) in (None, row.loss)]
                if fitting:
                    current = fitting[0]
                    trainings = trainings[trainings.index(current) + 1 :]
                elif not attempts or _begins_attempt(row, current, schedule, was_joined):
                    start = likely_start(row.iteration, schedule.period)
                    if start and not row.goes_back:  # Nothing shows that this resume abandons a step.
                        start = max(start, current.iteration + 1)
                    current = Attempt(trains=True, start=start)
            if not current.rows:
                row_digest = self._digest(row)
                digests[row_digest] += 1
                current.first_row = f"{row_digest} #{digests[row_digest]}"
                attempts.append(current)
            current.rows.append(row)
            if row.scores:
                current.scores.setdefault(row.iteration, {}).update(row.scores)
        return attempts

    def _digest(self, row: Row) -> str:
        """Return a digest of a row's text. Runs have it in `imported.json`, so it must not change."""
        ((_, text),) = self.file.texts([row])
        return digest(text[text.rfind('{"') :].strip())

    def _add_line(self, offset: int, line: str) -> None:
        self._line_number += 1
        iteration, values, is_damaged = parse_row(line)
        if is_damaged:
            self.damaged.append((self._line_number, offset))
        if not values:
            return
        # One write may give rows out of order, as when an evaluation lies before the latest loss.
        # So each series is compared with itself, and goes back only when another attempt begins.
        goes_back = any(self._latest.get(name, -1) >= iteration for name in values)
        if goes_back:
            self._latest.clear()
        steps_left = math.nan
        seconds = values.get("time", 0)
        if 0 < seconds < math.inf:
            self._elapsed += seconds * (iteration - self._latest.get("time", iteration))
            steps_left = values.get("eta_seconds", math.nan) / seconds
        self._latest.update(dict.fromkeys(values, iteration))
        loss = f"{values['total_loss']:.4g}" if "total_loss" in values else ""
        key = scalars_key(iteration, values)
        self.rows.append(
            Row(iteration, offset, key, loss, goes_back, self._elapsed, steps_left, _scores(values))
        )


def _scores(values: Values) -> Values | None:
    """Return the results of evaluations among a row's values, or None for a training step without any."""
    if "total_loss" not in values:
        return {name: value for name, value in values.items() if "/" in name}
    tasks = evaluated_tasks(values)
    if not tasks:
        return None
    return {name: value for name, value in values.items() if name.startswith(tasks)}


class _WriteSchedule:
    """The iterations at which the writers have run, as far as the rows show.

    Its properties are lazy, since only rows that no log accounts for need them.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    @cached_property
    def _steps(self) -> list[tuple[Row, int]]:
        """Each row of a training step but the first, with the iterations since the one before."""
        steps = (row for row in self.rows if row.loss)
        return [(step, step.iteration - earlier.iteration) for earlier, step in pairwise(steps)]

    @cached_property
    def period(self) -> int:
        """The most common number of iterations between two writes. A tie goes to detectron2's default."""
        # Only a write at the end of a period counts. Some loops count from 1, and write at 20 instead of 19.
        counts = Counter(gap for step, gap in self._steps if gap > 0 and (step.iteration + 1) % gap <= 1)
        return max(counts, key=lambda gap: (counts[gap], gap == WRITE_PERIOD, gap), default=WRITE_PERIOD)

    @cached_property
    def restarts(self) -> set[int]:
        """The offsets of the rows that follow a write out of turn. Writers do that only when a loop ends."""
        offsets = set()
        for (step, gap), (_, next_gap) in pairwise([*self._steps, (self.rows[0], 0)]):
            follows_write_out_of_turn = (step.iteration - gap + 1) % self.period
            # A short gap that repeats is a new period.
            if follows_write_out_of_turn and gap < self.period and gap != next_gap:
                offsets.add(step.offset)
        return offsets


def _spans(trainings: list[Attempt], schedule: _WriteSchedule) -> dict[Attempt, tuple[int, float]]:
    """Return the first and the last iteration at which each logged training can have written a step."""
    spans: dict[Attempt, tuple[int, float]] = {}
    has_printer = any(each.prints for each in trainings)
    rewinds = [row.iteration for row in schedule.rows if row.goes_back]
    for training, later in pairwise([*trainings, None]):
        assert training
        if training.prints:
            # After an error, the printer names the step that failed, and the row the one before.
            spans[training] = (training.prints[0].iteration - 1, training.printed)
        elif later and has_printer:  # The training has ended before its first write.
            spans[training] = (training.start, training.start)
        elif later and later.start and not any(0 <= at - later.start <= schedule.period for at in rewinds):
            # No row goes back to where the next training resumes, so this one has not written beyond that.
            spans[training] = (training.start, later.start - 1)
        else:
            spans[training] = (training.start, math.inf)
    return spans


def _begins_attempt(
    row: Row, previous: Attempt, schedule: _WriteSchedule, was_joined: Callable[[str, int], bool]
) -> bool:
    """Return whether a row that fits no logged training begins an attempt, or else continues `previous`."""
    if row.goes_back or (row.loss and previous.has_left_loop):
        return True
    return row.offset in schedule.restarts and not was_joined(previous.first_row, row.iteration)


def _printed_loss(training: Attempt, row: Row) -> str | None:
    """Return the loss that a training has printed at the iteration of a step's row, or None."""
    line = training.print_from(row.iteration)
    if line and row.loss and line.iteration == row.iteration:
        return line.loss
    return None
