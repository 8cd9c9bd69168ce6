"""`d2-tracking sync` may be run at any time, and any number of times."""

import os
import signal
import subprocess
import sys

import pytest

from d2_tracking import Run
from tests.support import toy
from tests.support.checks import assert_whole_run_arrived, only_run, wait_for_point
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_finished_run_goes_to_a_new_tracker_despite_interruptions(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    start.function(toy.job(tracker, writer="TensorBoardWriter", max_iter=200)).wait()
    sync = ("-m", "d2_tracking", "sync", "out", "--to", tracker.name)

    held = []
    # W&B's first request may hold only the rows that come before any loss.
    tracker.proxy.freeze(
        lambda path, body: (
            tracker.carries_scalars(path, body) and b"total_loss" in body and not held.append(path)
        )
    )
    interrupted = start.script(*sync, env=tracker.env)
    wait_for(lambda: held, "scalars to be on their way")
    os.kill(interrupted.pid, signal.SIGINT)
    interrupted.wait(130).wait_until_gone()
    tracker.proxy.up()
    wait_for_point(tracker, 19)

    for job in [start.script(*sync, env=tracker.env) for _ in range(2)]:
        job.wait()
    assert_whole_run_arrived(tracker, tmp_path / "out")
    assert set(Run.open(tmp_path / "out").urls) == {"tensorboard", tracker.name}


@pytest.mark.slow
def test_sync_beside_a_live_job_adds_no_duplicate(start, mlflow_tracker, tmp_path):
    job = start.function(toy.job(mlflow_tracker, pause_at=[45], max_iter=80), mlflow_tracker.env)
    job.reach(45)
    start.cli("sync", "out", env=mlflow_tracker.env)
    assert mlflow_tracker.status(wait_for_point(mlflow_tracker, 39))[0] == "running"
    job.go()
    job.wait()
    assert_whole_run_arrived(mlflow_tracker, tmp_path / "out")


def test_a_reader_that_leaves_early_causes_no_traceback(start, tensorboard_tracker):
    start.function(toy.job(tensorboard_tracker, max_iter=20)).wait()
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "d2_tracking", "status", start.directory / "out", "--json"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.slow
def test_clearml_offline_mode_records_and_prints_the_command(start, clearml_tracker, tmp_path):
    tracker = clearml_tracker
    env = {**tracker.env, "CLEARML_OFFLINE_MODE": "1"}
    job = start.function(toy.job(tracker), env).wait()
    assert not tracker.proxy.requests

    start.cli("sync", *job.output.rpartition("d2-tracking sync ")[2].splitlines()[0].split(), env=env)
    assert only_run(tracker) == assert_whole_run_arrived(tracker, tmp_path / "out")


def test_the_uploader_imports_nothing_from_the_working_directory(start, tensorboard_tracker, tmp_path):
    def job(gate):
        sys.path[:] = [entry for entry in sys.path if entry not in ("", str(tmp_path))]  # As for tools/x.py.
        toy.job(tensorboard_tracker)(gate)

    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    start.function(job).wait()
    assert_whole_run_arrived(tensorboard_tracker, tmp_path / "out")
