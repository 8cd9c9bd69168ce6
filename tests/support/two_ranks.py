"""A stock `DefaultTrainer` on two ranks, with writers added. Each rank leaves a note on what it did."""

import argparse
import contextlib
import hashlib
import json
import os
import random
import sys

import numpy
import torch
import torch.distributed as dist
from detectron2.engine import DefaultTrainer, default_setup, hooks
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm

import d2_tracking
from tests.support import tiny
from tests.support.waiting import wait_for

COLLECTIVES = (
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "gather_object",
    "new_group",
    "reduce",
)


def main(args):
    calls = []
    for name in COLLECTIVES:
        original = getattr(dist, name)
        setattr(
            dist, name, lambda *a, _name=name, _call=original, **k: (calls.append(_name), _call(*a, **k))[1]
        )

    class Trainer(DefaultTrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR)

        def build_writers(self):
            pairs = (writer.split(":") for writer in args.writers)
            ours = [getattr(d2_tracking, name)(self, project=project) for name, project in pairs]
            return ours + super().build_writers() if args.first else super().build_writers() + ours

    def hold(trainer):
        if args.hold and trainer.iter == 25:
            wait_for(lambda: not os.path.exists(args.hold))

    tiny.register(args.data)
    cfg = tiny.config(args.data, args.output, "DATALOADER.NUM_WORKERS", args.workers)
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    trainer.register_hooks([hooks.CallbackHook(before_step=hold)])
    trainer.resume_or_load(resume=False)
    trainer.train()

    weights = b"".join(tensor.numpy().tobytes() for tensor in trainer.model.state_dict().values())
    note = {
        "collectives": calls,
        "weights": hashlib.sha256(weights).hexdigest(),
        "next random numbers": [random.random(), numpy.random.rand(), torch.rand(1).item()],
        "sdks": sorted({"clearml", "mlflow", "wandb"} & sys.modules.keys()),
    }
    with open(f"{args.output}/rank{comm.get_rank()}.json", "w") as file:
        json.dump(note, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--writers", nargs="*", default=[], metavar="CLASS:PROJECT")
    parser.add_argument("--first", action="store_true", help="put ours before the stock writers")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--hold", help="wait at iteration 25 for as long as this file exists")
    parser.add_argument("--track", action="store_true")
    arguments = parser.parse_args()
    with d2_tracking.track() if arguments.track else contextlib.nullcontext():
        d2_tracking.launch(main, 2, dist_url="auto", args=(arguments,))
