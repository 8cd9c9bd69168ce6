"""Reading a long run quickly, by parsing only a sample of its scalars. `show`, `compare` and `Run` use it."""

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
    Confusion,
    Dataset,
    Entry,
    Image,
    Origin,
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
    datasets_by_name,
    headlines_of,
    is_abandoned,
    is_headline,
    is_loss,
    is_validation_total,
    main_loss,
)
from .segment import Segment, decode_line, line_opening, salvage_line

R = TypeVar("R", bound=Record)
Large = TypeVar("Large", Table, Confusion, Image)  # The kinds of record that are parsed only on demand.

_SAMPLES = 500  # How many lines of scalars are parsed for the curves, at even distances.
_LATEST = 12  # How many lines of scalars at the end of each segment are parsed too.
_SCALARS = line_opening(Scalars.kind)
_LARGE_KINDS = {line_opening(each.kind): each.kind for each in (Table, Confusion, Image)}
_LARGE = re.compile(
    rb'(%b),"time":[^,]*,"iteration":(-?\d+),"name":(".*?"),"(?:columns|labels|path)":'
    % b"|".join(map(re.escape, _LARGE_KINDS))
)
_SCALARS_AT = re.compile(re.escape(_SCALARS) + rb',"time":[^,]*,"iteration":(-?\d+),')
_VALUE = rb':"?(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|NaN|Infinity))'  # What follows a series' name in a line.
_PREFIX_BYTES = len(line_opening(Text.kind))  # So much of a line's start tells the wanted kinds apart.
_HEADLINE = re.compile("|".join(f'{ending}"' for ending in HEADLINE_ENDINGS).encode())
_NEWLINE, _P, _U = b"\nPU"  # Each headline's ending has one of these letters.
_VALIDATION = f'"{VALIDATION}'.encode()


class Overview:
    """A partial reading of a run: all its evaluations and latest values, and a sample of its other scalars.

    The sample includes the peaks, dips and NaNs of the training loss, and of any series that is given to
    `read_extremes`.

    It also has the config, data sets, summaries and tables. `is_brief` reads no more than that, for listing
    many runs, and the series are then only the headline metrics and the latest losses. Otherwise there are
    also the origins, texts, checkpoints, confusion matrices and images.
    """

    def __init__(self, folder: RunFolder, is_brief: bool = False) -> None:
        self.folder = folder
        self.series: dict[str, Points] = {}
        self._is_brief = is_brief
        kinds = [Table.kind, Config.kind, Summary.kind, Dataset.kind]
        if not is_brief:
            kinds += [Origin.kind, Text.kind, Checkpoint.kind, Confusion.kind, Image.kind]
        self._prefixes = {line_opening(kind)[:_PREFIX_BYTES] for kind in kinds}
        self._offsets: dict[int, int] = {}  # How far each segment has been read.
        # How far a series' extremes have been sought: by name, segment and first abandoned iteration.
        self._searched: dict[tuple[str, int, float], int] = {}
        self._entries: dict[tuple[int, int], Entry] = {}  # By segment and offset.
        # Few large records are wanted, so only their places are noted: by kind and name, then iteration.
        self._places: dict[tuple[str, str], dict[int, tuple[Segment, int]]] = {}
        self._large: dict[tuple[Segment, int], Record] = {}  # Those that have been parsed, by place.
        self.update()

    def update(self) -> None:
        """Read what the journal has gained since the last call."""
        self._segments = self.folder.segments()
        self.test_sets = self.folder.test_sets()
        self._abandoned_from = abandoned_from(self._segments)
        self._spacing = math.inf  # In bytes, between two lines of the sample.
        if not self._is_brief:
            self._spacing = sum(segment.path.stat().st_size for segment in self._segments) / _SAMPLES
        for segment in self._segments:
            for offset, line in self._chosen_lines(segment):
                self._add_line(segment, offset, line)
        self._collect_series()
        if self.loss and not self._is_brief:
            self.read_extremes([self.loss])

    def read_extremes(self, names: Iterable[str]) -> None:
        """Add each series' highest, lowest and first non-finite point between every two samples."""
        for name in names:
            pattern = re.compile(re.escape(json.dumps(name, ensure_ascii=False).encode()) + _VALUE)
            for segment in self._segments:
                first_abandoned = self._abandoned_from[segment.number]
                key = name, segment.number, first_abandoned
                for start, block in self._blocks(segment, self._searched.get(key, 0)):
                    for end, record in _extreme_records(block, pattern, first_abandoned):
                        self._keep(Entry(segment.number, start + end, record))
                self._searched[key] = self._offsets[segment.number]
        self._collect_series()

    def _collect_series(self) -> None:
        """Put the entries in order, drop those that a resume has abandoned, and make `series` from them."""
        in_order = sorted(self._entries.items())
        self._entries = {
            key: entry for key, entry in in_order if not is_abandoned(entry, self._abandoned_from)
        }
        scalars = self.records(Scalars)
        names = None
        if self._is_brief:
            recorded = set().union(*(record.values for record in scalars))
            names = {name for name in recorded if is_headline(name) or is_loss(name)}
        self.series = as_series(scalars, names)

    def records(self, kind: type[R], segment: Segment | None = None) -> list[R]:
        """Return the parsed records of one kind that no resume has abandoned, from one segment or all."""
        entries = (
            each for each in self._entries.values() if segment is None or each.segment == segment.number
        )
        return [entry.record for entry in entries if isinstance(entry.record, kind)]

    @property
    def config_record(self) -> Config:
        """The config of the latest training, or in a run without one, of the first evaluation."""
        for segment in self.folder.config_sources():
            for record in self.records(Config, segment):
                return record
        return Config(text="", parameters={})

    @property
    def config(self) -> dict[str, Any]:
        """The parameters of `config_record`."""
        return self.config_record.parameters

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The data sets that the run has trained or tested on. See `datasets_by_name`."""
        return datasets_by_name(self.records(Dataset))

    @property
    def headlines(self) -> list[str]:
        """The names of the AP, mIoU and PQ series. The first is the run's headline metric."""
        return headlines_of(self.series, self.test_sets)

    @property
    def loss(self) -> str | None:
        """The name of the training loss, or None if the run has none."""
        return main_loss(self.series)

    @property
    def validation_losses(self) -> list[str]:
        """The names of the total validation losses."""
        return list(filter(is_validation_total, self.series))

    @property
    def iteration(self) -> int | None:
        """The iteration of the last training loss or, without one, of the last scalar.

        The loss is preferred because detectron2 records the final evaluation one iteration later.
        """
        loss = self.loss
        if loss:
            return self.series[loss][-1][0]
        return max((record.iteration for record in self.records(Scalars)), default=None)

    @property
    def max_iteration(self) -> int | None:
        """The `max_iter` of the latest training, or None if that is not known."""
        trainings = self.folder.trainings()
        return trainings[-1].start.max_iteration if trainings else None

    def values_at(self, *iterations: int) -> dict[str, float]:
        """Return the scalars at these iterations. Only evaluations are sure to have been parsed."""
        values: dict[str, float] = {}
        for record in self.records(Scalars):
            if record.iteration in iterations:
                values |= record.values
        return values

    def has_table(self, name: str) -> bool:
        return (Table.kind, name) in self._places

    def find(self, kind: type[Large], name: str, iteration: int | None = None) -> Large | None:
        """Return the table, matrix or image of this name at exactly this iteration, or else None.

        Without an iteration, it is the latest that no resume has abandoned.
        """
        places = self._places.get((kind.kind, name), {})
        kept = [at for at, (segment, _) in places.items() if at < self._abandoned_from[segment.number]]
        if iteration is None:
            iteration = max(kept, default=None)
        if iteration not in kept:
            return None
        place = places[iteration]
        if place not in self._large:
            segment, offset = place
            _, entries = next(segment.read(offset))
            self._large[place] = entries[-1].record  # A damaged line may still end in a whole record.
        record = self._large[place]
        return record if isinstance(record, kind) else None

    def _add_line(self, segment: Segment, offset: int, line: bytes) -> None:
        """Parse and keep the line that ends at `offset`. Of a large record, only note the place."""
        large = _LARGE.match(line)
        if large:
            opening, iteration, name = large.groups()
            with suppress(ValueError):
                places = self._places.setdefault((_LARGE_KINDS[opening], json.loads(name)), {})
                places[int(iteration)] = segment, offset - len(line)
            return
        record = decode_line(line) or salvage_line(line)
        if record:
            self._keep(Entry(segment.number, offset, record))

    def _keep(self, entry: Entry) -> None:
        self._entries[entry.segment, entry.offset] = entry

    def _blocks(self, segment: Segment, start: int) -> Iterator[tuple[int, bytes]]:
        """Yield what `update` has read of a segment from `start` on, as offsets and blocks of lines."""
        stop = self._offsets[segment.number]
        with segment.path.open("rb") as file:
            file.seek(start)
            while start < stop:
                block = file.read(int(min(self._spacing, stop - start - 1))) + file.readline()
                if not block:  # The file has been cut short since.
                    return
                yield start, block
                start += len(block)

    def _chosen_lines(self, segment: Segment) -> Iterator[tuple[int, bytes]]:
        """Yield a segment's new lines that are worth parsing, each with the offset at which it ends.

        Parsing is nearly all the cost of reading. So of the scalars, only these are chosen: one line every
        `_spacing` bytes, the lines of evaluations, and the last few.
        """
        spacing = self._spacing
        offset = self._offsets.get(segment.number, 0)
        sample_at = offset + spacing if offset else 0
        last_skipped: deque[tuple[int, bytes]] = deque(maxlen=_LATEST)
        # This loop runs for every line. An index, a slice and the search for one rare letter are several
        # times as fast as `startswith` and the search for a word.
        prefixes = self._prefixes
        length = len(_SCALARS)
        is_brief = self._is_brief
        with segment.path.open("rb", buffering=1 << 17) as file:
            file.seek(offset)
            for line in file:
                if line[-1] != _NEWLINE:
                    break
                offset += len(line)
                if line[:length] != _SCALARS:
                    if line[:_PREFIX_BYTES] in prefixes:
                        yield offset, line
                elif offset >= sample_at:
                    sample_at = offset + spacing
                    yield offset, line
                elif (_P in line or _U in line) and _HEADLINE.search(line):  # noqa: SIM114 (two reasons)
                    yield offset, line
                elif not is_brief and _VALIDATION in line:
                    yield offset, line
                else:
                    last_skipped.append((offset, line))
        yield from last_skipped
        self._offsets[segment.number] = offset


def _extreme_records(
    block: bytes, pattern: re.Pattern[bytes], first_abandoned: float
) -> Iterator[tuple[int, Record]]:
    """Yield a block's records with a series' lowest, highest and first non-finite value, and their ends.

    `pattern` finds the series' values, which is far quicker than parsing their lines.
    """
    places = [(float(match[1]), match.start()) for match in pattern.finditer(block)]
    rising = sorted(place for place in places if math.isfinite(place[0]))
    non_finite = [place for place in places if not math.isfinite(place[0])]
    for candidates in (rising, reversed(rising), non_finite):
        for _, position in candidates:
            start = block.rfind(b"\n", 0, position) + 1
            opening = _SCALARS_AT.match(block, start)
            if not opening or int(opening[1]) >= first_abandoned:
                continue
            end = block.find(b"\n", position) + 1
            record = decode_line(block[start:end])
            if record:
                yield end, record
                break


def findings_in(texts: Iterable[Text]) -> list[dict[str, Any]]:
    """Return the texts that are findings, in the form of `Run.findings`."""
    return [
        {"kind": text.finding or "hang", "rank": text.rank, "iteration": text.iteration, "text": text.text}
        for text in texts
        if text.finding or text.name == HANG_REPORT
    ]


def rows_of(table: Table) -> list[dict[str, Cell]]:
    """Return each row of a table as a dict by column name."""
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]
