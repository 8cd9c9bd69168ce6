"""Trainings whose scores are given in advance, with an evaluation after every tenth step."""

from pathlib import Path

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import default_setup, hooks
from detectron2.utils import comm

from . import ranks, scripts

PEAKING = [10, 30, 20, 25, 28, 40, 50, 60]  # With a patience of 2, training ends after iteration 39.


def score_at(scores, iteration):
    return scores[min(iteration // 10, len(scores) - 1)]


def config(scores, *opts, directory="out"):
    periods = ["TEST.EVAL_PERIOD", 10, "SOLVER.CHECKPOINT_PERIOD", 10]
    return scripts.config(directory, "SOLVER.MAX_ITER", 10 * len(scores), *periods, *opts)


class Trainer(scripts.Trainer):
    """`evaluated` has the weight of the model at each evaluation, by iteration."""

    def __init__(self, scores, *opts, extra=(), each_step=lambda iteration: None, directory="out"):
        self.scores, self.evaluated, self.trained = scores, [], []
        super().__init__(config(scores, *opts, directory=directory), each_step)
        self.register_hooks(
            [*extra, hooks.CallbackHook(before_step=lambda _: self.trained.append(self.iter))]
        )

    def test(self, cfg, model):
        self.evaluated.append((self.iter, model.weight.item()))
        return scripts.evaluate(model, score_at(self.scores, self.iter), cfg=cfg)


def plain_loop(scores, resume=False, datasets=("val",)):
    """Evaluates as `plain_train_net.py` does, the last time after the loop. Returns the iterations."""
    model, trained, cfg = scripts.Net(), [], config(scores, "DATASETS.TEST", datasets)
    default_setup(cfg, None)
    start = DetectionCheckpointer(model, "out").resume_or_load("", resume=resume).get("iteration", -1) + 1

    def test(iteration):
        for number, dataset in enumerate(datasets):
            scripts.evaluate(model, score_at(scores, iteration) * (1 - 2 * number), dataset, cfg)

    def each_step(storage):
        trained.append(storage.iter)
        if storage.iter % 10 == 9 and storage.iter + 1 < cfg.SOLVER.MAX_ITER:
            test(storage.iter)

    scripts.plain_loop(model=model, start=start, stop=cfg.SOLVER.MAX_ITER, each_step=each_step)
    test(trained[-1] if trained else start - 1)
    return trained


def on_ranks(scores, *extra, output_dir="out", evaluates_everywhere=True):
    """Returns a trainer under DDP. As with COCO, only the main process has results."""

    def evaluate():
        if not (evaluates_everywhere or comm.is_main_process()):
            return None
        results = scripts.evaluate(trainer.model, score_at(scores, trainer.iter))
        return results if comm.is_main_process() else {}

    trainer = ranks.CountingTrainer(output_dir, extra, evaluate=evaluate, max_iter=10 * len(scores))
    return trainer


def saved(name, directory="out"):
    return torch.load(Path(directory, f"{name}.pth"), weights_only=False)
