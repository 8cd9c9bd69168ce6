"""`d2-tracking status`: what each run holds, and what its trackers lack."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..journal.folder import RunFolder
from ..journal.output_dir import labels_of, name_of
from ..journal.progress import Progress
from ..journal.records import Dropped, Scalars
from ..journal.rules import is_abandoned
from ..journal.segment import Damaged
from ..util import printable
from .upload_queue import count_pending


def describe(folder: RunFolder) -> dict[str, Any]:
    """Return a run's item of `status --json`."""
    run_status = folder.run_status()
    trackers = {}
    for name in folder.trackers():
        progress = Progress.load(folder, name)
        trackers[name] = {
            "id": progress.id,
            "url": progress.url,
            "pending": count_pending(folder, name, progress),
        }
    return {"id": folder.id, "status": run_status.status, "reason": run_status.reason, "trackers": trackers}


def survey(folder: RunFolder) -> tuple[int | None, Counter[str]]:
    """Read a whole run. Return its last iteration (or None), and counts of dropped and damaged records."""
    last: int | None = None
    missing: Counter[str] = Counter()
    abandoned_from = folder.abandoned_from()
    for segment in folder.segments():
        for entry in segment.entries():
            record = entry.record
            if isinstance(record, Scalars) and not is_abandoned(entry, abandoned_from):
                last = max(record.iteration, last or 0)
            elif isinstance(record, Dropped):
                missing.update(record.counts)
            elif isinstance(record, Damaged):
                missing[f"damaged line in {segment.path.name}"] += 1
        if segment.end() and segment.size() < segment.path.stat().st_size:
            missing[f"torn last line in {segment.path.name}"] += 1
    return last, missing


def print_losses(folder: RunFolder, missing: Counter[str], console: Console) -> None:
    """Print a line for each count of lost records that `survey` has returned."""
    for what, count in missing.items():
        console.print(f"{folder.id}: {count} dropped ({what})")


def print_status(folders: Sequence[RunFolder], console: Console) -> None:
    """Print a table with a row for each run and tracker, and then each run's reason, URLs and problems."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    names = [printable(name_of(folder)) for folder in folders]
    has_names = len({folder.output_dir() for folder in folders}) > 1 or len(set(names)) > 1
    columns = ["run", "status", "iteration", "dropped", "tracker", "pending", "refused"]
    if has_names:
        columns.insert(1, "name")
    for column in columns:
        table.add_column(column, no_wrap=True)
    # Reasons and URLs go under the table, where they stay whole and can be copied.
    footers = []
    for folder, name in zip(folders, names, strict=True):
        last, missing = survey(folder)
        run_status = folder.run_status()
        iteration = "" if last is None else str(last)
        cells = [folder.id, run_status.status, iteration, str(missing.total())]
        if has_names:
            cells.insert(1, name)
        notes = [f"{run_status.status}: {line}" for line in run_status.reason.strip().splitlines()[:1]]
        notes += _add_rows(table, folder, cells)
        footers.append((folder, notes, missing))
    console.width = max(console.width, 120 + max(map(len, names)))  # A cut-off id could not be copied.
    console.print(table, soft_wrap=False)
    for folder, notes, missing in footers:
        for note in notes:
            console.print(printable(f"{folder.id}: {note}"))
        print_losses(folder, missing, console)
    command = tensorboard_command(folders)
    if command:
        console.print(f"\nTo see these runs in TensorBoard:\n{command}")


def _add_rows(table: Table, folder: RunFolder, run_cells: list[str]) -> list[str]:
    """Add a row for each of a run's trackers, the first with the run's own cells. Return their notes."""
    notes = []
    trackers = folder.trackers()
    if not trackers:
        table.add_row(*run_cells)
    for tracker in trackers:
        progress = Progress.load(folder, tracker)
        pending = count_pending(folder, tracker, progress)
        table.add_row(*run_cells, tracker, str(pending), str(sum(progress.refused.values())))
        run_cells = [""] * len(run_cells)
        remarks = [progress.url]
        if pending:
            remarks += progress.problems.values()
        remarks += [f"{count} refused ({why})" for why, count in progress.refused.items()]
        notes += [f"{tracker}: {remark}" for remark in remarks if remark]
    return notes


def tensorboard_command(folders: Sequence[RunFolder]) -> str | None:
    """Return the command that opens the runs in TensorBoard, or None if it would show fewer than two.

    The command gives each run its name, and leaves out the event files of detectron2's own writer.
    """
    logs = {folder: folder.path / "tensorboard" for folder in folders}
    # In `--logdir_spec`, commas separate the runs, and a colon separates a name from its path.
    shown = [folder for folder, path in logs.items() if path.is_dir() and "," not in str(path)]
    if len(shown) < 2:
        return None
    names = (re.sub(r"^/|[,:]", "_", printable(label)) for label in labels_of(shown))
    spec = ",".join(f"{name}:{logs[folder]}" for name, folder in zip(names, shown, strict=True))
    return f"tensorboard {shlex.quote(f'--logdir_spec={spec}')}"
