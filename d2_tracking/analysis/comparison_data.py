"""The content of a comparison: the order of its runs, and which runs and groups are subtracted."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product

from ..journal.output_dir import Directory
from ..journal.overview import Overview
from ..journal.rules import is_loss, stem_of
from ..util import listing
from .compared_runs import At, ComparedRun, compared_runs, differing_data, differing_keys, untracked_jobs
from .differences import Difference, Differences, Side
from .groups import Group, groups_of
from .measurements import Measurement, Score, measurements_of
from .run import Run


class ComparisonData:
    """The content of a comparison. The intervals take time, so each is computed at first use.

    Attributes:
        compared_runs: in the order in which they were given, or else in that of `sorting`.
        runs: the facts of each of `compared_runs`.
        config: the keys that differ, each with its value in every run.
        data: the data sets that differ, each with its record in every run that has it.
        baseline: the run that was given first.
        all_groups: also those of a single run. If the baseline is in one, that is the first.
        group_numbers: for each run that is one of two or more seeds, the number of its group.
    """

    def __init__(self, arguments: Sequence[Run | Directory], at: At, sort: str | None = None) -> None:
        """Take the arguments of `compare`. With `sort`, list the runs by that series, the best first."""
        runs = compared_runs(arguments, at)
        self.baseline = runs[0]
        self.measurements = measurements_of(runs)
        self.sorting = None
        self.compared_runs = runs
        if sort is not None:
            self.sorting = Sorting(sort, runs, self.measurements)
            self.compared_runs = self.sorting.runs
        self.runs = [run.facts() for run in self.compared_runs]
        self.config = differing_keys(self.compared_runs)
        self.data = differing_data(self.compared_runs)
        self.untracked = untracked_jobs(arguments, runs)
        self.all_groups = groups_of(runs, self.config)
        self._numbered = [group for group in self.all_groups if group.number]
        self.group_numbers = {seed.run: group.number for group in self._numbered for seed in group.seeds}
        self._calculator = Differences()
        self._differences: dict[Score, Difference] = {}

    @cached_property
    def group_differences(self) -> dict[Group, list[Difference]]:
        """How each group differs from the baseline's, in the measurements that both have two seeds of."""
        if not self._numbered or self._numbered[0].recipes[0].run is not self.baseline:
            return {}
        own, *others = self._numbered
        found: dict[Group, list[Difference]] = {}
        for group, measurement in product(others, self.measurements):
            baseline = _side(own, measurement)
            other = _side(group, measurement)
            if len(baseline.scores) > 1 and len(other.scores) > 1:
                found.setdefault(group, []).append(self._calculator.between(measurement, baseline, other))
        return found

    @property
    def groups(self) -> list[Difference]:
        """The differences of all groups."""
        return [each for differences in self.group_differences.values() for each in differences]

    def differences_of(self, run: ComparedRun) -> list[Difference]:
        """Return how a run's checkpoint differs from the baseline's."""
        return [self._difference(measurement, run) for measurement in self.shared_measurements(run)]

    def shared_measurements(self, run: ComparedRun) -> list[Measurement]:
        """Return the measurements that the baseline and another run both have."""
        if run is self.baseline:
            return []
        return [each for each in self.measurements if self.baseline in each.scores and run in each.scores]

    def _difference(self, measurement: Measurement, run: ComparedRun) -> Difference:
        score = measurement.scores[run]
        if score not in self._differences:
            baseline = Side(self.baseline.label, [measurement.scores[self.baseline]])
            self._differences[score] = self._calculator.between(
                measurement, baseline, Side(run.label, [score])
            )
        return self._differences[score]

    @property
    def differences(self) -> list[Difference]:
        """The differences of all runs."""
        return [each for run in self.compared_runs for each in self.differences_of(run)]

    def shown(self) -> Iterator[Difference]:
        """Yield what a reader is shown: the groups' differences, then those of the remaining scores."""
        yield from self.groups
        pooled = {score for each in self.groups for score in each.scores}
        for run in self.compared_runs:
            for measurement in self.shared_measurements(run):
                if measurement.scores[run] not in pooled:
                    yield self._difference(measurement, run)


def _side(group: Group, measurement: Measurement) -> Side:
    scores = group.scores(measurement)
    scored = {score.run for score in scores}
    absent = [seed.run.label for seed in group.seeds if seed.run not in scored]
    return Side(f"Group {group.number}", scores, absent)


class UnknownSeries(ValueError):
    """No run has the series to sort by."""


class Sorting:
    """Runs in the order of a series: the highest first, or for a loss the lowest. Those without it go last.

    A result such as "bbox/AP50" is taken from the evaluations in the table's column "bbox/AP", whatever each
    run calls them. So only scores of equal meaning are ranked.
    """

    def __init__(self, series: str, runs: Sequence[ComparedRun], measurements: Sequence[Measurement]) -> None:
        self.series = series
        self.values = _results(series, measurements) or _last_values(series, runs)
        if not self.values:
            columns = [*(each.heading for each in measurements), *(run.loss for run in runs if run.loss)]
            examples = f", such as {listing(columns)}" if columns else ""
            raise UnknownSeries(f"No run has a series {series!r}. Sort by one that was recorded{examples}.")
        ranked = [run for run in runs if not math.isnan(self.values.get(run, math.nan))]
        ranked.sort(key=self.values.__getitem__, reverse=not is_loss(series))
        self.runs = list(dict.fromkeys([*ranked, *runs]))


def _results(series: str, measurements: Sequence[Measurement]) -> dict[ComparedRun, float]:
    """Return the values of a column's heading, or of another result of that column's evaluations."""
    for measurement in measurements:
        if series == measurement.heading:
            return {run: score.value for run, score in measurement.scores.items()}
    stem = stem_of(series)
    column = next((each for each in measurements if stem_of(each.heading) == stem), None)
    if column is None:
        return {}
    values = {}
    for run, score in column.scores.items():
        own_name = score.evaluation.name + series.removeprefix(stem)
        results = run.overview.values_at(score.iteration)
        if own_name in results:
            values[run] = results[own_name]
    return values


def _last_values(series: str, runs: Sequence[ComparedRun]) -> dict[ComparedRun, float]:
    """Return the last value of a series in each run that has it."""
    values = {}
    for run in runs:
        points = Overview(run.overview.folder).series.get(series)  # The brief overview lacks most series.
        if points:
            _, values[run] = points[-1]
    return values
