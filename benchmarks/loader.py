"""From asking a loader for batches to having one on every rank."""

import tempfile
from pathlib import Path
from statistics import mean

from tests.support import tiny

from . import machine, report, trainings
from .lab import Lab


def measure(lab: Lab) -> list[str]:
    data = tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))
    samples: dict[str | None, list[tuple[float, float, float]]] = {None: [], "spawn": []}
    for method in [None, "spawn"] * lab.size(2):
        job = lab.job(trainings.launch_loaders, data, method)
        seconds = job.hear()
        memory = sum(process.memory_full_info().pss for process in job.process.children(recursive=True))
        samples[method].append((*seconds, memory / machine.MB))
        job.end()
    ours, spawn = ([mean(column) for column in zip(*rows, strict=True)] for rows in samples.values())
    return [
        report.targets(
            report.compared(
                "First batch in 2 ranks with 2 workers each", ours[0], "spawn", spawn[0], "s", 0.6
            )
        ),
        f"From `launch()` it is {report.number(ours[1], 's')} against {report.number(spawn[1], 's')}. "
        f"Ranks and workers hold {report.number(ours[2], 'MB')} against {report.number(spawn[2], 'MB')}.",
    ]
