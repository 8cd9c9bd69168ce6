"""The content of a comparison: which runs and groups are held against each other."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product

from ..journal.output_dir import Directory
from .compared_runs import At, ComparedRun, compared_runs, differing_data, differing_keys, untracked_jobs
from .differences import Difference, Differences, Side
from .groups import Group, groups_of
from .measurements import Measurement, Score, measurements_of
from .run import Run
from .sorting import Sorting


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
