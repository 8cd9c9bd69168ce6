"""`d2-tracking import --follow` beside real jobs that know nothing of it."""

import os
import signal
import time

import pytest
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup, hooks
from detectron2.evaluation import COCOEvaluator

from d2_tracking import Run
from tests.support import tiny
from tests.support.checks import assert_delivered, assert_has_final_and_best_model, only_run, wait_for_point
from tests.support.jobs import stock_metrics


def untracked(shapes, *pause_at):
    def train(gate):
        class Trainer(DefaultTrainer):
            build_evaluator = classmethod(
                lambda cls, cfg, name: COCOEvaluator(name, output_dir="out/inference")
            )

        if "shapes_train" not in DatasetCatalog:
            tiny.register(shapes)
        cfg = tiny.config(shapes, "out", "SOLVER.MAX_ITER", 60)
        default_setup(cfg, default_argument_parser().parse_args([]))
        trainer = Trainer(cfg)
        trainer.register_hooks([hooks.CallbackHook(after_step=lambda t: t.iter in pause_at and gate(t.iter))])
        trainer.train()

    return train


def follow(start, tracker):
    flags = ["--follow", "--to", tracker.name, "--project", tracker.project]
    return start.script("-m", "d2_tracking", "import", "out", *flags, env=tracker.env)


@pytest.mark.slow
def test_a_job_is_followed_live_through_an_interruption(start, shapes, tracker, tmp_path):
    follower = follow(start, tracker)
    follower.wait_for_output("waiting for a job")
    job = start.function(untracked(shapes, 25, 45))
    job.reach(25)
    wait_for_point(tracker, 19)
    os.kill(follower.pid, signal.SIGINT)
    follower.wait(130).wait_until_gone()
    assert Run.open(tmp_path / "out").status == "running"

    job.go()
    job.reach(45)
    follower = follow(start, tracker)
    wait_for_point(tracker, 39)
    job.go()
    job.wait()
    follower.wait().wait_until_gone()

    run, stock = only_run(tracker), stock_metrics(tmp_path / "out")
    assert_delivered(tracker, run, stock, ["total_loss", "lr", "bbox/AP", "bbox/AP-red"])
    assert tracker.status(run)[0] == Run.open(tmp_path / "out").status == "completed"
    assert tracker.log(run).count("Starting training from iteration 0") == 1
    assert "MAX_ITER: 60" in tracker.config_text(run)
    if tracker.name != "tensorboard":
        assert_has_final_and_best_model(tracker, run, tmp_path / "out", stock["bbox/AP"], max_iteration=60)


@pytest.mark.slow
def test_a_killed_jobs_silence_ends_its_run_and_sync_adds_a_tracker(
    start, shapes, tensorboard_tracker, mlflow_tracker, tmp_path
):
    tensorboard_tracker.project = mlflow_tracker.project  # Other tests use the same MLflow server.
    job = start.function(untracked(shapes, 25))
    job.reach(25)
    follower = follow(start, tensorboard_tracker)
    wait_for_point(tensorboard_tracker, 19)
    os.kill(job.pid, signal.SIGKILL)
    os.kill(follower.pid, signal.SIGINT)
    follower.wait(130).wait_until_gone()
    for name in ("log.txt", "metrics.json"):  # Instead of waiting for the silence.
        os.utime(tmp_path / "out" / name, (time.time() - 400,) * 2)
    follower = follow(start, tensorboard_tracker)
    assert "failed (log.txt ends at iteration 19 of 60" in follower.wait().stdout

    start.cli("sync", "out", "--to", "mlflow", env=mlflow_tracker.env)
    elsewhere = mlflow_tracker.env | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db"}
    assert "add --new-run" in start.cli("sync", "out", "--to", "mlflow", env=elsewhere).stdout
    run = only_run(mlflow_tracker)
    assert_delivered(mlflow_tracker, run, stock_metrics(tmp_path / "out"), ["total_loss", "bbox/AP"])
    assert mlflow_tracker.status(run)[0] == start.status("out")[0]["status"] == "failed"
