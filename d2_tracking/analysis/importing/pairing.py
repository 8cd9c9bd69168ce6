"""Giving each row of `metrics.json` to the attempt that wrote it.

Either file may lack attempts that the other has, and a resume need not go back. The total loss, which both
files have, says most. Where it is missing, the iterations decide.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from .attempts import WRITER_PERIOD, Attempt, Row, likely_start
from .metrics import Line


class Pairing:
    """Merges the log's attempts with the rows of `metrics.json`, as both files grow."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []  # Those of the log, and those that only have rows, in order.
        self._logged = 0
        self._current: Attempt | None = None
        self._later: list[Attempt] = []  # The trainings of the log that follow the current one.
        self._period = WRITER_PERIOD
        self._has_prints = False
        self._confirmed: set[Attempt] = set()  # Those whose first printed loss some row has.
        self._damaged = 0
        self._digests: Counter[str] = Counter()

    def add(self, logged: Sequence[Attempt], lines: Sequence[Line]) -> None:
        """Take all attempts that the log has so far, and the new lines of `metrics.json`."""
        self.attempts += logged[self._logged :]
        self._logged = len(logged)
        rows = [line.row for line in lines if line.row]
        self._survey(rows)
        returns = [row for row in reversed(rows) if row.goes_back]
        for line in lines:
            self._damaged += line.is_damaged
            if row := line.row:
                if row.goes_back:
                    returns.pop()
                self._turn_to(self._writer_of(row, returns[-1] if returns else None))
                self._give(row, line)
            if self._current:
                self._current.damaged_rows += self._damaged
                self._damaged = 0

    def _survey(self, rows: Sequence[Row]) -> None:
        self._has_prints = any(attempt.prints for attempt in self.attempts)
        self._later = self._trainings_after(self._current)
        firsts = {a: (a.prints[0].iteration, a.prints[0].loss) for a in self._later if a.prints}
        seen = set(firsts.values()).intersection((row.iteration, row.loss) for row in rows)
        self._confirmed |= {attempt for attempt, first in firsts.items() if first in seen}
        steps = Counter(b - a for a, b in pairwise(row.iteration for row in rows if row.loss) if b > a)
        self._period = steps.most_common(1)[0][0] if steps.total() > 1 else self._period

    def _writer_of(self, row: Row, next_return: Row | None) -> Attempt:
        current = None if row.goes_back else self._current
        if current and not self._later:
            return current
        for attempt in [current, *self._later] if current else self._later:
            if _has_printed(attempt, row):
                return attempt
        if current and row.iteration <= self._reach(current, next_return):
            return current
        for attempt in self._later:
            is_anothers = attempt in self._confirmed and row.loss
            if not is_anothers and (attempt.start or 0) <= row.iteration <= self._reach(attempt, next_return):
                return attempt
        return current or self._unlogged(row)

    def _reach(self, attempt: Attempt, next_return: Row | None) -> float:
        """Return the highest iteration that an attempt can have written."""
        later = self._later if attempt is self._current else self._trainings_after(attempt)
        if not later or not attempt.name:
            return math.inf
        if self._has_prints:  # The final evaluation is stamped one iteration later.
            return (attempt.prints[-1].iteration if attempt.prints else attempt.start or 0) + 1
        # Rows beyond the next attempt's start are this one's only if that attempt is seen to go back.
        resumed_at = later[0].start or 0
        is_seen = next_return and resumed_at <= next_return.iteration <= resumed_at + self._period
        return math.inf if is_seen else resumed_at

    def _unlogged(self, row: Row) -> Attempt:
        attempt = Attempt("", start=likely_start(row.iteration, self._period))
        place = self.attempts.index(self._later[0]) if self._later else len(self.attempts)
        self.attempts.insert(place, attempt)
        return attempt

    def _turn_to(self, attempt: Attempt) -> None:
        if attempt is not self._current:
            self._current, self._later = attempt, self._trainings_after(attempt)

    def _give(self, row: Row, line: Line) -> None:
        attempt = self._current
        assert attempt
        if not attempt.rows:
            self._digests[line.digest] += 1
            attempt.first_row = f"{line.digest} #{self._digests[line.digest]}"
        attempt.rows.append(row)
        if line.scores:
            attempt.scores.setdefault(row.iteration, {}).update(line.scores)
        if line.is_last:
            attempt.max_iteration = row.iteration + 1

    def _trainings_after(self, attempt: Attempt | None) -> list[Attempt]:
        following = self.attempts[self.attempts.index(attempt) + 1 :] if attempt else self.attempts
        return [each for each in following if each.trains]


def _has_printed(attempt: Attempt, row: Row) -> bool:
    """After an error, the printer names the iteration that failed, and the row the one before."""
    index = bisect_left(attempt.prints, (row.iteration,))
    near = (each for each in attempt.prints[index : index + 2] if each.iteration <= row.iteration + 1)
    return bool(row.loss) and any(each.loss == row.loss for each in near)
