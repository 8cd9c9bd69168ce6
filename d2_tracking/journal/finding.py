"""Finding the runs in a tree of directories, and telling them apart for people."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .folder import DEFAULT_JOURNAL, RunFolder, find_runs, oldest_first, pointers

Directory = str | os.PathLike[str]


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
        return find_runs(directory)  # It says what is wrong with the path.
    found: list[RunFolder] = []
    waiting, seen = [top], {top, *top.parents}
    while waiting:
        path = waiting.pop()
        with suppress(OSError), os.scandir(path) as entries:
            runs = own_runs(path)
            found += runs
            seen.update(each for run in runs for each in (run.path, run.path.parent))
            for entry in entries:
                if not entry.name.startswith(".") and _is_directory(entry):
                    below = Path(entry).resolve() if entry.is_symlink() else Path(entry)
                    if below not in seen:
                        seen.add(below)
                        waiting.append(below)
    return oldest_first(found)


def runs_meant_by(directory: Directory) -> list[RunFolder]:
    """Return every run in or below a directory. Having none is an error, which says why."""
    return runs_below(directory) or find_runs(directory)


def with_id(
    folders: Sequence[RunFolder], id: str | None, directories: Iterable[Directory]
) -> list[RunFolder]:
    """Return the run that has this id, or without an id, all of them."""
    if chosen := [folder for folder in folders if id in (None, folder.id)]:
        return chosen
    where, known = ", ".join(map(str, directories)), ", ".join(folder.id for folder in folders)
    raise FileNotFoundError(f"{where} holds no run {id!r}. It has: {known}.")


def name_of(folder: RunFolder) -> str:
    """Return the name that the run was given, or else that of its output directory."""
    given = (settings.get("name") for settings in folder.trackers().values())
    return next(filter(None, given), Path(folder.output_dir()).name or folder.id)


def directory_of(folder: RunFolder) -> Path:
    """Return the run's output directory, which may have moved together with its journal."""
    recorded, journal = Path(folder.output_dir()), folder.path.parent
    is_inside = journal.name == DEFAULT_JOURNAL and folder.path not in pointers(recorded)
    return journal.parent if is_inside else recorded


def labels_of(folders: Sequence[RunFolder]) -> list[str]:
    """Return each run's name. Runs that share one get their directory in front, or else their id behind."""
    names = [name_of(folder) for folder in folders]
    placed = []
    for name, folder in zip(names, folders, strict=True):
        directory = directory_of(folder)
        placed.append(f"{(directory.parent if directory.name == name else directory).name}/{name}")
    by_name, by_place = Counter(names), Counter(placed)
    return [
        name if by_name[name] == 1 else place if by_place[place] == 1 else f"{name} {folder.id}"
        for name, place, folder in zip(names, placed, folders, strict=True)
    ]


def _is_directory(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link may lead in a circle.
        return entry.is_dir()
    return False
