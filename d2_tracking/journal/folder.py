"""Where a run's files are, and what they say about the run as a whole."""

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

from ..util import is_first_time, logger, replace_file
from . import clock, rules
from .records import End, IterationRecord, Status, TrackerSettings, naming_of
from .redaction import redact
from .segment import JOB_METRICS, Segment

E = TypeVar("E", bound=IterationRecord)

FORMAT = 2
DEFAULT_JOURNAL = "tracking"
POINTER = "tracking-location.txt"  # In an output directory whose journal is elsewhere.
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")
_SEGMENT = re.compile(r"\d{6,}\.jsonl")


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class RunStatus:
    """A run's status, and the segment that decides it."""

    segment: int
    status: Status
    reason: str


@dataclass(frozen=True)
class Save:
    """A run's note of a checkpoint that it saved."""

    name: str
    time: float = 0
    iteration: int = 0
    weights: str = ""  # A digest of a few of them, by which a model that has loaded the file is known.
    others: list[str] = field(default_factory=list)  # Likewise, of its models that are not the trained one.
    fingerprint: str = ""


class RunFolder:
    """One run's folder in a journal. It holds a segment for each time that the run was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self._segments: dict[str, Segment] = {}

    @classmethod
    def new(cls, journal: Path) -> "RunFolder":
        """Names a run; nothing is written. Ids sort by age, whatever the clock did, and use no generator."""
        seconds, microseconds = divmod(max(int(time.time() * 10**6), _newest_in(journal) + 1), 10**6)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
        return cls(journal / f"{stamp}-{microseconds:05x}{os.urandom(2).hex()[:3]}")

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "run.json").exists():
            replace_file(self.path / "run.json", json.dumps({"format": FORMAT}))

    def check_format(self) -> None:
        """Raise `NewerFormatError` if a later release has written the run."""
        try:
            found = int(json.loads((self.path / "run.json").read_bytes())["format"])
        except (OSError, ValueError, KeyError, TypeError):
            return  # Each line has its own checksum, so a damaged manifest need not cost the run.
        if found > FORMAT:
            raise NewerFormatError(
                f"{self.path} is in journal format {found}, which is newer than this d2_tracking "
                f"reads ({FORMAT}). Upgrade d2_tracking."
            )

    def segment_paths(self) -> list[Path]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return [self.path / name for name in sorted(os.listdir(self.path)) if _SEGMENT.fullmatch(name)]
        return []

    def segments(self) -> list[Segment]:
        paths = self.segment_paths()
        for path in paths:
            if path.name not in self._segments and (segment := Segment.open(path)):
                self._segments[path.name] = segment
        return [self._segments[path.name] for path in paths if path.name in self._segments]

    def trainings(self) -> list[Segment]:
        """Return the segments that trained, and did not only evaluate."""
        return [segment for segment in self.segments() if segment.start.role == "training"]

    def has_training(self) -> bool:
        return bool(self.trainings())

    def config_sources(self) -> list[Segment]:
        """Return where to look for the run's config: its trainings, the latest first, and then the rest."""
        return [*reversed(self.trainings()), *self.segments()]

    def run_status(self) -> RunStatus:
        """The latest training decides. Evaluations count only in a run that has nothing else."""
        last = (self.trainings() or self.segments())[-1]
        end = last.end() or End(status="running")
        return RunStatus(last.number, end.status, end.reason)

    def trackers(self) -> dict[str, TrackerSettings]:
        """Those chosen in any segment, with their latest settings, and those that `sync --to` added."""
        found: dict[str, TrackerSettings] = {}
        for segment in self.segments():
            for name, settings in segment.start.trackers.items():
                # An evaluation joins the training's run of the tracker on the training's terms.
                if segment.start.role == "training" or name not in found:
                    found[name] = settings
        naming = naming_of(next(iter(found.values()), TrackerSettings()))
        for added in sorted(self.path.glob("delivery/*")):
            if added.is_dir():
                found.setdefault(added.name, naming)
        return found

    def output_dir(self) -> str:
        """Return the directory in which the run was last opened."""
        return next(filter(None, (segment.start.output_dir for segment in reversed(self.segments()))), "")

    def is_copy_in(self, directory: Path) -> bool:
        """Return whether the run has come into a directory by copying one that still has it."""
        original = Path(self.output_dir())
        if self.path in pointers(original):
            is_in_both = self.path in pointers(directory)
        else:
            twin = original / DEFAULT_JOURNAL / self.id
            is_in_both = os.path.isdir(twin) and not _is_same(twin, self.path)
        return is_in_both and not _is_same(original, directory)

    def abandoned_from(self) -> dict[int, float]:
        return rules.abandoned_from(self.segments())

    def events(self, kind: type[E]) -> Iterator[E]:
        """Yield the events of one kind that no resume has abandoned."""
        return (each for each in rules.kept_records(self.segments(), kind.kind) if isinstance(each, kind))

    def note_saved(self, save: Save) -> None:
        (self.path / "saved").mkdir(exist_ok=True)
        note = vars(save) | {"time": clock.now()}
        replace_file(self.path / "saved" / f"{note.pop('name')}.json", json.dumps(note))

    def saves(self) -> list[Save]:
        """Return this run's last save under each name."""
        found = []
        for file in self.path.glob("saved/*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads(file.read_bytes())
                optional = {key: note[key] for key in ("weights", "others", "fingerprint") if key in note}
                found.append(Save(file.stem, float(note["time"]), int(note["iteration"]), **optional))
        return found

    def latest_time(self) -> float:
        """Return the latest time that the run has recorded, or 0."""
        times = [segment.latest_time() for segment in self.segments()[-1:]]
        return max([0, *times, *(save.time for save in self.saves())])

    def note_untracked_training(self) -> None:
        (self.path / "untracked").touch()

    def is_of_untracked_training(self) -> bool:
        """Return whether the run holds evaluations of its directory's checkpoints, which no run saved."""
        return (self.path / "untracked").exists() and not self.has_training()

    def note_test_sets(self, names: list[str]) -> None:
        replace_file(self.path / "test_sets.json", json.dumps(names))

    def test_sets(self) -> list[str]:
        """Those by which the run is judged. If there is only one, its results have no prefix."""
        with suppress(OSError, ValueError, TypeError):
            return list(json.loads((self.path / "test_sets.json").read_bytes()))
        return []


def _is_same(one: Path, other: Path) -> bool:
    """Return whether two paths lead to one directory, as through a link or a second mount."""
    with suppress(OSError):
        return one.samefile(other)
    return False


def _newest_in(journal: Path) -> int:
    """Return the time in the id of a journal's latest run, in microseconds, or 0."""
    with suppress(OSError, ValueError):
        newest = max(filter(_RUN_ID.fullmatch, os.listdir(journal)))
        fields = [int(part) for part in re.findall(r"^\d{4}|\d\d", newest[:15])]
        return calendar.timegm(tuple(fields)) * 10**6 + int(newest[16:21], 16)
    return 0


def runs_in(journal: Path, output_dir: str | None = None) -> list[RunFolder]:
    """Oldest first. Several output directories may share a journal directory; `output_dir` picks one's."""
    names = sorted(os.listdir(journal)) if journal.is_dir() else []
    folders = _readable([journal / name for name in names if _RUN_ID.fullmatch(name)])
    if output_dir is None:
        return folders
    recorded = redact(output_dir)
    return [folder for folder in folders if folder.output_dir() == recorded]


def _readable(paths: list[Path]) -> list[RunFolder]:
    """Return the runs at these paths, with one warning for all that cannot be read, such as other users'."""
    folders, skipped = [], []
    for path in paths:
        try:
            folders += [folder] if (folder := RunFolder(path)).segments() else []
        except OSError as error:
            skipped += [f"{path} ({error.strerror})"] if is_first_time(path) else []
    if skipped:
        more = f", and {len(skipped) - 1} more" if skipped[1:] else ""
        logger.warning("Skipping a run that cannot be read: %s%s.", skipped[0], more)
    return folders


def find_runs(directory: str | os.PathLike[str]) -> list[RunFolder]:
    """The runs of an output directory, a journal directory or a run's folder, oldest first."""
    path = Path(directory).expanduser().resolve()
    if not path.is_dir():
        raise FileNotFoundError(f"{directory} {'is not a directory' if path.exists() else 'does not exist'}.")
    found = runs_in(path) + runs_in(path / DEFAULT_JOURNAL)
    if _RUN_ID.fullmatch(path.name) and RunFolder(path).segments():
        found.append(RunFolder(path))
    found = oldest_first(found + runs_pointed_to(path))
    if not found:
        cure = (
            "`d2-tracking import` makes one of its job's files"
            if (path / JOB_METRICS).exists()
            else "Give a tracked job's OUTPUT_DIR, or its journal_dir"
        )
        raise FileNotFoundError(f"{directory} holds no d2_tracking run. {cure}.")
    return found


def oldest_first(folders: list[RunFolder]) -> list[RunFolder]:
    """Return each run once. Of a run and its copy in another directory, that is the original."""
    found: dict[str, RunFolder] = {}
    for folder in folders:
        earlier = found.get(folder.id)
        if earlier is None or earlier.is_copy_in(earlier.path.parent.parent):
            found[folder.id] = folder
    return sorted(found.values(), key=lambda folder: folder.id)


def point_to(run: RunFolder, output_dir: Path, instead_of: Path | None = None) -> None:
    """Leads from an output directory to a run in a journal elsewhere, also after the former has moved."""
    output_dir.mkdir(parents=True, exist_ok=True)
    others = [path for path in pointers(output_dir) if path != instead_of]
    replace_file(output_dir / POINTER, "".join(f"{path}\n" for path in [*others, run.path]))


def runs_pointed_to(output_dir: Path) -> list[RunFolder]:
    return _readable(pointers(output_dir))


def pointers(output_dir: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return list(map(Path, (output_dir / POINTER).read_text(encoding="utf-8").splitlines()))
    return []
