"""Reading `metrics.json`, and giving its rows to attempts."""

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
    """Return a line's iteration and numbers, if it has any, and whether the line is damaged."""
    # A resumed job appends its first row to whatever a killed one has left of its last.
    for text in (line, line[line.rfind('{"') :]):
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            content = json.loads(text, parse_int=float)
            iteration = float(content.pop("iteration"))
            values = {name: value for name, value in content.items() if isinstance(value, float)}
            if iteration.is_integer() and iteration >= 0:
                return int(iteration), values, text != line or len(values) < len(content)
    return 0, {}, bool(line.strip())


class MetricsReader:
    """Reads `metrics.json` into rows, and splits those into attempts."""

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.rows: list[Row] = []
        self.damaged: list[tuple[int, int]] = []  # The number and the offset of each damaged line.
        self._line_number = 0
        self._latest: dict[str, int] = {}  # Each series' iteration, since iterations last went back.
        self._elapsed = 0.0

    def read(self) -> None:
        """Add the file's new lines to the rows."""
        file = self.file
        for offset, line in file.new_lines():
            self._take(offset, line)
        if parse_row(to_text(file.tail))[1]:  # No whole object is the beginning of another.
            self._take(file.offset, to_text(file.tail))
            file.offset += len(file.tail)
            file.tail = b""

    def split(self, trainings: list[Attempt], was_joined: Callable[[str, int], bool]) -> list[Attempt]:
        """Give each row to the logged training that has reached its iteration, or to an unlogged attempt.

        Return the attempts that have rows, in order. An unlogged one begins where iterations go back, or
        have left the write period, unless `was_joined` says that a run has the row after that `first_row`.
        """
        rows = self.rows
        schedule = _WriteSchedule(rows)
        spans = _spans(trainings, schedule)
        # Either file may have lost whole trainings, whose iterations look like any other's. So a row is not
        # of a training that printed another loss there, unless a smoothing of its own makes all differ.
        are_comparable = any(_printed_loss(each, row) == row.loss for row in rows for each in trainings)
        attempts: list[Attempt] = []
        digests: Counter[str] = Counter()
        current = Attempt()
        for row in rows:
            slack = not row.loss  # The final evaluation is stamped one iteration after the last step.
            if row.goes_back or not current.name or row.iteration > spans[current][1] + slack:
                fitting = [
                    each
                    for each in trainings
                    if spans[each][0] <= row.iteration <= spans[each][1] + slack
                    if not are_comparable or _printed_loss(each, row) in (None, row.loss)
                ]
                if fitting:
                    current = fitting[0]
                    trainings = trainings[trainings.index(current) + 1 :]
                elif (
                    not attempts
                    or row.goes_back
                    or (row.loss and current.has_left_loop)
                    or (row.offset in schedule.restarts and not was_joined(current.first_row, row.iteration))
                ):
                    start = likely_start(row.iteration, schedule.period)
                    if start and not row.goes_back:  # Nothing shows that it abandons an earlier step.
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
        """Return what `imported.json` knows a first row by. Journals hold it, so it must not change."""
        ((_, text),) = self.file.texts([row])
        return digest(text[text.rfind('{"') :].strip())

    def _take(self, offset: int, line: str) -> None:
        self._line_number += 1
        iteration, values, is_damaged = parse_row(line)
        if is_damaged:
            self.damaged.append((self._line_number, offset))
        if not values:
            return
        # One write may give rows out of order, as when an evaluation lies before the latest loss.
        # A series by itself only ever goes back in another attempt.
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
    """Return those values that an evaluation has put."""
    if "total_loss" not in values:
        return {name: value for name, value in values.items() if "/" in name}
    tasks = evaluated_tasks(values)
    return {name: value for name, value in values.items() if name.startswith(tasks)} if tasks else None


class _WriteSchedule:
    """When the writers have run. It is worked out only for rows that no log accounts for."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    @cached_property
    def _steps(self) -> list[tuple[Row, int]]:
        """Each training step but the first, with its distance from the one before."""
        steps = (row for row in self.rows if row.loss)
        return [(step, step.iteration - earlier.iteration) for earlier, step in pairwise(steps)]

    @cached_property
    def period(self) -> int:
        """The usual distance between steps. Some loops count from 1, and so write at 20 instead of 19."""
        counts = Counter(gap for step, gap in self._steps if gap > 0 and (step.iteration + 1) % gap <= 1)
        return max(counts, key=lambda gap: (counts[gap], gap == WRITE_PERIOD, gap), default=WRITE_PERIOD)

    @cached_property
    def restarts(self) -> set[int]:
        """The offsets of the steps that follow a write out of turn, which happens only when a loop ends."""
        return {
            step.offset
            for (step, gap), (_, next_gap) in pairwise([*self._steps, (self.rows[0], 0)])
            if gap < self.period and gap != next_gap and (step.iteration - gap + 1) % self.period
        }


def _spans(trainings: list[Attempt], schedule: _WriteSchedule) -> dict[Attempt, tuple[int, float]]:
    """Return the first and the last step that each logged training can have written."""
    spans: dict[Attempt, tuple[int, float]] = {}
    has_printer = any(each.prints for each in trainings)
    returns = [row.iteration for row in schedule.rows if row.goes_back]
    for training, later in pairwise([*trainings, None]):
        assert training
        if training.prints:
            # After an error, the printer names the step that failed, and the row the one before.
            spans[training] = training.prints[0].iteration - 1, training.printed
        elif later and has_printer:
            spans[training] = training.start, training.start
        elif (
            later and later.start and not any(0 <= each - later.start <= schedule.period for each in returns)
        ):
            spans[training] = training.start, later.start - 1
        else:
            spans[training] = training.start, math.inf
    return spans


def _printed_loss(training: Attempt, row: Row) -> str | None:
    line = training.print_from(row.iteration)
    if line and row.loss and line.iteration == row.iteration:
        return line.loss
    return None
