"""A run at a glance, read quickly however long the run is."""

import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from .folder import RunFolder
from .records import (
    HANG_REPORT,
    Cell,
    Checkpoint,
    Config,
    Entry,
    Record,
    Scalars,
    Summary,
    Table,
    Text,
)
from .rules import (
    HEADLINE_ENDINGS,
    VALIDATION,
    Points,
    abandoned_from,
    as_series,
    headlines_of,
    is_abandoned,
    is_headline,
    is_loss,
    is_validation_total,
    main_loss,
)
from .segment import Segment, decode_line, line_opening, salvage_line

R = TypeVar("R", bound=Record)

_SAMPLES = 500  # So many lines of scalars are parsed for the curves, at even distances.
_LATEST = 12  # So many at the end of each segment are parsed too.
_SCALARS = line_opening(Scalars.kind)
_TABLE = re.compile(
    re.escape(line_opening(Table.kind)) + rb',"time":[^,]*,"iteration":(-?\d+),"name":(".*?"),"columns"'
)
_SHORTEST = len(line_opening(Text.kind))
_HEADLINE = re.compile("|".join(f'{ending}"' for ending in HEADLINE_ENDINGS).encode())
_NEWLINE, _P, _U = b"\nPU"  # Each headline's ending has one of these letters.
_VALIDATION = f'"{VALIDATION}'.encode()


class Overview:
    """Holds a run's evaluations and latest values in full, and a sample of its other scalars.

    A brief one is for listing many runs. Its series are the headlines and the latest losses, and it has no
    texts or checkpoints.
    """

    def __init__(self, folder: RunFolder, is_brief: bool = False) -> None:
        self.folder = folder
        self.series: dict[str, Points] = {}
        self._is_brief = is_brief
        kinds = [Table.kind, Config.kind, Summary.kind, *([] if is_brief else [Text.kind, Checkpoint.kind])]
        self._marks = {line_opening(kind)[:_SHORTEST] for kind in kinds}
        self._offsets: dict[int, int] = {}
        self._entries: list[Entry] = []
        # Tables are large and few are wanted, so only their places are noted: by name, then by iteration.
        self._tables: dict[str, dict[int, tuple[Segment, int]]] = {}
        self._rows: dict[tuple[Segment, int], list[dict[str, Cell]]] = {}
        self.update()

    def update(self) -> None:
        """Read what the journal has gained since the last call."""
        segments = self.folder.segments()
        self._abandoned_from = abandoned_from(segments)
        spacing = math.inf if self._is_brief else sum(s.path.stat().st_size for s in segments) / _SAMPLES
        for segment in segments:
            for offset, line in self._chosen_lines(segment, spacing):
                if table := _TABLE.match(line):
                    with suppress(ValueError):
                        places = self._tables.setdefault(json.loads(table[2]), {})
                        places[int(table[1])] = segment, offset - len(line)
                elif record := decode_line(line) or salvage_line(line):
                    self._entries.append(Entry(segment.number, offset, record))
        kept = (entry for entry in self._entries if not is_abandoned(entry, self._abandoned_from))
        self._entries = sorted(kept, key=lambda entry: (entry.segment, entry.offset))
        scalars = self.records(Scalars)
        names = set().union(*(record.values for record in scalars))
        self.series = as_series(scalars, set(filter(_is_listed, names)) if self._is_brief else None)

    def records(self, kind: type[R], segment: Segment | None = None) -> list[R]:
        """Return the records of one kind that were read and that no resume has abandoned."""
        entries = (entry for entry in self._entries if segment is None or entry.segment == segment.number)
        return [entry.record for entry in entries if isinstance(entry.record, kind)]

    @property
    def config(self) -> dict[str, Any]:
        """The config of the latest training, or in a run without one, of the first evaluation."""
        for segment in self.folder.config_sources():
            for record in self.records(Config, segment):
                return record.parameters
        return {}

    @property
    def headlines(self) -> list[str]:
        """The series by which the run's evaluations are judged. The first is the run's headline."""
        return headlines_of(self.series)

    @property
    def loss(self) -> str | None:
        """The name of the training loss."""
        return main_loss(self.series)

    @property
    def validation_losses(self) -> list[str]:
        return list(filter(is_validation_total, self.series))

    @property
    def iteration(self) -> int | None:
        """The latest iteration of training. A final evaluation sits one later, and does not count."""
        if loss := self.loss:
            return self.series[loss][-1][0]
        return max((record.iteration for record in self.records(Scalars)), default=None)

    @property
    def max_iteration(self) -> int | None:
        return next((each.start.max_iteration for each in reversed(self.folder.trainings())), None)

    def values_at(self, *iterations: int) -> dict[str, float]:
        """Return the scalars at the iterations of evaluations."""
        records = (record for record in self.records(Scalars) if record.iteration in iterations)
        return {name: value for record in records for name, value in record.values.items()}

    def has_table(self, name: str) -> bool:
        return name in self._tables

    def table(self, name: str, iteration: int) -> list[dict[str, Cell]]:
        """Return the rows that a table has at exactly this iteration, if any."""
        if (place := self._tables.get(name, {}).get(iteration)) is None:
            return []
        if place not in self._rows:
            _, entries = next(place[0].read(place[1]))
            self._rows[place] = [
                row for e in entries if isinstance(e.record, Table) for row in rows_of(e.record)
            ]
        return self._rows[place] if iteration < self._abandoned_from[place[0].number] else []

    def _chosen_lines(self, segment: Segment, spacing: float) -> Iterator[tuple[int, bytes]]:
        """Yield those new lines that are worth parsing, which is nearly all the cost of reading."""
        offset = self._offsets.get(segment.number, 0)
        sample_at = offset + spacing if offset else 0
        passed: deque[tuple[int, bytes]] = deque(maxlen=_LATEST)
        # This loop runs for every line, where an index, a slice and the search for one rare letter are
        # several times as fast as `startswith` and the search for a word.
        marks, length, is_brief = self._marks, len(_SCALARS), self._is_brief
        with segment.path.open("rb", buffering=1 << 17) as file:
            file.seek(offset)
            for line in file:
                if line[-1] != _NEWLINE:
                    break
                offset += len(line)
                if line[:length] != _SCALARS:
                    if line[:_SHORTEST] in marks:
                        yield offset, line
                elif offset >= sample_at:
                    sample_at = offset + spacing
                    yield offset, line
                elif ((_P in line or _U in line) and _HEADLINE.search(line)) or (
                    not is_brief and _VALIDATION in line
                ):
                    yield offset, line
                else:
                    passed.append((offset, line))
        yield from passed
        self._offsets[segment.number] = offset


def _is_listed(series: str) -> bool:
    return is_headline(series) or is_loss(series)


def findings_in(texts: Iterable[Text]) -> list[dict[str, Any]]:
    return [
        {"kind": text.finding or "hang", "rank": text.rank, "iteration": text.iteration, "text": text.text}
        for text in texts
        if text.finding or text.name == HANG_REPORT
    ]


def rows_of(table: Table) -> list[dict[str, Cell]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]
