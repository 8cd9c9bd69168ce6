"""A detector of two weights that takes detectron2's batches, and fails on bad ones as a real one does."""

import itertools
import os

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import SimpleTrainer, hooks
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter
from detectron2.utils.logger import setup_logger
from fvcore.common.checkpoint import PeriodicCheckpointer
from torch.nn.parallel import DistributedDataParallel

from .scripts import config

NAN = float("nan")


class Detector(torch.nn.Module):
    """A sample's "action" is called in the forward pass, and its "scale" multiplies a loss."""

    def __init__(self):
        super().__init__()
        self.num_classes = 3
        self.scores, self.box = torch.nn.Parameter(torch.zeros(3)), torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        losses = {"loss_cls": 0, "loss_box": 0}
        for each in batch:
            each.get("action", lambda: None)()
            truth, scores = each["instances"], self.scores * each["image"].float().mean() / 100
            losses["loss_cls"] -= scores.log_softmax(0)[truth.gt_classes].mean() * each.get("scale", 1)
            losses["loss_box"] += (self.box - truth.gt_boxes.area().log().mean() / 4) ** 2
        return losses


def sample(name, size=(30, 40), count=2):
    boxes = Boxes(torch.tensor([[4.0, 6, 14, 16]]).repeat(count, 1))
    truth = Instances(size, gt_boxes=boxes, gt_classes=torch.arange(count) % 3)
    return {"file_name": name, "image": torch.full((3, *size), 100, dtype=torch.uint8), "instances": truth}


def batches(changes=(), rank=None):
    """Yields /data/0a.jpg and /data/0b.jpg, and so on; on rank 1, /data/r1_0a.jpg.

    `changes` maps an iteration to a function, which is given that batch's second sample on `rank`, or on all.
    """
    prefix = f"r{comm.get_rank()}_" if comm.get_rank() else ""
    for iteration in itertools.count():
        batch = [sample(f"/data/{prefix}{iteration}{letter}.jpg") for letter in "ab"]
        if iteration in changes and rank in (None, comm.get_rank()):
            changes[iteration](batch[1])
        yield batch


def empty_box(sample):
    sample["instances"].gt_boxes.tensor[1, 2] = 4


def nan_box(sample):
    sample["instances"].gt_boxes.tensor[1, 2] = NAN


def nan_pixels(sample):
    sample["image"] = sample["image"].float()
    sample["image"][0, 20:25, 30:35] = NAN


def wrong_class(sample):
    sample["instances"].gt_classes[0] = 3


def raising(error):
    """Returns a change that has the model raise."""

    def action():
        raise error

    return lambda sample: sample.update(action=action)


def _parts(model, directory, rate):
    os.makedirs(directory, exist_ok=True)
    model = Detector() if model is None else model
    if comm.get_world_size() > 1:
        setup_logger(directory, distributed_rank=comm.get_rank(), color=False)
        model = DistributedDataParallel(model)
    writers = [JSONWriter(f"{directory}/metrics.json")] if comm.is_main_process() else []
    return model, torch.optim.SGD(model.parameters(), lr=rate), writers


def trainer(data, steps=30, model=None, directory="out", rate=0.01, extra=(), writer=None):
    """Trains with `SimpleTrainer`, and returns the model. `extra` are hooks, and `writer` is a class."""
    model, optimizer, writers = _parts(model, directory, rate)
    training = SimpleTrainer(model, data, optimizer)
    training.cfg = config(directory, "SOLVER.MAX_ITER", steps)
    writers += [writer(training)] if writer else []
    training.register_hooks([*extra, hooks.PeriodicWriter(writers, 20)])
    training.train(0, steps)
    return model


def plain(data, steps=30, model=None, directory="out", rate=0.01):
    """Trains as `plain_train_net.py` does, and returns the model."""
    model, optimizer, writers = _parts(model, directory, rate)
    saver = PeriodicCheckpointer(DetectionCheckpointer(model, directory), 1000, steps)
    with EventStorage() as storage:
        for batch, storage.iter in zip(data, range(steps), strict=False):
            loss_dict = model(batch)
            losses = sum(loss_dict.values())
            assert torch.isfinite(losses).all(), loss_dict
            total = sum(value.cpu().item() for value in comm.reduce_dict(loss_dict).values())
            optimizer.zero_grad()
            losses.backward()
            optimizer.step()
            if comm.is_main_process():
                storage.put_scalars(total_loss=total, lr=rate)
            for writer in writers if storage.iter % 20 == 19 else ():
                writer.write()
            saver.step(storage.iter)
    return model
