#!/usr/bin/env python
"""Search for a learning rate with Optuna. Each trial trains on two ranks and is a run of its own."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

import optuna
import torch
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger

from d2_tracking import EarlyStoppingHook, launch, track

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "Quickstart"))
import shapes  # noqa: E402

PathManager.set_logging(False)  # Some releases of iopath print a traceback from their telemetry.
DATA = "output/shapes"


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name, output_dir=f"{cfg.OUTPUT_DIR}/inference")


def train(trial, args):
    """Train one trial on every rank, and return its best AP. Only the main process has a `trial`."""

    def should_stop(iteration, value):
        trial.report(value, iteration)
        if trial.should_prune():
            raise optuna.TrialPruned(f"AP {value:.1f} at iteration {iteration} is below the median")

    opts = trial and [
        *("OUTPUT_DIR", f"output/sweep/trial{trial.number}"),
        *("SOLVER.BASE_LR", trial.suggest_float("SOLVER.BASE_LR", 1e-4, 5e-2, log=True)),
    ]
    cfg = get_cfg()
    cfg.merge_from_file(str(HERE / "config.yaml"))
    cfg.merge_from_list(comm.all_gather(opts)[0])
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    # Not `default_setup`, each call of which would print every later line once more.
    PathManager.mkdirs(cfg.OUTPUT_DIR)
    seed_all_rng(cfg.SEED + comm.get_rank())

    with track(to=args.to, project="Sweep") as run:
        trainer = Trainer(cfg)
        trainer.register_hooks([EarlyStoppingHook(patience=2, should_stop=should_stop)])
        trainer.train()
    return max((value for _, value in run.metrics().get("bbox/AP", []) if value > 0), default=0)


def main(args):
    """Runs on every rank. The main process owns the study, and the others follow it."""
    setup_logger(distributed_rank=comm.get_rank())
    for split in shapes.SPLITS:
        register_coco_instances(f"shapes_{split}", {}, f"{DATA}/{split}.json", f"{DATA}/images")
    if not comm.is_main_process():
        for _ in range(args.trials):
            with suppress(optuna.TrialPruned):
                train(None, args)
        return

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(lambda trial: train(trial, args), n_trials=args.trials)
    for trial in study.trials:
        rate, score = trial.params["SOLVER.BASE_LR"], trial.value or 0
        print(f"trial{trial.number}: rate {rate:.4f}, AP {score:4.1f}, {trial.state.name}")
    print(f"Best: AP {study.best_value:.1f}, in output/sweep/trial{study.best_trial.number}/model_best.pth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--num-gpus", type=int, default=1 if torch.cuda.device_count() == 1 else 2)
    parser.add_argument("--to", default="tensorboard", help="clearml, tensorboard, wandb or mlflow")
    args = parser.parse_args()
    shapes.generate(DATA)
    launch(main, args.num_gpus, args=(args,))
