"""Jobs that train or load data with detectron2's own parts."""

import contextlib
import time
from pathlib import Path
from typing import Any

from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.utils import comm

import d2_tracking
from tests.support import tiny

from . import workload, writers
from .line import Line


def train_in_turns(line: Line, data: Path, is_bccd: bool, tracked: bool) -> None:
    """After each turn, says its wall seconds, its CPU seconds, and the wall seconds between its steps."""
    if is_bccd:
        register_coco_instances("bccd_train", {}, f"{data}/train.json", f"{data}/images")
    else:
        tiny.register(data)
    cfg = get_cfg()
    cfg.merge_from_file(str(data / ("tiny_faster_rcnn.yaml" if is_bccd else "tiny.yaml")))
    cfg.merge_from_list(["OUTPUT_DIR", "out", "SEED", 1, "DATALOADER.NUM_WORKERS", 0, "TEST.EVAL_PERIOD", 0])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 10**6, "SOLVER.CHECKPOINT_PERIOD", 10**6, "SOLVER.STEPS", ()])

    class Trainer(DefaultTrainer):
        _wall = _cpu = _in_steps = 0.0

        def run_step(self) -> None:
            # The write is early in a turn, so that what it sets off falls into that turn too.
            if self.iter % workload.PERIOD == workload.PERIOD * 3 // 4:
                wall = time.monotonic() - self._wall
                line.ask((wall, time.process_time() - self._cpu, wall - self._in_steps))
                self._wall, self._cpu, self._in_steps = time.monotonic(), time.process_time(), 0.0
            began = time.monotonic()
            super().run_step()
            self._in_steps += time.monotonic() - began

    with (
        d2_tracking.track(writers.LABELS, project=writers.project()) if tracked else contextlib.nullcontext()
    ):
        default_setup(cfg, None)
        Trainer(cfg).train()


def launch_loaders(line: Line, data: Path, method: str | None) -> None:
    d2_tracking.launch(_first_batch, 2, args=(line, data, time.monotonic()), worker_start_method=method)


def _first_batch(line: Line, data: Path, launched: float) -> None:
    tiny.register(data)
    cfg = tiny.config(data, "out", "DATALOADER.NUM_WORKERS", 2)
    few = DatasetCatalog.get("shapes_train")
    records: list[dict[str, Any]] = [few[n % len(few)] | {"image_id": n} for n in range(30_000)]
    loader = build_detection_train_loader(cfg, dataset=records)
    comm.synchronize()
    began = time.monotonic()
    next(batches := iter(loader))
    ended = max(comm.all_gather(time.monotonic()))
    if comm.is_main_process():
        line.ask((ended - began, ended - launched))
    comm.synchronize()
    del batches
