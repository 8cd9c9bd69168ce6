"""What people see of a record, in the same form for every tracker. The journal keeps the exact values."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..journal.records import (
    PER_CLASS,
    Cell,
    Confusion,
    Curve,
    End,
    Histogram,
    Image,
    Log,
    Record,
    Scalars,
    Summary,
    Table,
    Text,
    is_own_table,
)

_DIGITS = 4
_CUT = " ... "
_PERCENTAGES = ("AP", "AP50", "AP75", "recall", "precision", "IoU", "Dice", "PQ", "SQ", "RQ")
_PER_CLASS_HEADINGS = {
    **{column: f"{column} (%)" for column in _PERCENTAGES},
    "best_f1": "best F1 (0-1)",
    "threshold": "score threshold (0-1)",
}

_RANK = re.compile(r"rank \d+: ")
# torch raises these in place of an error in another process or thread, and quotes that error's traceback.
_RELAYED = re.compile(
    r"[\w.]+: Caught \w+ in (?P<place>DataLoader worker process \d+|pin memory thread|replica \d+).*"
    r"|[\w.]*ProcessRaisedException:\s*"
)
_ERROR_AFTER_FRAMES = re.compile(r'^  File ".*\n(?: .*\n)*(\S.*)', re.MULTILINE)
_NO_MESSAGE = re.compile(r"([\w.]+):\s*")

R = TypeVar("R", bound=Record)
_KINDS_OF_NAMES = "kinds_of_names"


def rounded(value: float) -> float:
    """Round to four significant digits, but keep every digit before the point, as a count needs."""
    if not math.isfinite(value):
        return value
    return float(round(value) if abs(value) >= 10**_DIGITS else f"{value:.{_DIGITS}g}")


def summary(record: Summary) -> dict[str, float]:
    """Return a summary's values, rounded, under their own names."""
    return {name: rounded(value) for name, value in record.values.items()}


def table(record: Table) -> Table:
    """Return one of our tables with rounded numbers and units in its headings, and a user's as it is."""
    if not is_own_table(record.name):
        return record
    known = _PER_CLASS_HEADINGS if record.name.endswith(PER_CLASS) else {}
    headings = [known.get(column, column) for column in record.columns]
    return replace(record, columns=headings, rows=[[_cell(cell) for cell in row] for row in record.rows])


def _cell(cell: Cell) -> Cell:
    return rounded(cell) if isinstance(cell, float) else cell


def row_shares(record: Confusion) -> list[list[float]]:
    """Return each count as a share of its row, from 0 to 1. Colour by counts would hide the rare classes."""
    totals = [sum(row) or 1 for row in record.counts]
    return [[rounded(n / total) for n in row] for row, total in zip(record.counts, totals, strict=True)]


def confusion_cells(record: Confusion) -> Iterator[tuple[str, str, int]]:
    """Yield the true class, the predicted class and the count of every cell, row by row."""
    for true, row in zip(record.labels, record.counts, strict=True):
        for predicted, count in zip(record.labels, row, strict=True):
            yield true, predicted, count


def confusions(record: Confusion) -> list[tuple[str, str, int]]:
    """Return the cells of a confusion matrix whose count is not 0, the largest first."""
    filled = [cell for cell in confusion_cells(record) if cell[2]]
    return sorted(filled, key=lambda cell: -cell[2])


class CurvePoint(NamedTuple):
    precision: float
    recall: float
    threshold: float


def curve_points(curve: Curve) -> list[CurvePoint]:
    """Return a precision-recall curve from its highest threshold on, wherever both values are defined."""
    counts = zip(curve["tp"], curve["fp"], curve["thresholds"], strict=True)
    return [
        CurvePoint(tp / (tp + fp), tp / curve["positives"], threshold)
        for tp, fp, threshold in reversed(list(counts))
        if tp + fp and curve["positives"]
    ]


def bucket_edges(record: Histogram) -> list[float]:
    """Return the edges of a histogram's buckets, both outer ones too. Those may lie far beyond the data."""
    return [min(max(edge, record.minimum), record.maximum) for edge in [record.minimum, *record.edges]]


def confusion_title(record: Confusion) -> str:
    """Return the matrix's name, with the score from which detections count if the journal has that."""
    return record.name if record.threshold is None else f"{record.name} (score ≥ {record.threshold:.3g})"


def model_name(run: str, checkpoint: str) -> str:
    """Name a model for a list that holds many runs' models, all of which are called `model_final`."""
    return f"{run} - {checkpoint}"


def reason_line(reason: str) -> str:
    """Return the one line of a reason that says what went wrong, for a place that shows no more."""
    first, _, rest = reason.strip().partition("\n")
    rank = found[0] if (found := _RANK.match(first)) else ""
    first = first.removeprefix(rank).strip()
    errors = _ERROR_AFTER_FRAMES.findall(rest)
    if (relayed := _RELAYED.fullmatch(first)) and errors:
        first = errors[-1] + (f" (in {relayed['place']})" if relayed["place"] else "")
    elif bare := _NO_MESSAGE.fullmatch(first):
        first = _explain(bare[1], rest)
    return rank + first


def _explain(error: str, traceback: str) -> str:
    """Describe an error whose message is empty, as a bare `assert`'s is, or begins with a line break."""
    if later := re.findall(rf"^[\w.]*{re.escape(error)}: *\n\s*(\S.*)", traceback, re.MULTILINE):
        return f"{error}: {later[-1]}"
    frames = re.findall(r'^  File "(?:.*/)?(.*)", line (\d+).*(?:\n    (\S.*))?', traceback, re.MULTILINE)
    if not frames:
        return error
    file, line, code = frames[-1]
    return f"{error} at {file}:{line}" + (f": {code}" if code else "")


def reason_details(reason: str) -> str:
    """Return what follows a reason's first line, usually a traceback, for the console. It may be empty."""
    return reason.strip().partition("\n")[2].strip("\n")


def ending(status: str, reason: str) -> str:
    """Return the console's last words on a run: the useful line first, then the traceback."""
    return f"Run {status}: {reason_line(reason)}\n{reason_details(reason)}".rstrip()


def log_text(record: Record) -> str | None:
    """Return what a record adds to the training log, or None. An `End` adds its traceback, if it has one."""
    if isinstance(record, Log):
        return record.text
    if isinstance(record, End) and reason_details(record.reason):
        return ending(record.status, record.reason)
    return None


def shortened(text: str, longest: int) -> str:
    """Cut the middle out of a text that is too long. Its end stays, since that is where errors are named."""
    if len(text) <= longest:
        return text
    if longest <= len(_CUT):
        return text[len(text) - longest :]
    head = (longest - len(_CUT)) // 2
    return text[:head] + _CUT + text[len(text) - (longest - len(_CUT) - head) :]


class SharedNames:
    """A name belongs to the kind that had it first. A table, text or image that comes later gets a suffix.

    `memory` is the target's, so that a record which is sent again gets the same name. `own` holds the
    names that the backend itself uses. For one thread at a time.
    """

    def __init__(self, memory: dict[str, Any], own: Iterable[str] = ()) -> None:
        self._memory = memory
        self._series = set(own)
        memory.setdefault(_KINDS_OF_NAMES, {})

    def apart(self, record: R) -> R:
        """Return the record under a name that nothing of another kind has, such as `lr (image)`."""
        if isinstance(record, Scalars):
            self._series.update(record.values)
        elif isinstance(record, Histogram):
            self._series.add(record.name)
        elif isinstance(record, Table | Text | Image):
            kinds = self._memory[_KINDS_OF_NAMES]
            if record.name not in kinds:  # A new dict, since another thread may be saving the old one.
                first = Scalars.kind if record.name in self._series else record.kind
                kinds = self._memory[_KINDS_OF_NAMES] = kinds | {record.name: first}
            if kinds[record.name] != record.kind:
                return replace(record, name=f"{record.name} ({record.kind})")
        return record
