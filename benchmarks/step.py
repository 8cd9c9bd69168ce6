"""Training with `track`, four trackers and both guards, beside the same training without."""

import itertools
import os
import random
import tempfile
from pathlib import Path
from statistics import mean, median

from tests.support import tiny

from . import contenders, machine, report, trainings, workload
from .lab import Lab
from .writers import SERVED


def measure(lab: Lab) -> list[str]:
    data = Path(os.environ.get("BCCD_DIR", "")).resolve()
    is_bccd = "BCCD_DIR" in os.environ and (data / "tiny_faster_rcnn.yaml").is_file()
    if not is_bccd:
        data = tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))
    sites = [lab.site(name) for name in SERVED]
    jobs = {
        name: lab.job(trainings.train_in_turns, data, is_bccd, name == "tracked", at=sites)
        for name in ("untracked", "tracked", "control")
    }
    for job in jobs.values():
        job.hear()
        job.ask()
    contenders.wait_for_runs(sites)
    contenders.settle(*jobs.values())

    helpers = jobs["tracked"].process.children(recursive=True)
    helpers_before = machine.cpu_seconds(helpers)
    turns: dict[str, list[tuple[float, float, float]]] = {name: [] for name in jobs}
    rounds = lab.size(30)
    for order in itertools.islice(itertools.cycle(itertools.permutations(jobs)), rounds):
        for name in order:
            turns[name].append(jobs[name].ask())
    steps = rounds * workload.PERIOD
    elsewhere = 1000 * (machine.cpu_seconds(helpers) - helpers_before) / steps

    def ratios(name: str, column: int) -> list[float]:
        """One seed, so the same turn is the same work in each job."""
        return [a[column] / b[column] for a, b in zip(turns[name], turns["untracked"], strict=True)]

    def per_step(name: str, column: int) -> str:
        return report.number(1000 * mean(turn[column] for turn in turns[name]) / workload.PERIOD, "ms")

    ratio, control = median(ratios("tracked", 0)), _interval(ratios("control", 0))
    noise = max(abs(edge - 1) for edge in control)
    return [
        report.targets(
            (
                f"Step time of the tiny model on {'BCCD' if is_bccd else 'generated data'}",
                per_step("tracked", 0),
                f"{per_step('untracked', 0)} (untracked)",
                f"{ratio:.3f}",
                f"at most 1.01, or within the noise of {100 * noise:.1f} %",
                report.verdict(ratio - 1 <= max(0.01, noise)),
            )
        ),
        report.table(
            ("Job", "Wall a step", "To untracked, 95 % interval", "CPU a step, all threads", "Hooks a step"),
            (
                (
                    label,
                    per_step(name, 0),
                    "" if name == "untracked" else "{:.3f} to {:.3f}".format(*_interval(ratios(name, 0))),
                    per_step(name, 1),
                    per_step(name, 2),
                )
                for name, label in {
                    "untracked": "Untracked",
                    "control": "Untracked again",
                    "tracked": "Tracked",
                }.items()
            ),
        ),
        f"The four uploaders took another {report.number(elsewhere, 'ms')} of CPU a step.",
    ]


def _interval(ratios: list[float]) -> tuple[float, float]:
    """Of their median, by the bootstrap."""
    draw = random.Random(0)
    medians = [median(draw.choices(ratios, k=len(ratios))) for _ in range(2000)]
    return report.percentile(medians, 2.5), report.percentile(medians, 97.5)
