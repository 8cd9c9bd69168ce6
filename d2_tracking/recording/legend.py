"""What each name of a run's evaluations stands for. `docs/journal.md` describes the files."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..journal.folder import RunFolder
from ..journal.records import Cell, Table

_NAME = "evaluations"
_COLUMNS = ["name", "data set", "weights", "command", "config differences"]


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


class Legend:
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
        earlier = (table.iteration for table in self._run.events(Table) if table.name == _NAME)
        return Table(iteration=max([iteration, *earlier]), name=_NAME, columns=_COLUMNS, rows=cells)

    def _meanings(self) -> list[Meaning]:
        return list(filter(None, map(_read, self._directory.glob("*.json"))))

    def _file(self, key: str) -> Path:
        return self._directory / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:16]}.json"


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
