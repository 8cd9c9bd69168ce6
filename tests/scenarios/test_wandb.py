"""Whole jobs against the W&B stand-in: what only this tracker can do, or do wrong."""

import contextlib
import os
import re
import signal
import sys

import numpy as np
import psutil
import pytest

import d2_tracking
from d2_tracking import Run
from tests.support import checks, ranks, toy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def cores(job):
    return [process for process in job.processes() if process.name() == "wandb-core"]


def pending(start):
    return start.status("out")[0]["trackers"]["wandb"]["pending"]


def kill_everything(job):
    """As a scheduler does. No process gets to notice the end of another."""
    processes = {psutil.Process(job.pid), *job.processes()}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    job.wait(-signal.SIGKILL).wait_until_gone()


def upload_folders(start, tracker, tmp_path):
    """Runs `wandb sync` on each offline folder, and returns how many there are."""
    folders = sorted(tmp_path.glob("out/tracking/*/wandb/offline-run-*"))
    env = tracker.env | {"PYTHONPATH": ""}  # The installed `wandb sync`, also if an older SDK is under test.
    for folder in folders:
        start.script("-m", "wandb", "sync", folder, env=env).wait()
    return len(folders)


def draw(trainer):
    if trainer.iter % 20 == 19:
        trainer.storage.put_image("sketch", np.full((3, 6, 8), trainer.iter, np.uint8))


def test_a_killed_or_stopped_core_is_replaced_and_every_point_arrives_once(start, wandb_tracker, tmp_path):
    job = start.function(toy.job(wandb_tracker, pause_at=(25, 45, 65), max_iter=80), wandb_tracker.env)
    for iteration, number in ((25, signal.SIGKILL), (45, signal.SIGSTOP)):
        job.reach(iteration)
        checks.wait_for_point(wandb_tracker, iteration - 6)
        (core,) = cores(job)
        core.send_signal(number)
        job.go()
    job.reach(65)
    run = checks.wait_for_point(wandb_tracker, 59)
    assert not core.is_running()
    assert wandb_tracker.status(run)[0] == "running"
    (uploader,) = job.uploaders()
    uploader.kill()
    job.go()
    job.wait().wait_until_gone()

    checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")
    assert wandb_tracker.axes(run)["total_loss"] == "iteration"
    assert Run.open(tmp_path / "out").urls["wandb"] == f"{wandb_tracker.proxy.url}/tester/cells/runs/{run}"
    assert not (tmp_path / "wandb").exists()


def test_offline_folders_of_a_resumed_job_sync_into_one_run(start, wandb_tracker, tmp_path):
    offline = wandb_tracker.env | {"WANDB_MODE": "offline", "WANDB_API_KEY": ""}
    start.function(toy.job(wandb_tracker, max_iter=20), offline).wait()
    start.function(toy.job(wandb_tracker, resume=True), offline).wait()

    assert not wandb_tracker.proxy.requests
    assert pending(start) == 0
    assert not Run.open(tmp_path / "out").urls.get("wandb")
    weights = (tmp_path / "out/model_final.pth").read_bytes()
    assert not [
        f
        for f in (tmp_path / "out/tracking").rglob("*")
        if f.is_file() and not f.is_symlink() and f.read_bytes() == weights
    ]
    upload_folders(start, wandb_tracker, tmp_path)
    run = checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")
    assert wandb_tracker.axes(run)["total_loss"] == "iteration"
    assert wandb_tracker.models(run)["model_final"] == weights


def test_offline_attempts_reach_the_server_once_by_sync_or_by_the_next_attempt(
    start, wandb_tracker, tmp_path
):
    online = wandb_tracker.env
    offline = online | {"WANDB_MODE": "offline"}
    job = start.function(toy.job(wandb_tracker, max_iter=20), offline).wait()
    start.cli("sync", *job.output.rpartition("d2-tracking sync ")[2].splitlines()[0].split(), env=online)
    checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")

    job = start.function(toy.job(wandb_tracker, resume=True), offline).wait()
    assert pending(start) == 0 and not checks.warnings(job)
    assert "not on a server" in start.cli("sync", "out", env=offline).output
    start.function(toy.job(wandb_tracker, resume=True, max_iter=60), online).wait()

    run = checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")
    assert re.findall(r"Starting training from iteration (\d+)", wandb_tracker.log(run)) == ["0", "20", "40"]


def test_an_offline_folder_that_was_not_finished_is_written_anew(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    offline = tracker.env | {"WANDB_MODE": "offline"}
    start.function(toy.job(tracker, max_iter=20, each_step=draw), offline).wait()
    (finished,) = tmp_path.glob("out/tracking/*/wandb/offline-run-*")
    job = start.function(toy.job(tracker, resume=True, max_iter=60, pause_at=[45], each_step=draw), offline)
    job.reach(45)
    wait_for(lambda: pending(start) == 0, "the records to be in the folder")
    kill_everything(job)

    start.cli("sync", "out", env=offline)

    assert finished.exists() and upload_folders(start, tracker, tmp_path) == 2
    run = checks.assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    assert [at for at, _ in tracker.images(run)["sketch"]] == [19, 39]
    assert re.findall(r"Starting training from iteration (\d+)", tracker.log(run)) == ["0", "20"]


def test_disabled_sends_nothing_and_sync_says_so(start, wandb_tracker):
    disabled = wandb_tracker.env | {"WANDB_MODE": "disabled"}

    def train(gate):
        toy.ToyTrainer("out", ["TensorBoardWriter", "WandbWriter"]).fit()

    assert not checks.warnings(start.function(train, disabled).wait())
    assert "WANDB_MODE=disabled" in start.cli("sync", "out", "--to", "wandb", env=disabled, code=1).output
    assert not wandb_tracker.proxy.requests


def test_a_script_that_disables_its_own_run_sends_nothing(start, wandb_tracker):
    def train(gate):
        import wandb

        wandb.init(mode="disabled")
        toy.ToyTrainer("out", ["WandbWriter"]).fit()

    start.function(train, wandb_tracker.env).wait()
    assert not wandb_tracker.proxy.requests and not start.status("out")[0]["trackers"]


def test_a_missing_login_is_named_and_never_asked_for(start, wandb_tracker):
    env = {name: value for name, value in wandb_tracker.env.items() if name != "WANDB_API_KEY"}
    job = start.function(toy.job(wandb_tracker), env).wait()

    assert "wandb login" in checks.warnings(job)[0]
    assert not wandb_tracker.proxy.requests
    assert pending(start) > 0


def test_a_live_run_is_adopted_and_keeps_its_own_steps_and_axes(start, wandb_tracker, tmp_path):
    proxy = wandb_tracker.proxy

    def train(gate):
        import wandb

        run = wandb.init(project="cells", name="mine", config={"SOLVER": "mine"})
        run.define_metric("mine", step_metric="epoch")

        def step(trainer):
            wandb.log({"mine": trainer.iter, "epoch": trainer.iter // 10}, step=trainer.iter)
            if trainer.iter == 1:
                wait_for(lambda: "detectron2" in run.config, "the run to be adopted")
            if trainer.iter in (20, 21):
                wait_for(lambda: trainer.iter == 21 or run._log.waiting, "a row of ours")
            toy.pausing(gate, 30, 45)(trainer)

        toy.ToyTrainer("out", ["WandbWriter"], max_iter=60, each_step=step, drain_seconds=200).fit()
        gate("trained")
        wandb.log({"afterwards": 1})
        run.finish(3)

    job = start.function(train, wandb_tracker.env)
    job.reach(30)
    proxy.down()
    job.go()
    job.reach(45)
    job.wait_for_output("cannot be reached")
    proxy.up()
    job.go()
    job.reach("trained")
    run = checks.only_run(wandb_tracker)
    assert wandb_tracker.status(run)[0] == "running"
    job.go()
    job.wait()

    checks.assert_delivered(wandb_tracker, run, Run.open(tmp_path / "out").metrics())
    rows = wandb_tracker.read("history", run)
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == [(n, n) for n in range(60)]
    assert rows[-1]["afterwards"] == 1
    axes, overview = wandb_tracker.axes(run), wandb_tracker.read("overview", run)
    assert (axes["mine"], axes["total_loss"]) == ("epoch", "detectron2/iteration")
    assert (overview["name"], overview["state"], overview["config"]["SOLVER"]) == ("mine", "failed", "mine")


def test_a_run_opened_before_launch_gets_the_points_of_the_ranks(start, wandb_tracker, tmp_path):
    def train():
        ranks.CountingTrainer(writers=[d2_tracking.WandbWriter], max_iter=40).fit()

    def sweep(gate):
        import wandb

        run = wandb.init(project="cells", name="mine", dir="elsewhere")
        d2_tracking.launch(train, 2)
        gate("trained")
        run.log({"afterwards": 1})
        run.finish()

    job = start.function(sweep, wandb_tracker.env, warm_ranks=2)
    job.reach("trained")
    run = checks.only_run(wandb_tracker)
    assert wandb_tracker.status(run)[0] == "running"
    assert pending(start) == 0
    job.go()
    assert not checks.warnings(job.wait())

    checks.assert_delivered(wandb_tracker, run, Run.open(tmp_path / "out").metrics(), ["total_loss"])
    assert "MAX_ITER: 40" in wandb_tracker.config_text(run)
    assert wandb_tracker.read("history", run)[-1]["afterwards"] == 1
    assert wandb_tracker.status(run)[0] == "completed"


@pytest.mark.parametrize("fate", ["finished", "killed", "stopped"])
def test_sync_delivers_what_an_adopted_run_missed_and_leaves_its_state(start, wandb_tracker, tmp_path, fate):
    def train(gate):
        import wandb

        run = wandb.init(project="cells")
        run.define_metric("mine", step_metric="epoch")

        def step(trainer):
            if trainer.iter == 25:
                gate(25)
                run.log({"mine": 1, "epoch": 0})
                if fate == "finished":
                    run.finish()
                else:
                    (core,) = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
                    core.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
            if trainer.iter == 45:
                gate(45)

        toy.ToyTrainer("out", ["WandbWriter"], max_iter=60, each_step=step).fit()
        sys.stdout.flush()
        os._exit(0)  # The SDK's own exit handler fails without its wandb-core.

    job = start.function(train, wandb_tracker.env)
    job.reach(25)
    run = checks.wait_for_point(wandb_tracker, 19)
    job.go()
    job.reach(45)
    job.wait_for_output("Run `d2-tracking sync` after training")
    assert len(cores(job)) == (fate != "killed")
    job.go()
    job.wait()
    state = wandb_tracker.status(run)[0]
    assert state == ("completed" if fate == "finished" else "running")

    start.cli("sync", "out", env=wandb_tracker.env)

    checks.assert_delivered(wandb_tracker, run, Run.open(tmp_path / "out").metrics())
    assert wandb_tracker.status(run)[0] == state
    assert fate != "finished" or wandb_tracker.axes(run)["mine"] == "epoch"


def test_rows_lost_with_a_core_are_sent_again_and_show_once(start, wandb_tracker):
    proxy = wandb_tracker.proxy
    held = []

    def hold_history(path, body):
        held.extend([path] if wandb_tracker.carries_scalars(path, body) else [])
        return wandb_tracker.carries_scalars(path, body)

    proxy.freeze(hold_history)
    job = start.function(toy.job(wandb_tracker, pause_at=(25,)), wandb_tracker.env)
    job.reach(25)
    wait_for(lambda: held, "rows on their way")
    (core,) = cores(job)
    core.kill()
    wait_for(lambda: len(held) > 1, "the same rows from a new wandb-core")
    proxy.up()  # The dead one's request arrives too.
    run = checks.wait_for_point(wandb_tracker, 19)
    job.go()
    job.wait()

    assert [at for at, _ in wandb_tracker.scalars(run)["total_loss"]] == [19, 39]


def test_a_frozen_file_store_holds_back_neither_scalars_nor_the_status(start, wandb_tracker, tmp_path):
    wandb_tracker.proxy.freeze(lambda path, body: path.startswith("/storage/"))
    job = start.function(toy.job(wandb_tracker, drain_seconds=200), wandb_tracker.env)
    run = checks.wait_for_point(wandb_tracker, 39)
    wait_for(lambda: wandb_tracker.status(run)[0] == "completed", "the final status")
    assert pending(start) > 0

    wandb_tracker.proxy.up()
    job.wait()

    checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")
    assert "MAX_ITER: 40" in wandb_tracker.config_text(run)
    assert pending(start) == 0


def test_files_that_were_stuck_when_the_job_was_killed_arrive_by_sync(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    tracker.proxy.freeze(lambda path, body: path.startswith("/storage/"))
    job = start.function(toy.job(tracker, pause_at=[25], each_step=draw), tracker.env)
    job.reach(25)
    run = checks.wait_for_point(tracker, 19)
    wait_for(lambda: pending(start) == 0, "the markers to be read back")
    kill_everything(job)
    tracker.proxy.up()
    wait_for(lambda: tracker.read("files", run), "the held requests")
    (stored,) = tracker.server.store.runs.values()
    stored.files.clear()

    start.cli("sync", "out", env=tracker.env)

    checks.assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    assert [at for at, _ in tracker.images(run)["sketch"]] == [19]
    assert "MAX_ITER: 40" in tracker.config_text(run)


def test_a_project_that_turns_null_is_named_and_delivery_goes_on(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    job = start.function(toy.job(tracker, pause_at=[15, 25]), tracker.env)
    job.reach(15)
    run = checks.only_run(tracker)
    wait_for(lambda: pending(start) == 0, "the start to be delivered")
    tracker.server.hides_project = True
    job.go()
    job.reach(25)
    job.wait_for_output("cannot see the project")
    assert pending(start) > 0
    tracker.server.hides_project = False
    job.go()
    job.wait()

    checks.assert_whole_run_arrived(tracker, tmp_path / "out")
    assert tracker.log(run).count("Starting training") == 1


def test_rows_that_show_late_stay_pending_and_arrive_once(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    tracker.server.hides_history = True
    job = start.function(toy.job(tracker, drain_seconds=200), tracker.env)
    run = checks.wait_for_point(tracker, 39)
    wait_for(lambda: tracker.status(run)[0] == "completed", "the final status")
    assert pending(start) > 0
    tracker.server.hides_history = False

    assert not checks.warnings(job.wait())
    checks.assert_whole_run_arrived(tracker, tmp_path / "out")
    assert pending(start) == 0


def test_sync_names_the_run_by_the_variables_that_training_had(start, wandb_tracker):
    naming = {"WANDB_PROJECT": wandb_tracker.project, "WANDB_NAME": "overnight", "WANDB_TAGS": "tag-a,tag-b"}
    logged_out = wandb_tracker.env | naming | {"WANDB_API_KEY": ""}
    start.function(toy.job(wandb_tracker, project=None), logged_out).wait().wait_until_gone()
    assert not wandb_tracker.runs()

    start.cli("sync", "out", env=wandb_tracker.env | {"WANDB_PROJECT": "other", "WANDB_NAME": "daytime"})
    sent = wandb_tracker.everything(checks.only_run(wandb_tracker))
    assert all(word in sent for word in (b"overnight", b"tag-a", b"tag-b"))


def test_a_rate_limit_is_waited_out_and_a_sweeps_early_end_is_no_preemption(start, wandb_tracker, tmp_path):
    proxy = wandb_tracker.proxy

    def train(gate):
        with d2_tracking.track(to="wandb", project="cells"):
            toy.ToyTrainer("out", max_iter=10**6, each_step=toy.pausing(gate, 25)).fit()

    job = start.function(train, wandb_tracker.env | {"WANDB_SWEEP_ID": "sweep1"})
    job.reach(25)
    run = checks.wait_for_point(wandb_tracker, 19)
    (core,) = cores(job)
    proxy.limit(lambda path, body: b"query Progress" in body)
    wait_for(lambda: proxy.limited, "a look at the run")
    proxy.limit(None)
    assert core.is_running()
    os.kill(job.pid, signal.SIGTERM)
    job.go()
    job.wait(128 + signal.SIGTERM)

    assert not [line for line in checks.warnings(job) if "W&B" in line]
    checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out", "stopped")
    assert wandb_tracker.read("overview", run)["state"] == "killed"
    assert not list(tmp_path.glob("out/tracking/*/wandb/run-*"))
