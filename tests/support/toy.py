"""detectron2's real trainer, hooks and checkpointer around a one-weight model: training in milliseconds."""

import os

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import SimpleTrainer, hooks
from detectron2.utils.events import JSONWriter
from detectron2.utils.logger import setup_logger

import d2_tracking


class Line(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))
        self.offset = offset

    def forward(self, data):
        return {"loss_fit": self.weight**2 + self.offset, "loss_size": self.weight.abs() / 10}


class ToyTrainer(SimpleTrainer):
    """`writers` holds class names of ours, or functions from the trainer to a writer.

    `offset` is added to the loss and the AP, which tells one attempt's points from another's. `each_step`
    is called with the trainer after every step, before checkpoints, evaluation and writers.
    """

    def __init__(
        self,
        output_dir,
        writers=(),
        *,
        max_iter=40,
        eval_period=20,
        offset=0,
        each_step=None,
        evaluate=None,
        cfg=None,
        data=None,
        **options,
    ):
        model = Line(offset)
        super().__init__(model, data or iter(int, 1), torch.optim.SGD(model.parameters(), lr=0.01))
        self.cfg = cfg or get_cfg()
        self.cfg.OUTPUT_DIR, self.cfg.SOLVER.MAX_ITER = str(output_dir), max_iter
        os.makedirs(output_dir, exist_ok=True)
        setup_logger(str(output_dir), color=False)
        self.checkpointer = DetectionCheckpointer(model, str(output_dir), trainer=self)
        self.writers = [JSONWriter(f"{output_dir}/metrics.json")] + [
            writer(self) if callable(writer) else getattr(d2_tracking, writer)(self, **options)
            for writer in writers
        ]
        self.register_hooks(
            [
                hooks.CallbackHook(after_step=each_step),
                hooks.PeriodicCheckpointer(self.checkpointer, 20),
                hooks.EvalHook(eval_period, evaluate or (lambda: {"bbox": {"AP": self.iter / 4 + offset}})),
                hooks.PeriodicWriter(self.writers, 20),
            ]
        )

    def fit(self, resume=False):
        self.checkpointer.resume_or_load("", resume=resume)
        resumed = resume and self.checkpointer.has_checkpoint()
        self.train(self.iter + 1 if resumed else 0, self.cfg.SOLVER.MAX_ITER)


def pausing(gate, *iterations):
    """An `each_step` that waits at the gate at these iterations."""
    return lambda trainer: gate(trainer.iter) if trainer.iter in iterations else None


def job(tracker, pause_at=(), resume=False, output_dir="out", **arguments):
    """For `start.function`: one training that reports to a `TrackerUnderTest`."""
    writer, project = arguments.pop("writer", tracker.writer), tracker.project
    each_step = arguments.pop("each_step", lambda trainer: None)

    def train(gate):
        def step(trainer):
            pausing(gate, *pause_at)(trainer)
            each_step(trainer)

        ToyTrainer(output_dir, [writer], **{"project": project, "each_step": step, **arguments}).fit(resume)

    return train


def raising_at(iteration):
    def each_step(trainer):
        if trainer.iter == iteration:
            raise RuntimeError("the model broke")

    return each_step
