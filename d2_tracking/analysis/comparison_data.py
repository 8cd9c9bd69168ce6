"""The content of a comparison: which runs and groups are held against each other."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from .compared_runs import ComparedRun, differing_data, differing_keys
from .differences import Difference, Differences, ProgressBar, Side
from .groups import Group, groups_of
from .measurements import Measurement, Score, measurements_of
from .sorting import Sorting


class ComparisonData:
    """The content of a comparison. The intervals take time, so each is computed at first use.

    Attributes:
        compared_runs: in the order in which they were given, or else in that of `sorting`.
        runs: the facts of each of `compared_runs`.
        config: the keys that differ, each with its value in every run.
        data: the data sets that differ, each with its record in every run that has it.
        baseline: the run that was given first.
        all_groups: also those of a single run.
        numbered_groups: those of two or more seeds, each with its number.
    """

    def __init__(
        self,
        runs: Sequence[ComparedRun],
        untracked: Sequence[str],
        progress_bar: ProgressBar,
        sort: str | None,
    ) -> None:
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
        self.untracked = untracked
        self.all_groups = groups_of(runs, self.config)
        with_seeds = [group for group in self.all_groups if len(group.seeds) > 1]
        self.numbered_groups = {group: number for number, group in enumerate(with_seeds, 1)}
        self.baseline_group = next(
            (group for group in self.all_groups if group.recipes[0].run is runs[0]), None
        )
        self._calculator = Differences(progress_bar)
        self._differences: dict[Score, Difference] = {}

    @cached_property
    def group_numbers(self) -> dict[ComparedRun, int]:
        """For each run that is one of two or more seeds, the number of its group."""
        return {seed.run: number for group, number in self.numbered_groups.items() for seed in group.seeds}

    @cached_property
    def group_differences(self) -> dict[Group, list[Difference]]:
        """How each group differs from the baseline's, in the measurements that both have two seeds of."""
        own = self.baseline_group
        found: dict[Group, list[Difference]] = {}
        if own is None or own not in self.numbered_groups:
            return found
        for group in self.numbered_groups:
            for measurement in self.measurements:
                baseline = self._side(own, measurement)
                other = self._side(group, measurement)
                if group is not own and len(baseline.scores) > 1 and len(other.scores) > 1:
                    found.setdefault(group, []).append(self._calculator.between(measurement, baseline, other))
        return found

    def _side(self, group: Group, measurement: Measurement) -> Side:
        scores = group.scores(measurement)
        scored = {score.run for score in scores}
        absent = [seed.run.label for seed in group.seeds if seed.run not in scored]
        return Side(f"Group {self.numbered_groups[group]}", scores, absent)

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
