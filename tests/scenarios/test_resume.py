"""A resumed job is the same run, and nothing else is."""

import io
import os
import shutil
import signal

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import hooks
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset

import d2_tracking
from d2_tracking import Run
from tests.support import toy
from tests.support.checks import (
    assert_delivered,
    assert_points,
    assert_whole_run_arrived,
    find,
    only_run,
    wait_for_point,
)
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_job_that_dies_and_resumes_twice_is_one_run(start, tracker, tmp_path):
    out = tmp_path / "out"

    def attempt(offset, max_iter, **arguments):
        return start.function(
            toy.job(tracker, offset=offset, max_iter=max_iter, resume=True, **arguments), tracker.env
        )

    for offset, max_iter in ((100, 60), (200, 70)):
        attempt(offset, max_iter, each_step=toy.raising_at(55)).wait(1)
        assert tracker.status(only_run(tracker))[0] == "failed"
        (out / "last_checkpoint").write_text("model_0000019.pth")
    job = attempt(300, 80, pause_at=[45])
    job.reach(45)
    run = only_run(tracker)
    wait_for(lambda: tracker.status(run)[0] == "running", "the run to reopen")
    job.go()
    job.wait()

    assert only_run(tracker) == run
    assert tracker.status(run)[0] == "completed"
    expected = Run.open(out).metrics()
    assert [(at, int(loss) // 100) for at, loss in expected["total_loss"]] == [
        (19, 1),
        (39, 3),
        (59, 3),
        (79, 3),
    ]
    assert [at for at, _ in expected["bbox/AP"]] == [19, 39, 59, 80]
    found = find(tracker.scalars(run), "total_loss")
    old = {"removed": [], "overwritten": [(55, 2)], "kept": [(39, 1), (39, 2), (55, 1), (55, 2)]}
    abandoned = [(at, int(loss) // 100) for at, loss in found if at > 19 and loss < 300]
    assert sorted(abandoned) == old[tracker.abandoned_points]
    assert_points([(at, loss) for at, loss in found if at == 19 or loss >= 300], expected["total_loss"])
    assert "MAX_ITER: 80" in tracker.config_text(run)


def test_a_detour_from_an_older_checkpoint_costs_the_newer_one_no_history(
    start, tensorboard_tracker, tmp_path
):
    def resume(checkpoint, **arguments):
        (tmp_path / "out/last_checkpoint").write_text(checkpoint)
        return start.function(toy.job(tensorboard_tracker, resume=True, max_iter=80, **arguments))

    start.function(toy.job(tensorboard_tracker, max_iter=60)).wait()
    before = Run.open(tmp_path / "out").metrics()
    resume("model_0000019.pth", offset=100, each_step=toy.raising_at(31)).wait(1)
    resume("model_final.pth").wait()

    after = Run.open(tmp_path / "out").metrics()
    for name in ("total_loss", "bbox/AP"):
        assert after[name][:-1] == before[name] and after[name][-1][0] >= 79
    assert_whole_run_arrived(tensorboard_tracker, tmp_path / "out")


def test_a_moved_output_directory_finds_its_run_in_a_journal_elsewhere(start, tensorboard_tracker, tmp_path):
    start.function(toy.job(tensorboard_tracker, journal_dir="scratch", max_iter=20)).wait()
    (tmp_path / "out").rename(tmp_path / "moved")
    start.function(
        toy.job(tensorboard_tracker, journal_dir="scratch", output_dir="moved", resume=True)
    ).wait()

    assert len(start.status("scratch")) == 1
    assert [at for at, _ in Run.open(tmp_path / "moved").metrics()["total_loss"]] == [19, 39]


@pytest.mark.slow
def test_a_resumed_copy_gets_a_run_of_its_own_with_the_history(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    start.function(toy.job(tracker, max_iter=20), tracker.env).wait()
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    start.function(toy.job(tracker, resume=True, offset=100), tracker.env).wait()
    start.function(toy.job(tracker, resume=True, offset=200, output_dir="copy"), tracker.env).wait()

    assert len(tracker.runs()) == 2
    for directory, offset in (("out", 100), ("copy", 200)):
        (run,) = start.status(directory)
        losses = find(tracker.scalars(run["trackers"][tracker.name]["id"]), "total_loss")
        assert [(at, int(loss) // 100 * 100) for at, loss in losses] == [(19, 0), (39, offset)]


@pytest.mark.slow
def test_training_twice_in_one_directory_makes_two_runs(start, clearml_tracker, tmp_path):
    tracker = clearml_tracker
    once, again = toy.job(tracker, offset=100), toy.job(tracker, offset=200, max_iter=20)
    start.function(lambda gate: (once(gate), again(gate)), tracker.env).wait()

    listed = start.status("out")
    assert [run["status"] for run in listed] == ["completed", "completed"]
    assert len(tracker.runs()) == 2
    for run, offset in zip(listed, (100, 200), strict=True):
        expected = Run.open(tmp_path / "out", run["id"]).metrics()
        assert {int(loss) // 100 * 100 for _, loss in expected["total_loss"]} == {offset}
        assert_delivered(tracker, run["trackers"][tracker.name]["id"], expected)


@pytest.mark.slow
def test_three_offline_segments_sync_into_one_run(start, mlflow_tracker, tmp_path):
    tracker = mlflow_tracker  # It would show a point that was sent twice.
    for max_iter in (40, 80, 120):
        tracker.proxy.down()
        start.function(toy.job(tracker, max_iter=max_iter, resume=True, drain_seconds=0), tracker.env).wait()
        tracker.proxy.up()
        start.cli("sync", "out", env=tracker.env)
    requests = len(tracker.proxy.requests)
    start.cli("sync", "out", env=tracker.env)

    assert len(tracker.proxy.requests) == requests
    metrics = Run.open(tmp_path / "out").metrics()
    assert [at for at, _ in metrics["bbox/AP"]] == [19, 40, 59, 80, 99, 120]
    assert_whole_run_arrived(tracker, tmp_path / "out")


def evaluation(tracker, checkpoint, score):
    name = tracker.name

    class Score(DatasetEvaluator):
        def evaluate(self):
            return {"bbox": {"AP": score}}

    def evaluate(gate):
        with d2_tracking.track(to=name):
            model = toy.Line(0)
            DetectionCheckpointer(model).load(checkpoint)
            inference_on_dataset(model, [0], Score())

    return evaluate


@pytest.mark.slow
def test_a_checkpoint_evaluated_during_and_after_training_joins_its_run(start, tracker, tmp_path):
    job = start.function(toy.job(tracker, pause_at=[65], max_iter=80, eval_period=60), tracker.env)
    job.reach(65)
    run = wait_for_point(tracker, 59)
    start.function(evaluation(tracker, "out/model_0000039.pth", 7), tracker.env).wait()
    assert Run.open(tmp_path / "out").status == tracker.status(run)[0] == "running"
    job.go()
    job.wait()
    start.function(evaluation(tracker, "out/model_0000019.pth", 3), tracker.env).wait()

    assert Run.open(tmp_path / "out").metrics()["bbox/AP"] == [(19, 3), (39, 7), (59, 14.75), (80, 20)]
    assert_whole_run_arrived(tracker, tmp_path / "out")


@pytest.mark.slow
def test_checkpoints_rewritten_or_pruned_during_an_upload_arrive_whole(start, remote_tracker, tmp_path):
    tracker = remote_tracker
    writer, project = tracker.writer, tracker.project
    store = getattr(tracker, "files_proxy", tracker.proxy)
    held = []

    def is_a_checkpoint(path, body):
        held.extend([path] * (b"data.pkl" in body))
        return b"data.pkl" in body

    def train(gate):
        options = {"project": project, "checkpoints": "all", "drain_seconds": 200}
        trainer = toy.ToyTrainer("out", [writer], max_iter=80, each_step=toy.pausing(gate, 45, 75), **options)
        trainer.register_hooks([hooks.BestCheckpointer(20, trainer.checkpointer, "bbox/AP")])
        trainer.fit()

    store.freeze(is_a_checkpoint)
    job = start.function(train, tracker.env)
    job.reach(45)
    wait_for(lambda: held, "an upload to begin")
    first = (tmp_path / "out/model_0000019.pth").read_bytes()
    for pruned in ("model_0000019.pth", "model_0000039.pth"):
        (tmp_path / "out" / pruned).unlink()
    job.go()
    job.reach(75)
    run = wait_for_point(tracker, 59)
    store.up()
    job.go()
    job.wait()

    models = tracker.models(run)
    assert models["model_0000019"] == first
    for name in ("model_best", "model_final"):
        assert models[name] == (tmp_path / f"out/{name}.pth").read_bytes()
    assert torch.load(io.BytesIO(models["model_best"]))["iteration"] == 80
    assert "model_0000039" not in models
    assert "removed before its upload" in start.cli("status", "out").output


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [False, True])
def test_sync_repairs_the_status_of_a_run_whose_machine_died(start, clearml_tracker, tmp_path, elsewhere):
    tracker = clearml_tracker
    train = toy.job(tracker, pause_at=[25])

    def on_another_machine(gate):
        import socket

        socket.gethostname = lambda: "node-17"
        train(gate)

    job = start.function(on_another_machine if elsewhere else train, tracker.env)
    job.reach(25)
    run = wait_for_point(tracker, 19)
    os.kill(job.pid, signal.SIGSTOP)
    for process in job.processes():
        process.kill()
    os.kill(job.pid, signal.SIGKILL)
    job.wait(None).wait_until_gone()
    if elsewhere:
        assert Run.open(tmp_path / "out").status == "running"
        next((tmp_path / "out").rglob("*.pulse")).write_text("1000")  # Its last sign of life, long ago.

    assert tracker.status(run)[0] == "running"
    start.cli("sync", "out", env=tracker.env)
    assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
