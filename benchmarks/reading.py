"""`show` of a long run, its page, `compare` of many runs, and the interval at COCO's size."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from d2_tracking.analysis.intervals import RESAMPLES
from d2_tracking.journal import segment
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.records import Confusion, Image, Log, PrecisionRecall, Scalars, Table
from tests.support.written import Written

from . import detections, machine, report, workload
from .evaluation import evaluate
from .lab import Lab

_EVALUATION_PERIOD, _CLASSES, _CONFIG_KEYS = 5000, 80, 300
# A forked process starts with its parent's peak, so the command reports its own.
_COMMAND = (
    "import sys; from d2_tracking.cli import main; code = main(); "
    "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]); sys.exit(code)"
)


class Timing(NamedTuple):
    first_line: float
    seconds: float
    megabytes: float


def measure(lab: Lab) -> list[str]:
    with tempfile.TemporaryDirectory(dir=lab.directory) as name:
        directory, iterations, runs = Path(name), lab.size(900_000), lab.size(200)
        _write(directory / "long", _body(iterations))
        body = _body(90_000)
        for number in range(runs):
            _write(directory / "many" / str(number), body)
        shown, listed = _timed("show", directory / "long"), _timed("compare", directory / "many")
    images = lab.size(5000)
    evaluated = _evaluated(lab, images)
    resampled = _timed("compare", evaluated, evaluated, times=1)
    steps = lab.size(270_000)
    page = lab.directory / "page.html"
    paged = _timed("show", _with_reports(lab.directory / "reported", steps, evaluated), "--html", page)
    assert page.read_text(encoding="utf-8").count("<img") == 12
    show, table = f"`show`, {iterations:,} iterations of 30 series", f"{runs} runs of 90,000 iterations"
    return [
        report.targets(
            report.bounded(show, shown.seconds, "s", 1),
            report.bounded("Its peak memory", shown.megabytes, "MB", 100),
            report.bounded(f"`show --html`, {steps:,} iterations with COCO's reports", paged.seconds, "s", 3),
            report.bounded("Its size", page.stat().st_size / machine.MB, "MB", 10),
            report.bounded(f"`compare`, the table of {table}", listed.first_line, "s", 2),
            report.bounded(
                f"`compare`, {RESAMPLES} resamples of two runs, {images:,} images", resampled.seconds, "s", 30
            ),
        ),
        f"With the differences from the baseline, but no matches to resample, the {runs} runs take "
        f"{report.number(listed.seconds, 's')} and {report.number(listed.megabytes, 'MB')}.",
    ]


def _body(iterations: int) -> bytes:
    """Return the lines of a training with a log, and with an evaluation of 80 classes now and then."""
    records, names = [], workload.names(30)
    for at in range(workload.PERIOD - 1, iterations, workload.PERIOD):
        records.append(Scalars(iteration=at, values={name: random.random() for name in names}))
        records.append(Log(iteration=at, text="x" * 200))
        if (at + 1) % _EVALUATION_PERIOD == 0:
            rows = [[f"class {label}", *(random.random() for _ in range(7))] for label in range(_CLASSES)]
            scores = {"bbox/AP": random.random()} | {f"bbox/AP-{row[0]}": row[1] for row in rows}
            records.append(Scalars(iteration=at, values=scores))
            records.append(
                Table(iteration=at, name="val/bbox/per class", columns=["class", "AP", *"abcdef"], rows=rows)
            )
    return b"".join(map(segment.encode_line, records))


def _write(directory: Path, body: bytes) -> None:
    config = {f"MODEL.KEY_{number}": number for number in range(_CONFIG_KEYS)}
    run = Written(directory, config=config | {"SOLVER.BASE_LR": random.random()})
    with run.path.open("ab") as file:
        file.write(body)
    run.end()


def _with_reports(directory: Path, iterations: int, evaluated: Path) -> Path:
    """Write a training whose evaluations each have the report of `evaluated`, as boxes and as masks."""
    (source,) = find_runs(evaluated)
    boxes = [record for kind in (Table, PrecisionRecall) for record in source.events(kind)]
    masks = [replace(record, name=record.name.replace("bbox", "segm")) for record in boxes]
    shared = [*source.events(Confusion), *source.events(Image)]
    run = Written(directory, config={f"MODEL.KEY_{number}": number for number in range(_CONFIG_KEYS)})
    shutil.copytree(source.path / "media", run.folder.path / "media")
    with run.path.open("ab") as file:
        file.write(_body(iterations))
    for at in range(_EVALUATION_PERIOD - 1, iterations, _EVALUATION_PERIOD):
        run.put("segm/AP", {at: random.random()})
        run.add(*(replace(record, iteration=at) for record in [*boxes, *masks, *shared]))
    run.end()
    return directory


def _evaluated(lab: Lab, images: int) -> Path:
    """Return a journal with an evaluation of boxes, 100 in each image. Both sides of a pair are resampled."""
    data = Path(tempfile.mkdtemp(dir=lab.directory))
    detections.generate(data, images, _CLASSES)
    job = lab.job(evaluate, data, False, True)
    job.hear(600)
    job.wait()
    return job.directory / "out"


def _timed(*arguments: object, times: int = 5) -> Timing:
    """Run the whole command on one core, and return the medians."""
    timings, core = [], str(min(os.sched_getaffinity(0)))
    for _ in range(times):
        began = time.monotonic()
        command = ["taskset", "-c", core, sys.executable, "-c", _COMMAND, *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            process.stdout.readline()
            first_line, rest = time.monotonic() - began, process.stdout.read()
        assert process.returncode == 0 and (times > 1 or "95 % intervals" in rest), rest
        timings.append((first_line, time.monotonic() - began, int(rest.split()[-1]) * 1024 / machine.MB))
    return Timing(*map(median, zip(*timings, strict=True)))
