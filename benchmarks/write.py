"""What `write()` costs the training thread, and what it costs elsewhere."""

import random
import time
from dataclasses import dataclass
from statistics import median

import torch

from . import contenders, machine, report, workload, writers
from .jobs import Job
from .lab import Lab
from .line import Line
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
# By how a plain loop puts its scalars: at how many of the steps from one write to the next.
PUTS = {"put at every step": workload.PERIOD, "put only before each write": 1}


@dataclass(frozen=True)
class Cost:
    """Milliseconds a write."""

    cpu: float
    wall: float
    threads: float
    processes: float


def measure(lab: Lab) -> list[str]:
    in_loop = {name: _in_plain_loop(lab, puts, has_model=False) for name, puts in PUTS.items()}
    with_model = {name: _in_plain_loop(lab, puts, has_model=True) for name, puts in PUTS.items()}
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
                report.compared(f"Thread CPU of `write()`, {FEW} {name}", ours, JSON, stock, "ms", 0.3)
                for name, (ours, stock) in in_loop.items()
            ),
            *(
                row(load, ours, JSON, bound)
                for ours, bound in ((ONE, 0.5), (FOUR, 0.6))
                for load in (FEW, MANY)
            ),
            *(row(IMAGE, ours, STOCK, 1 / 30) for ours in (ONE, FOUR)),
        ),
        "With a small model's steps between the writes, which leave the processor's caches cold:",
        report.table(
            (FEW, "d2_tracking", JSON, "Ratio"),
            (
                (name, report.number(ours, "ms"), report.number(stock, "ms"), report.number(ours / stock))
                for name, (ours, stock) in with_model.items()
            ),
        ),
        "Milliseconds a write: the training thread's CPU / its wall time / CPU of other threads / "
        "CPU of helper processes.",
        report.table(("Writer", *LOADS), ([name, *(cell(costs[x][name]) for x in LOADS)] for name in jobs)),
    ]


def _in_plain_loop(lab: Lab, puts: int, has_model: bool) -> list[float]:
    job = lab.job(plain_loop, lab.size(500), puts, has_model)
    costs = job.hear(300)
    job.wait()
    return costs


def plain_loop(line: Line, writes: int, puts: int, has_model: bool) -> None:
    """Says the median milliseconds of a write of ours and of `JSONWriter`. The two take turns."""
    made = [*writers.make("ours", ("tensorboard",)), *writers.make("stock", ("json",))]
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3))
    images = torch.rand(2, 3, 64, 64)
    series = workload.names(20)
    seconds: list[list[float]] = [[], []]
    with workload.open_storage() as storage:
        for turn in [0, 1] * writes:
            for steps_left in reversed(range(workload.PERIOD)):
                storage.step()
                if has_model and steps_left < 4:
                    model(images).mean().backward()
                if steps_left < puts:
                    storage.put_scalars(**{name: random.random() for name in series})
            began = time.thread_time()
            made[turn].write()
            seconds[turn].append(time.thread_time() - began)
    for writer in made:
        writer.close()
    line.say([1000 * median(each) for each in seconds])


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
