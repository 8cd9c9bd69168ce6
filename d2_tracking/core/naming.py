"""Naming a run's results: an evaluation's `Name`, finding the script's own, and which names are taken."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath

from ..journal.checkpoints import is_final
from ..journal.folder import RunFolder
from ..journal.records import Evaluated
from ..journal.rules import (
    Values,
    by_stem,
    contradicts,
    evaluation_suffixes,
    headline_in,
    is_headline,
    is_same_result,
    iterations_of_same_weights,
    with_number,
)

# The values that evaluations have recorded since the last training began, by their series in a storage.
# All runs share one such dict, since a storage outside training may hold the results of several.
AccountedFor = dict[str, list[float]]


@dataclass(frozen=True)
class Name:
    """The name of an evaluation, as text that goes around the task in each of its results.

    `Name("test/", "_2").series("bbox/AP")` is "test/bbox_2/AP". `Name()` changes nothing.
    """

    before: str = ""
    after: str = ""
    omitted: str | None = None  # A task that the script has left out of its series, as in "student/AP".

    def series(self, result: str) -> str:
        """Return the series for one of an evaluator's results, such as "bbox/AP", or for a task alone."""
        task, slash, rest = result.partition("/")
        stem = self.before + task
        if task == self.omitted:
            stem = self.before.rstrip("/")
        return f"{stem}{self.after}{slash}{rest}"

    def numbered(self, number: str) -> "Name":
        """Return this name with a number such as "_2" at its end."""
        return replace(self, after=self.after + number)

    def without(self, dataset: str | None) -> "Name":
        """Return this name without the data set. What is left is a label that tells models apart."""
        folders = self.before.split("/")
        after = self.after
        for folder, suffix in ((dataset, ""), (f"{dataset}_TTA", "_TTA")):
            if folder in folders[:-1]:
                folders.remove(str(folder))
                after = suffix + after
        return Name("/".join(folders), after)

    @property
    def suffix(self) -> str:
        """The name as an ending, for things that belong to no task, such as pictures."""
        if not self.before:
            return self.after
        return f"_{self.before.strip('/_')}{self.after}"


def validation_series(losses: Values, *folders: str | None) -> Values:
    """Return a model's losses as series, such as "validation/DATASET/LABEL/total_loss".

    `folders` are the parts in the middle. Those that are None or empty are left out.
    """
    prefix = ["validation", *folders]
    return {"/".join(filter(None, [*prefix, name])): value for name, value in losses.items()}


def names_in(stored: Values, results: Values) -> list[Name]:
    """Return each name under which a script may have put an evaluator's results into its storage.

    `stored` holds the storage's values. A series is a candidate if it has the value of the headline result,
    and ends as that does. The names come in the order of their series.
    """
    if not results:
        return []
    headline = headline_in(results) or next(iter(results))
    task, slash, rest = headline.partition("/")
    ending = slash + rest
    found = []
    for series, value in stored.items():
        if not (series.endswith(ending) and is_same_result(value, results[headline])):
            continue
        stem = series.removesuffix(ending)
        before, has_task, after = stem.rpartition(task)
        name = Name(before, after)
        if not has_task:
            name = Name(f"{stem}/", omitted=task)
        values = {name.series(result): value for result, value in results.items()}
        # Where the task does not show, one equal number would be too little evidence.
        is_complete = slash and all(each in stored for each in values if each.startswith(f"{stem}/"))
        if (has_task or is_complete) and not contradicts(values, stored):
            found.append(name)
    return found


class Results:
    """Knows which results a run has at each iteration.

    Those of the open segment are kept in memory, since it may be long. Other segments are read from disk.
    """

    def __init__(self, folder: RunFolder, accounted_for: AccountedFor) -> None:
        self._folder = folder
        self._own_segment: int | None = None  # The number of the open segment.
        self._own: dict[int, Values] = {}  # Its results, by iteration.
        self._copies: dict[int, AccountedFor] = {}  # This run's share of `accounted_for`, by iteration.
        self._models: dict[tuple[int, str | None, Name], Hashable] = {}  # By iteration, data set and label.
        self._accounted_for = accounted_for

    def begin_segment(self, number: int | None) -> None:
        self._own_segment = number
        self._own = {}

    def forget_evaluations(self) -> None:
        """Forget all calls of `reserve` and `account_for`, as a new training must."""
        self._models.clear()
        self._copies.clear()
        self._accounted_for.clear()

    def at(self, iteration: int) -> Values:
        """Return the run's values at an iteration, without those that a resume has abandoned."""
        found: Values = {}
        with suppress(OSError):
            abandoned_from = self._folder.abandoned_from()
            for segment in self._folder.segments():
                if segment.number != self._own_segment and iteration < abandoned_from.get(segment.number, 0):
                    found |= segment.scalars_at(iteration)
        return found | self._own.get(iteration, {})

    def of_weights(self, iteration: int, digest: str = "") -> dict[int, Values]:
        """Return the run's values at each iteration at which these weights may have been evaluated.

        Those are the weights' own `iteration`, and any next to it that is known to be of the same weights:
        at the end of a training, or by their `digest`. A digest is of a sample, which training need not
        change, so it counts no further.
        """
        iterations = [iteration]
        with suppress(OSError):
            ends = {segment.start.max_iteration for segment in self._folder.trainings()}
            ends |= {save.iteration + 1 for save in self._folder.saves() if is_final(PurePath(save.name))}
            iterations = iterations_of_same_weights(iteration, ends)
            for record in self._folder.events(Evaluated):
                if record.weights == digest and abs(record.iteration - iteration) == 1:
                    iterations.append(record.iteration)
        return {each: self.at(each) for each in dict.fromkeys(iterations)}

    def copies_at(self, iteration: int) -> AccountedFor:
        """Return the recorded results that a storage may hold at an iteration too, by their series there."""
        return self._copies.get(iteration, {})

    def is_free_for(self, model: Hashable, iteration: int, dataset: str | None, label: Name) -> bool:
        """Return whether no other model has reserved this label. Equal scores do not prove equal models."""
        return self._models.get((iteration, dataset, label), model) == model

    def reserve(self, model: Hashable, iteration: int, dataset: str | None, label: Name) -> None:
        """Keep a label for one model, at this iteration and on this data set."""
        self._models[iteration, dataset, label] = model

    def add(self, iteration: int, values: Values) -> None:
        """Note results that are recorded in the open segment."""
        self._own.setdefault(iteration, {}).update(values)

    def account_for(self, iteration: int, values: Values) -> None:
        """Note values that an evaluation has recorded, so that a storage's copy of them is skipped."""
        copies = self._copies.setdefault(iteration, {})
        for name, value in values.items():
            copies.setdefault(name, []).append(value)
            self._accounted_for.setdefault(name, []).append(value)

    def admit(
        self, iteration: int, values: Values, in_training: bool, claim: Callable[[str, str], bool]
    ) -> Values:
        """Return those of a storage's values that the run lacks, under names that replace nothing.

        Series with one stem, such as "bbox/AP" and "bbox/AP50", are numbered together. If they have a
        headline, `claim` is given the stem and a number, and says whether they may have that name.
        """
        is_evaluation = not in_training or any(map(is_headline, values))
        if not (is_evaluation or iteration in self._own or iteration in self._copies):
            return values  # Nothing can clash. A loop that puts its losses only when it writes ends up here.
        groups = by_stem(self._unaccounted(iteration, values, in_training))
        recorded = self._own.get(iteration, {})
        if groups and not in_training:
            recorded = merged(self.of_weights(iteration))
        elif groups and is_evaluation:
            recorded = self.at(iteration)
        admitted: Values = {}
        for stem, group in groups.items():
            for number in evaluation_suffixes():
                renamed = with_number(group, stem, number)
                if contradicts(renamed, recorded):
                    continue
                new = {name: value for name, value in renamed.items() if name not in recorded}
                if not any(map(is_headline, new)) or claim(stem, number):
                    admitted |= new
                    break
        if is_evaluation:
            self.add(iteration, admitted)
        return admitted

    def _unaccounted(self, iteration: int, values: Values, in_training: bool) -> Values:
        """Return those of a storage's values that no evaluation has recorded."""
        # Outside training, a storage may hold an evaluation's results at any iteration, and for any run.
        accounted_for = self.copies_at(iteration) if in_training else self._accounted_for
        return {
            name: value
            for name, value in values.items()
            if not any(is_same_result(value, each) for each in accounted_for.get(name, ()))
        }


def merged(by_iteration: dict[int, Values]) -> Values:
    """Return the values of several iterations as one dict."""
    values: Values = {}
    for each in by_iteration.values():
        values |= each
    return values
