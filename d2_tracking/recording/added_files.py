"""Copying a script's file at the call, and giving the copy to a run."""

import hashlib
import os
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..journal.records import Artifact
from ..journal.redaction import redact
from ..plumbing.files import DRAFT_PREFIX, PRIVATE, PUBLIC, is_public
from . import limits
from .addition import Addition, Holdings, LeftOut
from .tracked_run import TrackedRun

_CHUNK = 1 << 20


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

    def memory(self) -> int:
        return 0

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
