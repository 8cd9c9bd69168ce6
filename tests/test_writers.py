"""The writers' contract with detectron2. Each case runs in a process of its own, as a job would."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from detectron2.config import LazyConfig
from detectron2.engine import hooks
from detectron2.utils.events import EventStorage, TensorboardXWriter
from fvcore.common.checkpoint import Checkpointer

import d2_tracking
from d2_tracking import ClearMLWriter, Run, TensorBoardWriter
from d2_tracking.capture import limits
from d2_tracking.journal.folder import find_runs
from tests.support import toy
from tests.support.jobs import stock_metrics
from tests.support.waiting import wait_for


def recorded(directory, kind):
    return [
        r for segment in find_runs(directory)[-1].segments() for r in segment.records(kind) if r.kind == kind
    ]


def loop(writers, stop=40, first=0, each_step=lambda storage: None):
    with EventStorage(first) as storage:
        for storage.iter in range(first, stop):
            storage.put_scalar("total_loss", 1 / (1 + storage.iter))
            each_step(storage)
            if storage.iter % 20 == 19:
                for writer in writers:
                    writer.write()


@pytest.mark.slow
def test_a_plain_loop_that_never_closes_is_delivered_at_exit(start, tensorboard_tracker, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from d2_tracking import TensorBoardWriter\nfrom tests.test_writers import loop\n"
        "loop([TensorBoardWriter('out'), TensorBoardWriter('./out/')])\n"
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run(
        [*git, "remote", "add", "origin", "https://me:hunter2hunter2@example.invalid/a.git"], check=True
    )
    subprocess.run([*git, "add", "train.py"], check=True)
    subprocess.run([*git, "commit", "-qm", "First"], check=True)
    script.write_text(script.read_text() + "# edited\n")
    job = start.script("train.py", "--epochs", "3").wait()
    job.wait_until_gone()

    run = Run.open(tmp_path / "out")
    assert run.status == "completed"
    assert [at for at, _ in tensorboard_tracker.scalars(run.id)["total_loss"]] == [19, 39]
    assert sum("total_loss" in record.values for record in recorded(tmp_path / "out", "scalars")) == 2
    (origin,) = recorded(tmp_path / "out", "origin")
    assert origin.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (origin.command, origin.repository) == (
        ["train.py", "--epochs", "3"],
        "https://example.invalid/a.git",
    )
    assert "+# edited" in origin.diff


def test_later_events_belong_to_the_run_and_a_later_error_does_not(start, tmp_path):
    def train(gate):
        writer = TensorBoardWriter("out")
        loop([writer])
        writer.close()
        assert Run.open("out").status == "completed"
        with EventStorage(39) as storage:
            storage.put_scalar("bbox/AP", 12, smoothing_hint=False)
            writer.write()
        writer.close()
        raise ValueError("the export broke")

    start.function(train).wait(1)
    (run,) = start.status("out")
    assert (run["status"], run["trackers"]["tensorboard"]["pending"]) == ("completed", 0)
    metrics = Run.open(tmp_path / "out").metrics()
    assert metrics["bbox/AP"] == [(39, 12)] and len(metrics["total_loss"]) == 2


def test_writing_results_at_a_checkpoints_iteration_is_no_resume(start, tmp_path):
    def evaluate(gate):
        with EventStorage(19) as storage:
            storage.put_scalar("accuracy", 0.5, smoothing_hint=False)
            TensorBoardWriter("out").write()

    start.function(lambda gate: loop([TensorBoardWriter("out")], 60)).wait()
    start.function(evaluate).wait()
    metrics = Run.open(tmp_path / "out").metrics()
    assert metrics["accuracy"] == [(19, 0.5)] and len(metrics["total_loss"]) == 3


def test_a_resume_continues_the_run_that_saved_the_checkpoint(start, tmp_path):
    def train(gate):
        toy.ToyTrainer("out", ["TensorBoardWriter"], max_iter=60).fit()
        toy.ToyTrainer("out", ["TensorBoardWriter"], max_iter=20).fit()
        (tmp_path / "out/last_checkpoint").write_text("model_0000039.pth")
        toy.ToyTrainer("out", ["TensorBoardWriter"], max_iter=80).fit(resume=True)

    start.function(train).wait()
    runs = [Run.open(tmp_path / "out", run["id"]).metrics()["total_loss"] for run in start.status("out")]
    assert [points[-1][0] for points in runs] == [79, 19]


def test_an_interrupt_stops_the_run_and_the_classes_are_left_as_found(start, tmp_path):
    def interrupt(trainer):
        if trainer.iter == 25:
            raise KeyboardInterrupt

    def train(gate):
        before = dict(vars(EventStorage)), dict(vars(Checkpointer))
        with pytest.raises(KeyboardInterrupt):
            toy.ToyTrainer("out", ["TensorBoardWriter"], each_step=interrupt).fit()
        assert (dict(vars(EventStorage)), dict(vars(Checkpointer))) == before
        assert Run.open("out").status == "stopped"

    start.function(train).wait()
    assert Run.open(tmp_path / "out").metrics()["total_loss"] == stock_metrics(tmp_path / "out")["total_loss"]


@pytest.mark.parametrize("order", ["ours alone", "ours first", "ours last"])
def test_both_tensorboard_writers_get_every_image(start, tensorboard_tracker, tmp_path, order):
    def put(storage):
        image = torch.full((3, 4, 5), storage.iter / 255 + 1e-4)
        storage.put_image("floats", image)
        storage.put_image("grey", np.full((1, 4, 5), storage.iter, np.uint8))
        storage.put_histogram("weights", torch.arange(6.0).reshape(2, 3), bins=3)

    def train(gate):
        ours = TensorBoardWriter("out")
        stock = TensorboardXWriter("tracking/stock/tensorboard")
        loop(
            {"ours alone": [ours], "ours first": [ours, stock], "ours last": [stock, ours]}[order],
            each_step=put,
        )
        stock.close()

    start.function(train).wait()
    for run in [Run.open(tmp_path / "out").id, "stock"][: 1 if order == "ours alone" else 2]:
        for name in ("floats", "grey"):
            images = tensorboard_tracker.images(run)[name]
            assert [(at, image.getpixel((0, 0))) for at, image in images] == [
                (at, (at,) * 3) for at in range(40)
            ]
        assert len(tensorboard_tracker.events(run).Histograms("weights")) == 40
    histogram = (
        tensorboard_tracker.events(Run.open(tmp_path / "out").id).Histograms("weights")[0].histogram_value
    )
    assert (histogram.num, histogram.bucket) == (6, [2, 2, 2])


def test_an_image_is_copied_in_write(start, tensorboard_tracker, tmp_path):
    def train(gate):
        writer, canvas = TensorBoardWriter("out"), np.zeros((3, 500, 500), np.uint8)
        with EventStorage() as storage:
            for storage.iter in range(10):
                canvas[:] = storage.iter
                storage.put_image("canvas", canvas)
                writer.write()

    start.function(train).wait()
    images = tensorboard_tracker.images(Run.open(tmp_path / "out").id)["canvas"]
    assert [image.getextrema()[0] for _, image in images] == [(at, at) for at in range(10)]


def test_past_a_limit_things_are_counted_and_training_goes_on(start, tmp_path):
    def put(storage):
        storage.put_scalar("n" * 1001, 1)
        storage.put_image("huge", np.broadcast_to(np.uint8(0), (3, 9000, 9000)))
        storage.put_image("channels last", np.zeros((20, 30, 3)))
        storage.put_image("fine", np.zeros((3, 2, 2)))
        if storage.iter == 20:
            storage.put_scalars(**{f"series {number}": 1 for number in range(limits.SERIES + 5)})

    def fill_up(gate):
        media = next((tmp_path / "out/tracking").iterdir()) / "media"
        media.mkdir()
        with (media / "sparse.png").open("wb") as file:
            file.truncate(limits.MEDIA_BYTES)
        loop([TensorBoardWriter("out", drain_seconds=0)], 60, 20, put)

    start.function(lambda gate: loop([TensorBoardWriter("out", drain_seconds=0)], 20)).wait()
    job = start.function(fill_up).wait()
    status = start.cli("status", "out").stdout
    for count, what in {2: "names longer", 40: "images of more", 6: "series beyond"}.items():
        assert f"{count} dropped ({what}" in status
        assert job.output.count(what) == 1
    assert "40 dropped (images that are not" in status and "40 dropped (images beyond 20 GiB" in status
    assert len(Run.open(tmp_path / "out").metrics()["total_loss"]) == 3


def test_a_lazy_config_a_journal_dir_and_raw_points(start, shapes, tensorboard_tracker, tmp_path):
    def train(gate):
        cfg = LazyConfig.load(str(shapes / "tiny_lazy.py"))
        cfg.train.output_dir, cfg.train.home = "out", "${oc.env:HOME}"
        cfg.optimizer.params.model = toy.Line(0)
        loop([TensorBoardWriter(cfg, journal_dir="scratch/tracking")])

    start.function(
        train, {"D2_TRACKING_EVERY_ITERATION": "1", "D2_TRACKING_JOURNAL_DIR": "overridden"}
    ).wait()
    run = Run.open(tmp_path / "out")
    assert run.id == Run.open(tmp_path / "scratch/tracking").id and not (tmp_path / "out/tracking").exists()
    assert run.metrics()["total_loss"] == [(at, 1 / (1 + at)) for at in range(40)]
    assert tensorboard_tracker.parameters(run.id)["optimizer.lr"] == "0.005"
    config = yaml.safe_load(tensorboard_tracker.config_text(run.id))
    assert (config["optimizer"]["_target_"], config["train"]["home"]) == (
        "torch.optim.SGD",
        "${oc.env:HOME}",
    )


@pytest.mark.parametrize("env", [{"D2_TRACKING_DISABLED": "true"}, {"RANK": "1"}])
def test_nothing_is_recorded_when_disabled_or_on_another_rank(start, tmp_path, env):
    start.function(lambda gate: toy.ToyTrainer("out", ["ClearMLWriter"]).fit(), env).wait()
    assert (tmp_path / "out/metrics.json").exists() and not (tmp_path / "out/tracking").exists()


def test_a_journal_that_cannot_be_written_costs_training_nothing(start, tmp_path):
    (tmp_path / "blocked").touch()
    job = start.function(
        lambda gate: toy.ToyTrainer("out", ["TensorBoardWriter"], journal_dir="blocked").fit()
    ).wait()
    assert len(stock_metrics(tmp_path / "out")["total_loss"]) == 2
    assert "records that the disk never took" in job.output


def test_wrong_arguments_are_errors_at_once(start):
    def check(gate):
        for error, message, make in [
            (TypeError, "trainer, a config or an output directory", lambda: ClearMLWriter(7)),
            (TypeError, "Did you mean 'drain_seconds'", lambda: ClearMLWriter("out", drain_second=1)),
            (TypeError, "option of `track`", lambda: ClearMLWriter("out", hang_seconds=1)),
            (TypeError, "list of non-empty strings", lambda: ClearMLWriter("out", tags=[1])),
            (ValueError, "'best', 'all', 'none'", lambda: ClearMLWriter("out", checkpoints="last")),
            (ValueError, "0 or more", lambda: ClearMLWriter("out", drain_seconds=-1)),
            (ValueError, "Give journal_dir", lambda: ClearMLWriter("s3://bucket/out")),
            (ValueError, "Choose from: clearml", lambda: d2_tracking.track(to="comet")),
            (ValueError, "D2_TRACKING_ON_HANG must be", lambda: d2_tracking.track(drain_seconds=1)),
        ]:
            if "ON_HANG" in message:
                os.environ["D2_TRACKING_ON_HANG"] = "panic"
            with pytest.raises(error, match=message):
                make()
        del os.environ["D2_TRACKING_ON_HANG"]
        first = ClearMLWriter("out", drain_seconds=1)
        with pytest.raises(ValueError, match="both 1 and 2"):
            TensorBoardWriter("out", drain_seconds=2)
        first.close()
        sys.modules["wandb"] = None
        with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
            d2_tracking.WandbWriter("out")

    start.function(check).wait()


def test_a_hook_may_make_the_writer_once_training_has_begun(start, tmp_path):
    def train(gate):
        trainer, calls = toy.ToyTrainer("out"), []

        def add_writer(trainer):
            calls.append(trainer.writers.append(TensorBoardWriter(trainer)))

        trainer.register_hooks([hooks.CallbackHook(before_train=add_writer)])
        trainer.fit()
        assert len(calls) == 1 and Run.open("out").status == "completed"

    start.function(train).wait()
    assert Run.open(tmp_path / "out").metrics()["total_loss"] == stock_metrics(tmp_path / "out")["total_loss"]


def test_a_job_killed_right_after_its_first_write_is_still_delivered(start, tensorboard_tracker, tmp_path):
    def die(storage):
        if storage.iter == 20:
            os.kill(os.getpid(), signal.SIGKILL)

    start.function(lambda gate: loop([TensorBoardWriter("out")], each_step=die)).wait(None).wait_until_gone()
    assert [at for at, _ in tensorboard_tracker.scalars(Run.open(tmp_path / "out").id)["total_loss"]] == [19]


def test_a_deleted_journal_is_reported_and_not_waited_for(start, tmp_path):
    def delete(trainer):
        if trainer.iter == 25:
            wait_for(lambda: Run.open("out").urls)
            os.rename("out/tracking", "trash")

    options = {"each_step": delete, "drain_seconds": 100_000}
    job = start.function(lambda gate: toy.ToyTrainer("out", ["TensorBoardWriter"], **options).fit()).wait()
    assert "was deleted" in job.output


def test_a_loop_of_ones_own_fails_and_resumes_with_one_point_a_write(start, tmp_path):
    def attempt(first, fails_at):
        writer = TensorBoardWriter("out")
        with EventStorage(first) as storage:
            for storage.iter in range(first, 60):
                storage.put_scalar("objective", first)
                if storage.iter % 25 == 24:
                    storage.put_scalar("bbox/AP", first, smoothing_hint=False)
                assert storage.iter != fails_at
                if storage.iter % 20 == 19:
                    writer.write()

    start.function(lambda gate: attempt(0, 55)).wait(1)
    failed = Run.open(tmp_path / "out").metrics()
    assert (failed["objective"], failed["bbox/AP"]) == ([(19, 0), (39, 0)], [(24, 0), (49, 0)])
    start.function(lambda gate: attempt(20, None)).wait()
    run = Run.open(tmp_path / "out")
    assert (run.status, run.metrics()["objective"]) == ("completed", [(19, 0), (39, 20), (59, 20)])
