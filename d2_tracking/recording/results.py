"""Keeping a run's results from replacing each other."""

from collections.abc import Hashable
from contextlib import suppress

from ..journal.folder import RunFolder
from ..journal.records import is_headline
from .names import Name, Values, contradicts, same

# The iterations and values that evaluations have recorded since the last training began, by their names in
# a storage. It is one for all runs, since a storage may hold the results of several.
AccountedFor = dict[str, list[tuple[int, float]]]


class Results:
    """Knows which results a run has at each iteration, from this process and from others."""

    def __init__(self, folder: RunFolder, accounted_for: AccountedFor) -> None:
        self._folder = folder
        self._own_segment: int | None = None
        self._own: dict[int, Values] = {}  # Those of the open segment, which may be long.
        self._models: dict[tuple[int, str | None, Name], Hashable] = {}
        self._accounted_for = accounted_for

    def begin_segment(self, number: int | None) -> None:
        self._own_segment, self._own = number, {}

    def forget_evaluations(self) -> None:
        self._models.clear()
        self._accounted_for.clear()

    def at(self, iteration: int) -> Values:
        found: Values = {}
        with suppress(OSError):
            horizons = self._folder.horizons()
            for segment in self._folder.segments():
                if segment.number != self._own_segment and iteration < horizons.get(segment.number, 0):
                    found |= segment.scalars_at(iteration)
        return found | self.own_at(iteration)

    def own_at(self, iteration: int) -> Values:
        return self._own.get(iteration, {})

    def is_free_for(self, model: Hashable, iteration: int, dataset: str | None, label: Name) -> bool:
        """Return whether no other model has this label there. Two models may well have equal scores."""
        return self._models.get((iteration, dataset, label), model) == model

    def give(self, model: Hashable, iteration: int, dataset: str | None, label: Name) -> None:
        self._models[iteration, dataset, label] = model

    def add(self, iteration: int, values: Values) -> None:
        self._own.setdefault(iteration, {}).update(values)

    def account_for(self, iteration: int, values: Values) -> None:
        """Note values that an evaluation has recorded, so that a storage's copy of them is passed over."""
        for name, value in values.items():
            self._accounted_for.setdefault(name, []).append((iteration, value))

    def admit(self, iteration: int, values: Values, in_training: bool) -> Values:
        """Return those of a storage's values that are new, under names that replace nothing.

        Outside training, a storage may hold an evaluation's results at any iteration.
        """
        is_evaluation = not in_training or any(map(is_headline, values))
        recorded = self.at(iteration) if is_evaluation else self.own_at(iteration)
        groups: dict[str, Values] = {}
        for name, value in values.items():
            earlier = self._accounted_for.get(name, ())
            if not any(same(value, each) and (at == iteration or not in_training) for at, each in earlier):
                groups.setdefault(name.rpartition("/")[0] or name, {})[name] = value
        admitted: Values = {}
        for stem, group in groups.items():
            for number in Name().and_numbered():
                renamed = {stem + number.after + name[len(stem) :]: value for name, value in group.items()}
                if not contradicts(renamed, recorded):
                    admitted |= {name: value for name, value in renamed.items() if name not in recorded}
                    break
        if is_evaluation:
            self.add(iteration, admitted)
        return admitted
