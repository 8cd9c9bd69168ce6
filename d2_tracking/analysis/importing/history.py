"""One run's attempts and results, and the names of results that only the log has."""

import itertools
import math
import re
from contextlib import suppress

from ...journal.folder import RunFolder
from ..redacted_config import differences_in_testing
from .attempts import Attempt, LoggedResult, Values

_LOGGED_PRECISION = 6e-5  # The log has four decimals.
_CELL = re.compile(r"(?<=\|) (.*?) *\| (\S+) *(?=\|)")


class History:
    """It is worked out from the job's files alone, so every import gives a result the same name."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.trainings: list[Attempt] = []
        self.test_sets: list[str] = []
        self._logged: dict[int, Values] = {}
        self._meanings: dict[str, str] = {}  # For each name, how the config of its evaluations differs.

    def add_training(self, attempt: Attempt) -> int | None:
        """Return the iteration from which it abandons what earlier attempts have recorded."""
        rewind = None
        if self.trainings:
            # A finished training stamps its final evaluation with the iteration where a longer one resumes.
            start = attempt.start or 0
            rewind = start + any(
                a.has_trained_to_the_end and a.max_iteration == start for a in self.trainings
            )
            self._logged = {at: values for at, values in self._logged.items() if at < rewind}
        self.trainings.append(attempt)
        self.test_sets = attempt.test_sets() or self.test_sets
        return rewind

    def scores_at(self, iteration: int) -> Values:
        found: Values = {}
        for attempt in self.trainings:
            is_abandoning = (attempt.start or 0) < iteration
            found = ({} if is_abandoning else found) | attempt.scores.get(iteration, {})
        return self._logged.get(iteration, {}) | found

    def add_result(self, attempt: Attempt, result: LoggedResult, iteration: int) -> tuple[Values, str]:
        """Name a logged result as a tracked job would, and return those of its series that are new.

        The second value says what the name stands for, if it has a number.
        """
        self.test_sets = self.test_sets or attempt.test_sets() or [result.dataset or ""]
        dataset = result.dataset or next(iter(attempt.test_sets()), None)
        plain = result.task if dataset is None or self.test_sets == [dataset] else f"{dataset}/{result.task}"
        differences, held = self._differences(attempt), self.scores_at(iteration)
        for number in itertools.count(2 if differences else 1):
            name = plain if number == 1 else f"{plain}_{number}"
            values = {f"{name}/{score}": value for score, value in result.values.items()}
            is_free = all(is_same(value, held.get(series, value)) for series, value in values.items())
            if is_free and self._meanings.setdefault(name, differences) == differences:
                break
        values |= {f"{name}/AP-{label}": value for label, value in per_class(result).items()}
        new = {series: value for series, value in values.items() if series not in held}
        self._logged.setdefault(iteration, {}).update(new)
        how = f", with {differences}" if differences else ""
        return new, "" if name == plain else f"At iteration {iteration}, {name} is a further evaluation{how}."

    def _differences(self, attempt: Attempt) -> str:
        own = next((each.config for each in reversed(self.trainings) if each.config), None)
        if attempt.trains or not (own and attempt.config):
            return ""
        return differences_in_testing(own.parameters, attempt.config.parameters, is_tta=False)


def is_same(one: float, other: float) -> bool:
    return abs(one - other) <= _LOGGED_PRECISION or (math.isnan(one) and math.isnan(other))


def is_in_rows(attempt: Attempt, result: LoggedResult) -> bool:
    """Return whether `metrics.json` has a logged result too, under whatever name."""
    before, after = attempt.between(result.position)
    return any(
        all(
            any(name.endswith(f"/{score}") and is_same(value, each) for name, each in scores.items())
            for score, value in result.values.items()
        )
        for iteration, scores in attempt.scores.items()
        if before <= iteration <= (math.inf if after is None or result.position.is_after_loop else after)
    )


def per_class(result: LoggedResult) -> Values:
    """Return each class's AP from the table that `COCOEvaluator` logs, in the order of the classes."""
    found = {}
    for line in result.per_class.lines[2:] if result.per_class else ():
        for label, text in _CELL.findall(line):
            with suppress(ValueError):
                found[label] = float(text)
    return found
