"""`d2-tracking sync`: run the uploaders until they have nothing left, or cannot go on."""

import os
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBars

from ..backends import TRACKERS, check_installed, check_name, is_told_to_stay_offline
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import Progress
from .lease import Lease
from .supervisor import UploaderProcess, sync_command
from .upload_queue import bytes_left, count_pending, goal_now, has_reached, queues_of
from .uploader import UPLOAD_ENDED, Assignment, ExitCode

_RETRIES = 1  # How often an uploader is replaced after an upload has stalled.


def sync(folders: Sequence[RunFolder], to: Sequence[str], new_run: bool, console: Console) -> bool:
    """Deliver runs to the trackers in `to`, or else to their own, and print the result for each.

    With `new_run`, each is delivered from its beginning to a new run of the tracker. Return True if
    everything that the journals held at the start has been delivered.
    """
    complete = True
    had_everything = False  # Whether a tracker that may have other servers or projects was up to date.
    for folder in folders:
        trackers = []
        if not (to or folder.trackers()):
            console.print(f"{folder.id}: names no tracker. Choose one with --to.")
        for tracker in dict.fromkeys(to or folder.trackers()):
            try:
                if _prepare(folder, tracker, new_run):
                    trackers.append(tracker)
                else:
                    _report(folder, tracker, ExitCode.DELIVERED, console)
                    if tracker != "tensorboard":
                        had_everything = True
            except (ValueError, ImportError, OSError) as error:
                console.print(f"{folder.id} {tracker}: not delivered. {error}")
                complete = False
        for tracker, outcome in _deliver(folder, trackers, console).items():
            _report(folder, tracker, outcome, console)
            if outcome != ExitCode.DELIVERED:
                complete = False
    if to and had_everything:
        console.print("A run stays where it was first sent. For another server or project, add --new-run.")
    return complete


def _prepare(folder: RunFolder, tracker: str, new_run: bool) -> bool:
    """Return whether there is something to deliver, and raise an error if it cannot be delivered.

    The saved progress is reset for `new_run`, and moved back when a run that was sent offline goes online.
    """
    check_name(tracker)
    progress = Progress.load(folder, tracker)
    goes_online = progress.turn_to(is_told_to_stay_offline(tracker))
    if not new_run and has_reached(folder, tracker, progress, goal_now(folder)):
        return False
    check_installed(tracker)
    if not os.access(folder.path, os.W_OK):
        raise PermissionError(
            f"{folder.path} is read-only, and sync keeps its progress there. Copy it, and sync the copy."
        )
    if new_run or goes_online:
        lease = Lease(folder, tracker)
        if not lease.acquire():
            raise ValueError("Another process is delivering this run. Try again once it has ended.")
        try:
            if new_run:
                given = folder.trackers()[tracker].get("id")
                progress = Progress(key=f"{folder.id}-{os.urandom(3).hex()}", given_id=given)
            progress.save(folder, tracker)
        finally:
            lease.release()
    return True


def _deliver(folder: RunFolder, trackers: list[str], console: Console) -> dict[str, int]:
    """Run an uploader for each tracker, with progress bars, and return their exit codes by tracker."""
    goal = goal_now(folder)
    totals = {tracker: sum(goal.values()) * len(queues_of(tracker)) for tracker in trackers}
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    uploaders: dict[str, UploaderProcess] = {}
    outcomes: dict[str, int] = {}
    try:
        for tracker in trackers:
            assignment = Assignment(str(folder.path), tracker, process.identify(os.getpid()))
            uploaders[tracker] = UploaderProcess(assignment)
        with ProgressBars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
            tasks = {name: bars.add_task(f"{folder.id} {name}", total=totals[name]) for name in trackers}
            while len(outcomes) < len(trackers):
                time.sleep(0.05)
                for tracker, uploader in uploaders.items():
                    left = bytes_left(tracker, Progress.load(folder, tracker), goal)
                    bars.update(tasks[tracker], completed=totals[tracker] - left)
                    outcome = uploader.outcome()
                    if outcome is None:
                        continue
                    following = uploader.assignment.after(outcome)
                    if outcome in UPLOAD_ENDED and following.stalls <= _RETRIES:
                        uploaders[tracker] = UploaderProcess(following)
                    else:
                        outcomes[tracker] = outcome
    finally:
        for uploader in uploaders.values():
            uploader.end()
    return outcomes


def _report(folder: RunFolder, tracker: str, outcome: int, console: Console) -> None:
    """Print how the delivery to one tracker has ended, and what the user can do about it."""
    progress = Progress.load(folder, tracker)
    if outcome == ExitCode.DELIVERED and (progress.server_cursors or not progress.url):
        cure = "`wandb sync`" if progress.adopted else "`wandb online`, unset WANDB_MODE, and sync again"
        console.print(f"{folder.id} {tracker}: in offline files, not on a server. To send it, run {cure}.")
    elif outcome == ExitCode.DELIVERED:
        console.print(f"{folder.id} {tracker}: up to date. {progress.url or ''}")
    else:
        cause = progress.main_problem() or f"its uploader ended with code {outcome}"
        pending = count_pending(folder, tracker, progress)
        console.print(
            f"{folder.id} {tracker}: {pending} records pending. {TRACKERS[tracker].label}: {cause}."
        )
    if outcome == ExitCode.GONE:
        console.print(f"  To deliver to a new run: {sync_command(folder)} --to {tracker} --new-run")
    for notice in progress.memory.get("notices") or ():
        console.print(f"  Note: {notice}.")
    for why, count in progress.refused.items():
        console.print(f"  {count} refused: {why}")
