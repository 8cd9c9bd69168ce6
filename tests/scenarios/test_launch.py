"""Whole jobs under `launch`, torchrun and srun's variables, and in a real kernel."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from detectron2.utils import comm
from jupyter_client.manager import start_new_kernel

import d2_tracking
from d2_tracking import Run
from tests.support import launched
from tests.support.ports import free_port, free_url
from tests.support.ranks import (
    FOREVER,
    CountingTrainer,
    assert_quiet,
    at,
    last_checkpoint,
    notes,
    srun,
    start_ranks,
)
from tests.support.waiting import wait_for

SCRIPT = launched.__file__
WRITER = ("--writer", "TensorBoardWriter")
TWO_RANKS = (SCRIPT, "--num-gpus", 2, "--dist-url", "auto")


def runs(directory):
    return [run for run in Path(directory).glob("*/tracking/*") if run.is_dir()]


def assert_failed_first(directory, rank):
    run = Run.open(directory)
    assert run.status == "failed"
    assert f"ValueError: the model broke on rank {rank}" in run.reason and "in the_model_breaks" in run.reason


@pytest.mark.slow
def test_a_taken_port_is_avoided_and_nothing_is_left_behind(start, tmp_path):
    with socket.create_server(("", 0)) as taken:
        url = f"tcp://127.0.0.1:{(port := taken.getsockname()[1])}"
        flags = ["--num-gpus", 2, "--dist-url", url, "--workers", 1, *WRITER]
        job = start.script(
            SCRIPT, *flags, prefix=["env", "-u", "OMP_NUM_THREADS", "-u", "MKL_NUM_THREADS"]
        ).wait()
    assert job.output.count(f"Port {port} is taken") == 1
    assert "the caller's start method: None" in job.output
    for rank, note in enumerate(notes(tmp_path / "out")):
        assert (note["rank"], note["local"], note["start method"]) == (rank, [rank, 2], "forkserver")
        assert note["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert last_checkpoint(tmp_path / "out")["iteration"] == 39
    assert Run.open(tmp_path / "out").status == "completed"
    job.wait_until_gone()
    assert_quiet(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "code", "reason"),
    [(signal.SIGTERM, 143, "SIGTERM"), (signal.SIGKILL, -9, "the launcher was killed")],
)
def test_no_rank_outlives_the_launcher(start, tmp_path, number, code, reason):
    flags = ["--steps", FOREVER, "--workers", 1, "--worker-start-method", "fork", "--trouble", "block", 1, 25]
    job = start.warm(*TWO_RANKS, *WRITER, *flags)
    job.wait_for_output("training is under way")
    assert notes(tmp_path / "out")[0]["start method"] == "fork"
    os.kill(job.pid, number)
    job.wait(code).wait_until_gone()
    run = Run.open(tmp_path / "out")
    assert (run.status, run.reason) == ("stopped", reason)
    assert "leaked" not in job.output


@pytest.mark.parametrize("rank", [0, 1])
def test_the_run_has_the_traceback_of_the_rank_that_raised(start, tmp_path, rank):
    job = start.warm(*TWO_RANKS, *WRITER, "--trouble", "raise", rank, 25).wait(1)
    assert f"-- Rank {rank} failed first" in job.stderr and "by peer" not in job.output
    assert_failed_first(tmp_path / "out", rank)
    job.wait_until_gone()


@pytest.mark.slow
def test_a_killed_rank_is_named_and_its_workers_go_with_it(start, tmp_path):
    job = start.warm(*TWO_RANKS, *WRITER, "--workers", 1, "--trouble", "die", 1, 25).wait(1)
    assert "rank 1 was killed by SIGKILL" in job.stderr
    run = Run.open(tmp_path / "out")
    assert (run.status, run.reason) == ("failed", "rank 1 was killed by SIGKILL")
    job.wait_until_gone()


@pytest.mark.slow
def test_two_machines_with_their_own_directories_make_one_run(start, tmp_path):
    flags = ["--num-gpus", 2, "--num-machines", 2, "--dist-url", free_url(), "--track"]
    jobs = [start.warm(SCRIPT, *flags, "--machine-rank", n, "--output", f"machine{n}") for n in (0, 1)]
    assert_quiet(*(job.wait() for job in jobs))
    assert [note["local"] for note in notes(tmp_path / "machine0", tmp_path / "machine1")] == [
        [0, 2],
        [1, 2],
    ] * 2
    assert len(runs(tmp_path)) == 1 and Run.open(tmp_path / "machine0").status == "completed"


@pytest.mark.slow
def test_a_killed_launcher_on_another_machine_stops_the_job_with_a_checkpoint(start, tmp_path):
    flags = [
        "--num-machines",
        2,
        "--dist-url",
        free_url(),
        "--track",
        "--steps",
        FOREVER,
    ]
    first, second = (start.warm(SCRIPT, *flags, "--machine-rank", n) for n in (0, 1))
    first.wait_for_output("training is under way")
    os.kill(second.pid, signal.SIGKILL)
    first.wait(143)
    second.wait(-9).wait_until_gone()
    run = Run.open(tmp_path / "out")
    assert (run.status, run.reason) == ("stopped", "the launcher was killed")
    assert last_checkpoint(tmp_path / "out")["iteration"] >= 25


@pytest.mark.slow
def test_a_failure_on_another_machine_reaches_a_stuck_rank_0(start, tmp_path):
    flags = ["--num-machines", 2, "--dist-url", free_url(), *WRITER]
    flags += ["--trouble", "block", 0, 25, "--trouble", "raise", 1, 25]
    jobs = [start.warm(SCRIPT, *flags, "--machine-rank", n, "--output", f"machine{n}") for n in (0, 1)]
    for job in jobs:
        assert "the model broke on rank 1" in job.wait(1).stderr
    assert_failed_first(tmp_path / "machine0", 1)


@pytest.mark.slow
def test_under_torchrun_the_script_joins_and_the_first_failure_is_recorded(start, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    start.warm(*torchrun, SCRIPT, "--num-gpus", 2, "--track", "--trouble", "raise", 1, 25).wait(1)
    assert [(note["size"], note["local"]) for note in notes(tmp_path / "out")] == [(2, [0, 2]), (2, [1, 2])]
    assert len(runs(tmp_path)) == 1
    assert_failed_first(tmp_path / "out", 1)


@pytest.mark.slow
def test_the_tasks_of_srun_join_each_other(start, tmp_path):
    url = free_url()

    def train():
        print("I am", comm.get_rank(), comm.get_local_rank(), comm.get_local_size(), os.getpid())
        CountingTrainer(max_iter=40).fit()

    def task(gate):
        with d2_tracking.track():
            d2_tracking.launch(train, 2, dist_url=url)

    jobs = [start.function(task, srun(rank, tasks=4, nodes=2)) for rank in range(4)]
    for rank, job in enumerate(jobs):
        assert f"I am {rank} {rank % 2} 2 {job.pid}" in job.wait().stdout
    assert_quiet(*jobs)
    assert len(runs(tmp_path)) == 1 and Run.open(tmp_path / "out").status == "completed"


@pytest.mark.slow
def test_srun_with_one_task_a_machine_spawns_and_exit_codes_pass_through(start, tmp_path):
    url = free_url()

    def main():
        print(f"I am {comm.get_rank()} of {comm.get_world_size()}", flush=True)
        comm.synchronize()
        sys.exit(7)

    def task(gate):
        d2_tracking.launch(main, 2, dist_url=url)

    jobs = [start.function(task, srun(rank, tasks=2, nodes=2), warm_ranks=2) for rank in range(2)]
    for machine, job in enumerate(jobs):
        assert all(f"I am {2 * machine + n} of 4" in job.wait(7).stdout for n in (0, 1))
    assert_quiet(*jobs)


@pytest.mark.slow
@pytest.mark.parametrize("last_step", [False, True])
def test_under_track_a_failure_reaches_the_run_with_no_launcher_at_all(start, tmp_path, last_step):
    """After a failure in the last step, detectron2 goes on to evaluate."""

    def train(gate):
        group = dist.new_group()
        troubles = [at(25, launched.the_model_breaks, rank=1), at(25, launched.TROUBLES["block"])]
        with d2_tracking.track(hang_seconds=0, grace_seconds=0):
            evaluate = lambda: trainer.iter == 25 and dist.barrier(group)  # noqa: E731
            (
                trainer := CountingTrainer(
                    extra=troubles, evaluate=evaluate, max_iter=26 if last_step else 40
                )
            ).fit()

    for job in start_ranks(start, train):
        job.wait(1)
    assert_failed_first(tmp_path / "out", 1)


DEFINITIONS = """
import os, torch, d2_tracking
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from detectron2.engine import DefaultTrainer, hooks
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.utils import comm
from tests.support import tiny

DatasetCatalog.register("cells", lambda: load_coco_json(f"{DATA}/train.json", f"{DATA}/images", "cells"))
MetadataCatalog.get("cells").set(stain="eosin")

@ROI_HEADS_REGISTRY.register()
class CellHeads(StandardROIHeads):
    pass

class Records(torch.utils.data.Dataset):
    def __init__(self):
        self.records = DatasetCatalog.get("cells")
    def __len__(self):
        return len(self.records)
    def __getitem__(self, index):
        return self.records[index]

class Mapper(DatasetMapper):
    def __call__(self, record):
        assert MetadataCatalog.get("cells").stain == "eosin" and torch.utils.data.get_worker_info()
        return super().__call__(record)

class Trainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg, dataset=Records(), mapper=Mapper(cfg, True))

def main(steps):
    cfg = tiny.config(DATA, "out", "DATASETS.TRAIN", ("cells",), "DATASETS.TEST", (),
                      "SOLVER.MAX_ITER", steps,
                      "DATALOADER.NUM_WORKERS", 1, "MODEL.ROI_HEADS.NAME", "CellHeads")
    trainer = Trainer(cfg)
    hello = lambda trainer: trainer.iter == 2 and print(f"rank {comm.get_rank()} träumt")
    trainer.register_hooks([hooks.CallbackHook(after_step=hello)])
    trainer.train()

def cell(steps):
    with d2_tracking.track():
        d2_tracking.launch(main, 2, args=(steps,))
"""


@pytest.mark.slow
def test_a_notebook_launches_what_its_cells_define_and_survives_an_interrupt(tmp_path, shapes):
    manager, client = start_new_kernel(startup_timeout=120, cwd=str(tmp_path))

    def execute(code, interrupt=False):
        shown = []

        def show(message):
            before = "rank 0 träumt" in "".join(shown)
            shown.append(message["content"].get("text", ""))
            if interrupt and not before and "rank 0 träumt" in "".join(shown):
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=show, timeout=240)["content"], "".join(shown)

    try:
        kernel = psutil.Process(manager.provisioner.pid)
        assert execute(f"DATA = {str(shapes)!r}\n{DEFINITIONS}")[0]["status"] == "ok"
        reply, shown = execute(f"cell({FOREVER})", interrupt=True)
        assert reply.get("ename") == "KeyboardInterrupt", (reply, shown[-4000:])
        first = Run.open(tmp_path / "out")
        assert (first.status, first.reason) == ("stopped", "SIGINT")
        assert (tmp_path / "out/last_checkpoint").exists()
        wait_for(lambda: not kernel.children(recursive=True), "the ranks to be gone")

        reply, shown = execute("cell(5)")
        assert reply["status"] == "ok" and "rank 1 träumt" in shown and "leaked" not in shown
        second = Run.open(tmp_path / "out")
        assert second.id != first.id and second.status == "completed" and second.metrics()["total_loss"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
