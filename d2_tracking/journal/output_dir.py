"""An output directory and its runs, and finding and naming the runs in a tree of directories."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..util import logger, warn_once
from .folder import (
    DEFAULT_JOURNAL,
    POINTER,
    NewerFormatError,
    RunFolder,
    find_runs,
    oldest_first,
    point_to,
    pointers,
    runs_in,
    runs_pointed_to,
)
from .progress import Progress

Directory = str | os.PathLike[str]


@dataclass(frozen=True)
class OutputDir:
    """A job's output directory and its runs, which are in its `tracking` folder or in `journal_dir`."""

    directory: str
    journal_dir: str | None = None

    def __post_init__(self) -> None:
        if self.journal_dir is None and "://" in self.directory:
            raise ValueError(
                f"The output directory {self.directory} is remote, and the journal needs a local one. "
                "Give journal_dir, or set D2_TRACKING_JOURNAL_DIR."
            )

    @classmethod
    def around(cls, checkpoint: Path) -> Iterator["OutputDir"]:
        """Yield the output directories with a journal that a checkpoint lies in, or up to two levels below.

        If the checkpoint is a link, the folder of its target is tried too.
        """
        for folder in [*checkpoint.parents[:3], checkpoint.resolve().parent]:
            if os.path.exists(folder / DEFAULT_JOURNAL) or os.path.exists(folder / POINTER):
                yield cls(os.path.realpath(folder))

    @property
    def journal(self) -> Path:
        return Path(self.journal_dir or Path(self.directory, DEFAULT_JOURNAL))

    def new_run(self, id: str | None = None) -> RunFolder:
        """Choose the folder of a new run. With a `journal_dir`, add it to the directory's pointer file."""
        run = RunFolder(self.journal / id) if id else RunFolder.new(self.journal)
        if self.journal_dir and "://" not in self.directory:
            with suppress(OSError):
                point_to(run, Path(self.directory))
        return run

    def branch(self, copied: RunFolder) -> RunFolder:
        """Turn a run that was copied into this directory into a new run with the same history.

        Its delivery starts over, so that each tracker gets a new run and the original's is left alone.
        """
        run = RunFolder.new(copied.path.parent)
        directory = Path(self.directory)
        if copied.path in pointers(directory):  # Only the pointer was copied.
            shutil.copytree(copied.path, run.path)
            point_to(run, directory, instead_of=copied.path)
        else:
            copied.path.rename(run.path)
        trackers = run.trackers()
        for delivered in ("delivery", *trackers):
            shutil.rmtree(run.path / delivered, ignore_errors=True)
        for tracker, settings in trackers.items():  # A tracker's run that the user gave stays the original's.
            Progress(key=run.id, given_id=settings.get("id")).save(run, tracker)
        logger.info("%s is a copy, so its run goes on as a new one with the same history.", directory)
        return run

    def last_checkpoint(self) -> Path | None:
        """Return the path that the checkpointer's `last_checkpoint` file names, or None without that file."""
        with suppress(OSError, ValueError):
            return Path(self.directory, Path(self.directory, "last_checkpoint").read_text().strip())
        return None

    def holds(self, file: Path) -> bool:
        """Return whether a file is in the directory, or in a subfolder that is not another job's."""
        folder = file.parent.resolve()
        own = Path(self.directory)
        # A subfolder may be a link to a scratch disk.
        above = (parent.resolve() for parent in Path(os.path.abspath(file)).parents)
        is_inside = folder.is_relative_to(own) or own in above
        return is_inside and (folder == own or not os.path.isdir(folder / DEFAULT_JOURNAL))

    def runs(self) -> list[RunFolder]:
        """Return the directory's runs that this job could add to, the newest first."""
        return list(filter(_is_usable, self.readable_runs()))

    def readable_runs(self) -> list[RunFolder]:
        """Return the directory's runs, the newest first."""
        found = runs_pointed_to(Path(self.directory))
        with suppress(OSError):
            found += runs_in(Path(self.directory, DEFAULT_JOURNAL))
            if self.journal_dir:
                found += runs_in(self.journal, self.directory)
        return oldest_first(found)[::-1]

    def latest_run(self) -> RunFolder | None:
        """Return the journal's latest run that has trained or, if none has, its latest run.

        Return None if there is no run. Also return None if a later run exists that this job cannot add to,
        since the user may mean that run.
        """
        runs = [run for run in self.runs() if run.path.parent == self.journal]
        if not runs:
            return None
        latest = next(filter(RunFolder.has_training, runs), runs[0])
        # Each run's id begins with the year.
        listed = pointers(Path(self.directory)) if self.journal_dir else self.journal.glob("2*")
        unusable = {path.name for path in listed if os.path.lexists(path)} - {run.id for run in runs}
        return latest if latest.id > max(unusable, default="") else None


def _is_usable(run: RunFolder) -> bool:
    """Return whether this job may add to a run: its folder is writable, and its format is not newer."""
    try:
        run.check_format()
    except NewerFormatError as error:
        warn_once(f"{error} Until then, this job adds nothing to that run.")
        return False
    return os.access(run.path, os.W_OK)


def own_runs(directory: Directory) -> list[RunFolder]:
    """Return the runs of an output directory, a journal directory or a run's folder. There may be none."""
    with suppress(FileNotFoundError):
        return find_runs(directory)
    return []


def runs_below(directory: Directory) -> list[RunFolder]:
    """Return every run in or below a directory, oldest first.

    Links are followed, unless they lead upwards. Hidden and unreadable directories are passed over.
    """
    top = Path(directory).expanduser().resolve()
    if not top.is_dir():
        return find_runs(directory)  # Raises an error that says what is wrong with the path.
    found: list[RunFolder] = []
    waiting = [top]
    seen = {top, *top.parents}
    while waiting:
        path = waiting.pop()
        with suppress(OSError), os.scandir(path) as entries:
            runs = own_runs(path)
            found += runs
            for run in runs:
                seen.update([run.path, run.path.parent])
            for entry in filter(_is_visible_directory, entries):
                below = Path(entry)
                if entry.is_symlink():
                    below = below.resolve()
                if below not in seen:
                    seen.add(below)
                    waiting.append(below)
    return oldest_first(found)


def runs_meant_by(directory: Directory) -> list[RunFolder]:
    """Return every run in or below a directory. Without any, raise a `FileNotFoundError` that says why."""
    return runs_below(directory) or find_runs(directory)


def with_id(
    folders: Sequence[RunFolder], id: str | None, directories: Iterable[Directory]
) -> list[RunFolder]:
    """Return the one run that has `id` as its id or as a part of that, or all runs if `id` is None.

    With no such run, or several, raise a `FileNotFoundError` that names `directories`, which were searched.
    """
    if id is None:
        return list(folders)
    chosen = [folder for folder in folders if id in folder.id]
    if len(chosen) == 1:
        return chosen
    where = ", ".join(map(str, directories))
    known = ", ".join(folder.id for folder in chosen or folders)
    if chosen:
        raise FileNotFoundError(f"{where} holds several runs with {id!r} in their ids. Give one of: {known}.")
    raise FileNotFoundError(f"{where} holds no run {id!r}. It has: {known}.")


def name_of(folder: RunFolder) -> str:
    """Return the name that the run was given, or else that of its output directory."""
    given = (settings.get("name") for settings in folder.trackers().values())
    return next(filter(None, given), Path(folder.output_dir()).name or folder.id)


def tags_of(folder: RunFolder) -> list[str]:
    """Return the tags that the run was given for any of its trackers."""
    tags = (tag for settings in folder.trackers().values() for tag in settings.get("tags", ()))
    return list(dict.fromkeys(tags))


def directory_of(folder: RunFolder) -> Path:
    """Return the run's output directory, which may have moved together with its journal."""
    recorded = Path(folder.output_dir())
    journal = folder.path.parent
    is_inside = journal.name == DEFAULT_JOURNAL and folder.path not in pointers(recorded)
    return journal.parent if is_inside else recorded


def labels_of(folders: Sequence[RunFolder]) -> list[str]:
    """Return a unique label for each run: the first of NAME, DIRECTORY/NAME and NAME ID that is its own."""
    names = [name_of(folder) for folder in folders]
    long_names = []
    for name, folder in zip(names, folders, strict=True):
        directory = directory_of(folder)
        if directory.name == name:
            directory = directory.parent
        long_names.append(f"{directory.name}/{name}")
    name_counts = Counter(names)
    long_name_counts = Counter(long_names)
    labels = []
    for name, long_name, folder in zip(names, long_names, folders, strict=True):
        if name_counts[name] == 1:
            labels.append(name)
        elif long_name_counts[long_name] == 1:
            labels.append(long_name)
        else:
            labels.append(f"{name} {folder.id}")
    return labels


def _is_visible_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link may lead in a circle.
        return not entry.name.startswith(".") and entry.is_dir()
    return False
