"""A W&B delivery that an earlier release began goes on in the same run, with every scalar once."""

import subprocess

import pytest

from tests.scenarios.test_wandb import kill_everything, upload_folders
from tests.support import checks, toy
from tests.support.jobs import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

TRAINING = """
import sys, time
import d2_tracking
from tests.support.toy import ToyTrainer

def step(trainer):
    if trainer.iter == 25:
        print("waiting", flush=True)
        time.sleep(600)

assert d2_tracking.__file__.startswith(sys.argv[1])
ToyTrainer("out", ["WandbWriter"], max_iter=int(sys.argv[2]), each_step=step, project="cells").fit()
"""


@pytest.fixture(params=["3f0dcbe", "72913d9"])
def train_with_release(request, start, tmp_path_factory):
    """Starts a training with the release's code. One of over 25 iterations waits there to be killed."""
    archive = subprocess.run(["git", "archive", request.param, "d2_tracking"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    code = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)

    def train(max_iter, env):
        return start.script("-c", TRAINING, code, max_iter, env=env | {"PYTHONPATH": f"{code}:{ROOT}"})

    return train


def test_rows_that_it_sent_and_never_confirmed_are_not_sent_again(
    train_with_release, start, wandb_tracker, tmp_path
):
    tracker = wandb_tracker
    tracker.server.hides_history = True
    job = train_with_release(40, tracker.env)
    run = checks.wait_for_point(tracker, 19)
    kill_everything(job)
    tracker.server.hides_history = False
    assert start.status("out")[0]["trackers"]["wandb"]["pending"] > 0

    start.cli("sync", "out", env=tracker.env)
    checks.assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    start.function(toy.job(tracker, resume=True), tracker.env).wait()

    assert checks.assert_whole_run_arrived(tracker, tmp_path / "out") == run


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_its_offline_folder_and_a_new_one_make_one_run(
    train_with_release, start, wandb_tracker, tmp_path, ending
):
    tracker = wandb_tracker
    offline = tracker.env | {"WANDB_MODE": "offline"}
    if ending == "finished":
        train_with_release(20, offline).wait()
    else:
        job = train_with_release(40, offline)
        logs = "out/tracking/*/wandb/offline-run-*/*.wandb"
        job.wait_for_output("waiting")
        wait_for(lambda: any(b"_d2_tracking" in log.read_bytes() for log in tmp_path.glob(logs)), "a row")
        kill_everything(job)
    start.function(toy.job(tracker, resume=True), offline).wait()

    upload_folders(start, tracker, tmp_path)
    checks.assert_whole_run_arrived(tracker, tmp_path / "out")
    start.cli("sync", "out", env=tracker.env)
    checks.assert_whole_run_arrived(tracker, tmp_path / "out")
