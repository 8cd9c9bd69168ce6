"""A run's results, and the names of those that only the log has."""

import itertools
import math
import re
from contextlib import suppress

from ...journal.checkpoints import MOST_METRICS, overall
from ...journal.records import End, Scalars
from ...journal.series import Points, as_series, headlines_of
from ..redacted_config import RedactedConfig, differences_in_testing
from .attempts import Attempt, LoggedResult, Values
from .directory import JobDirectory

_CELL = re.compile(r"(?<=\|) (.*?) *\| (-?\d+(?:\.\d+)?|nan) *(?=\|)")


class RunResults:
    """The evaluations of one run. They come from the job's files alone, so every import names them alike."""

    def __init__(self) -> None:
        self.test_sets: list[str] = []
        self._finished_at: set[int | None] = set()  # Each `max_iteration` that has been reached.
        self._config: RedactedConfig | None = None
        self._scores: dict[int, Values] = {}
        self._meanings: dict[str, str] = {}  # For each name, how the config of its evaluations differs.

    def rewind_for(self, training: Attempt) -> int:
        """Return the iteration from which a training abandons what earlier ones have recorded."""
        # A finished training stamps its final evaluation with the iteration where a longer one resumes.
        return training.start + (training.start in self._finished_at)

    def add(self, job: JobDirectory, attempt: Attempt, end: End | None) -> list[Scalars]:
        """Take the run's next attempt, and return those of its logged results that `metrics.json` lacks."""
        if attempt.trains:
            rewind = self.rewind_for(attempt)
            self._scores = {at: values for at, values in self._scores.items() if at < rewind} | attempt.scores
            self._config = attempt.config or self._config
            self.test_sets = attempt.test_sets() or self.test_sets
            if attempt.has_trained_to_the_end:
                self._finished_at.add(attempt.max_iteration)
        logged = []
        for result in attempt.results:
            is_due = end or attempt.has_written_since(result.position)
            if is_due and _scores_of(result) and not _is_in_rows(attempt, result):
                iteration = result.weights.iteration
                if attempt.trains:
                    iteration = attempt.iteration_at(result.position)
                values = self._name(job, attempt, result, iteration)
                logged.append(
                    Scalars(time=job.time_of(result.position.stamp), iteration=iteration, values=values)
                )
        return [each for each in logged if each.values]

    def _name(self, job: JobDirectory, attempt: Attempt, result: LoggedResult, iteration: int) -> Values:
        """Name a logged result as a tracked job would, and return those of its series that are new."""
        self.test_sets = self.test_sets or attempt.test_sets() or [result.dataset]
        dataset = result.dataset or next(iter(attempt.test_sets()), "")
        plain = result.task
        if dataset and self.test_sets != [dataset]:
            plain = f"{dataset}/{plain}"
        differences = ""
        if self._config and attempt.config:
            differences = differences_in_testing(self._config.parameters, attempt.config.parameters, False)
        held = self._scores.get(iteration, {})
        for number in itertools.count(1 + bool(differences)):
            name = plain if number == 1 else f"{plain}_{number}"
            values = {f"{name}/{score}": value for score, value in _scores_of(result).items()}
            is_free = all(
                f"{held.get(series, value):.4f}" == f"{value:.4f}" for series, value in values.items()
            )
            if is_free and self._meanings.setdefault(name, differences) == differences:
                break
        values |= {f"{name}/AP-{label}": value for label, value in per_class(result).items()}
        self._scores[iteration] = values | held
        if name != plain:
            how = differences and f", with {differences}"
            job.note(f"At iteration {iteration}, {name} is a further evaluation{how}.")
        return {series: value for series, value in values.items() if series not in held}

    def of_checkpoint(self, iteration: int, is_final: bool) -> Values:
        """Return a checkpoint's overall results. The final ones are stamped one step later."""
        scores = self._scores.get(iteration, {}) | self._scores.get(iteration + is_final, {})
        return dict(itertools.islice(overall(scores).items(), MOST_METRICS))

    def headline(self) -> tuple[str, Points]:
        series = as_series(Scalars(iteration=at, values=values) for at, values in self._scores.items())
        return next(((name, series[name]) for name in headlines_of(series)), ("", []))


def per_class(result: LoggedResult) -> Values:
    """Return each class's AP from the table that `COCOEvaluator` logs, in the order of the classes."""
    cells = (cell for line in result.per_class[2:] for cell in _CELL.findall(line))
    return {label: float(text) for label, text in cells}


def _scores_of(result: LoggedResult) -> Values:
    with suppress(ValueError):
        names, values = (line.split(",") for line in result.csv[:2])
        return dict(zip(names, map(float, values), strict=True))
    return {}


def _as_logged(scores: Values) -> set[str]:
    return {f"{value:.4f}" for value in scores.values()}


def _is_in_rows(attempt: Attempt, result: LoggedResult) -> bool:
    """Return whether `metrics.json` has a logged result too, under whatever name."""
    printed = result.position.printed
    after = attempt.print_from(printed + 1)
    last = after.iteration + 1 if after else math.inf
    written = (scores for iteration, scores in attempt.scores.items() if printed <= iteration <= last)
    return any(_as_logged(_scores_of(result)) <= _as_logged(scores) for scores in written)
