"""`Addition`: a table, text, figure or file of the script's, as it was at the call."""

import hashlib
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import PIL.Image

from ..capture import limits
from ..capture.media import Picture
from ..journal import records
from ..journal.folder import RunFolder
from ..journal.records import Artifact, Cell, Image, Table, Text
from ..journal.redaction import redact
from ..journal.rules import FreeNames, is_abandoned
from ..util import DRAFT_PREFIX, PRIVATE, PUBLIC, is_public, warn_once
from .tracked_run import TrackedRun

_KINDS = (Table, Text, Image, Artifact)
_OWN_TEXT = re.compile(r"(hang|failure|slowness) report")
_OWN_PICTURE = re.compile(r"failing batch|.+/(predictions|worst images|suspect labels)[^/]*/\d+")

_CHUNK = 1 << 20


class LeftOut(Exception):
    """Something cannot be recorded. `what` completes "Tracking leaves out ...", and `status` counts by it."""

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(what)
        self.what, self.detail = what, detail


class Holdings:
    """Knows which names a run has in use at each iteration, and how much room its files take."""

    def __init__(self, folder: RunFolder) -> None:
        self.file_bytes = 0
        # By kind and iteration.
        self._names: defaultdict[tuple[str, int], FreeNames] = defaultdict(FreeNames)
        abandoned_from = folder.abandoned_from()
        for segment in folder.segments():
            for _, entries in segment.read(0, tuple(kind.kind for kind in _KINDS)):
                for entry in entries:
                    record = entry.record
                    self.file_bytes += record.size if isinstance(record, Artifact) else 0
                    if isinstance(record, _KINDS) and not is_abandoned(entry, abandoned_from):
                        self._names[record.kind, record.iteration].claim(record.name)

    def claim(self, addition: "Addition", name: str, iteration: int) -> str:
        """Return the name, or if it would replace something, the name with the next free number."""
        is_own = addition.is_own_name(name)
        names = self._names[addition.kind, iteration]
        free = names.claim(name)
        if is_own and free == name:
            free = names.claim(name)
        if free != name:
            why = "d2_tracking uses that name" if is_own else f"iteration {iteration} has one of that name"
            message = f"The {addition.noun} {name!r} is recorded as {free!r}, since {why}."
            warn_once(message, key=("numbered", addition.kind, name))
        return free


class Addition(ABC):
    """Something that the script has put, held until it is clear which run takes it."""

    kind: ClassVar[str]  # That of its record.
    noun: ClassVar[str]  # What users call it.

    @abstractmethod
    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        """Put it into an open run, or raise `LeftOut`."""

    def memory(self) -> int:
        """Return about how many bytes it holds while it waits for its run."""
        return 0

    def is_own_name(self, name: str) -> bool:
        """Return whether the library records things of this kind under the name."""
        return False

    def discard(self) -> None:  # noqa: B027
        """Let go of what it keeps on disk."""


@dataclass
class AddedTable(Addition):
    kind, noun = Table.kind, "table"
    columns: list[str]
    rows: list[list[Cell]]
    size: int

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.record(Table(iteration=iteration, name=name, columns=self.columns, rows=self.rows))

    def memory(self) -> int:
        return self.size

    def is_own_name(self, name: str) -> bool:
        return records.is_own_table(name)


@dataclass
class AddedText(Addition):
    kind, noun = Text.kind, "text"
    text: str

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.record(Text(iteration=iteration, name=name, text=self.text))

    def memory(self) -> int:
        return len(self.text)

    def is_own_name(self, name: str) -> bool:
        return _OWN_TEXT.fullmatch(name) is not None


@dataclass
class AddedFigure(Addition):
    kind, noun = Image.kind, "figure"
    image: PIL.Image.Image

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        run.segment.add_image(name, iteration, lambda: Picture(self.image), self.memory())

    def memory(self) -> int:
        return 4 * self.image.width * self.image.height

    def is_own_name(self, name: str) -> bool:
        return _OWN_PICTURE.fullmatch(name) is not None


@dataclass
class AddedFile(Addition):
    """A copy of the file that `put_file` was given, which waits on disk for its run."""

    kind, noun = Artifact.kind, "file"
    draft: Path
    file_name: str
    size: int
    sha256: str

    def record(self, run: TrackedRun, name: str, iteration: int, holdings: Holdings) -> None:
        if holdings.file_bytes + self.size > limits.FILES_BYTES:
            raise LeftOut(f"files beyond {limits.FILES_BYTES >> 30} GiB on disk")
        path = f"files/{os.urandom(6).hex()}/{self.file_name}"
        file = run.folder.path / path
        try:
            _check_room(run.folder.path, holdings.file_bytes + self.size)
            file.parent.mkdir(parents=True)
            try:
                os.link(self.draft, file)
            except OSError:  # The draft is on another disk, or this one has no links.
                file.touch(stat.S_IMODE(self.draft.stat().st_mode))
                shutil.copyfile(self.draft, file)
        except OSError as error:
            shutil.rmtree(file.parent, ignore_errors=True)
            raise _refused(error) from None
        holdings.file_bytes += self.size
        run.record(Artifact(iteration=iteration, name=name, path=path, size=self.size, sha256=self.sha256))

    def discard(self) -> None:
        with suppress(OSError):
            self.draft.unlink()


def copy_of(source: str, folder: Path) -> AddedFile:
    """Copy a file into a folder, or raise `LeftOut`. One that grows meanwhile keeps its present length."""
    size, digest = _size_of(source), hashlib.sha256()
    draft, copied = folder / f"{DRAFT_PREFIX}{os.urandom(6).hex()}", 0
    left = size or _CHUNK  # The files in /proc claim to be empty.
    try:
        _check_room(folder, size)
        draft.touch(PUBLIC if is_public(Path(source)) else PRIVATE, exist_ok=False)
        with open(source, "rb") as original, open(draft, "wb") as copy:
            while chunk := original.read(min(_CHUNK, left - copied)):
                digest.update(chunk)
                copied += copy.write(chunk)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            raise _refused(error) from None
        raise
    # The journal is UTF-8, and trackers take a backslash for a folder's end.
    name = redact(os.path.basename(source))
    letters = (each if each.isprintable() and each != "\\" else "_" for each in name)
    return AddedFile(draft, "".join(letters), copied, digest.hexdigest())


def _size_of(source: str) -> int:
    try:
        status = os.stat(source)
    except (OSError, ValueError) as error:
        raise LeftOut("files that cannot be read", str(error)) from None
    if stat.S_ISDIR(status.st_mode):
        raise LeftOut("directories", f"put an archive of {source}, as shutil.make_archive makes it")
    if not stat.S_ISREG(status.st_mode) or not os.access(source, os.R_OK):
        raise LeftOut("files that cannot be read", f"{source} is no regular file that this user may read")
    if status.st_size > limits.FILE_BYTES:
        raise LeftOut(f"files of more than {limits.FILE_BYTES >> 30} GiB", source)
    return status.st_size


def _check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)  # Some mounts of object stores report no size.
    if disk.total and size > limits.MEDIA_SHARE * disk.free:
        raise LeftOut(f"files beyond {limits.MEDIA_SHARE:.0%} of the disk's free room", str(folder))


def _refused(error: OSError) -> LeftOut:
    return LeftOut(f"files that the disk refused: {error.strerror or error}")
