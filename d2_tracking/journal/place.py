"""An output directory and its runs."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..plumbing.messages import logger, warn_once
from . import folder as journal
from .folder import DEFAULT_JOURNAL, POINTER, NewerFormatError, RunFolder
from .progress import Progress


@dataclass(frozen=True)
class Place:
    """An output directory, and where its journal is."""

    directory: str
    journal_dir: str | None = None

    def __post_init__(self) -> None:
        if self.journal_dir is None and "://" in self.directory:
            raise ValueError(
                f"The output directory {self.directory} is remote, and the journal needs a local one. "
                "Give journal_dir, or set D2_TRACKING_JOURNAL_DIR."
            )

    @classmethod
    def around(cls, checkpoint: Path) -> Iterator["Place"]:
        """Yield the output directory with runs that a checkpoint lies in or just below, if there is one."""
        for folder in [*checkpoint.parents[:3], checkpoint.resolve().parent]:
            if os.path.exists(folder / DEFAULT_JOURNAL) or os.path.exists(folder / POINTER):
                yield cls(os.path.realpath(folder))

    @property
    def journal(self) -> Path:
        return Path(self.journal_dir or Path(self.directory, DEFAULT_JOURNAL))

    def new_run(self, id: str | None = None) -> RunFolder:
        run = RunFolder(self.journal / id) if id else RunFolder.new(self.journal)
        if self.journal_dir and "://" not in self.directory:
            with suppress(OSError):
                journal.point_to(run, Path(self.directory))
        return run

    def branch(self, copied: RunFolder) -> RunFolder:
        """Make a run that was copied into this directory a new one, which no tracker has yet."""
        run, directory = RunFolder.new(copied.path.parent), Path(self.directory)
        if copied.path in journal.pointers(directory):  # Only the pointer was copied.
            shutil.copytree(copied.path, run.path)
            journal.point_to(run, directory, instead_of=copied.path)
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
        with suppress(OSError, ValueError):
            return Path(self.directory, Path(self.directory, "last_checkpoint").read_text().strip())
        return None

    def holds(self, file: Path) -> bool:
        """Return whether a file is in the directory, or in a subfolder that is not another job's."""
        folder, own = file.parent.resolve(), Path(self.directory)
        # A subfolder may be a link to a scratch disk.
        above = (parent.resolve() for parent in Path(os.path.abspath(file)).parents)
        is_inside = folder.is_relative_to(own) or own in above
        return is_inside and (folder == own or not os.path.isdir(folder / DEFAULT_JOURNAL))

    def runs(self) -> list[RunFolder]:
        """Return the directory's runs that this job could add to, the newest first."""
        return list(filter(_is_usable, self.readable_runs()))

    def readable_runs(self) -> list[RunFolder]:
        """Return the directory's runs, the newest first."""
        found = journal.runs_pointed_to(Path(self.directory))
        with suppress(OSError):
            found += journal.runs_in(Path(self.directory, DEFAULT_JOURNAL))
            found += journal.runs_in(self.journal, self.directory) if self.journal_dir else []
        return journal.oldest_first(found)[::-1]

    def latest_run(self) -> RunFolder | None:
        """Return the latest run that has trained, or else the latest.

        If a later one cannot be used, return None: it may be the one that is meant.
        """
        runs = [run for run in self.runs() if run.path.parent == self.journal]
        latest = next(filter(RunFolder.has_training, runs), runs[0] if runs else None)
        listed = journal.pointers(Path(self.directory)) if self.journal_dir else self.journal.glob("2*")
        others = {path.name for path in listed if os.path.lexists(path)} - {run.id for run in runs}
        return latest if latest and latest.id > max(others, default="") else None


def _is_usable(run: RunFolder) -> bool:
    try:
        run.check_format()
    except NewerFormatError as error:
        warn_once(f"{error} Until then, this job adds nothing to that run.")
        return False
    return os.access(run.path, os.W_OK)
