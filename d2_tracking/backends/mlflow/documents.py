"""Which artifacts a batch of records calls for, and at which paths."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ...journal.records import (
    Cell,
    Config,
    Confusion,
    End,
    Entry,
    Histogram,
    Image,
    Log,
    Origin,
    PrecisionRecall,
    Table,
    Text,
)
from ...plumbing.files import replacing
from .. import display
from ..base import Target
from . import names
from .batches import command_line
from .outbox import Document

_LOG_PART_BYTES = 256_000


def image_path(record: Image | Histogram | PrecisionRecall | Confusion) -> str:
    """Without a suffix. As `log_image` names files for the UI's image charts, but with nothing random."""
    key = names.path(record.name).replace("/", "~")
    mark = names.digest(record.path if isinstance(record, Image) else record.kind)
    return f"images/{key}+step+{record.iteration}+timestamp+{int(record.time * 1000)}+{mark}"


def documents(entries: Sequence[Entry], target: Target, scratch: Path) -> Iterator[tuple[str, Document]]:
    for entry in entries:
        record, attempt = entry.record, _attempt(target, entry.segment)
        if isinstance(record, Config):
            yield _text(f"{attempt}/config.yaml", record.text)
        elif isinstance(record, Origin):
            facts = {"command": command_line(record), "directory": record.cwd, "commit": record.commit}
            facts |= record.environment
            yield _text(f"{attempt}/command.txt", "".join(f"{k}: {v}\n" for k, v in facts.items() if v))
            if record.diff:
                yield _text(f"{attempt}/diff.txt", record.diff)
        elif isinstance(record, Text):
            stem = f"{record.iteration:07d}-{names.digest(repr(record.time))}"
            yield f"reports/{names.path(record.name)}/{stem}.txt", record
        elif isinstance(record, Table):
            yield _table(record)
        elif isinstance(record, Histogram | PrecisionRecall | Confusion):
            yield image_path(record), record
            if isinstance(record, Confusion):
                yield as_table(record)
    logs = (entry for entry in entries if _log_text(entry) is not None)
    for segment, group in groupby(logs, lambda entry: entry.segment):
        yield from _log_parts(segment, list(group), target, scratch)


def _log_text(entry: Entry) -> str | None:
    record = entry.record
    if isinstance(record, End) and display.reason_details(record.reason):
        return display.ending(record.status, record.reason)
    return record.text if isinstance(record, Log) else None


def _attempt(target: Target, segment: int) -> str:
    # A user may train several times within one run of their own.
    return f"{target.run_id}/attempt-{segment:03d}" if target.adopted else f"attempt-{segment:03d}"


def _text(path: str, text: str) -> tuple[str, Document]:
    return path, Text(iteration=0, name=path, text=text)


def _table(table: Table) -> tuple[str, Document]:
    return f"tables/{names.path(table.name)}/{table.iteration:07d}.json", table


def as_table(chart: Confusion | Histogram | PrecisionRecall) -> tuple[str, Document]:
    """Return a chart's numbers, with their path. The picture of a matrix has room for only a few classes."""
    rows: list[list[Cell]]
    if isinstance(chart, Confusion):
        cells = [
            (n, true, found) for true, row in enumerate(chart.counts) for found, n in enumerate(row) if n
        ]
        columns = ["true", "predicted", "count"]
        rows = [[chart.labels[true], chart.labels[found], n] for n, true, found in sorted(cells)[::-1]]
    elif isinstance(chart, Histogram):
        columns = ["up to", "count"]
        rows = [[edge, count] for edge, count in zip(chart.edges, chart.counts, strict=True)]
    else:
        columns = ["class", "threshold", "precision", "recall"]
        rows = [
            [curve["label"], threshold, tp / (tp + fp), tp / curve["positives"]]
            for curve in chart.curves
            for threshold, tp, fp in zip(curve["thresholds"], curve["tp"], curve["fp"], strict=True)
            if tp + fp and curve["positives"]
        ]
    return _table(Table(iteration=chart.iteration, name=chart.name, columns=columns, rows=rows))


def _log_parts(
    segment: int, entries: list[Entry], target: Target, scratch: Path
) -> Iterator[tuple[str, Document]]:
    """Artifacts cannot be appended to, so the log goes in parts, of which the last is sent as it grows."""
    done, part, size = target.memory.get(f"log {segment}", (0, 1, 0))
    fresh = [entry for entry in entries if entry.offset > done]
    if not fresh:
        return
    copy = scratch / f"log-{segment}-{part}.txt"
    if size and not copy.exists():
        part, size = part + 1, 0
    # After a crash the copy may be ahead of what was confirmed.
    content = bytearray(copy.read_bytes()[:size] if size else b"")
    parts = {part: content}
    for entry in fresh:
        if len(content) >= _LOG_PART_BYTES:
            part += 1
            content = parts[part] = bytearray()
        content += (_log_text(entry) or "").encode(errors="replace").removesuffix(b"\n") + b"\n"
    for number, text in parts.items():
        yield _text(f"{_attempt(target, segment)}/log-{number:03d}.txt", text.decode(errors="replace"))
    scratch.mkdir(parents=True, exist_ok=True)
    with replacing(scratch / f"log-{segment}-{part}.txt") as draft:
        draft.write_bytes(content)
    target.memory[f"log {segment}"] = (fresh[-1].offset, part, len(content))
    if len(parts) > 1:
        target.save()
        copy.unlink(missing_ok=True)
