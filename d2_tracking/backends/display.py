"""Formats records for people, in the same way for every tracker: rounding, titles and failure reasons.

The journal keeps the exact values.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..journal.records import (
    PER_CLASS,
    THRESHOLDS,
    Cell,
    Confusion,
    Curve,
    End,
    Histogram,
    Image,
    Log,
    Origin,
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
_HEADINGS_WITH_UNITS = {
    **{column: f"{column} (%)" for column in _PERCENTAGES},
    "best_f1": "best F1 (0-1)",
    "F1": "F1 (0-1)",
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
    if abs(value) >= 10**_DIGITS:
        return round(float(value), 0)
    return float(f"{value:.{_DIGITS}g}")


def format_number(value: float | None) -> str:
    """Format a value with about four significant digits. None gives an empty text."""
    if value is None:
        return ""
    if abs(value) < 1e7:
        return f"{rounded(value):.10g}"
    return f"{value:.4g}"


def format_iteration(value: int | None) -> str:
    """Format an iteration with commas between its thousands. None gives an empty text."""
    return "" if value is None else f"{value:,}"


def summary(record: Summary) -> dict[str, float]:
    """Return a summary's values, rounded."""
    return {name: rounded(value) for name, value in record.values.items()}


def table(record: Table) -> Table:
    """Round a table's numbers, and add units to the headings of its scores. A user's is unchanged."""
    if not is_own_table(record.name):
        return record
    headings = record.columns
    if record.name.endswith((PER_CLASS, THRESHOLDS)):
        headings = [_HEADINGS_WITH_UNITS.get(column, column) for column in headings]
    rows = [list(map(_rounded_cell, record.columns, row)) for row in record.rows]
    return replace(record, columns=headings, rows=rows)


def _rounded_cell(column: str, cell: Cell) -> Cell:
    if column == "threshold":  # It has no more digits than it needs to lie between two scores.
        return cell
    return rounded(cell) if isinstance(cell, float) else cell


def row_shares(record: Confusion) -> list[list[float]]:
    """Return each count as a share of its row, from 0 to 1. Colour by counts would hide the rare classes."""
    shares = []
    for row in record.counts:
        total = sum(row) or 1
        shares.append([rounded(count / total) for count in row])
    return shares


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
    """Return the points of a curve at which precision and recall are defined, highest threshold first."""
    counts = zip(curve["tp"], curve["fp"], curve["thresholds"], strict=True)
    return [
        CurvePoint(tp / (tp + fp), tp / curve["positives"], threshold)
        for tp, fp, threshold in reversed(list(counts))
        if tp + fp and curve["positives"]
    ]


def bucket_edges(record: Histogram) -> list[float]:
    """Return all the edges of a histogram's buckets, from the first left edge to the last right edge.

    They are clipped to the data's range, since the recorded outer edges may lie far beyond it.
    """
    return [min(max(edge, record.minimum), record.maximum) for edge in [record.minimum, *record.edges]]


def confusion_title(record: Confusion) -> str:
    """Return a confusion matrix's name, with its score threshold if the journal has one."""
    if record.threshold is None:
        return record.name
    return f"{record.name} (score > {record.threshold})"


def origin_text(origin: Origin) -> str:
    """Return how and where an attempt was started, with a line for each fact that is known."""
    facts = {
        "command": origin.command_line(),
        "directory": origin.cwd,
        "interpreter": origin.python,
        "repository": origin.repository,
        "branch": origin.branch,
        "commit": origin.commit,
        **origin.environment,
    }
    return "".join(f"{name}: {fact}\n" for name, fact in facts.items() if fact)


def model_name(run: str, checkpoint: str) -> str:
    """Return a model's name in a tracker. It includes the run's, since every run has a `model_final`."""
    return f"{run} - {checkpoint}"


def reason_line(reason: str) -> str:
    """Return one line that says why a run ended, for a field that cannot show a traceback.

    That is the reason's first line, unless it only relays another error or has no message.
    """
    line, _, traceback = reason.strip().partition("\n")
    rank = _RANK.match(line)
    prefix = rank[0] if rank else ""
    line = line.removeprefix(prefix).strip()

    relayed = _RELAYED.fullmatch(line)
    errors = _ERROR_AFTER_FRAMES.findall(traceback)
    bare = _NO_MESSAGE.fullmatch(line)
    if relayed and errors:
        line = errors[-1]
        if relayed["place"]:
            line += f" (in {relayed['place']})"
    elif bare:
        line = _describe_bare_error(bare[1], traceback)
    return prefix + line


def _describe_bare_error(error: str, traceback: str) -> str:
    """Describe an error whose message is empty, as a bare `assert`'s is, or begins with a line break."""
    messages = re.findall(rf"^[\w.]*{re.escape(error)}: *\n\s*(\S.*)", traceback, re.MULTILINE)
    if messages:
        return f"{error}: {messages[-1]}"
    frames = re.findall(r'^  File "(?:.*/)?(.*)", line (\d+).*(?:\n    (\S.*))?', traceback, re.MULTILINE)
    if not frames:
        return error
    file, line, code = frames[-1]
    if code:
        return f"{error} at {file}:{line}: {code}"
    return f"{error} at {file}:{line}"


def reason_details(reason: str) -> str:
    """Return what follows a reason's first line, usually a traceback, for the console. It may be empty."""
    return reason.strip().partition("\n")[2].strip("\n")


def ending(status: str, reason: str) -> str:
    """Return the text that ends a run's log: the status and the reason in one line, then the traceback."""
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
    tail = longest - len(_CUT) - head
    return text[:head] + _CUT + text[-tail:]


class SharedNames:
    """Prevents name clashes in a tracker where scalars, tables, texts and images share one namespace.

    A name belongs to the kind of record that had it first. A table, text or image that comes later gets a
    suffix. The owners are kept in the target's `memory`, so that a record which is sent again gets the same
    name. `own` holds the names that the backend itself uses. This class is not thread-safe.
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
            owners = self._memory[_KINDS_OF_NAMES]
            if record.name not in owners:
                owner = Scalars.kind if record.name in self._series else record.kind
                # A new dict, since another thread may be saving the old one.
                owners = owners | {record.name: owner}
                self._memory[_KINDS_OF_NAMES] = owners
            if owners[record.name] != record.kind:
                return replace(record, name=f"{record.name} ({record.kind})")
        return record
