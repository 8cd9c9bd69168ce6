"""Writing files into a run, in the forms that MLflow's UI displays."""

import json
import math
import posixpath
import re
import tempfile
from io import BytesIO
from pathlib import Path
from typing import Any

import PIL.Image
from mlflow import MlflowClient

from ...journal.records import Artifact, Checkpoint, Confusion, Histogram, PrecisionRecall, Table, Text
from .. import display
from ..base import Refused
from . import names
from .batches import LONGEST_TAG
from .documents import as_table
from .errors import translated
from .outbox import Document

_TABLES_TAG = "mlflow.loggedArtifacts"
_THUMBNAIL = (512, 512)


class Artifacts:
    """Uploads one run's texts, tables, pictures, checkpoints and files."""

    def __init__(self, client: MlflowClient, uri: str, run_id: str, scratch: Path) -> None:
        """The SDK uploads only files. They are made in `scratch`, which the next uploader clears."""
        self._scratch = scratch
        self._client = client
        self._uri = uri
        self._run_id = run_id
        self._has_images = False

    def document(self, path: str, document: Document) -> None:
        if isinstance(document, Text):
            self._put(path, document.text.encode(errors="replace"))
        elif isinstance(document, Table):
            shown = display.table(document)
            rows = [[_plain(cell) for cell in row] for row in shown.rows]
            self._put(path, json.dumps({"columns": shown.columns, "data": rows}).encode())
            self._list_table(path)
        elif png := _picture(document):
            self.image(path, png)
        else:
            self.document(*as_table(document))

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
        folder = f"checkpoints/{names.path(record.name)}"
        name = names.path(file.name)
        self._upload_as(name, file, folder)
        if record.config:
            self._put(f"{folder}/config.yaml", record.config.encode(errors="replace"))
        facts = {
            "file": name,
            "iteration": record.iteration,
            "classes": record.classes,
            "metrics": {
                key: value if math.isfinite(value) else None for key, value in record.metrics.items()
            },
        }
        text = json.dumps(facts, indent=2, ensure_ascii=False)
        self._put(f"{folder}/metadata.json", text.encode(errors="replace"))

    def file(self, record: Artifact, file: Path) -> None:
        # The UI chooses its viewer by the suffix, so a name that has to be rewritten keeps that.
        is_plain = re.fullmatch(r"\.[A-Za-z0-9]{1,20}", file.suffix)
        name = names.path(file.stem) + file.suffix if is_plain else names.path(file.name)
        self._upload_as(name, file, f"files/{names.path(record.name)}/{record.iteration:07d}")

    def _upload_as(self, name: str, file: Path, folder: str) -> None:
        if name == file.name:
            return self._upload(file, folder)
        with tempfile.TemporaryDirectory() as scratch:  # Not every output directory can hold a link.
            (link := Path(scratch, name)).symlink_to(file.absolute())
            self._upload(link, folder)

    def _put(self, path: str, content: bytes) -> None:
        folder, name = posixpath.split(path)
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as scratch:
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


def _plain(cell: Any) -> Any:
    """The UI cannot parse NaN."""
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell
