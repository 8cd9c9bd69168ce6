"""Writes records and the training log into a run's artifacts, in the forms that MLflow's UI displays."""

import json
import posixpath
import re
import tempfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import PIL.Image
from mlflow import MlflowClient

from ...journal.folder import RunFolder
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
    Record,
    Table,
    Text,
)
from ...journal.segment import Segment
from ...util import digest, strict_json
from .. import display
from ..base import Refused, Target
from .batches import LONGEST_TAG, legal_path
from .store import own_folder, translated

_TABLES_TAG = "mlflow.loggedArtifacts"
_THUMBNAIL = (512, 512)

Chart = Confusion | Histogram | PrecisionRecall
_PART_BYTES = 256_000


def _image_stem(record: Image | Chart) -> str:
    """Return a picture's path without its suffix.

    It has the form that `log_image` uses for the UI's image charts. A digest replaces the random part, so
    that a retry adds no second image.
    """
    key = legal_path(record.name).replace("/", "~")
    source = record.path if isinstance(record, Image) else record.kind
    return f"images/{key}+step+{record.iteration}+timestamp+{int(record.time * 1000)}+{digest(source, 8)}"


def _as_png(picture: PIL.Image.Image) -> bytes:
    """Encode a picture as a PNG, since the UI's image charts pass over a JPEG."""
    png = BytesIO()
    picture.save(png, "PNG", compress_level=1)
    return png.getvalue()


def _as_table(chart: Chart) -> Table:
    """Return the numbers that a chart shows."""
    rows: list[list[Cell]]
    if isinstance(chart, Confusion):
        columns = ["true", "predicted", "count"]
        rows = [list(cell) for cell in display.confusions(chart)]
    elif isinstance(chart, Histogram):
        columns = ["up to", "count"]
        rows = [[edge, count] for edge, count in zip(chart.edges, chart.counts, strict=True)]
    else:
        columns = ["class", "threshold", "precision", "recall"]
        rows = []
        for curve in chart.curves:
            for point in display.curve_points(curve):
                rows.append([curve["label"], point.threshold, point.precision, point.recall])
    return Table(iteration=chart.iteration, name=chart.name, columns=columns, rows=rows)


class Artifacts:
    """Uploads one run's log, texts, tables, pictures, checkpoints and files."""

    def __init__(self, client: MlflowClient, uri: str, target: Target) -> None:
        self._client = client
        self._uri = uri
        self._target = target
        self._run_id = str(target.id)
        self._log = LogParts(target, self._put_in_attempt)
        self._has_images = False

    def document(self, entry: Entry) -> None:
        """Make the files that stand for a record, and upload them."""
        record = entry.record
        match record:
            case Log() | End():
                self._log.upload_through(entry)
            case Config():
                self._put_in_attempt(entry.segment, "config.yaml", record.text.encode())
            case Origin():
                self._put_in_attempt(entry.segment, "command.txt", display.origin_text(record).encode())
                if record.diff:
                    self._put_in_attempt(entry.segment, "diff.txt", record.diff.encode())
            case Text():
                stem = f"{record.iteration:07d}-{digest(repr(record.time), 8)}"
                self._put(f"reports/{legal_path(record.name)}/{stem}.txt", record.text.encode())
            case Table():
                self._table(record)
            case Histogram() | PrecisionRecall() | Confusion():
                self._chart(record)

    def image(self, record: Image | Chart, encoded: bytes) -> None:
        """Upload a picture, with the thumbnail and the tag that the UI's image charts need."""
        stem = _image_stem(record)
        thumbnail = BytesIO()
        try:
            picture = PIL.Image.open(BytesIO(encoded))
            png = encoded if picture.format == "PNG" else _as_png(picture)
            picture.thumbnail(_THUMBNAIL)
            picture.save(thumbnail, "WEBP", quality=85, method=0)
        except (OSError, SyntaxError):
            raise Refused("an image file is damaged") from None
        self._put(f"{stem}.png", png)
        self._put(f"{stem}+compressed.webp", thumbnail.getvalue())
        if not self._has_images:
            with translated(self._uri):
                self._client.set_tag(self._run_id, "mlflow.loggedImages", "True", synchronous=True)
            self._has_images = True

    def checkpoint(self, record: Checkpoint, file: Path) -> None:
        """Upload a checkpoint, with its config and a `metadata.json`."""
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
        """Upload a file that was given to `put_file`."""
        # The UI chooses its viewer by the suffix, so a name that has to be rewritten keeps that.
        if re.fullmatch(r"\.[A-Za-z0-9]{1,20}", file.suffix):
            name = legal_path(file.stem) + file.suffix
        else:
            name = legal_path(file.name)
        self._upload_as(name, file, f"files/{legal_path(record.name)}/{record.iteration:07d}")

    def _table(self, table: Table) -> None:
        shown = display.table(table)
        path = f"tables/{legal_path(table.name)}/{table.iteration:07d}.json"
        rows = strict_json(shown.rows)  # The UI cannot parse NaN.
        self._put(path, json.dumps({"columns": shown.columns, "data": rows}).encode())
        self._list_table(path)

    def _chart(self, chart: Chart) -> None:
        """Upload a chart as a picture, or as a table if matplotlib is missing.

        A confusion matrix gets both, since its picture has only the most frequent classes.
        """
        png = _picture(chart)
        if png:
            self.image(chart, png)
        if not png or isinstance(chart, Confusion):
            self._table(_as_table(chart))

    def _upload_as(self, name: str, file: Path, folder: str) -> None:
        """Upload a file under a given name. The SDK keeps a file's name, so it is given a link."""
        with tempfile.TemporaryDirectory() as scratch:  # Not every output directory can hold a link.
            link = Path(scratch, name)
            link.symlink_to(file.absolute())
            self._upload(link, folder)

    def _put_in_attempt(self, segment: int, name: str, content: bytes) -> None:
        path = f"attempt-{segment:03d}/{name}"
        if self._target.adopted:  # A user may train several times within one run of their own.
            path = f"{self._target.run_id}/{path}"
        self._put(path, content)

    def _put(self, path: str, content: bytes) -> None:
        """Upload bytes. The SDK takes only files, so one is made in a folder that each `Delivery` clears."""
        folder, name = posixpath.split(path)
        outgoing = own_folder(self._target) / "outgoing"
        outgoing.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=outgoing, ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, name)
            file.write_bytes(content)
            self._upload(file, folder)

    def _upload(self, file: Path, folder: str) -> None:
        with translated(self._uri, refusable=True, prefix="the artifact store of "):
            self._client.log_artifact(self._run_id, str(file), folder)

    def _list_table(self, path: str) -> None:
        """Add a JSON file to the tag that makes the UI show it as a table.

        The SDK's `log_table` does this too, but a retry of that would append the rows again.
        """
        with translated(self._uri):
            tags = self._client.get_run(self._run_id).data.tags
            listed = json.loads(tags.get(_TABLES_TAG, "[]"))
            if any(item["path"] == path for item in listed):
                return
            listed.append({"path": path, "type": "table"})
            # The oldest of ours make way, and leave room for the user's own `log_table` calls.
            ours = [item for item in listed if _is_our_table(item["path"])]
            for item in ours:
                if len(json.dumps(listed)) > LONGEST_TAG - 1000:
                    listed.remove(item)
            self._client.set_tag(self._run_id, _TABLES_TAG, json.dumps(listed), synchronous=True)


def _picture(chart: Chart) -> bytes | None:
    """Return a chart as a PNG, or None without matplotlib, which mlflow-skinny does not bring."""
    try:
        from ..pictures import draw
    except ImportError:
        return None
    return draw(chart)


def _is_our_table(path: str) -> bool:
    return path.startswith("tables/") and posixpath.basename(path).removesuffix(".json").isdigit()


class _Part(NamedTuple):
    """A segment's latest part, as the offsets between which the journal has its lines."""

    number: int = 1
    start: int = 0
    end: int = 0
    is_unanswered: bool = False  # Whether its last upload was begun and got no answer.

    def following(self) -> "_Part":
        return _Part(self.number + 1, self.end, self.end)


class LogParts:
    """Uploads a run's log from its journal, in numbered parts, since an artifact cannot be appended to.

    The last part is uploaded again whenever it has grown. A request that got no answer may still be stored
    after a later one, and would then take the newer lines away. So a part ends with its first unanswered
    upload. `put` takes a segment's number, a file's name and its content.
    """

    def __init__(self, target: Target, put: Callable[[int, str, bytes], None]) -> None:
        self._target = target
        self._put = put
        self._folder = RunFolder(target.directory)

    def upload_through(self, entry: Entry) -> None:
        """Make sure that the log is uploaded up to this entry. Later lines that fit in its part go along."""
        part = _Part(*self._target.memory.get(_memory_key(entry.segment), ()))
        is_uploaded = part.end >= entry.offset and not part.is_unanswered
        if is_uploaded or not _lines_of(entry.record):
            return
        segment = next(each for each in self._folder.segments() if each.number == entry.segment)
        if part.is_unanswered:  # Repeat that upload with the same lines, which ends the part.
            part = self._upload(segment, part, part.end)
        while part.end < entry.offset:
            part = self._upload(segment, part, segment.size())

    def _upload(self, segment: Segment, part: _Part, limit: int) -> _Part:
        """Upload a part with the lines up to the offset `limit`, as far as they fit.

        Return the part that takes the next lines: this one, or a new one if this one has ended.
        """
        text = bytearray()
        end = part.start
        for end, entries in segment.read(part.start, (Log.kind, End.kind)):
            text += b"".join(_lines_of(entry.record) for entry in entries)
            if end >= limit or len(text) >= _PART_BYTES:
                break
        grown = _Part(part.number, part.start, end)
        self._target.memory[_memory_key(segment.number)] = grown._replace(is_unanswered=True)
        self._target.save()  # Beforehand, since the uploader may be killed while it waits.
        try:
            self._put(segment.number, f"log-{part.number:03d}.txt", bytes(text))
        except Refused as refusal:
            self._target.refuse(str(refusal), 1)
        if part.is_unanswered or len(text) >= _PART_BYTES:
            grown = grown.following()
        self._target.memory[_memory_key(segment.number)] = grown
        return grown


def _memory_key(segment: int) -> str:
    return f"log part {segment}"


def _lines_of(record: Record) -> bytes:
    """Return the whole lines that a record adds to the log, which may be none."""
    text = display.log_text(record)
    if text is None:
        return b""
    return text.removesuffix("\n").encode(errors="replace") + b"\n"
