"""Naming an evaluation's results, so that none replaces another and each name keeps one meaning.

The meanings are kept in files in the run's folder, which `docs/journal.md` describes.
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

# The (iteration, value) pairs that evaluations have recorded since the last training began, by their series
# in a storage. All runs share one such dict, since a storage may hold the results of several.
AccountedFor = dict[str, list[tuple[int, float]]]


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

    def and_numbered(self) -> Iterator["Name"]:
        """Yield this name, and then the same with "_2", "_3" and so on."""
        return (replace(self, after=self.after + suffix) for suffix in evaluation_suffixes())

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


@dataclass(frozen=True)
class Meaning:
    """What an evaluation's name stands for. Its fields are stored in the run's folder, as JSON."""

    names: list[str]  # One for each task, such as "bbox_2" and "segm_2".
    dataset: str | None
    weights: str  # For people, such as "model_final.pth".
    command: str
    differences: str  # In how the model is tested, from the run's config.
    model: str  # Tells second models apart. It is empty for the one that the run trains.
    is_plain: bool  # Whether the names are those that `EvalHook` gives.

    def sentence(self) -> str:
        """Return the meaning as a line for the log."""
        where = f" on {self.dataset}" if self.dataset else ""
        how = f", with {self.differences}" if self.differences else ""
        return f"{' and '.join(self.names)} stands for {self.weights}{where}{how}."


class EvaluationNames:
    """Keeps what each evaluation name of a run means, and makes the table `evaluations` from that.

    A name keeps its first meaning. Its file is created exclusively, so that holds across processes too.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._directory = run.path / "evaluations"
        self._added: set[str] = set()

    def claim(self, meaning: Meaning) -> bool:
        """Give the name this meaning if it has none, and return whether it may be used for this meaning.

        It may if its first meaning has the same test settings and the same model.
        """
        file = self._file(meaning.names[0])
        if _create(file, meaning):
            return True
        first = _read(file) or meaning
        return first.differences == meaning.differences and first.model == meaning.model

    def knows(self, meaning: Meaning) -> bool:
        """Return whether the name has a meaning already, be it this or another."""
        return self._file(meaning.names[0]).exists()

    def has_own_model(self) -> bool:
        """Return whether any name stands for the model that the run trains."""
        return any(not meaning.model for meaning in self._meanings())

    def add(self, meaning: Meaning) -> bool:
        """Give a meaning its rows in the table. Return False if this object has added it before."""
        key = repr(meaning)
        if key in self._added:
            return False
        self._added.add(key)
        self.claim(meaning)
        _create(self._file(key), meaning)
        return True

    def table(self, iteration: int) -> Table | None:
        """Return the table `evaluations`, or None if the run has only plain evaluations of its own model."""
        meanings = self._meanings()
        if all(meaning.is_plain and not meaning.model for meaning in meanings):
            return None
        rows = set()
        for meaning in meanings:
            for name in meaning.names:
                rows.add((name, meaning.dataset or "", meaning.weights, meaning.command, meaning.differences))
        cells: list[list[Cell]] = [list(row) for row in sorted(rows)]
        # Trackers show a table's latest iteration, so this one must not sit before an earlier one.
        earlier = (table.iteration for table in self._run.events(Table) if table.name == _EVALUATIONS)
        return Table(iteration=max([iteration, *earlier]), name=_EVALUATIONS, columns=_COLUMNS, rows=cells)

    def _meanings(self) -> list[Meaning]:
        return list(filter(None, map(_read, self._directory.glob("*.json"))))

    def _file(self, key: str) -> Path:
        return self._directory / f"{digest(key)}.json"


def _create(file: Path, meaning: Meaning) -> bool:
    """Write a meaning to a new file. Return False if the file exists, or cannot be written."""
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(json.dumps(asdict(meaning)))
        return True
    return False


def _read(file: Path) -> Meaning | None:
    with suppress(OSError, ValueError, TypeError):
        return Meaning(**json.loads(file.read_bytes()))
    return None


class Results:
    """Knows which results a run has at each iteration, so that none is replaced or recorded twice.

    Those of the open segment are kept in memory, since it may be long. Other segments are read from disk.
    """

    def __init__(self, folder: RunFolder, accounted_for: AccountedFor) -> None:
        self._folder = folder
        self._own_segment: int | None = None  # The number of the open segment.
        self._own: dict[int, Values] = {}  # Its results, by iteration.
        self._models: dict[tuple[int, str | None, Name], Hashable] = {}  # By iteration, data set and label.
        self._accounted_for = accounted_for

    def begin_segment(self, number: int | None) -> None:
        self._own_segment = number
        self._own = {}

    def forget_evaluations(self) -> None:
        """Forget all calls of `reserve` and `account_for`, as a new training must."""
        self._models.clear()
        self._accounted_for.clear()

    def at(self, iteration: int) -> Values:
        """Return the run's values at an iteration, without those that a resume has abandoned."""
        found: Values = {}
        with suppress(OSError):
            abandoned_from = self._folder.abandoned_from()
            for segment in self._folder.segments():
                if segment.number != self._own_segment and iteration < abandoned_from.get(segment.number, 0):
                    found |= segment.scalars_at(iteration)
        return found | self.own_at(iteration)

    def own_at(self, iteration: int) -> Values:
        """Return the results that the open segment has at an iteration."""
        return self._own.get(iteration, {})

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
        """Note values that an evaluation has recorded, so that `admit` skips a storage's copy of them."""
        for name, value in values.items():
            self._accounted_for.setdefault(name, []).append((iteration, value))

    def admit(self, iteration: int, values: Values, in_training: bool) -> Values:
        """Return those of a storage's values that the run lacks, under names that replace nothing.

        Series with one stem, such as "bbox/AP" and "bbox/AP50", are numbered together.
        """
        is_evaluation = not in_training or any(map(is_headline, values))
        recorded = self.at(iteration) if is_evaluation else self.own_at(iteration)
        by_stem: dict[str, Values] = {}
        for name, value in values.items():
            # Outside training, a storage may hold an evaluation's results at any iteration.
            accounted_for = self._accounted_for.get(name, ())
            earlier = (each for at, each in accounted_for if at == iteration or not in_training)
            if not any(is_same_result(value, each) for each in earlier):
                stem = name.rpartition("/")[0] or name
                by_stem.setdefault(stem, {})[name] = value
        admitted: Values = {}
        for stem, group in by_stem.items():
            for suffix in evaluation_suffixes():
                renamed = {stem + suffix + name.removeprefix(stem): value for name, value in group.items()}
                if not contradicts(renamed, recorded):
                    admitted |= {name: value for name, value in renamed.items() if name not in recorded}
                    break
        if is_evaluation:
            self.add(iteration, admitted)
        return admitted
