"""What the commands share."""

import argparse
import sys
from collections.abc import Sequence
from typing import TypeAlias

from rich.console import Console

from ..backends import TRACKERS
from ..journal.finding import runs_meant_by, with_id
from ..journal.folder import NewerFormatError, RunFolder, oldest_first
from ..journal.progress import Progress

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
DIRECTORY_HELP = "a job's OUTPUT_DIR, its journal_dir, or a parent of several"


def plain_console() -> Console:
    """Return a console that prints users' text as it is."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(error: Exception) -> int:
    print(f"d2-tracking: {error}", file=sys.stderr)
    return 2


def chosen_runs(directories: Sequence[str], id: str | None = None) -> tuple[list[RunFolder], bool]:
    """Return the runs that the directories stand for, oldest first, and whether none had to be left out."""
    found: list[RunFolder] = []
    is_whole = True
    for directory in directories:
        try:
            found += runs_meant_by(directory)
        except FileNotFoundError as error:  # A shell's pattern also matches what is no run.
            complain(error)
            is_whole = False
    if not found:
        return [], False
    found = with_id(oldest_first(found), id, directories)
    usable = _readable(found)
    return usable, is_whole and len(usable) == len(found)


def _readable(folders: list[RunFolder]) -> list[RunFolder]:
    """Return those runs that can be read, and complain of each other one."""
    found = []
    for folder in folders:
        try:
            folder.check_format()
            for tracker in folder.trackers():
                Progress.load(folder, tracker)
            found.append(folder)
        except OSError as error:
            complain(OSError(f"Skipping a run that cannot be read: {folder.path} ({error.strerror})."))
        except NewerFormatError as error:
            complain(error)
    return found


def add_naming(command: argparse.ArgumentParser) -> None:
    """Add the flags that say where a new run goes."""
    command.add_argument("--to", action="append", choices=TRACKERS, help="repeatable; default: tensorboard")
    command.add_argument("--project", help="where the tracker files the run; default: detectron2")
    command.add_argument("--name", help="the run's name; default: that of the output directory")
    command.add_argument("--tags", action="append", metavar="TAG", help="repeatable")
