"""What `put_table`, `put_text`, `put_figure` and `put_file` were given, and which run records it."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar
from weakref import WeakKeyDictionary

import PIL.Image

from ..capture import limits
from ..capture.media import Picture
from ..journal import records
from ..journal.folder import RunFolder
from ..journal.records import Artifact, Cell, Image, Table, Text
from ..journal.redaction import redact
from ..journal.rules import FreeNames, is_abandoned
from ..upstream.frames import is_interactive
from ..util import DRAFT_PREFIX, PRIVATE, PUBLIC, is_public, warn_once
from .clients import Setup
from .dispatcher import Order, Subscriber, dispatcher, on
from .events import RunUsed
from .placement import Provenance
from .runs import Runs
from .segment_writer import ENCODING_SECONDS, SegmentWriter
from .tracked_run import RunState, TrackedRun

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


def copy_to_draft(source: str, folder: Path) -> AddedFile:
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


@dataclass(frozen=True)
class Put:
    """One call of `put_table`, `put_text`, `put_figure` or `put_file`."""

    name: str
    iteration: int | None  # None stands for the iteration that its run has reached.
    content: Addition | LeftOut  # A `LeftOut` says why there is no content. The run counts it as dropped.

    def memory(self) -> int:
        return self.content.memory() if isinstance(self.content, Addition) else 0

    def discard(self) -> None:
        if isinstance(self.content, Addition):
            self.content.discard()


class PendingPuts(Subscriber):
    """Records each put in the open run, else in the last run, or else keeps it for the next.

    The last run stops taking puts when the script sets up or starts other work, whose run is not open yet.
    All methods are called under the job's lock.
    """

    order = Order.RECORDING
    purpose = "record tables, texts, figures and files"

    def __init__(self, setup: Setup, runs: Runs) -> None:
        self._setup = setup
        self._runs = runs
        self.forget()

    def forget(self) -> None:
        """Start with no puts and no last run, as a forked child must."""
        self._waiting: list[Put] = []
        self._overflow = 0  # How many puts found no room among those that wait.
        self._last: TrackedRun | None = None  # The run of the latest training or evaluation.
        self._evaluated_at: int | None = None  # The iteration of the last work, if that was an evaluation.
        self._awaits_next_run = False  # Whether the script is setting up other work.
        self._contents: WeakKeyDictionary[SegmentWriter, RunContents] = WeakKeyDictionary()

    @property
    def is_waiting(self) -> bool:
        """Whether any put waits for its run."""
        return bool(self._waiting)

    def folder_for_copies(self, is_evaluating: bool) -> Path | None:
        """Return where a put made now can keep a file. If nothing is tracked, warn and return None."""
        runs = self._current_runs(is_evaluating)
        if runs:
            return runs[0].folder.path
        if self._last or any(self._setup.clients) or is_evaluating:
            return Path(tempfile.gettempdir())
        _warn_of_no_run()
        return None

    def add(self, put: Put, is_evaluating: bool) -> None:
        """Record a put, or keep it until its run begins. Past the limits on waiting puts, only count it."""
        loop = dispatcher.loops.training
        if put.iteration is None and loop and (loop.has_started or loop.storage.iter):
            put = replace(put, iteration=int(loop.storage.iter))
        runs = self._current_runs(is_evaluating)
        if runs:
            self._record([put], runs)
        elif _has_room([*self._waiting, put]):
            self._waiting.append(put)
        else:
            self._overflow += 1
            put.discard()

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        """Give the waiting puts, and later ones, to the run of a training or evaluation that has begun."""
        self._last = event.run
        self._evaluated_at = None if event.run.is_training else event.iteration
        self._awaits_next_run = False
        self._record_waiting(event.run)

    def expect_next_run(self) -> None:
        """Keep further puts for the work that the script is setting up, unless a training is under way."""
        self._awaits_next_run = not (self._last and self._last.is_training)

    def forget_last_run(self) -> None:
        """Keep later puts out of the last run, as when a `track` block begins or ends."""
        self._last = None

    def flush(self, has_failed: bool = False) -> None:
        """Record the puts whose run never came: in the output directory's last run, or else in a new one.

        A job that `has_failed` gets no new run for them. Puts that find no run are dropped with a warning.
        """
        if not self._waiting:
            return
        last = next((run for run in self._runs.known.open if run.state is RunState.PREPARED), self._last)
        if last and last.directory == self._setup.directory:
            if _exists(last):
                self._record_waiting(last)
        elif self._setup.directory and not has_failed:
            # This emits `RunUsed`, whose handler above records the puts.
            run = self._runs.begin_results(Provenance("unknown"), self._setup.directory, 0, None)
            self._runs.end_results(run)
        self._overflow = 0
        while self._waiting:
            self._waiting.pop().discard()
            _warn_of_no_run()

    def _current_runs(self, is_evaluating: bool) -> list[TrackedRun]:
        """Return the runs that take a put made now. A training has one for each directory of its writers."""
        loop = dispatcher.loops.training
        runs = self._runs.of_loop(loop)
        if runs:
            return runs
        if self._awaits_next_run or is_evaluating or (loop and loop.has_started):
            return []
        if self._last and _exists(self._last):
            return [self._last]
        return []

    def _record_waiting(self, run: TrackedRun) -> None:
        if self._overflow:
            self._reopen(run)
            what = "tables, texts, figures and files that were too many to wait for their run"
            run.segment.drop(what, self._overflow)
            self._overflow = 0
        if self._waiting:
            puts = self._waiting
            self._waiting = []
            self._record(puts, [run])

    def _record(self, puts: list[Put], runs: list[TrackedRun]) -> None:
        """Record the puts in each run, reopening it if need be, and then delete their temporary files."""
        try:
            for run in runs:
                self._reopen(run)
                for put in puts:
                    with run.segment.dropping("tables, texts, figures and files that cannot be recorded"):
                        self._record_one(put, run)
        finally:
            for put in puts:
                put.discard()
        if runs[0].state is RunState.ADDING:
            runs[0].segment.work.wait(ENCODING_SECONDS)
            if is_interactive() and not self._setup.clients.block:  # No block or exit would close the run.
                self._runs.end_adding()

    def _record_one(self, put: Put, run: TrackedRun) -> None:
        iteration = self._iteration_of(run) if put.iteration is None else put.iteration
        try:
            if isinstance(put.content, LeftOut):
                raise put.content
            if run.segment not in self._contents:
                self._contents[run.segment] = RunContents(run.folder)
            contents = self._contents[run.segment]
            name = contents.claim(put.content, put.name, iteration)
            put.content.record(run, name, iteration, contents)
        except LeftOut as loss:
            example = repr(put.name[:100])
            if loss.detail:
                example += f": {loss.detail}"
            run.segment.drop(loss.what, 1, f" ({example})")

    def _reopen(self, run: TrackedRun) -> None:
        if run.state is RunState.CLOSED:
            self._runs.reopen(run, self._iteration_of(run), RunState.ADDING)

    def _iteration_of(self, run: TrackedRun) -> int:
        """Return the iteration for a put that names none: that of the run's latest evaluation or write."""
        if run is self._last and self._evaluated_at is not None:
            return self._evaluated_at
        return run.iteration or 0


def _exists(run: TrackedRun) -> bool:
    """Return False if the script has moved or deleted the run's directory, which a put must not make anew."""
    return run.state is not RunState.CLOSED or run.folder.path.exists()


def _has_room(puts: list[Put]) -> bool:
    return len(puts) <= limits.EARLY_ADDITIONS and sum(put.memory() for put in puts) <= limits.QUEUED_BYTES


def _warn_of_no_run() -> None:
    warn_once(
        "What was given to put_table, put_text, put_figure or put_file is not recorded, since there is no "
        "run. Call them in the process that trains or evaluates, inside d2_tracking.track or after making "
        "one of its writers."
    )
