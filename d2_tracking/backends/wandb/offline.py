"""Reading a run back from the folders that W&B's offline mode writes."""

import glob
import json
import shutil
import struct
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base import Unavailable
from . import internals
from .ledger import Seen, parse_marks

_FILE_HEADER = 7
_BLOCK = 32768
_CHUNK = struct.Struct("<IHB")  # Checksum, length and kind, as in LevelDB's logs.
_WHOLE, _LAST = 1, 4


def lasting_path(file: Path, fingerprint: str, links: Path) -> Path:
    """Return a path by which `wandb sync` finds this save of a checkpoint, and never a later one.

    A copy would take room that training may need. So it is a link, which the next save of that name removes.
    """
    with suppress(OSError):  # Not every file system has links.
        shutil.rmtree(folder := links / file.name, ignore_errors=True)
        folder.mkdir(parents=True)
        (link := folder / fingerprint[-16:]).symlink_to(file.resolve())
        return link
    return file


class Folders:
    """Each time a run is opened offline, the SDK starts another folder for it."""

    def __init__(self, directories: list[Path], run: str, mark: str) -> None:
        self._directories = directories
        self._pattern = f"offline-run-*/run-{glob.escape(run)}.wandb"
        self._mark = mark
        self._positions: dict[Path, int] = {}
        self._lock = threading.Lock()
        self._seen = Seen()
        self._axes: dict[str, str] = {}

    def read(self) -> Seen:
        return self.glance()

    def glance(self, files: Collection[str] = ()) -> Seen:
        paths = {path for directory in self._directories for path in directory.glob(self._pattern)}
        with self._lock:
            for path in sorted(paths, key=lambda path: path.parent.name):
                for data in self._new_records(path):
                    self._note(internals.parse_record(data))
            # A file is in its folder before the row or the stamp that follows it is.
            return replace(self._seen, files=set(files))

    def check_stream(self) -> None:
        """No server limits what is written to a folder."""

    def sdk_config(self) -> dict[str, Any]:
        return {"m": [{"1": name, "4": axis} for name, axis in self._axes.items()]}

    def end(self, exit_code: int, preempted: bool) -> None:
        raise Unavailable("wandb-core is slow to close its offline folder. Check the disk")

    def _note(self, record: Any) -> None:
        seen, kind = self._seen, record.WhichOneof("record_type")
        if kind == "run":
            seen.state = "running"
        elif kind == "exit":
            seen.state = "failed" if record.exit.exit_code else "finished"
        elif kind == "output_logger":
            seen.log_lines += record.output_logger.line.count("\n")
        elif kind == "metric" and record.metric.step_metric:
            self._axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        elif kind == "history":
            for item in record.history.item:
                if self._mark in (item.key, *item.nested_key):
                    marks = parse_marks(json.loads(item.value_json))
                    seen.marks = seen.marks | {p: max(n, seen.marks.get(p, 0)) for p, n in marks.items()}
        elif kind == "config":
            for item in record.config.update:
                if list(item.nested_key) == ["_wandb", internals.STAMP]:
                    seen.stamp = max(seen.stamp, int(item.value_json))

    def _new_records(self, path: Path) -> Iterator[bytes]:
        """Complete records only: the file is being written, or its writer was killed."""
        with path.open("rb") as file:
            file.seek(self._positions.get(path, _FILE_HEADER))
            record = b""
            while True:
                if (room := -file.tell() % _BLOCK) < _CHUNK.size:
                    file.seek(room, 1)
                if len(header := file.read(_CHUNK.size)) < _CHUNK.size:
                    return
                _, length, kind = _CHUNK.unpack(header)
                if len(chunk := file.read(length)) < length:
                    return
                record += chunk
                if kind in (_WHOLE, _LAST):
                    self._positions[path] = file.tell()
                    yield record
                    record = b""
