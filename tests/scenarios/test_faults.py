"""No fault of a tracker, an uploader or a disk hurts training or loses a point.

A fault that reaches a tracker's SDK is tested for each tracker. The others are tested once.
"""

import os
import re
import resource
import signal
import sys

import pytest

from d2_tracking import Run
from tests.support import toy
from tests.support.checks import (
    WAITING,
    assert_delivered,
    assert_whole_run_arrived,
    only_run,
    wait_for_point,
    warnings,
)
from tests.support.silence import assert_ends_before_the_silence_is_reported
from tests.support.waiting import wait_for

RECOVERED = "has recovered"
ONCE = pytest.mark.parametrize("tracker", ["clearml"], indirect=True)


@pytest.mark.slow
def test_a_server_that_is_down_at_the_start_and_again_later_gets_every_point(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    tracker.proxy.down()
    job = start.function(toy.job(tracker, pause_at=[25, 65], max_iter=100), tracker.env)
    job.reach(25)
    job.wait_for_output(WAITING)
    tracker.proxy.up()
    wait_for_point(tracker, 19)
    job.wait_for_output(RECOVERED)
    assert len(warnings(job)) == 1

    tracker.proxy.down()
    job.go()
    job.reach(65)
    wait_for(lambda: job.output.count(WAITING) == 2, "the second warning")
    tracker.proxy.up()
    wait_for(lambda: job.output.count(RECOVERED) == 2, "the second recovery")
    job.go()
    job.wait()

    assert len(warnings(job)) == 2
    assert Run.open(tmp_path / "out").urls[tracker.name] in job.output
    assert_whole_run_arrived(tracker, tmp_path / "out")


def train_past_a_frozen_server(start, tracker):
    """Returns the job at its last gate, after ten more writes, checkpoints and evaluations."""
    job = start.function(toy.job(tracker, pause_at=[25, 45, 225], max_iter=240), tracker.env)
    job.reach(25)
    wait_for_point(tracker, 19)
    proxy = tracker.proxy
    proxy.freeze(lambda path, body: proxy.held or tracker.carries_scalars(path, body))
    job.go()
    job.reach(45)
    request = wait_for(lambda: proxy.held, "scalars to be on their way")[0]
    job.go()
    job.reach(225)
    assert request.is_awaited(), "training went on only after the uploader had given up"
    assert WAITING not in job.output, "training went on only after the silence had been reported"
    return job


def test_a_frozen_server_does_not_stall_training(start, clearml_tracker, tmp_path):
    job = train_past_a_frozen_server(start, clearml_tracker)
    clearml_tracker.proxy.up()
    job.go()
    job.wait()
    assert_whole_run_arrived(clearml_tracker, tmp_path / "out")


@pytest.mark.slow
def test_a_frozen_server_is_reported_once_and_so_is_its_return(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    job = train_past_a_frozen_server(start, tracker)
    job.wait_for_output(WAITING)
    tracker.proxy.up()
    job.wait_for_output(RECOVERED)
    job.go()
    job.wait()

    assert len(warnings(job)) == 1
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("tracker", ["clearml", "wandb"], indirect=True)
def test_a_server_known_to_be_down_is_not_waited_for_and_sync_delivers(start, tracker, tmp_path):
    """ClearML confirms a batch in its reply, as MLflow does. W&B confirms later."""
    tracker.proxy.down()
    train = toy.job(tracker, pause_at=[25], drain_seconds=100_000)
    job = start.function(lambda gate: (train(gate), sys.exit(0)), tracker.env)
    job.reach(25)
    job.wait_for_output(WAITING)
    job.go()
    job.wait().wait_until_gone()

    command = warnings(job)[-1].partition("d2-tracking ")[2].split()
    assert start.status("out")[0]["trackers"][tracker.name]["pending"] > 0
    assert "pending" in start.cli(*command, env=tracker.env, code=1).output
    tracker.proxy.up()
    start.cli(*command, env=tracker.env)
    run = assert_whole_run_arrived(tracker, tmp_path / "out")
    assert start.status("out")[0]["trackers"][tracker.name] == {
        "id": run,
        "url": Run.open(tmp_path / "out").urls[tracker.name],
        "pending": 0,
    }


@ONCE
def test_the_wait_for_a_silent_server_is_bounded_and_the_exit_code_is_the_jobs(start, tracker):
    tracker.proxy.freeze()
    train = toy.job(tracker, pause_at=[25], drain_seconds=1)
    job = start.function(lambda gate: (train(gate), sys.exit(7)), tracker.env)
    job.reach(25)
    assert_ends_before_the_silence_is_reported(start, tracker, job)
    job.wait(7).wait_until_gone()
    assert "d2-tracking sync" in job.output


@pytest.mark.slow
def test_wrong_credentials_are_named_and_sync_delivers_once_they_are_fixed(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    tracker.proxy.reject_credentials = True
    job = start.function(toy.job(tracker, pause_at=[25]), tracker.env)
    job.reach(25)
    job.wait_for_output(WAITING)
    assert any(word in warnings(job)[0].lower() for word in ("credential", "api key"))
    job.go()
    job.wait()

    tracker.proxy.reject_credentials = False
    start.cli("sync", "out", env=tracker.env)
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
@ONCE
def test_an_uploader_that_is_killed_or_stopped_is_replaced(start, tracker, tmp_path):
    job = start.function(toy.job(tracker, pause_at=[25, 45], max_iter=80), tracker.env)
    for gate, number in ((25, signal.SIGKILL), (45, signal.SIGSTOP)):
        job.reach(gate)
        wait_for_point(tracker, gate - 6)
        (uploader,) = job.uploaders()
        uploader.send_signal(number)
        job.go()
    job.wait().wait_until_gone()
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
def test_a_lost_reply_makes_no_duplicate(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    job = start.function(toy.job(tracker, pause_at=[25, 45], max_iter=60), tracker.env)
    job.reach(25)
    wait_for_point(tracker, 19)
    tracker.proxy.lose_reply(lambda path, body: tracker.carries_scalars(path, body) and b"total_loss" in body)
    job.go()
    job.reach(45)
    wait_for(lambda: tracker.proxy.lost_replies, "a reply to be lost")
    job.go()
    job.wait()
    assert_whole_run_arrived(tracker, tmp_path / "out")


def lose_the_run(start, tracker, tmp_path, how):
    job = start.function(toy.job(tracker, pause_at=[25, 45], max_iter=60), tracker.env)
    job.reach(25)
    lost = wait_for_point(tracker, 19)
    how(lost)
    job.go()
    job.reach(45)
    job.wait_for_output("--new-run")
    job.go()
    job.wait()
    assert len(warnings(job)) == 1

    assert "--new-run" in start.cli("sync", "out", env=tracker.env, code=1).output
    start.cli("sync", "out", "--new-run", env=tracker.env)
    (new,) = set(tracker.runs()) - {lost}
    assert_delivered(tracker, new, Run.open(tmp_path / "out").metrics())
    assert tracker.status(new)[0] == "completed"
    return lost


@pytest.mark.slow
def test_a_deleted_run_is_said_once_and_sync_can_deliver_to_a_new_one(start, remote_tracker, tmp_path):
    lose_the_run(start, remote_tracker, tmp_path, remote_tracker.delete)


@pytest.mark.slow
def test_a_published_task_is_never_reopened(start, clearml_tracker, tmp_path):
    published = lose_the_run(start, clearml_tracker, tmp_path, clearml_tracker.publish)
    assert clearml_tracker.status(published)[0] == "published"


@pytest.mark.slow
def test_a_task_stopped_as_non_responsive_is_started_again(start, clearml_tracker, tmp_path):
    tracker = clearml_tracker
    job = start.function(toy.job(tracker, pause_at=[25]), tracker.env)
    job.reach(25)
    run = wait_for_point(tracker, 19)
    tracker.proxy.down()
    job.wait_for_output(WAITING)
    tracker.stop_as_non_responsive(run)
    tracker.proxy.up()
    job.wait_for_output(RECOVERED)
    wait_for(lambda: tracker.status(run)[0] == "running", "the task to run again")
    job.go()
    job.wait()
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
@ONCE
def test_points_wait_in_memory_while_the_disk_is_full(start, tracker, tmp_path):
    writer, project = tracker.writer, tracker.project

    def train(gate):
        import logging
        import logging.handlers

        said = logging.handlers.BufferingHandler(1000)

        def each_step(trainer):
            if trainer.iter == 25:
                gate(25)
                # Writes past this size fail, in this process alone and in the middle of a line.
                size = max(file.stat().st_size for file in (tmp_path / "out/tracking").glob("*/*.jsonl"))
                resource.setrlimit(resource.RLIMIT_FSIZE, (size + 40, resource.RLIM_INFINITY))
            if trainer.iter == 85:
                wait_for(lambda: any("cannot be written" in record.getMessage() for record in said.buffer))
                gate(85)
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

        trainer = toy.ToyTrainer("out", [writer], max_iter=120, each_step=each_step, project=project)
        logging.getLogger("detectron2").addHandler(said)
        trainer.fit()

    job = start.function(train, tracker.env)
    job.reach(25)
    wait_for_point(tracker, 19)
    job.go()
    job.reach(85)
    assert [at for at, _ in Run.open(tmp_path / "out").metrics()["total_loss"]] == [19]
    job.go()
    job.wait()

    assert [at for at, _ in Run.open(tmp_path / "out").metrics()["total_loss"]] == list(range(19, 120, 20))
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
def test_a_disk_that_stays_full_leaves_the_true_status_and_a_count(start, clearml_tracker, tmp_path):
    def fill(trainer):
        if trainer.iter == 25:
            wait_for(lambda: list(tmp_path.glob("out/tracking/*/*.pulse")))
            size = max(file.stat().st_size for file in tmp_path.glob("out/tracking/*/*.jsonl"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 40, resource.RLIM_INFINITY))

    def train(gate):
        trainer = toy.ToyTrainer("out", ["ClearMLWriter"], each_step=fill, project=project)
        trainer._hooks = [hook for hook in trainer._hooks if not hasattr(hook, "checkpointer")]
        trainer.fit()

    project = clearml_tracker.project
    start.function(train, clearml_tracker.env).wait()
    start.cli("sync", "out", env=clearml_tracker.env)

    assert_whole_run_arrived(clearml_tracker, tmp_path / "out")
    assert re.fullmatch(r"the disk never took its last [1-9]\d* records", Run.open(tmp_path / "out").reason)


@ONCE
def test_a_killed_rank_leaves_a_failed_run_with_all_it_wrote(start, tracker, tmp_path):
    def kill(trainer):
        if trainer.iter == 60:
            os.kill(os.getpid(), signal.SIGKILL)

    train = toy.job(tracker, pause_at=[5], max_iter=100, each_step=kill, drain_seconds=200)
    job = start.function(train, tracker.env)
    job.reach(5)
    wait_for(job.uploaders, "the uploader")
    job.go()
    job.wait(-signal.SIGKILL).wait_until_gone()

    run = assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    assert Run.open(tmp_path / "out").metrics()["total_loss"][-1][0] == 59
    assert "killed" in tracker.status(run)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tracker", "where"),
    [("clearml", "model"), ("mlflow", "model"), ("wandb", "model"), ("tensorboard", "final evaluation")],
    indirect=["tracker"],
)
def test_an_exception_fails_the_run_with_its_traceback(start, tracker, tmp_path, where):
    results = iter([{"bbox": {"AP": 1}}])

    def evaluate():
        for result in results:
            return result
        raise RuntimeError("the final evaluation broke")

    trouble = {"each_step": toy.raising_at(30)} if where == "model" else {"evaluate": evaluate}
    start.function(toy.job(tracker, **trouble), tracker.env).wait(1)

    run = assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    assert f"the {where} broke" in tracker.status(run)[1]
    assert "Traceback" in Run.open(tmp_path / "out").reason


@pytest.mark.slow
def test_four_trackers_get_the_same_points_while_one_is_down(
    start, tmp_path, clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker, shapes
):
    trackers = [clearml_tracker, mlflow_tracker, tensorboard_tracker, wandb_tracker]
    env = {name: value for tracker in trackers for name, value in tracker.env.items()}
    writers = [f"{tracker.writer}:{tracker.project}" for tracker in trackers]
    mlflow_tracker.proxy.freeze()
    hold = tmp_path / "hold"
    hold.touch()
    job = start.warm(
        "-m", "tests.support.two_ranks", shapes, "out", "--hold", hold, "--writers", *writers, env=env
    )
    for tracker in (clearml_tracker, tensorboard_tracker, wandb_tracker):
        wait_for_point(tracker, 19)
    assert not mlflow_tracker.runs()
    mlflow_tracker.proxy.up()
    wait_for_point(mlflow_tracker, 19)
    hold.unlink()
    job.wait().wait_until_gone()

    for tracker in trackers:
        expected = Run.open(tmp_path / "out").metrics()
        assert_delivered(tracker, only_run(tracker), expected, ["total_loss", "loss_cls", "lr", "bbox/AP"])
