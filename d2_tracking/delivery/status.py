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
    """One item of `status --json`."""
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
    """The last iteration, and counts of what the journal lacks."""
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
    for what, count in missing.items():
        console.print(f"{folder.id}: {count} dropped ({what})")


def print_status(folders: Sequence[RunFolder], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    names = [printable(name_of(folder)) for folder in folders]
    has_names = len({folder.output_dir() for folder in folders}) > 1 or len(set(names)) > 1
    for column in (
        "run",
        *["name"] * has_names,
        "status",
        "iteration",
        "dropped",
        "tracker",
        "pending",
        "refused",
    ):
        table.add_column(column, no_wrap=True)
    surveys = [survey(folder) for folder in folders]
    # Reasons and URLs go under the table, where they stay whole and can be copied.
    notes: dict[str, list[str]] = {}
    for folder, title, (last, missing) in zip(folders, names, surveys, strict=True):
        run = describe(folder)
        head = [
            folder.id,
            *[title] * has_names,
            run["status"],
            "" if last is None else str(last),
            str(missing.total()),
        ]
        lines = run["reason"].strip().splitlines()
        notes[folder.id] = [f"{run['status']}: {lines[0]}"] if lines else []
        for name, tracker in run["trackers"].items():
            progress = Progress.load(folder, name)
            table.add_row(*head, name, str(tracker["pending"]), str(sum(progress.refused.values())))
            head = [""] * len(head)
            remarks = [tracker["url"], *(progress.problems.values() if tracker["pending"] else ())]
            remarks += [f"{count} refused ({why})" for why, count in progress.refused.items()]
            notes[folder.id] += [f"{name}: {remark}" for remark in remarks if remark]
        if not run["trackers"]:
            table.add_row(*head)
    console.width = max(console.width, 120 + max(map(len, names)))  # A cut-off id could not be copied.
    console.print(table, soft_wrap=False)
    for folder, (_, missing) in zip(folders, surveys, strict=True):
        for note in notes[folder.id]:
            console.print(printable(f"{folder.id}: {note}"))
        print_losses(folder, missing, console)
    if command := tensorboard_command(folders):
        console.print(f"\nTo see these runs in TensorBoard:\n{command}")


def tensorboard_command(folders: Sequence[RunFolder]) -> str | None:
    """Return the command that shows several runs under their names, and not the stock writer's copies."""
    logs = {folder: folder.path / "tensorboard" for folder in folders}
    # Commas part the runs, and a colon parts a name from its path.
    shown = [folder for folder, path in logs.items() if path.is_dir() and "," not in str(path)]
    if len(shown) < 2:
        return None
    names = (re.sub(r"^/|[,:]", "_", printable(label)) for label in labels_of(shown))
    spec = ",".join(f"{name}:{logs[folder]}" for name, folder in zip(names, shown, strict=True))
    return f"tensorboard {shlex.quote(f'--logdir_spec={spec}')}"
