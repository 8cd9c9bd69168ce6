"""`RunFolder`, which stands for one run's files on disk, and finding the runs of a directory."""

import calendar
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..util import is_first_time, known_fields, logger, replace_file
from . import clock, rules
from .records import End, IterationRecord, Origin, Status, TrackerSettings, naming_of
from .redaction import redact
from .segment import JOB_METRICS, Segment

E = TypeVar("E", bound=IterationRecord)

FORMAT = 3
DEFAULT_JOURNAL = "tracking"
POINTER = "tracking-location.txt"  # Lists the runs of an output directory whose journal is elsewhere.
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
_SEGMENT = re.compile(r"\d{6,}\.jsonl")


class NewerFormatError(ValueError):
    """A run was written by a later release, in a journal format that this release cannot read."""


@dataclass(frozen=True)
class RunStatus:
    """A run's status and its reason, with the number of the segment that decides them."""

    segment: int
    status: Status
    reason: str


@dataclass(frozen=True)
class Save:
    """A run's note of a checkpoint that it saved."""

    name: str  # See `checkpoints.save_name`.
    time: float = 0
    iteration: int = 0
    weights: str = ""  # A digest of a few weights, which recognises a model that has loaded the file.
    others: list[str] = field(default_factory=list)  # The digests of the file's other models, such as an EMA.
    fingerprint: str = ""
    classes: list[str] = field(default_factory=list)  # By the model's class ids. Empty if unknown.


class RunFolder:
    """One run's folder in a journal, such as `output/tracking/20261225-070000-1a2b3c4d`.

    The folder has a segment for each time that the run was opened: for a training, a resume or a later
    evaluation. An `Appender` writes a segment. This class reads across all of them, and keeps the small
    notes beside them. Its methods look at the disk on each call, so they follow a live run.

    Here a training fails at iteration 39, and a resume from iteration 20 abandons the later point::

        >>> folder = RunFolder.new(Path("output/tracking"))
        >>> training = Appender(folder, Start())
        >>> training.append(Scalars(iteration=19, values={"total_loss": 1.9}))
        >>> training.append(Scalars(iteration=39, values={"total_loss": 7.5}))
        >>> lost = training.close(End(status="failed"))
        >>> resume = Appender(folder, Start(iteration=20, rewind=20))
        >>> resume.append(Scalars(iteration=39, values={"total_loss": 1.6}))
        >>> [segment.path.name for segment in folder.segments()]
        ['000001.jsonl', '000002.jsonl']
        >>> [(record.iteration, record.values) for record in folder.events(Scalars)]
        [(19, {'total_loss': 1.9}), (39, {'total_loss': 1.6})]
        >>> folder.run_status()
        RunStatus(segment=2, status='running', reason='')

    `find_runs("output")` returns the folders of existing runs. Users read a run through `Run` instead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self._segments: dict[str, Segment] = {}

    @classmethod
    def new(cls, journal: Path) -> "RunFolder":
        """Choose the folder of a new run, without writing anything.

        Its id sorts after all others in the journal, even if the clock has stepped back. The random part
        comes from `os.urandom`, which leaves the script's seeded generators alone.
        """
        created = max(int(time.time() * 10**6), _newest_id_time(journal) + 1)
        seconds, microseconds = divmod(created, 10**6)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
        return cls(journal / f"{stamp}-{microseconds:05x}{os.urandom(2).hex()[:3]}")

    def create(self) -> None:
        """Make the folder and its `run.json`, unless they exist."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "run.json").exists():
            replace_file(self.path / "run.json", json.dumps({"format": FORMAT}))

    def check_format(self) -> None:
        """Raise `NewerFormatError` if a later release has written the run."""
        try:
            found = int(json.loads((self.path / "run.json").read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            return  # Each line has its own checksum, so the run can be read without `run.json`.
        if found > FORMAT:
            raise NewerFormatError(
                f"{self.path} is in journal format {found}, which is newer than this d2_tracking "
                f"reads ({FORMAT}). Upgrade d2_tracking."
            )

    def segment_paths(self) -> list[Path]:
        """Return the files of all segments in order, also of those whose first line is not yet complete."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return [self.path / name for name in sorted(os.listdir(self.path)) if _SEGMENT.fullmatch(name)]
        return []

    def last_number(self) -> int:
        """Return the highest number that a segment's file has, or 0."""
        return max((int(path.stem) for path in self.segment_paths()), default=0)

    def segments(self) -> list[Segment]:
        """Return the segments whose first line is complete, oldest first."""
        found = []
        for path in self.segment_paths():
            segment = self._segments.get(path.name) or Segment.open(path)
            if segment:
                self._segments[path.name] = segment
                found.append(segment)
        return found

    def trainings(self) -> list[Segment]:
        """Return the segments that trained, and did not only evaluate."""
        return [segment for segment in self.segments() if segment.start.role == "training"]

    def has_training(self) -> bool:
        return bool(self.trainings())

    def config_sources(self) -> list[Segment]:
        """Return the segments to search for the run's config: its trainings, latest first, and then all."""
        return [*reversed(self.trainings()), *self.segments()]

    def origin(self) -> Origin:
        """Return how the latest training was started or, in a run without one, the first evaluation."""
        for segment in self.config_sources():
            for record in segment.records(Origin.kind):
                if isinstance(record, Origin):
                    return record
        return Origin(command=[])

    def run_status(self) -> RunStatus:
        """Return the status of the latest training or, in a run without a training, of the last segment."""
        last = (self.trainings() or self.segments())[-1]
        end = last.end() or End(status="running")
        return RunStatus(last.number, end.status, end.reason)

    def trackers(self) -> dict[str, TrackerSettings]:
        """Return the latest settings of each tracker that any segment chose or that `sync --to` added.

        An added tracker gets the project, name and tags of the first tracker.
        """
        found: dict[str, TrackerSettings] = {}
        for segment in self.segments():
            for name, settings in segment.start.trackers.items():
                # An evaluation reports to the training's run in the tracker, so it changes no settings.
                if segment.start.role == "training" or name not in found:
                    found[name] = settings
        naming = naming_of(next(iter(found.values()), TrackerSettings()))
        for added in sorted(self.path.glob("delivery/*")):
            if added.is_dir():
                found.setdefault(added.name, naming)
        return found

    def output_dir(self) -> str:
        """Return the output directory in which the run was last opened, or "" if none was recorded."""
        for segment in reversed(self.segments()):
            if segment.start.output_dir:
                return segment.start.output_dir
        return ""

    def is_copy_in(self, directory: Path) -> bool:
        """Return whether `directory` is a copy of the run's output directory, which still has the run."""
        original = Path(self.output_dir())
        if self.path in pointers(original):
            is_in_both = self.path in pointers(directory)
        else:
            twin = original / DEFAULT_JOURNAL / self.id
            is_in_both = os.path.isdir(twin) and not _is_same(twin, self.path)
        return is_in_both and not _is_same(original, directory)

    def abandoned_from(self) -> dict[int, float]:
        """Return, for each segment's number, the first iteration that a later resume has abandoned."""
        return rules.abandoned_from(self.segments())

    def events(self, kind: type[E]) -> Iterator[E]:
        """Yield the records of one kind that no resume has abandoned, in the order they were written."""
        return (each for each in rules.kept_records(self.segments(), kind.kind) if isinstance(each, kind))

    def note_saved(self, save: Save) -> None:
        """Note that the run has just saved a checkpoint. This replaces an earlier note of the same name."""
        (self.path / "saved").mkdir(exist_ok=True)
        note = vars(save) | {"time": clock.now(), "classes": list(map(redact, save.classes))}
        del note["name"]
        replace_file(self.path / "saved" / f"{save.name}.json", json.dumps(note))

    def saves(self) -> list[Save]:
        """Return this run's last save under each name."""
        found = []
        for file in self.path.glob("saved/*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = dict(json.loads(file.read_bytes()))
                note.update(name=file.stem, time=float(note["time"]), iteration=int(note["iteration"]))
                found.append(Save(**known_fields(Save, note)))
        return found

    def latest_time(self) -> float:
        """Return the latest time that the run has recorded, or 0."""
        times = [segment.latest_time() for segment in self.segments()[-1:]]
        return max([0, *times, *(save.time for save in self.saves())])

    def note_untracked_training(self) -> None:
        """Mark the run as holding evaluations of checkpoints that an untracked training saved."""
        (self.path / "untracked").touch()

    def is_of_untracked_training(self) -> bool:
        """Return whether the run was marked by `note_untracked_training`, and has not trained itself."""
        return (self.path / "untracked").exists() and not self.has_training()

    def note_test_sets(self, names: list[str]) -> None:
        replace_file(self.path / "test_sets.json", json.dumps(names))

    def test_sets(self) -> list[str]:
        """Return the names of the run's own test sets. If there is only one, its results have no prefix."""
        with suppress(OSError, ValueError, TypeError):
            return list(json.loads((self.path / "test_sets.json").read_bytes()))
        return []


def _is_same(one: Path, other: Path) -> bool:
    """Return whether two paths lead to one directory, as through a link or a second mount."""
    with suppress(OSError):
        return one.samefile(other)
    return False


def _newest_id_time(journal: Path) -> int:
    """Return the time in the id of a journal's latest run, in microseconds, or 0."""
    with suppress(OSError, ValueError):
        newest = max(filter(_RUN_ID.fullmatch, os.listdir(journal)))
        fields = [int(part) for part in re.findall(r"^\d{4}|\d\d", newest[:15])]
        return calendar.timegm(tuple(fields)) * 10**6 + int(newest[16:21], 16)
    return 0


def runs_in(journal: Path, output_dir: str | None = None) -> list[RunFolder]:
    """Return the runs in a journal directory, oldest first.

    Several output directories may share a journal. With `output_dir`, only its runs are returned.
    """
    if not journal.is_dir():
        return []
    names = sorted(os.listdir(journal))
    folders = _readable([journal / name for name in names if _RUN_ID.fullmatch(name)])
    if output_dir is None:
        return folders
    recorded = redact(output_dir)
    return [folder for folder in folders if folder.output_dir() == recorded]


def _readable(paths: list[Path]) -> list[RunFolder]:
    """Return the runs at these paths, with one warning for all that cannot be read, such as other users'."""
    folders = []
    skipped = []
    for folder in map(RunFolder, paths):
        try:
            if folder.segments():
                folders.append(folder)
        except OSError as error:
            if is_first_time(folder.path):
                skipped.append(f"{folder.path} ({error.strerror})")
    if skipped:
        more = f", and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        logger.warning("Skipping a run that cannot be read: %s%s.", skipped[0], more)
    return folders


def find_runs(directory: str | os.PathLike[str]) -> list[RunFolder]:
    """Return the runs of an output directory, a journal directory or a run's folder, oldest first.

    If there are none, raise a `FileNotFoundError` that says why.
    """
    path = Path(directory).expanduser().resolve()
    if not path.is_dir():
        problem = "is not a directory" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{directory} {problem}.")
    found = runs_in(path) + runs_in(path / DEFAULT_JOURNAL)
    if _RUN_ID.fullmatch(path.name) and RunFolder(path).segments():
        found.append(RunFolder(path))
    found = oldest_first(found + runs_pointed_to(path))
    if not found:
        if (path / JOB_METRICS).exists():
            cure = "`d2-tracking import` makes one of its job's files"
        else:
            cure = "Give a tracked job's OUTPUT_DIR, or its journal_dir"
        raise FileNotFoundError(f"{directory} holds no d2_tracking run. {cure}.")
    return found


def oldest_first(folders: list[RunFolder]) -> list[RunFolder]:
    """Sort runs by age, and keep one folder for each id. An original is preferred to its copy."""
    found: dict[str, RunFolder] = {}
    for folder in folders:
        earlier = found.get(folder.id)
        if earlier is None or earlier.is_copy_in(earlier.path.parent.parent):
            found[folder.id] = folder
    return [found[id] for id in sorted(found)]


def point_to(run: RunFolder, output_dir: Path, instead_of: Path | None = None) -> None:
    """Add a run whose journal is elsewhere to an output directory's pointer file, and remove `instead_of`.

    The file moves with the output directory, so the run is found after a move too.
    """
    output_dir.mkdir(parents=True, exist_ok=True)
    others = [path for path in pointers(output_dir) if path != instead_of]
    replace_file(output_dir / POINTER, "".join(f"{path}\n" for path in [*others, run.path]))


def runs_pointed_to(output_dir: Path) -> list[RunFolder]:
    """Return the readable runs that an output directory's pointer file lists."""
    return _readable(pointers(output_dir))


def pointers(output_dir: Path) -> list[Path]:
    """Return the paths in an output directory's pointer file, or none if it has no such file."""
    with suppress(OSError, ValueError):
        return list(map(Path, (output_dir / POINTER).read_text(encoding="utf-8").splitlines()))
    return []
