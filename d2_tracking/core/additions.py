"""The content of `put_table`, `put_text`, `put_figure` and `put_file`, and how each kind is recorded."""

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
# The names under which the library records texts and pictures of its own.
_RESERVED_TEXT = re.compile(r"(hang|failure|slowness) report|set-up report/.+")
_RESERVED_PICTURE = re.compile(r"(first|failing) batch|.+/(predictions|worst images|suspect labels)[^/]*/\d+")

_CHUNK = 1 << 20


class LeftOut(Exception):
    """Raised for a put that cannot be recorded, as when it is past a limit.

    `what` completes "Tracking leaves out ...", and `status` counts the puts by it.
    """

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.detail = detail


class RunContents:
    """Knows which names a run has in use at each iteration, and how much room its files take."""

    def __init__(self, folder: RunFolder) -> None:
        self.file_bytes = 0
        # By kind and iteration.
        self._names: defaultdict[tuple[str, int], FreeNames] = defaultdict(FreeNames)
        abandoned_from = folder.abandoned_from()
        for segment in folder.segments():
            for entry in segment.entries(*(kind.kind for kind in _KINDS)):
                record = entry.record
                if isinstance(record, Artifact):  # An abandoned file still takes room.
                    self.file_bytes += record.size
                if isinstance(record, _KINDS) and not is_abandoned(entry, abandoned_from):
                    self._names[record.kind, record.iteration].claim(record.name)

    def claim(self, addition: "Addition", name: str, iteration: int) -> str:
        """Take a name for an addition, and return it. One that is in use or reserved gets a number."""
        is_reserved = addition.is_reserved(name)
        names = self._names[addition.kind, iteration]
        free = names.claim(name)
        if is_reserved and free == name:
            free = names.claim(name)
        if free != name:
            if is_reserved:
                why = "d2_tracking uses that name"
            else:
                why = f"iteration {iteration} has one of that name"
            message = f"The {addition.noun} {name!r} is recorded as {free!r}, since {why}."
            warn_once(message, key=("numbered", addition.kind, name))
        return free


class Addition(ABC):
    """A copy of what the script has put, as it was at the call. It is held until its run is known."""

    kind: ClassVar[str]  # The `kind` of its record.
    noun: ClassVar[str]  # What users call it.

    @abstractmethod
    def record(self, run: TrackedRun, name: str, iteration: int, contents: RunContents) -> None:
        """Record the content in an open run, or raise `LeftOut`."""

    def memory(self) -> int:
        """Return about how many bytes of memory the content holds while it waits for its run."""
        return 0

    def is_reserved(self, name: str) -> bool:
        """Return whether the library records things of this kind under the name."""
        return False

    def discard(self) -> None:  # noqa: B027
        """Delete any temporary file. This is called once the content has been recorded or given up."""


@dataclass
class AddedTable(Addition):
    """The cells that `put_table` was given."""

    kind = Table.kind
    noun = "table"
    columns: list[str]
    rows: list[list[Cell]]
    size: int

    def record(self, run: TrackedRun, name: str, iteration: int, contents: RunContents) -> None:
        run.record(Table(iteration=iteration, name=name, columns=self.columns, rows=self.rows))

    def memory(self) -> int:
        return self.size

    def is_reserved(self, name: str) -> bool:
        return records.is_own_table(name)


@dataclass
class AddedText(Addition):
    """The text that `put_text` was given."""

    kind = Text.kind
    noun = "text"
    text: str

    def record(self, run: TrackedRun, name: str, iteration: int, contents: RunContents) -> None:
        run.record(Text(iteration=iteration, name=name, text=self.text))

    def memory(self) -> int:
        return len(self.text)

    def is_reserved(self, name: str) -> bool:
        return _RESERVED_TEXT.fullmatch(name) is not None


@dataclass
class AddedFigure(Addition):
    """The figure that `put_figure` was given, as an image."""

    kind = Image.kind
    noun = "figure"
    image: PIL.Image.Image

    def record(self, run: TrackedRun, name: str, iteration: int, contents: RunContents) -> None:
        run.segment.add_image(name, iteration, lambda: Picture(self.image, is_lossless=True), self.memory())

    def memory(self) -> int:
        return 4 * self.image.width * self.image.height

    def is_reserved(self, name: str) -> bool:
        return _RESERVED_PICTURE.fullmatch(name) is not None


@dataclass
class AddedFile(Addition):
    """A copy of the file that `put_file` was given, which waits on disk for its run."""

    kind = Artifact.kind
    noun = "file"
    draft: Path
    file_name: str
    size: int
    sha256: str

    def record(self, run: TrackedRun, name: str, iteration: int, contents: RunContents) -> None:
        if contents.file_bytes + self.size > limits.FILES_BYTES:
            raise LeftOut(f"files beyond {limits.FILES_BYTES >> 30} GiB on disk")
        path = f"files/{os.urandom(6).hex()}/{self.file_name}"
        file = run.folder.path / path
        try:
            _check_room(run.folder.path, contents.file_bytes + self.size)
            file.parent.mkdir(parents=True)
            try:
                os.link(self.draft, file)
            except OSError:  # The draft is on another disk, or this one has no links.
                file.touch(stat.S_IMODE(self.draft.stat().st_mode))
                shutil.copyfile(self.draft, file)
        except OSError as error:
            shutil.rmtree(file.parent, ignore_errors=True)
            raise _refused(error) from None
        contents.file_bytes += self.size
        run.record(Artifact(iteration=iteration, name=name, path=path, size=self.size, sha256=self.sha256))

    def discard(self) -> None:
        with suppress(OSError):
            self.draft.unlink()


def copy_of(source: str, folder: Path) -> AddedFile:
    """Copy a file to a draft in `folder`, or raise `LeftOut`. What is appended meanwhile is not copied."""
    size = _size_of(source)
    most_bytes = size or _CHUNK  # The files in /proc claim to be empty.
    draft = folder / f"{DRAFT_PREFIX}{os.urandom(6).hex()}"
    digest = hashlib.sha256()
    copied = 0
    try:
        _check_room(folder, size)
        mode = PUBLIC if is_public(Path(source)) else PRIVATE
        draft.touch(mode, exist_ok=False)
        with open(source, "rb") as original, open(draft, "wb") as copy:
            while True:
                chunk = original.read(min(_CHUNK, most_bytes - copied))
                if not chunk:
                    break
                digest.update(chunk)
                copied += copy.write(chunk)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            raise _refused(error) from None
        raise
    name = redact(os.path.basename(source))
    return AddedFile(draft, "".join(map(_safe_character, name)), copied, digest.hexdigest())


def _safe_character(character: str) -> str:
    """Replace what a file's name must not hold: the journal is UTF-8, and trackers split at a backslash."""
    return character if character.isprintable() and character != "\\" else "_"


def _size_of(source: str) -> int:
    """Return a file's size, or raise `LeftOut` if it is no readable file within the limit."""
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
    """Raise `LeftOut` if so many bytes are more than our share of the disk's free room."""
    disk = shutil.disk_usage(folder)  # Some mounts of object stores report no size.
    if disk.total and size > limits.MEDIA_SHARE * disk.free:
        raise LeftOut(f"files beyond {limits.MEDIA_SHARE:.0%} of the disk's free room", str(folder))


def _refused(error: OSError) -> LeftOut:
    return LeftOut(f"files that the disk refused: {error.strerror or error}")
