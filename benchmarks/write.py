"""What `write()` costs the training thread, and what it costs elsewhere."""

import random
from dataclasses import dataclass
from statistics import median

from . import contenders, machine, report
from .jobs import Job
from .lab import Lab
from .turns import Turn, Write
from .writers import LABELS

ONE, FOUR = "d2_tracking, ClearML", "d2_tracking, four trackers"
JSON, STOCK = "`JSONWriter`", "`TensorboardXWriter`"
CONTENDERS = {
    ONE: ("ours", ("clearml",)),
    FOUR: ("ours", tuple(LABELS)),
    JSON: ("stock", ("json",)),
    STOCK: ("stock", ("tensorboard",)),
    "Direct ClearML": ("direct", ("clearml",)),
    "Direct W&B": ("direct", ("wandb",)),
    "Direct MLflow": ("direct", ("mlflow",)),
}
FEW, MANY, IMAGE = "20 scalars", "200 scalars", "20 scalars and an 800x1333 image"
# The 200 come last, since the peers go on smoothing a series that is no longer put.
LOADS = {FEW: (Turn(5), 20), IMAGE: (Turn(1, image=True), 10), MANY: (Turn(2, scalars=200), 15)}


@dataclass(frozen=True)
class Cost:
    """Milliseconds a write."""

    cpu: float
    wall: float
    threads: float
    processes: float


def measure(lab: Lab) -> list[str]:
    jobs = {label: contender.job for label, contender in contenders.start(lab, CONTENDERS).items()}
    costs = {load: _play(jobs, turn, lab.size(rounds)) for load, (turn, rounds) in LOADS.items()}

    def row(load: str, ours: str, peer: str, bound: float) -> report.Row:
        measure = f"Thread CPU of `write()`, {load}, {'one tracker' if ours == ONE else 'four trackers'}"
        return report.compared(measure, costs[load][ours].cpu, peer, costs[load][peer].cpu, "ms", bound)

    def cell(cost: Cost) -> str:
        return " / ".join(map(report.number, (cost.cpu, cost.wall, cost.threads, cost.processes)))

    return [
        report.targets(
            *(
                row(load, ours, JSON, bound)
                for ours, bound in ((ONE, 0.5), (FOUR, 0.6))
                for load in (FEW, MANY)
            ),
            *(row(IMAGE, ours, STOCK, 1 / 30) for ours in (ONE, FOUR)),
        ),
        "Milliseconds a write: the training thread's CPU / its wall time / CPU of other threads / "
        "CPU of helper processes.",
        report.table(("Writer", *LOADS), ([name, *(cell(costs[x][name]) for x in LOADS)] for name in jobs)),
    ]


def _play(jobs: dict[str, Job], turn: Turn, rounds: int) -> dict[str, Cost]:
    for job in jobs.values():
        job.ask(turn)  # New series and the first image cost more.
    contenders.settle(*jobs.values(), seconds=0.5)
    before = {label: _elsewhere(job) for label, job in jobs.items()}
    writes: dict[str, list[Write]] = {label: [] for label in jobs}
    order = random.Random(0)
    for _ in range(rounds):
        for label in order.sample(list(jobs), len(jobs)):
            writes[label] += jobs[label].ask(turn).writes
    contenders.settle(*jobs.values(), seconds=2)  # ClearML's SDK sends every two seconds.
    return {
        label: Cost(
            1000 * median(write.cpu for write in writes[label]),
            1000 * median(write.wall for write in writes[label]),
            *(
                max(0, 1000 * (now - then) / len(writes[label]))
                for now, then in zip(_elsewhere(job), before[label], strict=True)
            ),
        )
        for label, job in jobs.items()
    }


def _elsewhere(job: Job) -> tuple[float, float]:
    return job.ask(Turn(0)).other_threads, machine.cpu_seconds(job.process.children(recursive=True))
