"""Whole jobs under a real SLURM."""

import re
import shutil
import sys

import pytest

from d2_tracking import Run
from tests.support import launched, scripts
from tests.support.jobs import ROOT
from tests.support.ranks import FOREVER, assert_quiet, last_checkpoint, notes
from tests.support.slurm import BatchJob

pytestmark = pytest.mark.slow
TRAIN = f"{sys.executable} {launched.__file__} --track"
UNDER_WAY = "training is under way"


def assert_stopped(directory, reason):
    run = Run.open(directory / "out")
    assert (run.status, run.reason) == ("stopped", reason)
    assert last_checkpoint(directory / "out")["iteration"] >= 25


def test_one_task_for_each_rank_and_a_rank_killed_on_the_other_node(slurm, tmp_path):
    command = f"srun --kill-on-bad-exit {TRAIN} --steps {FOREVER} --trouble die 2 200"
    job = slurm.submit(tmp_path, command, "--nodes=2", "--ntasks=3").wait("FAILED")
    assert [note["local"] for note in notes(tmp_path / "out")] == [[0, 2], [1, 2], [0, 1]]
    (run,) = scripts.runs(tmp_path / "out")
    assert (run.status, run.reason) == (
        "failed",
        "rank 2 on node2 died without a traceback: killed, or crashed",
    )
    found = scripts.environment(tmp_path / "out")
    assert (found["hosts"], found["ranks"], found["scheduler_job"]) == ("node1, node2", "3", job.number)


def test_the_jobs_of_an_array_on_one_node_keep_to_themselves(slurm, tmp_path):
    """At first only rank 1 of one job and rank 0 of the other are there, with detectron2's default URL."""
    (tmp_path / "task.sh").write_text(
        f"if [ $SLURM_PROCID = $SLURM_ARRAY_TASK_ID ]; then until [ -e go ]; do sleep 0.1; done; fi\n"
        f"exec {TRAIN} --output out$SLURM_ARRAY_TASK_ID"
    )
    job = slurm.submit(tmp_path, "srun bash task.sh", "--array=0-1", "--ntasks=2", "--nodes=1", "-w", "node1")
    job.wait_for_output("calling launch", 2)
    (tmp_path / "go").touch()
    assert_quiet(job.wait())
    for index in range(2):
        found = scripts.environment(directory := tmp_path / f"out{index}")
        assert (found["array_index"], found["array_job"]) == (str(index), job.number)
        assert [note["jobs"] for note in notes(directory)] == [[found["scheduler_job"]] * 2] * 2


@pytest.mark.parametrize(("gpus", "kill_on_bad_exit"), [(2, "0"), (1, "1")])
def test_the_manuals_script_is_requeued_and_goes_on_in_the_same_run(slurm, tmp_path, gpus, kill_on_bad_exit):
    (script,) = re.findall(
        r"```sh\n(#!.*?scontrol requeue.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S
    )
    shutil.copy(ROOT / "tests/support/train_net.py", tmp_path)
    job = slurm.submit(
        tmp_path, script, f"--gpus-per-node={gpus}", env={"SLURM_KILL_BAD_EXIT": kill_on_bad_exit}
    )
    job.wait_for_output(UNDER_WAY)
    slurm.run(
        "scancel", "--signal=USR1", job.number
    )  # As `--signal` does: to the tasks, and not to the shell.
    job.start_again()
    stopped_at = last_checkpoint(directory := tmp_path / "output/long")["iteration"]
    assert (Run.open(directory).status, Run.open(directory).reason) == ("stopped", "SIGUSR1")
    assert f"Starting training from iteration {stopped_at + 1}" in job.wait().output
    assert_quiet(job)
    (run,) = scripts.runs(directory)
    found = scripts.environment(directory)
    assert (run.status, found["ranks"], found["restart_count"]) == ("completed", str(2 * gpus), "1")


@pytest.mark.parametrize("start_with", ["srun", "exec", ""])
def test_scancel_saves_unless_the_shell_takes_the_signal_and_then_there_was_a_warning(
    slurm, tmp_path, start_with
):
    job = slurm.submit(tmp_path, f"trap true EXIT\n{start_with} {TRAIN} --steps {FOREVER}\necho done")
    job.wait_for_output(UNDER_WAY)
    assert ("`exec`" in job.output) == (not start_with)
    slurm.run("scancel", job.number)
    job.wait("CANCELLED")
    if start_with:
        assert_stopped(tmp_path, "SIGTERM")


def test_after_a_clean_up_that_kills_the_uploader_sync_ends_the_run(slurm, tmp_path, tensorboard_tracker):
    """The test kills the task and its uploader at once, as SLURM does where it tracks processes by cgroup."""
    job = slurm.submit(tmp_path, f"srun {TRAIN} --steps {FOREVER}", "-w", "node1")
    job.wait_for_output(UNDER_WAY)
    for process in slurm.processes(job.number):
        if process.cmdline()[:1] == [sys.executable]:
            process.kill()
    job.wait("FAILED")
    assert (
        Run.open(tmp_path / "out").status == "running"
    )  # From another machine, until it has long been silent.
    slurm.run("srun", "-w", "node1", "d2-tracking", "sync", "out", cwd=tmp_path)
    run = Run.open(tmp_path / "out")
    assert run.status == "failed" and run.reason.startswith("killed: ")
    assert tensorboard_tracker.scalars(run.id)["total_loss"] == run.metrics()["total_loss"]


SUBMIT = """
import sys, submitit

class Training(submitit.helpers.Checkpointable):
    def __call__(self, ranks):
        import d2_tracking
        from tests.support import train_net

        with d2_tracking.track():
            d2_tracking.launch(train_net.main, ranks, args=("out",))

executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(timeout_min=60, tasks_per_node=int(sys.argv[1]))
print(executor.submit(Training(), int(sys.argv[2])).job_id)
"""


@pytest.mark.parametrize(("tasks", "ranks"), [(2, 1), (1, 2)])
def test_submitit_requeues_after_the_checkpoint(slurm, tmp_path, tasks, ranks):
    job = BatchJob(slurm, slurm.run(sys.executable, "-c", SUBMIT, tasks, ranks, cwd=tmp_path), tmp_path)
    job.wait_for_output(UNDER_WAY)
    slurm.run("scancel", "--signal=USR2", job.number)
    job.start_again()
    assert_stopped(tmp_path, "SIGUSR2")
    assert job.wait().output.count("Requeued job") == 1
    (run,) = scripts.runs(tmp_path / "out")
    assert run.status == "completed"
