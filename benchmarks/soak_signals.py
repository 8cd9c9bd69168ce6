"""SIGTERM a 2-rank job at random moments, and check each time that it resumes into the same run.

python -m benchmarks.soak_signals [ROUNDS]
"""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from d2_tracking import Run, launch, track
from tests.support import jobs
from tests.support.ranks import FOREVER, CountingTrainer, Numbers, assert_quiet, last_checkpoint
from tests.support.waiting import wait_for

TARGETS = ("the launcher", "the process group", "every pid")


def launching(steps):
    """The launcher is forked from a warm process, and so are the loader workers. The ranks are spawned."""

    def main():
        CountingTrainer(data=torch.utils.data.DataLoader(Numbers(), num_workers=1), max_iter=steps).fit()

    def launcher(gate):
        with track():
            launch(main, 2, worker_start_method="fork")

    return launcher


def terminate(job, target):
    if target == "the launcher":
        os.kill(job.pid, signal.SIGTERM)
    elif target == "the process group":
        os.killpg(job.pid, signal.SIGTERM)
    else:
        for process in {psutil.Process(job.pid), *job.processes()}:
            with suppress(psutil.Error):
                process.terminate()


def soak(rounds, directory):
    draw, out = random.Random(rounds), directory / "out"
    environment = {"PYTHONPATH": jobs.ROOT, "OMP_NUM_THREADS": 1}
    saved, runs, times = -1, set(), []

    def is_training():
        with suppress(OSError, ValueError):
            return jobs.stock_metrics(out).get("total_loss", [(-1, 0)])[-1][0] > saved

    with jobs.Starter(directory) as start:
        for number in range(rounds):
            job = start.function(launching(FOREVER), environment)
            wait_for(is_training, "training")
            time.sleep(draw.uniform(0, 2))
            terminate(job, target := TARGETS[number % len(TARGETS)])
            sent = time.monotonic()
            job.wait(143)
            times.append(time.monotonic() - sent)
            job.wait_until_gone()
            assert_quiet(job)
            assert f"Starting training from iteration {saved + 1}\n" in job.output
            before, saved, run = saved, last_checkpoint(out)["iteration"], Run.open(out)
            runs.add(run.id)
            assert saved > before and (run.status, run.reason, len(runs)) == ("stopped", "SIGTERM", 1)
            print(
                f"{number + 1}: to {target}, saved iteration {saved}, gone in {times[-1]:.1f} s", flush=True
            )
        start.function(launching(saved + 21), environment).wait()
    assert (Run.open(out).status, Run.open(out).id) == ("completed", *runs)
    print(f"{rounds} stops, one run; gone in {sorted(times)[rounds // 2]:.1f} s, at most {max(times):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        soak(int(sys.argv[1]) if sys.argv[1:] else 30, Path(scratch))
