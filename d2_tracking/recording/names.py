"""What an evaluation's results are called, and finding the name that a script gave them in its storage."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..journal.series import headline_in

Values = dict[str, float]


@dataclass(frozen=True)
class Name:
    """Puts text around the task in a result's name: "bbox/AP" may become "test/bbox_2/AP"."""

    before: str = ""
    after: str = ""
    omitted: str | None = None  # A task that the script has left out of its series, as in "student/AP".

    def series(self, result: str) -> str:
        task, slash, rest = result.partition("/")
        stem = self.before.rstrip("/") if task == self.omitted else self.before + task
        return f"{stem}{self.after}{slash}{rest}"

    def and_numbered(self) -> Iterator["Name"]:
        yield self
        yield from (replace(self, after=f"{self.after}_{number}") for number in itertools.count(2))

    def without(self, dataset: str | None) -> "Name":
        """Return the part that tells models apart, for names that give the data set elsewhere."""
        folders, after = self.before.split("/"), self.after
        for own, mark in ((dataset, ""), (f"{dataset}_TTA", "_TTA")):
            if own in folders[:-1]:
                folders.remove(str(own))
                after = mark + after
        return Name("/".join(folders), after)

    @property
    def suffix(self) -> str:
        """The name as an ending, for things that belong to no task, such as pictures."""
        return (f"_{self.before.strip('/_')}" if self.before else "") + self.after


def validation_series(losses: Values, *folders: str | None) -> Values:
    """Name a model's losses as series, below those folders that are given: its data set and its label."""
    return {"/".join(filter(None, ["validation", *folders, key])): value for key, value in losses.items()}


def same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def contradicts(values: Mapping[str, float], others: Mapping[str, float]) -> bool:
    return not all(same(value, others.get(name, value)) for name, value in values.items())


def names_in(stored: Mapping[str, float], results: Values) -> list[Name]:
    """Return each name under which `stored` may hold an evaluator's results, in the order of the series."""
    if not results:
        return []
    lead = headline_in(results) or next(iter(results))
    task, slash, rest = lead.partition("/")
    found = []
    for series, value in stored.items():
        if series.endswith(slash + rest) and same(value, results[lead]):
            stem = series.removesuffix(slash + rest)
            before, has_task, after = stem.rpartition(task)
            name = Name(before, after) if has_task else Name(f"{stem}/", omitted=task)
            values = {name.series(result): value for result, value in results.items()}
            # Where the task does not show, one equal number would be too little evidence.
            is_whole = slash and all(each in stored for each in values if each.startswith(f"{stem}/"))
            if (has_task or is_whole) and not contradicts(values, stored):
                found.append(name)
    return found
