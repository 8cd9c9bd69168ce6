"""`Addition`: a table, text, figure or file of the script's, as it was at the call."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

import PIL.Image

from ..journal import records
from ..journal.folder import RunFolder, is_abandoned
from ..journal.records import Artifact, Cell, Image, Table, Text
from ..plumbing.messages import warn_once
from .image_store import Picture
from .tracked_run import TrackedRun

_KINDS = (Table, Text, Image, Artifact)
_OWN_TEXT = re.compile(r"(hang|failure|slowness) report")
_OWN_PICTURE = re.compile(r"failing batch|.+/(predictions|worst images|suspect labels)[^/]*/\d+")


class LeftOut(Exception):
    """Something cannot be recorded. `what` completes "Tracking leaves out ...", and `status` counts by it."""

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(what)
        self.what, self.detail = what, detail


class Holdings:
    """Knows which names a run has in use at each iteration, and how much room its files take."""

    def __init__(self, folder: RunFolder) -> None:
        self.file_bytes = 0
        self._taken: set[tuple[str, str, int]] = set()
        horizons = folder.horizons()
        for segment in folder.segments():
            for _, entries in segment.read(0, tuple(kind.kind for kind in _KINDS)):
                for entry in entries:
                    record = entry.record
                    self.file_bytes += record.size if isinstance(record, Artifact) else 0
                    if isinstance(record, _KINDS) and not is_abandoned(entry, horizons):
                        self._taken.add((record.kind, record.name, record.iteration))

    def claim(self, addition: "Addition", name: str, iteration: int) -> str:
        """Return the name, or if it would replace something, the name with the next free number."""
        is_own = addition.is_own_name(name)
        names = (name if number == 1 else f"{name} ({number})" for number in count(2 if is_own else 1))
        free = next(each for each in names if (addition.kind, each, iteration) not in self._taken)
        self._taken.add((addition.kind, free, iteration))
        if free != name:
            why = "d2_tracking uses that name" if is_own else f"iteration {iteration} has one of that name"
            message = f"The {addition.noun} {name!r} is recorded as {free!r}, since {why}."
            warn_once(message, key=("numbered", addition.kind, name))
        return free


class Addition(ABC):
    """Something that the script has put, held until it is clear which run takes it."""

    kind: ClassVar[str]  # That of its record.
    noun: ClassVar[str]  # What users call it.

    @abstractmethod
    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        """Put it into an open run, or raise `LeftOut`."""

    @abstractmethod
    def memory(self) -> int:
        """Return about how many bytes it holds while it waits for its run."""

    def is_own_name(self, name: str) -> bool:
        """Return whether the library records things of this kind under the name."""
        return False

    def discard(self) -> None:  # noqa: B027
        """Let go of what it keeps on disk."""


@dataclass
class AddedTable(Addition):
    kind, noun = Table.kind, "table"
    columns: list[str]
    rows: list[list[Cell]]
    size: int

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.record(Table(iteration=iteration, name=name, columns=self.columns, rows=self.rows))

    def memory(self) -> int:
        return self.size

    def is_own_name(self, name: str) -> bool:
        return records.is_own_table(name)


@dataclass
class AddedText(Addition):
    kind, noun = Text.kind, "text"
    text: str

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.record(Text(iteration=iteration, name=name, text=self.text))

    def memory(self) -> int:
        return len(self.text)

    def is_own_name(self, name: str) -> bool:
        return _OWN_TEXT.fullmatch(name) is not None


@dataclass
class AddedFigure(Addition):
    kind, noun = Image.kind, "figure"
    image: PIL.Image.Image

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.segment.add_image(name, iteration, lambda: Picture(self.image), self.memory())

    def memory(self) -> int:
        return 4 * self.image.width * self.image.height

    def is_own_name(self, name: str) -> bool:
        return _OWN_PICTURE.fullmatch(name) is not None
