"""The folders in which the SDK keeps a run's files, one for each connection.

A folder counts once the SDK has finished it. Until then its name is under "run_folder" in the target's
memory, so that the next connection can make up for it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...journal.folder import RunFolder
from ...journal.progress import Progress
from ..base import Target
from .history import POINTS, Marker, advance, marker_key


def root(target: Target) -> Path:
    """Return the directory in which the SDK makes its folder `wandb`."""
    return Path(os.environ.get("WANDB_DIR") or target.directory)


def take_over(target: Target, files: Path) -> None:
    """Begin the folder that holds `files`. An unfinished one gives it its media, and is removed."""
    unfinished = target.memory["run_folder"]
    if unfinished:
        with suppress(FileNotFoundError):
            (files.parents[1] / unfinished / "files/media").rename(files / "media")
        shutil.rmtree(files.parents[1] / unfinished, ignore_errors=True)
    target.memory["run_folder"] = files.parent.name
    target.save()


def offline_marker(target: Target) -> Marker:
    """Return what the finished offline folders hold. If one is unfinished, ask for the entries again."""
    memory = target.memory
    journal = RunFolder(target.directory)
    target.save()
    progress = Progress.load(journal, "wandb")
    target.emptied = str(memory["run_folder"]).startswith("offline")
    if memory["offline_marker"] is None and memory.get("offline") and not progress.settled:
        # The releases that set "offline" did not note which folder is unfinished.
        for folder in root(target).glob(f"wandb/offline-run-*-{target.id}"):
            shutil.rmtree(folder)
        target.emptied = True
    marker = dict(memory["offline_marker"] or {})
    if not target.emptied:  # Also what they wrote, or what is in the script's own folder.
        for number, offset in progress.cursors["points"].items():
            advance(marker, {marker_key(POINTS, target.directory, int(number)): offset})
    memory["offline_marker"] = marker
    return marker


def lasting_path(file: Path, fingerprint: str, links: Path) -> Path:
    """Return a path by which `wandb sync` finds this save of a checkpoint, and never a later one.

    A copy would take room that training may need. So it is a link, which the next save of that name removes.
    """
    link = links / file.name / fingerprint[-16:]
    with suppress(OSError):  # Not every file system has links.
        shutil.rmtree(link.parent, ignore_errors=True)
        link.parent.mkdir(parents=True)
        link.symlink_to(file.resolve())
        return link
    return file
