"""`compare --sort`: finding each run's value of a series, and ordering the runs by it."""

import math
from collections.abc import Sequence

from ..journal.overview import Overview
from ..journal.rules import is_loss, stem_of
from ..util import listing
from .compared_runs import ComparedRun
from .measurements import Measurement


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
