"""What cannot be recorded costs only itself, and a failing job's tensors are left alone."""

import numpy as np
import pytest
import torch
from detectron2.engine import hooks
from torch.utils._python_dispatch import TorchDispatchMode

from d2_tracking import PreemptionHook, TensorBoardWriter, ValidationLossHook, track
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs
from tests.support import scripts


def dropped():
    counts = {}
    for record in find_runs("out")[-1].segments()[0].records(records.Dropped.kind):
        counts |= {what: counts.get(what, 0) + count for what, count in record.counts.items()}
    return counts


def test_each_bad_image_or_histogram_is_counted_and_the_others_arrive(in_process, caplog):
    def put(storage):
        if storage.iter == 3:
            storage.put_image("no data", torch.empty(3, 4, 4, device="meta"))
            storage.put_image("half", torch.ones(3, 4, 4, dtype=torch.bfloat16, requires_grad=True))
            storage.put_image("words", np.full((3, 4, 4), "dark"))
            storage.put_image("mask", torch.ones(4, 4, dtype=torch.bool))
            storage._histograms.append({"tag": "by hand"})
            storage.put_histogram("weights", torch.rand(5))

    with track():
        scripts.plain_loop(each_step=put)
    assert [image.name for image in scripts.events(records.Image)] == ["half", "mask"]
    assert [histogram.name for histogram in scripts.events(records.Histogram)] == ["weights"]
    kinds = ["images that cannot be read", "images that cannot be drawn", "histograms that cannot be read"]
    assert dropped() == dict.fromkeys(kinds, 1) and "meta tensor" in caplog.text


class BrokenDevice(TorchDispatchMode):
    """Notes what is computed once it has broken. After a CUDA error, each of those calls would raise."""

    def __init__(self):
        super().__init__()
        self.is_broken, self.calls = False, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.is_broken and "detach" not in str(function):
            self.calls.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("iteration", [25, 39])
def test_no_tensor_is_touched_once_training_has_failed(in_process, iteration):
    """After an error in the last step, `EvalHook` still evaluates."""

    def fail(now):
        if now == iteration:
            trainer.storage.put_image("on the host", torch.ones(3, 2, 2))
            trainer.storage.put_image("on the device", torch.ones(3, 2, 2, device="meta"))
            device.is_broken = True
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal") as raised, track(validation_loss=iteration == 39):
        trainer = scripts.Trainer(scripts.config("out", "TEST.EVAL_PERIOD", 0), fail)
        trainer.register_hooks([PreemptionHook(), hooks.PeriodicWriter([TensorBoardWriter(trainer)])])
        trainer.register_hooks([ValidationLossHook(100)] if iteration == 25 else [])
        with (device := BrokenDevice()):
            trainer.fit()
    assert device.calls == [] and raised.value.__context__ is None
    assert [image.name for image in scripts.events(records.Image)] == ["on the host"]
    assert dropped() == {"images that were still on the GPU when the job was ending": 1}
    assert "illegal memory access" in scripts.runs()[0].reason
