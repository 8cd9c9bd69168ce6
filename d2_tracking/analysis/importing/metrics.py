"""Reading `metrics.json`."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...journal.records import is_headline
from .attempts import Row, Values
from .growing_file import GrowingFile, to_text


class Line(NamedTuple):
    """What a first reading keeps of a line."""

    row: Row | None
    is_damaged: bool  # A damaged line may still hold a row.
    digest: str = ""
    scores: Values | None = None
    is_last: bool = False  # Whether it says that no training is left.


class MetricsReader:
    """Reads the new lines of `metrics.json`, and keeps where each row is instead of its values."""

    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self.has_rows = False
        self.first_damaged = 0  # A line's number.
        self._latest: dict[str, int] = {}  # Each series' iteration, since iterations last went back.
        self._elapsed = 0.0

    def read(self) -> list[Line]:
        """Return the new lines."""
        found = []
        for offset, data in self.file.new_lines():
            if to_text(data).strip():
                found.append(self._line(offset, data))
                self.first_damaged = self.first_damaged or found[-1].is_damaged * self.file.line_number
        if _parse(self.file.tail):  # No whole object is the beginning of another.
            found.append(self._line(self.file.offset, self.file.tail))
            self.file.take_tail()
        return found

    def values(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Values]]:
        if rows:
            with self.file.path.open("rb") as file:
                for row in rows:
                    file.seek(row.offset)
                    if parsed := _parse(file.readline()):
                        yield row, parsed[1]

    def _line(self, offset: int, data: bytes) -> Line:
        # A resumed job appends its first row to whatever a killed one has left of its last.
        skipped = 0 if (parsed := _parse(data)) else max(0, data.rfind(b'{"'))
        if not (parsed := parsed or _parse(data[skipped:])):
            return Line(None, is_damaged=True)
        iteration, values, is_whole = parsed
        self.has_rows = True
        # One write may give rows out of order, as when an evaluation lies before the latest loss.
        # A series by itself only ever goes back in another attempt.
        if goes_back := any(self._latest.get(name, -1) >= iteration for name in values):
            self._latest.clear()
        if 0 < values.get("time", 0) < math.inf and "time" in self._latest:
            self._elapsed += values["time"] * (iteration - self._latest["time"])
        self._latest.update(dict.fromkeys(values, iteration))
        loss = f"{values['total_loss']:.4g}" if "total_loss" in values else ""
        return Line(
            Row(offset + skipped, iteration, loss, goes_back, self._elapsed),
            is_damaged=bool(skipped) or not is_whole,
            digest=hashlib.sha256(data[skipped:].strip()).hexdigest()[:16],
            scores=_scores(values),
            is_last=values.get("eta_seconds") == 0,
        )


def _parse(data: bytes) -> tuple[int, Values, bool] | None:
    """Return a line's iteration and numbers, and whether it holds nothing else. Python writes NaN bare."""
    try:
        content = json.loads(to_text(data))
        iteration = float(content.pop("iteration"))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    if not iteration.is_integer() or iteration < 0:
        return None
    try:
        return int(iteration), {name: float(value) for name, value in content.items()}, True
    except (ValueError, TypeError, OverflowError):
        values = {}
        for name, value in content.items():
            with suppress(ValueError, TypeError, OverflowError):
                values[name] = float(value)
        return int(iteration), values, False


def _scores(values: Values) -> Values | None:
    """Return those values that an evaluation has put."""
    if "total_loss" not in values:
        return {name: value for name, value in values.items() if "/" in name} or None
    tasks = tuple(name.rpartition("/")[0] + "/" for name in values if is_headline(name) or "/AR@" in name)
    return {name: value for name, value in values.items() if name.startswith(tasks)} if tasks else None
