"""Diagnosis changes no training, holds little, and never gets in the way of the real error."""

import copy
import gc
import pickle
import threading
import weakref
from pathlib import Path

import pytest
import torch
from detectron2.engine import CallbackHook
from detectron2.utils.events import EventStorage, JSONWriter
from torch.utils.data import dataloader

from d2_tracking import Run, track
from d2_tracking.features.failures import analysis
from tests.support import detector
from tests.support.detector import Detector, batches

pytestmark = pytest.mark.usefixtures("in_process")
ASSERTION = "CUDA error: device-side assert triggered"


class OnDevice(torch.Tensor):
    """Stands in for a tensor on a GPU. After `touches` is set, each call that would wait for it is noted."""

    touches = None
    device = torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if cls.touches is not None and function.__name__ not in ("__get__", "__len__", "detach", "numel"):
            cls.touches.append(function.__name__)
        return super().__torch_function__(function, types, arguments, options)


def test_no_more_than_two_batches_are_held_and_none_after_training(train):
    images, most = [], []

    def watched():
        for batch in batches():
            images.append(weakref.ref(batch[0]["image"]))
            most.append(sum(each() is not None for each in images[1:-1]))  # The first waits to be drawn.
            yield batch

    gc.disable()
    try:
        with track():
            train(watched(), 80)
            gc.collect()
            assert max(most) == 2 and not any(each() for each in images)
    finally:
        gc.enable()


def test_the_model_can_be_copied_and_pickled_in_training_and_everything_is_unwrapped_after_it():
    copies, before = [], (dict(vars(Detector)), dataloader._BaseDataLoaderIter.__next__)
    hook = CallbackHook(after_step=lambda each: copies.append(pickle.dumps(copy.deepcopy(each.model))))
    with track():
        detector.trainer(batches(), extra=[hook])
    assert len(copies) == 30 and b"d2_tracking" not in copies[-1]
    assert (dict(vars(Detector)), dataloader._BaseDataLoaderIter.__next__) == before


@pytest.mark.parametrize("compiled", ["around the model", "in the model", "the call"])
def test_a_compiled_model_keeps_its_one_graph_and_is_explained(compiled):
    class Traceable(Detector):
        def forward(self, batch):
            return {"loss": (self.box * batch[0]["image"]).mean()}

    torch.compiler.reset()
    graphs, model, writer = [], Traceable(), JSONWriter("metrics.json")
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if compiled == "in the model":
        model.compile(**options)
    elif compiled == "around the model":
        model = torch.compile(model, **options)
    call = torch.compile(lambda batch: model(batch), **options) if compiled == "the call" else model
    with pytest.raises(AssertionError), track(), EventStorage() as storage:
        for storage.iter in range(30):
            losses = call([{"image": torch.full((3, 4, 4), 1.0 if storage.iter < 25 else detector.NAN)}])
            assert losses["loss"].isfinite()
            storage.put_scalar("total_loss", losses["loss"].item())
            copy.deepcopy(model)
            writer.write()
    texts = [each["text"] for each in Run.open(".").findings]
    assert len(graphs) == 1 and (compiled == "the call" or "non-finite pixels: 48 of 48" in texts[0])


def test_after_a_cuda_error_only_the_host_is_used(train, monkeypatch):
    class OnGpu(Detector):
        def forward(self, batch):
            losses = super().forward(batch)
            batch[0]["moved"] = torch.ones(2).as_subclass(OnDevice)
            return {name: value.as_subclass(OnDevice) for name, value in losses.items()}

    def fail():
        monkeypatch.setattr(OnDevice, "touches", [])
        monkeypatch.setattr(torch, "isfinite", lambda weight: OnDevice.touches.append("weights"))
        raise RuntimeError(ASSERTION)

    def change(sample):
        detector.wrong_class(sample)
        sample.update(action=fail, moved=torch.ones(2).as_subclass(OnDevice))

    with pytest.raises(RuntimeError, match="device-side"), track():
        train(batches({5: change}), model=OnGpu())
    (finding,) = Run.open("out").findings
    assert finding["text"].startswith(
        f"the model failed at iteration 5, on 5b.jpg and 5a.jpg: RuntimeError: {ASSERTION}"
    )
    assert "class id out of range" in finding["text"] and "CUDA_LAUNCH_BLOCKING=1" in finding["text"]
    assert OnDevice.touches == [] and Path("out/failing_batch.png").exists()


@pytest.mark.faults("explain the failure")
def test_a_fault_in_the_report_leaves_the_real_error(train, monkeypatch):
    monkeypatch.setattr("d2_tracking.features.failures.failure.gather_evidence", lambda *_: 1 / 0)
    with pytest.raises(IndexError, match="out of bounds"), track():
        train(batches({5: detector.wrong_class}))
    assert Run.open("out").reason.startswith("IndexError")


@pytest.mark.faults("draw the failing batch")
def test_a_fault_in_the_picture_leaves_the_text(monkeypatch):
    monkeypatch.setattr(analysis, "draw_batch", lambda *_: 1 / 0)
    with pytest.raises(IndexError), track():
        detector.trainer(batches({5: detector.wrong_class}))
    assert "class id out of range" in Run.open("out").findings[0]["text"]


@pytest.mark.parametrize(
    ("stuck", "limit"), [("save_batch", "_DISK_SECONDS"), ("draw_batch", "_TOTAL_SECONDS")]
)
def test_a_disk_or_a_device_that_never_answers_does_not_hold_the_error_back(monkeypatch, stuck, limit):
    never, entered = threading.Event(), threading.Event()
    monkeypatch.setattr(analysis, stuck, lambda *_: entered.set() or never.wait())
    monkeypatch.setattr(analysis, limit, 0.2)
    with pytest.raises(IndexError), track():
        detector.trainer(batches({5: detector.wrong_class}))
    assert entered.wait(60) and "IndexError" in Run.open("out").reason


def test_a_report_that_cannot_be_written_still_reaches_the_run(caplog):
    Path("out/failure_report.txt").mkdir(parents=True)
    with pytest.raises(IndexError), track():
        detector.trainer(batches({5: detector.wrong_class}))
    assert "The failure report was not written" in caplog.text and len(Run.open("out").findings) == 1


def test_a_secret_in_a_files_address_stays_out_of_the_run():
    def change(sample):
        detector.nan_box(sample)
        sample["file_name"] = "https://me:hunter2hunter2@files.example/b.jpg?X-Amz-Signature=abcdef0123456789"

    with pytest.raises(FloatingPointError), track():
        detector.trainer(batches({5: change}))
    run = Run.open("out")
    said = run.reason + run.findings[0]["text"]
    assert "b.jpg" in said and "hunter2" not in said and "abcdef0123456789" not in said
