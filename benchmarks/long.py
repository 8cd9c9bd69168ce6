"""A run of 900,000 iterations beside one of 90,000."""

import shutil
import time
from pathlib import Path
from statistics import median

import psutil

from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.progress import Progress
from tests.support.waiting import wait_for

from . import commands, journals, machine, report, workload
from .jobs import Job
from .lab import Lab

FLAT = 1.2


def measure(lab: Lab) -> list[str]:
    sizes = short, long = lab.size(4500), lab.size(45000)
    jobs = {writes: lab.job(journals.record, 0) for writes in sizes}
    rounds, turn = 20, 10
    for writes, job in jobs.items():
        job.hear()
        job.ask(writes - rounds * turn)
    seconds: dict[int, list[float]] = {writes: [] for writes in sizes}
    for job in jobs.values():
        _wait_for_delivery(job.directory / "out")
    for _ in range(rounds):
        for writes, job in jobs.items():
            seconds[writes] += job.ask(turn)
    figures = {writes: {"write": 1000 * median(seconds[writes])} for writes in sizes}
    for writes, job in jobs.items():
        figures[writes]["memory"] = _peak_mb(job.uploaders()["tensorboard"])
        job.tell(None)
    for job in jobs.values():
        job.wait()

    for writes, job in jobs.items():
        out = job.directory / "out"
        figures[writes]["journal"] = sum(f.stat().st_size for f in out.rglob("*.jsonl")) / machine.MB
        undelivered = shutil.ignore_patterns("delivery", "tensorboard")
        finished = commands.sync(
            shutil.copytree(out, out.with_name("copy"), ignore=undelivered), "tensorboard"
        )
        figures[writes] |= {"sync": finished.seconds, "sync memory": finished.megabytes}
        figures[writes] |= _resume(lab, out, writes * workload.PERIOD)

    many, few = (f"{writes * workload.PERIOD:,} iterations" for writes in (long, short))

    def row(measure: str, what: str, unit: str, bound: float) -> report.Row:
        return report.compared(measure, figures[long][what], few, figures[short][what], unit, bound)

    return [
        report.targets(
            row(f"Thread CPU of `write()` after {many}", "write", "ms", FLAT),
            row("Peak memory of the uploader", "memory", "MB", FLAT),
            row("Peak memory of `sync`'s uploader", "sync memory", "MB", FLAT),
            row("`sync` to TensorBoard", "sync", "s", FLAT * long / short),
            *(
                report.compared(
                    f"Read by the {who} on resuming, beyond the short run's",
                    max(0, figures[long][who] - figures[short][who]),
                    "the journal's growth",
                    figures[long]["journal"] - figures[short]["journal"],
                    "MB",
                    0.1,
                )
                for who in ("trainer", "uploader")
            ),
        ),
        "Not counted there: on resuming, TensorBoard's uploader reads its own event file once. That is "
        + ", and ".join(
            f"{report.number(figures[writes]['events'], 'MB')} and "
            f"{report.number(figures[writes]['resume'], 's')} to the first new point for the {name} run"
            for name, writes in (("short", short), ("long", long))
        )
        + ".",
    ]


def _resume(lab: Lab, directory: Path, start: int) -> dict[str, float]:
    job: Job = lab.job(journals.resume, directory, start)
    trainer, began = job.hear(), time.monotonic()
    _wait_for_delivery(directory)
    seconds = time.monotonic() - began
    # TensorBoard's uploader reads its own event file once, to learn where each series stands.
    events = sum(file.stat().st_size for file in directory.rglob("events.out.*"))
    uploader = journals.bytes_read(job.uploaders()["tensorboard"].pid) - events
    job.tell()
    job.wait()
    read = {"trainer": trainer, "uploader": uploader, "events": events}
    return {what: size / machine.MB for what, size in read.items()} | {"resume": seconds}


def _wait_for_delivery(directory: Path) -> None:
    (folder,) = find_runs(directory)
    segment = folder.segments()[-1]
    size = segment.size()

    def has_arrived() -> bool:
        cursors = Progress.load(folder, "tensorboard").cursors.values()
        return all(cursor.get(str(segment.number), 0) >= size for cursor in cursors)

    wait_for(has_arrived, "TensorBoard to catch up", 600)


def _peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / machine.MB
