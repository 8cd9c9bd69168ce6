"""How often jobs of two ranks get a finding of slowness, with and without a rank that is slow."""

import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm

from d2_tracking import Run, launch, track
from tests.support import tiny
from tests.support.ports import free_port

from . import report
from .lab import Lab
from .line import Line

_STEPS, _IMAGES = 175, 40  # Of the first 200 steps, the last that can bring a finding is the 170th.
_KINDS = {  # Whether sizes vary, and whether a rank is slow.
    "Even": (False, False),
    "Images of 30 to 100 pixels": (True, False),
    "One rank at twice the time": (False, True),
    "One rank at twice the time, images of 30 to 100 pixels": (True, True),
}


def measure(lab: Lab) -> list[str]:
    data = Path(os.environ.get("BCCD_DIR", "")).resolve()
    config = data / "tiny_faster_rcnn.yaml"
    if not (is_bccd := "BCCD_DIR" in os.environ and config.is_file()):
        config = (data := tiny.generate(Path(tempfile.mkdtemp(dir=lab.directory)))) / "tiny.yaml"
    rows, seeds = [], range(lab.size(20))
    for name, (varies, has_slow) in _KINDS.items():
        right = wrong = 0
        spreads = []
        for seed in seeds:
            slow, port = seed % 2 if has_slow else None, free_port()
            ranks = [lab.job(_be_rank, port, rank, config, seed, varies, rank == slow) for rank in range(2)]
            if any(each.wait() for each in ranks):
                raise RuntimeError(ranks[0].output[-3000:] + ranks[1].output[-3000:])
            run = Run.open(ranks[0].directory / "out")
            found = [(finding["kind"], finding["rank"]) for finding in run.findings]
            right += ("slow_rank", slow) in found
            wrong += any(each != ("slow_rank", slow) for each in found)
            spreads += [value for _, value in run.metrics()["diagnosis/rank_spread_percent"]]
        is_met = not wrong and right == len(seeds) * has_slow
        named = f"{right} of {len(seeds)}" if has_slow else ""
        spread = f"{median(spreads):.0f} % ({min(spreads):.0f} to {max(spreads):.0f})"
        rows.append((name, named, f"{wrong} of {len(seeds)}", spread, report.verdict(is_met)))
    head = (f"Jobs on {'BCCD' if is_bccd else 'generated data'}", "That rank named", "Any other finding")
    return [report.table((*head, "Spread between ranks, median and range", "Result"), rows)]


def _be_rank(line: Line, port: int, rank: int, *arguments: Any) -> None:
    """As under torchrun, so that no rank is spawned and imports torch again."""
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    launch(_train, 2, args=arguments)


def _train(config: Path, seed: int, varies: bool, is_slow: bool) -> None:
    torch.set_num_threads(1)
    rank = comm.get_rank()
    register_coco_instances("whole", {}, str(config.parent / "train.json"), str(config.parent / "images"))
    records = random.Random(seed).choices(DatasetCatalog.get("whole"), k=_IMAGES)
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.merge_from_list(["OUTPUT_DIR", "out", "SEED", seed, "DATALOADER.NUM_WORKERS", 0])
    cfg.merge_from_list(["DATASETS.TRAIN", ("whole",), "DATASETS.TEST", ("whole",), "TEST.EVAL_PERIOD", 60])
    cfg.merge_from_list(["SOLVER.MAX_ITER", _STEPS, "SOLVER.CHECKPOINT_PERIOD", 25, "SOLVER.STEPS", ()])
    if varies:
        cfg.merge_from_list(["INPUT.MIN_SIZE_TRAIN", (30, 100), "INPUT.MIN_SIZE_TRAIN_SAMPLING", "range"])
        cfg.INPUT.MAX_SIZE_TRAIN = 1000

    class Trainer(DefaultTrainer):
        _worked = 0.0

        @classmethod
        def build_train_loader(cls, cfg: Any) -> Any:
            """Decoding in the step would take a third of it, and rightly be found as slow data."""
            mapped = list(map(DatasetMapper(cfg, True), records))
            return build_detection_train_loader(cfg, dataset=mapped, mapper=dict)

        @classmethod
        def build_test_loader(cls, cfg: Any, name: str) -> Any:
            return [[DatasetMapper(cfg, False)(record)] for record in records[rank:8:2]]

        @classmethod
        def build_evaluator(cls, cfg: Any, name: str) -> Any:
            return COCOEvaluator(name)

        def run_step(self) -> None:
            began = time.thread_time()
            super().run_step()
            self._worked = time.thread_time() - began

    with track():
        default_setup(cfg, None)
        trainer = Trainer(cfg)
        if is_slow:
            trainer.model.register_forward_pre_hook(
                lambda model, _: time.sleep(trainer._worked * model.training)
            )
        trainer.train()
