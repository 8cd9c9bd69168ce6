"""What an evaluation's results are called, so that none replaces another and a name keeps one meaning.

The meanings are kept in files, which `docs/journal.md` describes.
"""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..journal.folder import RunFolder
from ..journal.records import Cell, Table
from ..journal.rules import Values, contradicts, evaluation_suffixes, headline_in, is_headline, is_same_result
from ..util import digest

_EVALUATIONS = "evaluations"
_COLUMNS = ["name", "data set", "weights", "command", "config differences"]

# The iterations and values that evaluations have recorded since the last training began, by their names in
# a storage. It is one for all runs, since a storage may hold the results of several.
AccountedFor = dict[str, list[tuple[int, float]]]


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
        return (replace(self, after=self.after + suffix) for suffix in evaluation_suffixes())

    def without(self, dataset: str | None) -> "Name":
        """Return the part that tells models apart, for names that give the data set elsewhere."""
        folders, after = self.before.split("/"), self.after
        for own, suffix in ((dataset, ""), (f"{dataset}_TTA", "_TTA")):
            if own in folders[:-1]:
                folders.remove(str(own))
                after = suffix + after
        return Name("/".join(folders), after)

    @property
    def suffix(self) -> str:
        """The name as an ending, for things that belong to no task, such as pictures."""
        return (f"_{self.before.strip('/_')}" if self.before else "") + self.after


def validation_series(losses: Values, *folders: str | None) -> Values:
    """Name a model's losses as series, below those folders that are given: its data set and its label."""
    return {"/".join(filter(None, ["validation", *folders, key])): value for key, value in losses.items()}


def names_in(stored: Values, results: Values) -> list[Name]:
    """Return each name under which `stored` may hold an evaluator's results, in the order of the series."""
    if not results:
        return []
    lead = headline_in(results) or next(iter(results))
    task, slash, rest = lead.partition("/")
    found = []
    for series, value in stored.items():
        if series.endswith(slash + rest) and is_same_result(value, results[lead]):
            stem = series.removesuffix(slash + rest)
            before, has_task, after = stem.rpartition(task)
            name = Name(before, after) if has_task else Name(f"{stem}/", omitted=task)
            values = {name.series(result): value for result, value in results.items()}
            # Where the task does not show, one equal number would be too little evidence.
            is_whole = slash and all(each in stored for each in values if each.startswith(f"{stem}/"))
            if (has_task or is_whole) and not contradicts(values, stored):
                found.append(name)
    return found


@dataclass(frozen=True)
class Meaning:
    names: list[str]  # One for each task, such as "bbox_2" and "segm_2".
    dataset: str | None
    weights: str
    command: str
    differences: str  # In how the model is tested, from the run's config.
    model: str  # Tells second models apart. It is empty for the one that the run trains.
    is_plain: bool  # Whether the names are those that `EvalHook` gives.

    def sentence(self) -> str:
        where = f" on {self.dataset}" if self.dataset else ""
        how = f", with {self.differences}" if self.differences else ""
        return f"{' and '.join(self.names)} stands for {self.weights}{where}{how}."


class EvaluationNames:
    """A name keeps its first meaning. Files are created exclusively, so that holds across processes too."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._directory = run, run.path / "evaluations"
        self._added: set[str] = set()

    def claim(self, meaning: Meaning) -> bool:
        """Return whether the name may have this meaning. If it had none, it now has."""
        file = self._file(meaning.names[0])
        first = meaning if _create(file, meaning) else _read(file) or meaning
        return (first.differences, first.model) == (meaning.differences, meaning.model)

    def knows(self, meaning: Meaning) -> bool:
        """Return whether the name has a meaning already."""
        return self._file(meaning.names[0]).exists()

    def has_own_model(self) -> bool:
        return any(not meaning.model for meaning in self._meanings())

    def add(self, meaning: Meaning) -> bool:
        """Give the table a row, and return whether this process had not done so before."""
        if is_new := repr(meaning) not in self._added:
            self._added.add(repr(meaning))
            self.claim(meaning)
            _create(self._file(repr(meaning)), meaning)
        return is_new

    def table(self, iteration: int) -> Table | None:
        """Return the table, unless the run has only plain evaluations of its own model."""
        meanings = self._meanings()
        if all(meaning.is_plain and not meaning.model for meaning in meanings):
            return None
        rows = {(n, m.dataset or "", m.weights, m.command, m.differences) for m in meanings for n in m.names}
        cells: list[list[Cell]] = [list(row) for row in sorted(rows)]
        # Trackers show a table's latest iteration, so this one must not sit before an earlier one.
        earlier = (table.iteration for table in self._run.events(Table) if table.name == _EVALUATIONS)
        return Table(iteration=max([iteration, *earlier]), name=_EVALUATIONS, columns=_COLUMNS, rows=cells)

    def _meanings(self) -> list[Meaning]:
        return list(filter(None, map(_read, self._directory.glob("*.json"))))

    def _file(self, key: str) -> Path:
        return self._directory / f"{digest(key)}.json"


def _create(file: Path, meaning: Meaning) -> bool:
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            return bool(stream.write(json.dumps(asdict(meaning))))
    return False


def _read(file: Path) -> Meaning | None:
    with suppress(OSError, ValueError, TypeError):
        return Meaning(**json.loads(file.read_bytes()))
    return None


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
            abandoned_from = self._folder.abandoned_from()
            for segment in self._folder.segments():
                if segment.number != self._own_segment and iteration < abandoned_from.get(segment.number, 0):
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
            accounted_for = self._accounted_for.get(name, ())
            earlier = (each for at, each in accounted_for if at == iteration or not in_training)
            if not any(is_same_result(value, each) for each in earlier):
                groups.setdefault(name.rpartition("/")[0] or name, {})[name] = value
        admitted: Values = {}
        for stem, group in groups.items():
            for suffix in evaluation_suffixes():
                renamed = {stem + suffix + name[len(stem) :]: value for name, value in group.items()}
                if not contradicts(renamed, recorded):
                    admitted |= {name: value for name, value in renamed.items() if name not in recorded}
                    break
        if is_evaluation:
            self.add(iteration, admitted)
        return admitted
