"""What a GPU could do differently. Each job has a process of its own, since a CUDA error outlasts a test."""

import json
import os
import signal
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import torch.distributed as dist
from detectron2.engine import CallbackHook, DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from d2_tracking import Run, put_table, track
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs
from tests.support import detector, scripts, tiny
from tests.support.ports import free_url
from tests.support.ranks import assert_quiet


class Network(detector.Detector):
    """Moves its batch to its device, as detectron2's models do. All its kernels are deterministic."""

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 64, 3)

    def forward(self, batch):
        if not self.training:
            return [{}]
        device = self.box.device
        moved = [each | {key: each[key].to(device) for key in ("image", "instances")} for each in batch]
        images = torch.stack([each["image"] for each in moved]) / 255
        # detectron2's AMP is for CUDA alone.
        with torch.autocast("cpu") if device.type == "cpu" else nullcontext():
            features = self.convolution(images)
        return super().forward(moved) | {"loss_features": features.float().square().mean()}


def trainer_on(device, directory="out", changes=(), extra=(), in_group=False):
    class Trainer(scripts.Trainer):
        def build_model(self, cfg):
            model = Network().to(device)
            return DistributedDataParallel(model) if in_group else model

        def build_train_loader(self, cfg):
            return detector.batches(changes)

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    opts = ["MODEL.DEVICE", device, "SOLVER.AMP.ENABLED", device == "cuda", "SOLVER.MAX_ITER", 100]
    trainer = Trainer(
        scripts.config(directory, *opts, "SOLVER.CHECKPOINT_PERIOD", 80, "TEST.EVAL_PERIOD", 80)
    )
    trainer.register_hooks(list(extra))
    return trainer


def join_a_group_of_one(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, free_url(), world_size=1, rank=0)


def twins(start, measure):
    """Returns what `measure(directory)` gives untracked and tracked, each in a new process."""

    def job(block, directory):
        def run(gate):
            with block():
                Path(f"{directory}.json").write_text(json.dumps(measure(directory)))

        return start.function(run)

    assert_quiet(*(each.wait() for each in [job(nullcontext, "untracked"), job(track, "tracked")]))
    return [json.loads((start.directory / f"{name}.json").read_text()) for name in ("untracked", "tracked")]


def test_under_amp_the_weights_and_the_peak_memory_are_as_untracked(start, device):
    def measure(directory):
        weights = [each.tolist() for each in trainer_on(device, directory).fit().parameters()]
        return weights, torch.cuda.max_memory_allocated() if device == "cuda" else 0

    (weights, peak), (tracked_weights, tracked_peak) = twins(start, measure)
    assert weights == tracked_weights
    assert tracked_peak - peak <= 32 * 512  # The last steps' losses and a few weights, in a block each.


class HostReads(TorchFunctionMode):
    """Counts the calls that bring a tensor's value to the host, each of which waits for a GPU."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        names = ("item", "tolist", "cpu", "numpy", "equal", "__bool__", "__float__", "__int__")
        self.count += function.__name__ in names
        return function(*arguments, **options or {})


def test_a_step_waits_for_the_device_no_more_often_than_untracked(start, device):
    def measure(directory):
        counts = []
        count = CallbackHook(before_step=lambda _: counts.append([reads.count, len(waits)]))
        trainer = trainer_on(device, directory, extra=[count])
        with warnings.catch_warnings(record=True) as waits, HostReads() as reads:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", ".*synchroniz")
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
            trainer.fit()
        return np.subtract(counts[75], counts[5]).tolist()  # With writes, and before the first checkpoint.

    untracked, tracked = twins(start, measure)
    assert tracked == untracked and untracked[0] >= 70 and (device == "cpu" or untracked[1] >= 70)


def test_a_detector_gets_its_report_its_images_and_the_devices_statistics(start, tmp_path, shapes, device):
    class Trainer(DefaultTrainer):
        build_evaluator = classmethod(lambda cls, cfg, name: COCOEvaluator(name, output_dir="out"))

    def put(trainer):
        if trainer.iter == 3:
            trainer.storage.put_image("red", torch.eye(3, device=device)[0].view(3, 1, 1).half())
            trainer.storage.put_histogram("spread", torch.arange(4.0, device=device))
            put_table(
                "cells", [{"one": torch.tensor(2.5, device=device), "row": torch.ones(2, device=device)}]
            )

    def train(gate):
        tiny.register(shapes)
        opts = ["MODEL.DEVICE", device, "SOLVER.AMP.ENABLED", device == "cuda", "SOLVER.MAX_ITER", 20]
        with track():
            trainer = Trainer(tiny.config(shapes, "out", *opts, "DATALOADER.NUM_WORKERS", 0))
            trainer.register_hooks([CallbackHook(after_step=put)])
            trainer.train()

    assert_quiet(start.function(train).wait())
    run, (folder,) = Run.open(tmp_path / "out"), find_runs(tmp_path / "out")
    (red,) = [image for image in folder.events(records.Image) if image.name == "red"]
    assert PIL.Image.open(folder.path / red.path).getpixel((0, 0)) == (255, 0, 0)
    assert [sum(each.counts) for each in folder.events(records.Histogram)] == [4]
    assert run.table("cells") == [{"one": 2.5, "row": "[1.0, 1.0]"}] and len(run.per_class("shapes_val")) == 3
    readings = {name.rpartition("/")[2] for name in run.metrics() if name.startswith("machine/gpu")}
    expected = {"utilization_percent", "memory_used_gb", "temperature_celsius", "power_watts"}
    assert "machine/cpu_percent" in run.metrics() and readings == (expected if device == "cuda" else set())


@pytest.mark.parametrize("in_group", [False, True], ids=["alone", "in a group of one"])
@pytest.mark.parametrize("fault", ["nan", "memory", "assertion"])
def test_a_real_failure_is_reported_with_its_batch(start, tmp_path, device, fault, in_group):
    def exhaust(sample):
        sample["action"] = lambda: torch.empty(1 << 50, dtype=torch.uint8, device=device)

    change, kind, evidence = {
        "nan": (detector.nan_box, "non_finite", "7b.jpg: instance 1 has a non-finite box"),
        "memory": (exhaust, "out_of_memory", "out of memory at iteration 7, on 7a.jpg and 7b.jpg"),
        "assertion": (detector.wrong_class, "bad_sample", "7b.jpg: instance 0 has a class id out of range"),
    }[fault]

    def train(gate):
        with track():
            if in_group:
                join_a_group_of_one(device)
            trainer_on(device, changes={7: change}, in_group=in_group).fit()

    assert start.function(train).wait(None).poll()  # After a CUDA error, torch may abort as it exits.
    run = Run.open(tmp_path / "out")
    (finding,) = run.findings
    assert (run.status, finding["kind"], finding["iteration"]) == ("failed", kind, 7)
    assert evidence in finding["text"] and (tmp_path / "out/failing_batch.png").exists()


@pytest.mark.parametrize("in_group", [False, True], ids=["alone", "in a group of one"])
def test_sigterm_ends_in_a_checkpoint_that_resumes_the_run(start, tmp_path, device, in_group):
    def attempt(stops_at):
        def stop(trainer):
            if trainer.iter == stops_at:
                os.kill(os.getpid(), signal.SIGTERM)

        def train(gate):
            with track():
                if in_group:
                    join_a_group_of_one(device)
                trainer_on(device, extra=[CallbackHook(after_step=stop)], in_group=in_group).fit(resume=True)

        return start.function(train)

    attempt(25).wait(128 + signal.SIGTERM)
    assert (tmp_path / "out/last_checkpoint").read_text() == "model_0000025.pth"
    assert "Starting training from iteration 26" in attempt(None).wait().output
    (run,) = scripts.runs(tmp_path / "out")
    assert (run.status, scripts.iterations(run)) == ("completed", [19, 25, 39, 59, 79, 99])
