"""Importing and starting a ClearML writer, and ending it."""

import compileall
from collections import defaultdict
from statistics import median

from . import contenders, lifetime, machine, report
from .lab import Lab

OURS, PEER = "ours", "direct"


def measure(lab: Lab) -> list[str]:
    compileall.compile_dir(machine.ROOT / "d2_tracking", quiet=2)  # As installing did for ClearML.
    sites = [(kind, lab.site("clearml")) for _ in range(lab.size(3)) for kind in (OURS, PEER)]
    waiting = [(kind, site, lab.job(lifetime.live, kind, at=[site], fresh=True)) for kind, site in sites]
    for _, _, job in waiting:
        job.hear()
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    started, deadlocks = [], 0
    for kind, site, job in waiting:
        job.tell()
        try:
            wall = job.hear(45)
        except TimeoutError:  # With its defaults, `Task.init` now and then deadlocks.
            if kind == OURS or (deadlocks := deadlocks + 1) > 2:
                raise
            job.end()
            site = lab.site("clearml")
            waiting.append((kind, site, lab.job(lifetime.live, kind, at=[site], fresh=True)))
            waiting[-1][2].hear()
            continue
        contenders.wait_for_runs([site])
        contenders.settle(job, seconds=0.5)
        cpu, megabytes = job.ask()
        helpers = job.process.children(recursive=True)
        # Private memory: ClearML's reporter is a fork, and shares most of the trainer's.
        private = sum(helper.memory_full_info().uss for helper in helpers) / machine.MB
        found = {"wall": wall, "cpu": cpu, "memory": megabytes, "helper memory": private}
        for what, value in (found | {"helper cpu": machine.cpu_seconds(helpers)}).items():
            samples[kind, what].append(value)
        started.append((kind, site, job))

    for kind, _, job in started:
        if kind == OURS:
            samples[kind, "exit"].append(job.ask())
            job.wait()
    peers = [job for kind, _, job in started if kind == PEER]
    for job in peers:  # Side by side, since they spend the time asleep.
        job.tell()
    samples[PEER, "exit"] = [job.hear() for job in peers]
    for kind, site, _ in started:
        if kind == OURS and (site.status(), site.iterations("total_loss")) != ("completed", {19, 39}):
            raise RuntimeError("The job ended before ClearML had the whole run.")

    got = {key: median(values) for key, values in samples.items()}

    def row(measure: str, what: str, peer: str, unit: str, bound: float) -> report.Row:
        return report.compared(measure, got[OURS, what], peer, got[PEER, what], unit, bound)

    return [
        report.targets(
            row("Import and start: CPU time of the training process", "cpu", "`Task.init`", "s", 0.1),
            row("Import and start: its added memory", "memory", "`Task.init`", "MB", 0.1),
            row("Exit with a healthy server", "exit", "`Task.close`", "s", 1 / 3),
        ),
        report.table(
            ("Start", "Training waits", "CPU of helper processes", "Their private memory"),
            (
                (
                    label,
                    report.number(got[kind, "wall"], "s"),
                    report.number(got[kind, "helper cpu"], "s"),
                    report.number(got[kind, "helper memory"], "MB"),
                )
                for kind, label in ((OURS, "d2_tracking"), (PEER, "Direct ClearML"))
            ),
        ),
        *([f"`Task.init` hung {deadlocks} times, and was started again."] if deadlocks else []),
    ]
