"""What diagnosis costs a step, and what it and the guards cost rank 0 of a large job."""

import itertools
import os
import threading
import time
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from detectron2.engine import CallbackHook

from d2_tracking import Run, track
from d2_tracking.core.monitoring import monitored
from d2_tracking.features.hangs.snapshots import Snapshot
from d2_tracking.features.slowness.pace import PaceWatch
from d2_tracking.features.slowness.timing import WINDOW_STEPS
from d2_tracking.ranks.channel import RankChannel
from d2_tracking.ranks.exchange import Seat
from d2_tracking.ranks.membership import Ranks
from d2_tracking.ranks.monitor import tick_for
from tests.support import detector

from . import empty_steps, report
from .lab import Lab
from .line import Line

RANKS, STEP_SECONDS, SLOW_RANK = 256, 0.1, 77


def measure(lab: Lab) -> list[str]:
    added = lab.job(empty_steps.time_diagnosis, lab.size(20)).hear()
    main = lab.job(_be_rank_0, lab.size(10) * WINDOW_STEPS + 100)
    others = lab.job(_be_the_other_ranks, main.hear())
    others.hear()
    total, store, named = main.ask()
    return [
        report.targets(
            *(
                report.bounded(
                    f"Training thread's CPU, added to an idle step of {loop}", microseconds, "µs", 30
                )
                for loop, ((_, microseconds, _), _, _) in added.items()
            ),
            report.bounded(f"Guards and diagnosis on rank 0 of {RANKS}, of a core", total - store, "%", 5),
            report.bounded("The same if rank 0 also hosts the store", total, "%", 5),
        ),
        "Microseconds added to a step, as the median of the rounds, and its quartiles:",
        report.table(
            ("Loop", "An idle step", "With a loader and a backward pass", "That, while every step is timed"),
            (
                (loop, *(f"{usual:.0f} ({low:.0f} to {high:.0f})" for low, usual, high in found))
                for loop, found in added.items()
            ),
        ),
        f"Rank {SLOW_RANK} was slow, and the findings named: {', '.join(map(str, named)) or 'none'}.",
    ]


def _cpu_by_thread() -> dict[int, float]:
    tasks = map(int, os.listdir("/proc/self/task"))
    return {task: time.clock_gettime(~task << 3 | 6) for task in tasks}  # As pthread_getcpuclockid(3) does.


def _be_rank_0(line: Line, steps: int) -> None:
    """Says the percent of a core that all but the training thread took, the store's part, and who is slow."""
    before = set(_cpu_by_thread())
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    serving, notes = set(_cpu_by_thread()) - before, []

    def note(trainer: Any) -> None:
        if trainer.iter in (50, steps - 1):
            notes.append((time.monotonic(), time.process_time() - time.thread_time(), _cpu_by_thread()))

    working = detector.sample("") | {"action": lambda: time.sleep(STEP_SECONDS)}
    with monitored() as monitor:
        monitor.connect(Seat(store, 0, RANKS))
        line.ask(store.port)
        with track():
            detector.trainer(itertools.repeat([working]), steps, extra=[CallbackHook(after_step=note)])
        (began, used, threads), (ended, used_by_now, threads_by_now) = notes
        by_store = sum(threads_by_now[task] - threads[task] for task in serving)
        shares = [100 * seconds / (ended - began) for seconds in (used_by_now - used, by_store)]
        line.say((*shares, [finding["rank"] for finding in Run.open("out").findings]))


def _be_the_other_ranks(line: Line, port: int) -> None:
    """Each has its own channel, lifeline and `PaceWatch`, and asks and tells as often as a monitor does."""
    store, period = dist.TCPStore("127.0.0.1", port), tick_for(RANKS)

    def be(rank: int) -> None:
        channel = RankChannel("0", Seat(store, rank, RANKS))
        ranks = Ranks()
        ranks.monitor = SimpleNamespace(channel=channel, shutdown=None)
        watch = PaceWatch(SimpleNamespace(ranks=ranks))
        waited = 0 if rank == SLOW_RANK else STEP_SECONDS
        timings = [(2 * STEP_SECONDS, 0, [(0.0, waited)])] * WINDOW_STEPS
        ready.wait()
        began, number = time.monotonic(), 0
        while True:
            time.sleep(period)
            channel.tend_lifelines()
            channel.news()
            if time.monotonic() - began > 5 * number:  # A window takes as long as the watchdog's period.
                number += 1
                channel.post("snapshot", asdict(Snapshot(rank, "step")))
                watch.add(number, 0, timings, 2)

    ready = threading.Barrier(RANKS)
    for rank in range(1, RANKS):
        threading.Thread(target=be, args=(rank,), daemon=True).start()
    ready.wait()
    line.ask()
