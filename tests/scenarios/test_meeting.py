"""Ranks meet only their own job's, and those that never come are named. SLURM is only its variables here."""

import os
import socket
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist
from detectron2.utils import comm

import d2_tracking
from d2_tracking import Run
from d2_tracking.capture import cluster
from d2_tracking.launching.rendezvous import Address, addresses_of
from tests.support import launched, scripts
from tests.support.ports import free_port, free_url
from tests.support.ranks import CountingTrainer, assert_quiet, srun
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def task(main, url=None, ranks=2, **options):
    def run(gate):
        with d2_tracking.track(**options):
            d2_tracking.launch(main, ranks, dist_url=url)

    return run


def introduce():
    print("jobs:", comm.all_gather(os.environ["SLURM_JOB_ID"]), flush=True)


def test_a_stranger_at_a_given_port_gets_an_error_and_disturbs_nobody(start):
    url = free_url()
    first = start.function(task(introduce, url), srun(0, 2, job=41))
    for other, name in [
        ({"job": 42}, "42.0"),
        ({"STEP_ID": 1}, "41.1"),
        ({"RESTART_COUNT": 1}, "41.0 (restart 1)"),
    ]:
        stranger = start.function(task(introduce, url), srun(1, 2, **{"job": 41} | other)).wait(1)
        assert (
            f"belongs to SLURM job 41.0 with 2 x 1 ranks, and this is rank 1 of SLURM job {name}"
            in stranger.stderr
        )
    second = start.function(task(introduce, url), srun(1, 2, job=41))
    assert all("jobs: ['41', '41']" in job.wait().stdout for job in (first, second))
    assert_quiet(first, second)


def test_tasks_pass_over_derived_ports_that_a_silent_program_or_another_store_holds(start, monkeypatch):
    number = free_port()  # As a job id that no other test has.
    with monkeypatch.context() as patch:
        for name, value in srun(0, 2, job=number).items():
            patch.setenv(name, str(value))
        one, two, *_ = addresses_of(cluster.current_task(), Address.parse(None))
    with socket.create_server(("127.0.0.1", one.port)):
        store = dist.TCPStore("127.0.0.1", two.port, None, True, wait_for_workers=False)
        jobs = [start.function(task(introduce), srun(rank, 2, job=number)) for rank in (1, 0)]
        assert all(f"jobs: {[str(number)] * 2}" in job.wait().stdout for job in jobs)
        del store


def test_two_machines_with_one_machine_rank_are_told_so(start):
    url = free_url()

    def machine(rank):
        return start.function(lambda gate: d2_tracking.launch(print, 1, 3, rank, url))

    first, *twins = machine(0), machine(1), machine(1)
    wait_for(lambda: any(job.poll() for job in twins))
    (refused,) = [job for job in twins if job.poll()]
    assert "has its rank 1 already" in refused.stderr and "--machine-rank" in refused.stderr
    assert first.poll() is None


@pytest.mark.parametrize("missing", [2, 0])
def test_a_task_that_died_before_launch_is_named(start, tmp_path, missing):
    run = task(introduce, free_url(), 3, hang_seconds=3, on_hang="abort")
    jobs = [start.function(run, srun(rank, 3)) for rank in range(3) if rank != missing]
    output = "".join(job.wait(1).output for job in jobs)
    assert f"Training hangs: rank {missing} did not call launch within 3 s" in output
    assert (tmp_path / "hang_report.txt").read_text().count("Training hangs") == 1


def test_without_guards_the_timeout_names_it(start):
    def run(gate):
        d2_tracking.launch(print, 2, dist_url=free_url(), timeout=timedelta(seconds=1))

    assert "TimeoutError: Rank 1 did not call launch" in start.function(run, srun(0, 2)).wait(1).stderr


def test_a_hang_at_the_first_barrier_is_reported_even_without_track(start):
    url = free_url()

    def run(gate):
        group = []
        dist.barrier = lambda barrier=dist.barrier: barrier(group[comm.get_rank()])  # They never pair up.
        synchronize = comm.synchronize
        comm.synchronize = lambda: (group.extend([dist.new_group(), dist.new_group()]), synchronize())
        d2_tracking.launch(print, 2, dist_url=url)

    options = {"D2_TRACKING_HANG_SECONDS": 2, "D2_TRACKING_ON_HANG": "abort"}
    jobs = [start.function(run, srun(rank, 2) | options) for rank in range(2)]
    assert " s in barrier at " in [job.wait(1).output for job in jobs][0].partition("Training hangs: ")[2]


@pytest.mark.parametrize("through_launch", [True, False])
def test_tasks_with_their_own_output_directories_are_jobs_of_their_own(start, tmp_path, through_launch):
    url = free_url()

    def run(gate):
        train = lambda: CountingTrainer(sys.argv[-1], max_iter=20).fit()  # noqa: E731
        sys.argv += ["OUTPUT_DIR", f"fold{os.environ['SLURM_PROCID']}"]
        with d2_tracking.track():
            d2_tracking.launch(train, 1, dist_url=url) if through_launch else train()

    assert_quiet(*[job.wait() for job in [start.function(run, srun(rank, 2)) for rank in range(2)]])
    for fold in (tmp_path / "fold0", tmp_path / "fold1"):
        assert Run.open(fold).status == "completed" and scripts.environment(fold)["ranks"] == "1"


def test_torchruns_restarts_continue_one_run_before_and_after_the_first_checkpoint(start, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    flags = ["--track", "--steps", 1040, "--fail-attempts-at", 30, 1010]
    job = start.warm(*torchrun, "--max_restarts", 2, launched.__file__, *flags).wait()
    (run,) = scripts.runs(tmp_path / "out")
    assert run.status == "completed" and scripts.iterations(run) == list(range(19, 1040, 20))
    assert job.output.count("begins again at iteration 0") == 1
    assert scripts.environment(tmp_path / "out")["restart_count"] == "2"
