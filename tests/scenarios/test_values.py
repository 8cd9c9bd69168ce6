"""What is put into the storage is what each tracker shows."""

import logging
import math
import time

import numpy as np
import pytest
import torch
import yaml
from detectron2.config import get_cfg
from detectron2.engine import hooks
from detectron2.utils.events import TensorboardXWriter

import d2_tracking
from d2_tracking import Run
from tests.support import toy
from tests.support.checks import assert_delivered, assert_points, find, only_run, wait_for_point
from tests.support.jobs import stock_metrics
from tests.support.waiting import wait_for

ODD_NAMES = [
    "AR@100",
    "[metric]x",
    "AP-café (x)",
    "AP-a/b",
    "AP-a_b",
    "x" * 300,
    "x" * 299 + "y",
    "<b>a|b</b>",
]
TOKEN = "tok-5ecret-8f3a91c2d7"


def test_every_kind_of_series_arrives_at_its_own_iterations(start, tracker, tmp_path):
    writer = tracker.writer

    def train(gate):
        def put(trainer):
            storage, iteration = trainer.storage, trainer.iter
            if iteration in (49, 99, 149):
                storage.put_scalar("rare", {49: 9, 99: 5, 149: 1}[iteration])
            if iteration == 3:
                storage.put_scalar("once", 7)
                storage.put_histogram("weights", torch.arange(12.0).reshape(3, 4), bins=4)
            if iteration in (10, 110):
                storage.put_scalars(**{name: 1000 + index for index, name in enumerate(ODD_NAMES)})
            if iteration == 30:
                storage.put_scalars(**{"bbox/APs": math.nan, "loss_wild": math.inf, "beside": 4})
            toy.pausing(gate, 60)(trainer)

        trainer = toy.ToyTrainer("out", [writer], max_iter=160, eval_period=7, each_step=put, project="d2")
        trainer.register_hooks([hooks.EvalHook(0, lambda: {"bbox_TTA": {"AP": 55}})])
        trainer.fit()

    tracker.project = "d2"
    job = start.function(train, tracker.env)
    job.reach(60)
    wait_for_point(tracker, 59)
    job.uploaders()[0].kill()
    job.go()
    job.wait()

    run, journal = only_run(tracker), Run.open(tmp_path / "out").metrics()
    found = tracker.scalars(run)
    assert_delivered(tracker, run, stock_metrics(tmp_path / "out"), ["total_loss", "loss_fit", "loss_size"])
    assert_points(find(found, "bbox/AP"), [(at, at / 4) for at in [*range(6, 160, 7), 160]])
    assert_points(find(found, "rare"), [(49, 9), (99, 5), (149, 1)])
    assert_points(find(found, "once"), [(3, 7)])
    assert_points(find(found, "bbox_TTA/AP"), [(160, 55)])
    assert_points(find(found, "beside"), [(30, 4)])
    for name in ("bbox/APs", "loss_wild"):
        assert not [
            value for _, value in find(found, name) if value is not None and math.isfinite(float(value))
        ]
        assert not math.isfinite(journal[name][0][1])
    for index, name in enumerate(ODD_NAMES):
        assert journal[name] == [(10, 1000 + index), (110, 1000 + index)]
        assert list(found.values()).count(journal[name]) == 1, name
    assert tracker.status(run)[0] == "completed"
    assert {at for name in found if "cpu_percent" in name for at, _ in found[name]} <= {
        *range(19, 160, 20),
        160,
    }
    assert find(found, "machine/cpu_percent") and find(found, "machine/memory_used_gb")


@pytest.mark.slow
def test_machine_statistics_sit_on_written_iterations_when_the_first_step_is_minutes_late(
    start, clearml_tracker, tmp_path
):
    tracker, project = clearml_tracker, clearml_tracker.project

    def train(gate):
        skipped, clock = [], time.monotonic
        time.monotonic = lambda: clock() + sum(skipped)

        def wait(label):
            """Half a minute goes by, and the threads of tracking see that."""
            skipped.append(30)
            logging.getLogger("detectron2.mine").info("Waiting at %s", label)
            gate(label)

        def batches():
            for number in range(10):
                wait(f"start {number}")
            yield from iter(int, 1)

        with d2_tracking.track("clearml", project=project):
            pause = lambda trainer: trainer.iter in (10, 25, 30, 45) and wait(f"step {trainer.iter}")  # noqa: E731
            toy.ToyTrainer("out", max_iter=60, each_step=pause, data=batches()).fit()

    def sampled():
        return [at for at, _ in find(tracker.scalars(only_run(tracker)), "machine/cpu_percent")]

    job = start.function(train, tracker.env)
    stops = {f"start {number}": [] for number in range(10)}
    for label, expected in (
        stops | {"step 10": [], "step 25": [19], "step 30": [19], "step 45": [19, 39]}
    ).items():
        job.reach(label)
        wait_for(lambda label=label: f"Waiting at {label}" in tracker.log(only_run(tracker)), label)
        wait_for(lambda expected=expected: len(sampled()) >= len(expected), "machine statistics")
        assert sampled() == expected
        job.go()
    job.wait()

    metrics = Run.open(tmp_path / "out").metrics()
    for name in (name for name in metrics if name.startswith("machine/")):
        assert [at for at, _ in metrics[name]] == sampled()
    assert sampled() in ([19, 39], [19, 39, 59], [19, 39, 60])


@pytest.mark.slow
def test_each_of_120_images_shows_at_its_iteration_across_a_restart(start, tracker, tmp_path):
    writer, project = tracker.writer, tracker.project
    title = "Left: GT bounding boxes;  Right: Predicted proposals"

    def train(gate):
        def put(trainer):
            trainer.storage.put_image(title, np.full((3, 6, 8), trainer.iter, np.uint8))
            toy.pausing(gate, 65)(trainer)

        writers = [lambda trainer: TensorboardXWriter("stock"), writer]
        toy.ToyTrainer("out", writers, max_iter=120, each_step=put, project=project, drain_seconds=200).fit()

    job = start.function(train, tracker.env)
    job.reach(65)
    wait_for_point(tracker, 59)
    job.uploaders()[0].kill()
    job.go()
    job.wait()

    (images,) = tracker.images(only_run(tracker)).values()
    assert [(at, image.convert("RGB").getpixel((0, 0))) for at, image in images] == [
        (at, (at, at, at)) for at in range(120)
    ]


@pytest.mark.slow
def test_a_big_config_and_the_log_arrive_and_a_token_does_not(start, tracker, tmp_path):
    writer, project = tracker.writer, tracker.project

    def train(gate):
        import sys

        cfg = get_cfg()
        cfg.EXTRA = type(cfg)({f"KEY_{number}": number for number in range(600)})
        cfg.EXTRA.NOTES, cfg.EXTRA.API_TOKEN = "long " * 2000 + "end", TOKEN
        cfg.EXTRA.MIRROR = f"https://example.invalid/get/{TOKEN}"
        sys.argv += ["EXTRA.API_TOKEN", TOKEN]
        trainer = toy.ToyTrainer("out", [writer], cfg=cfg, project=project)
        logging.getLogger("detectron2.mine").info("Signing in with %s as <b>me</b>", TOKEN)
        trainer.fit()

    start.function(train, tracker.env).wait()

    run = only_run(tracker)
    parameters = tracker.parameters(run)
    assert len(parameters) > 700
    assert [value for key, value in parameters.items() if key.endswith("KEY_499")] == ["499"]
    whole = yaml.safe_load(tracker.config_text(run))["EXTRA"]
    assert (whole["NOTES"], whole["API_TOKEN"]) == ("long " * 2000 + "end", "<redacted>")
    assert "Signing in with <redacted> as <b>me</b>" in tracker.log(run)
    assert TOKEN.encode() not in tracker.everything(run)
    ours = [file for file in (tmp_path / "out/tracking").rglob("*") if file.is_file()]
    assert ours and not [file for file in ours if TOKEN.encode() in file.read_bytes()]
