"""Naming the evaluation results of a run's attempts, by the rules of a tracked job."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field

from ..analysis.redacted_config import RedactedConfig
from ..journal.folder import RunFolder
from ..journal.meanings import Definition, EvaluationNames, Meaning, settings_in
from ..journal.records import End, Scalars
from ..journal.redaction import redact
from ..journal.rules import (
    Points,
    Values,
    as_series,
    by_stem,
    checkpoint_metrics,
    contradicts,
    evaluation_suffixes,
    headlines_of,
    is_headline,
    iteration_for,
    iterations_of_same_weights,
    iterations_of_weights,
    rewind_at,
    with_number,
)
from .attempts import Attempt, LoggedResult
from .directory import JobDirectory

# A class and its AP, in `COCOEvaluator`'s table.
_CELL = re.compile(r"(?<=\|) (.*?) *\| (-?\d+(?:\.\d+)?|nan) *(?=\|)")


@dataclass
class AttemptResults:
    """What a run is to have of one attempt's results."""

    further: list[Scalars] = field(default_factory=list)  # Those that no row of its training steps has.
    numbers: dict[str, str] = field(default_factory=dict)  # The number that each stem in those rows gets.

    def renamed(self, values: Values) -> Values:
        """Return a row's values under their names in the run."""
        for stem, number in self.numbers.items():
            values = with_number(values, stem, number)
        return values


class RunResults:
    """Collects the evaluation results of one run's attempts, and names them.

    It is rebuilt from the job's files at every update. Of the run it reads only what the names stand for,
    which never changes, so every import gives a result the same name.
    """

    def __init__(self, run: RunFolder) -> None:
        self.test_sets: list[str] = []
        self.names = EvaluationNames(run)
        self._finished_at: set[int | None] = set()  # Each `max_iteration` that has been reached.
        self._cut_off_at: int | None = None  # That of the latest training, if it has not completed.
        self._config: RedactedConfig | None = None  # Of the latest training.
        self._scores: dict[int, Values] = {}  # By iteration.
        self._is_tracked = False  # Whether the attempt that is being added has claimed its names itself.

    def rewind_for(self, training: Attempt) -> int:
        """Return the iteration from which a training abandons what earlier ones have recorded."""
        return rewind_at(training.start, self._finished_at)

    def is_finished_by(self, attempt: Attempt) -> bool:
        """Return whether an attempt with no step left completes a training that was cut off at its end."""
        return attempt.start == self._cut_off_at

    def add(self, job: JobDirectory, attempt: Attempt, end: End | None, is_tracked: bool) -> AttemptResults:
        """Add the run's next attempt, and return its results. A tracked attempt's use up names too."""
        self._is_tracked = is_tracked
        results = AttemptResults()
        if attempt.has_no_step_left:
            results.further = self._add_rows(job, attempt)
        elif attempt.trains:
            results = self._add_training(attempt)
        if attempt.trains and (self.is_finished_by(attempt) or not attempt.has_no_step_left):
            is_completed = end is not None and end.status == "completed"
            self._cut_off_at = None if is_completed else attempt.max_iteration
        for result in attempt.results:
            # A result waits until it is certain whether `metrics.json` gets it too, with all its digits.
            is_due = end or attempt.has_written_since(result.position)
            if is_due and _scores_of(result) and not _is_in_rows(attempt, result):
                results.further += self._add_logged(job, attempt, result)
        return results

    def _add_training(self, training: Attempt) -> AttemptResults:
        """Add the results in a training's rows. They get a number if the test settings have changed."""
        rewind = self.rewind_for(training)
        self._scores = {at: values for at, values in self._scores.items() if at < rewind}
        self._config = training.config or self._config
        self.test_sets = training.test_sets() or self.test_sets
        if training.has_trained_to_the_end:
            self._finished_at.add(training.max_iteration)
        results = AttemptResults()
        for iteration, values in training.scores.items():
            for stem, group in by_stem(values).items():
                if stem not in results.numbers and any(map(is_headline, group)):
                    numbers = (each for each in evaluation_suffixes() if self._claim(training, stem, each))
                    results.numbers[stem] = next(numbers)
            self._scores[iteration] = results.renamed(values)
        return results

    def _add_rows(self, job: JobDirectory, attempt: Attempt) -> list[Scalars]:
        """Add the results in the rows of an attempt that has no step left, and return those that are new."""
        new = []
        for row in attempt.rows:
            time = job.time_of_row(attempt, row)
            for stem, group in by_stem(row.scores or {}).items():
                new += self._add_further(
                    job, attempt, stem, Scalars(time=time, iteration=attempt.start, values=group)
                )
        return new

    def _add_logged(self, job: JobDirectory, attempt: Attempt, result: LoggedResult) -> list[Scalars]:
        """Add a result that only the log has, and return what is new of it."""
        self.test_sets = self.test_sets or attempt.test_sets() or [result.dataset]
        dataset = result.dataset or next(iter(attempt.test_sets()), "")
        stem = result.task
        if dataset and self.test_sets != [dataset]:
            stem = f"{dataset}/{stem}"
        iteration = result.weights.iteration
        if attempt.has_no_step_left:
            iteration = attempt.start
        elif attempt.trains:
            iteration = attempt.iteration_at(result.position)
        values = {f"{stem}/{score}": value for score, value in _scores_of(result).items()}
        values |= {f"{stem}/AP-{label}": value for label, value in per_class(result).items()}
        record = Scalars(time=job.time_of(result.position.stamp), iteration=iteration, values=values)
        return self._add_further(job, attempt, stem, record)

    def _add_further(self, job: JobDirectory, attempt: Attempt, stem: str, result: Scalars) -> list[Scalars]:
        """Name one task's result, and return a record of those of its values that are new, if any are.

        It gets the first of `bbox`, `bbox_2` and so on that has its meaning, and no other value for the same
        weights.
        """
        iterations = [result.iteration]
        if attempt.has_no_step_left or not attempt.trains:
            iterations = iterations_of_same_weights(result.iteration, self._finished_at)
        earlier = {each: self._scores.get(each, {}) for each in iterations}
        for number in evaluation_suffixes():
            values = with_number(result.values, stem, number)
            is_free = not any(contradicts(values, known) for known in earlier.values())
            if is_free and self._claim(attempt, stem, number):
                break
        iteration = iteration_for(values, result.iteration, earlier)
        new = {series: value for series, value in values.items() if series not in earlier[iteration]}
        self._scores[iteration] = new | earlier[iteration]
        if number:
            explanation = self.names.explain(stem + number, ()) or "a further evaluation"
            job.notify(f"At iteration {iteration}, {stem}{number} stands for: {explanation}.")
        return [Scalars(time=result.time, iteration=iteration, values=new)] if new else []

    def _claim(self, attempt: Attempt, stem: str, number: str) -> bool:
        """Give a name the meaning of an attempt's evaluations, and return whether it may have that.

        The files tell only the test settings. A name without a number is for those of the run's own config.
        """
        own = _meaning_in(self._config)
        meaning = _meaning_in(attempt.config).completed_by(own)
        weights = "the model in training" if attempt.trains else redact(attempt.weights.path.name)
        definition = Definition(
            [stem + number], meaning, number, weights, is_plain=not number, is_imported=True
        )
        definition = self.names.relate(definition, own)
        if definition.differences and not number and not self.names.uses_of(stem):
            return False
        if self._is_tracked:
            return self.names.allows(definition)
        return self.names.claim(definition)

    def of_checkpoint(self, iteration: int, is_final: bool) -> Values:
        """Return the metrics of a checkpoint that was saved at an iteration."""
        scores: Values = {}
        for evaluated in iterations_of_weights(iteration, is_final):
            scores |= self._scores.get(evaluated, {})
        return checkpoint_metrics(scores)

    def headline(self) -> tuple[str, Points]:
        """Return the name and the points of the run's headline series. Both are empty if it has none."""
        series = as_series(Scalars(iteration=at, values=values) for at, values in self._scores.items())
        return next(((name, series[name]) for name in headlines_of(series, self.test_sets)), ("", []))


def per_class(result: LoggedResult) -> Values:
    """Return each class's AP from the table that `COCOEvaluator` logs, in the order of the classes."""
    rows = "\n".join(result.per_class[2:])  # The first two lines are the table's head.
    return {label: float(text) for label, text in _CELL.findall(rows)}


def _scores_of(result: LoggedResult) -> Values:
    """Return a logged result's scores by name, or none if its two lines are incomplete or damaged."""
    with suppress(ValueError):
        names, values = (line.split(",") for line in result.csv[:2])
        return dict(zip(names, map(float, values), strict=True))
    return {}


def _as_logged(scores: Values) -> set[str]:
    """Return the values of scores as the log spells them."""
    return {f"{value:.4f}" for value in scores.values()}


def _is_in_rows(attempt: Attempt, result: LoggedResult) -> bool:
    """Return whether `metrics.json` has a logged result too, under whatever name."""
    printed = result.position.printed
    next_print = attempt.print_from(printed + 1)
    last = next_print.iteration + 1 if next_print else math.inf
    written = (scores for iteration, scores in attempt.scores.items() if printed <= iteration <= last)
    return any(_as_logged(_scores_of(result)) <= _as_logged(scores) for scores in written)


def _meaning_in(config: RedactedConfig | None) -> Meaning:
    return Meaning(settings=settings_in(config.parameters)) if config else Meaning()
