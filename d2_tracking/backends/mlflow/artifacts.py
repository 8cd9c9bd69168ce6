"""Which artifacts records call for, and writing them into a run in the forms that MLflow's UI displays."""

import json
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import groupby, pairwise
from pathlib import Path

import PIL.Image
from mlflow import MlflowClient

from ...journal.records import (
    Artifact,
    Cell,
    Checkpoint,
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
from ...util import digest, replacing, strict_json
from .. import display
from ..base import Refused, Target
from .batches import LONGEST_TAG, command_line, legal_path
from .outbox import Document
from .store import translated

_LOG_PART_BYTES = 256_000
_LOG_PART = re.compile(r".*/log-\d+\.txt")

_TABLES_TAG = "mlflow.loggedArtifacts"
_THUMBNAIL = (512, 512)


def image_path(record: Image | Histogram | PrecisionRecall | Confusion) -> str:
    """Without a suffix. As `log_image` names files for the UI's image charts, but with nothing random."""
    key = legal_path(record.name).replace("/", "~")
    mark = digest(record.path if isinstance(record, Image) else record.kind, 8)
    return f"images/{key}+step+{record.iteration}+timestamp+{int(record.time * 1000)}+{mark}"


def documents(entries: Sequence[Entry], target: Target, state_dir: Path) -> Iterator[tuple[str, Document]]:
    """Say which artifacts a batch of records calls for, and at which paths."""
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
            stem = f"{record.iteration:07d}-{digest(repr(record.time), 8)}"
            yield f"reports/{legal_path(record.name)}/{stem}.txt", record
        elif isinstance(record, Table):
            yield _table(record)
        elif isinstance(record, Histogram | PrecisionRecall | Confusion):
            yield image_path(record), record
            if isinstance(record, Confusion):
                yield _as_table(record)
    logs = (entry for entry in entries if _log_text(entry) is not None)
    for segment, group in groupby(logs, lambda entry: entry.segment):
        yield from _log_parts(segment, list(group), target, state_dir)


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
    return f"tables/{legal_path(table.name)}/{table.iteration:07d}.json", table


def _as_table(chart: Confusion | Histogram | PrecisionRecall) -> tuple[str, Document]:
    """Return a chart's numbers, with their path. The picture of a matrix has room for only a few classes."""
    rows: list[list[Cell]]
    if isinstance(chart, Confusion):
        columns = ["true", "predicted", "count"]
        rows = [list(cell) for cell in display.confusions(chart)]
    elif isinstance(chart, Histogram):
        columns = ["up to", "count"]
        rows = [[edge, count] for edge, count in zip(chart.edges, chart.counts, strict=True)]
    else:
        columns = ["class", "threshold", "precision", "recall"]
        rows = [
            [curve["label"], point.threshold, point.precision, point.recall]
            for curve in chart.curves
            for point in display.curve_points(curve)
        ]
    return _table(Table(iteration=chart.iteration, name=chart.name, columns=columns, rows=rows))


def _log_parts(
    segment: int, entries: list[Entry], target: Target, state_dir: Path
) -> Iterator[tuple[str, Document]]:
    """Artifacts cannot be appended to, so the log goes in parts, of which the last is sent as it grows."""
    done, part, size = target.memory.get(f"log {segment}", (0, 1, 0))
    fresh = [entry for entry in entries if entry.offset > done]
    if not fresh:
        return
    copy = state_dir / f"log-{segment}-{part}.txt"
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
    state_dir.mkdir(parents=True, exist_ok=True)
    with replacing(state_dir / f"log-{segment}-{part}.txt") as draft:
        draft.write_bytes(content)
    target.memory[f"log {segment}"] = (fresh[-1].offset, part, len(content))
    if len(parts) > 1:
        target.save()
        copy.unlink(missing_ok=True)


class Artifacts:
    """Uploads one run's texts, tables, pictures, checkpoints and files."""

    def __init__(self, client: MlflowClient, uri: str, run_id: str, outgoing: Path, state_dir: Path) -> None:
        """The SDK uploads only files. They are made in `outgoing`, which the next uploader clears.

        What the next uploader has to know is kept in `state_dir`.
        """
        self._outgoing = outgoing
        self._state_dir = state_dir
        self._client = client
        self._uri = uri
        self._run_id = run_id
        self._has_images = False

    def document(self, path: str, document: Document) -> None:
        if isinstance(document, Text):
            put = self._put_growing if _LOG_PART.fullmatch(path) else self._put
            put(path, document.text.encode(errors="replace"))
        elif isinstance(document, Table):
            shown = display.table(document)
            rows = strict_json(shown.rows)  # The UI cannot parse NaN.
            self._put(path, json.dumps({"columns": shown.columns, "data": rows}).encode())
            self._list_table(path)
        elif png := _picture(document):
            self.image(path, png)
        else:
            self.document(*_as_table(document))

    def image(self, stem: str, png: bytes) -> None:
        small = BytesIO()
        try:
            picture = PIL.Image.open(BytesIO(png))
            picture.thumbnail(_THUMBNAIL)
            picture.save(small, "WEBP", quality=85, method=0)
        except (OSError, SyntaxError):
            raise Refused("an image file is damaged") from None
        self._put(f"{stem}.png", png)
        self._put(f"{stem}+compressed.webp", small.getvalue())
        if not self._has_images:
            with translated(self._uri):
                self._client.set_tag(self._run_id, "mlflow.loggedImages", "True", synchronous=True)
            self._has_images = True

    def checkpoint(self, record: Checkpoint, file: Path) -> None:
        folder = f"checkpoints/{legal_path(record.name)}"
        name = legal_path(file.name)
        self._upload_as(name, file, folder)
        if record.config:
            self._put(f"{folder}/config.yaml", record.config.encode(errors="replace"))
        facts = {
            "file": name,
            "iteration": record.iteration,
            "classes": record.classes,
            "metrics": strict_json(record.metrics),
        }
        text = json.dumps(facts, indent=2, ensure_ascii=False)
        self._put(f"{folder}/metadata.json", text.encode(errors="replace"))

    def file(self, record: Artifact, file: Path) -> None:
        # The UI chooses its viewer by the suffix, so a name that has to be rewritten keeps that.
        is_plain = re.fullmatch(r"\.[A-Za-z0-9]{1,20}", file.suffix)
        name = legal_path(file.stem) + file.suffix if is_plain else legal_path(file.name)
        self._upload_as(name, file, f"files/{legal_path(record.name)}/{record.iteration:07d}")

    def _upload_as(self, name: str, file: Path, folder: str) -> None:
        if name == file.name:
            return self._upload(file, folder)
        with tempfile.TemporaryDirectory() as scratch:  # Not every output directory can hold a link.
            (link := Path(scratch, name)).symlink_to(file.absolute())
            self._upload(link, folder)

    def _put_growing(self, path: str, text: bytes) -> None:
        """Upload a text that has grown since its last upload.

        A request that got no answer may still be stored after a later one, and would then take the newer
        lines away. So such a file keeps the length that it had, and the text goes on in another file.
        """
        suffix = f".unanswered-{digest(path)}"  # Of empty marker files, each named for a length of the text.
        unanswered = {int(marker.stem) for marker in self._state_dir.glob(f"*{suffix}")}
        ends = sorted(end for end in {*unanswered, len(text)} if end <= len(text))
        for number, (start, end) in enumerate(pairwise([0, *ends]), 1):
            piece_path = path if number == 1 else f"{path.removesuffix('.txt')}_{number:03d}.txt"
            marker = self._state_dir / f"{end}{suffix}"
            marker.touch()  # Beforehand, since the uploader may be killed while it waits.
            self._put(piece_path, text[start:end])
            if end not in unanswered:
                marker.unlink()

    def _put(self, path: str, content: bytes) -> None:
        folder, name = posixpath.split(path)
        self._outgoing.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._outgoing, ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, name)
            file.write_bytes(content)
            self._upload(file, folder)

    def _upload(self, file: Path, folder: str) -> None:
        with translated(self._uri, refusable=True, store="the artifact store of "):
            self._client.log_artifact(self._run_id, str(file), folder)

    def _list_table(self, path: str) -> None:
        """The UI shows a JSON file as a table only if a tag lists it. `log_table` would append on a retry."""
        with translated(self._uri):
            listed = json.loads(self._client.get_run(self._run_id).data.tags.get(_TABLES_TAG, "[]"))
            if any(item["path"] == path for item in listed):
                return
            listed.append({"path": path, "type": "table"})
            # The oldest of ours make way, and leave room for the user's own `log_table` calls.
            for item in [item for item in listed if _is_ours(item["path"])]:
                if len(json.dumps(listed)) > LONGEST_TAG - 1000:
                    listed.remove(item)
            self._client.set_tag(self._run_id, _TABLES_TAG, json.dumps(listed), synchronous=True)


def _picture(chart: Confusion | Histogram | PrecisionRecall) -> bytes | None:
    """Return a chart as a PNG, or None without matplotlib, which mlflow-skinny does not bring."""
    try:
        from ..pictures import draw
    except ImportError:
        return None
    return draw(chart)


def _is_ours(path: str) -> bool:
    return path.startswith("tables/") and posixpath.basename(path).removesuffix(".json").isdigit()
