"""Jobs for faults to happen to: detectron2's trainer and hooks around a model of one weight."""

import importlib
import resource
import runpy
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import detectron2
import torch
import torch.distributed as dist
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import SimpleTrainer, hooks
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger
from torch.nn.parallel import DistributedDataParallel

import d2_tracking
from d2_tracking import cli
from tests.support import tiny

from . import workload, writers
from .line import Line

WRITES = 10
ITERATIONS = WRITES * workload.PERIOD
FAULT_AT = ITERATIONS // 2
HANG_SECONDS = 5


@dataclass(frozen=True)
class Plan:
    ours: bool
    tracker: str  # For the peer also "stock": detectron2's own two writers.
    fault: str


class _Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, data: None) -> dict[str, torch.Tensor]:
        time.sleep(0.01)
        return {"loss_fit": self.weight**2}


class _Nothing:
    def __iter__(self) -> Iterator[None]:
        while True:
            yield None


def train(line: Line, plan: Plan) -> None:
    """Asks "begun" after the first write and "fault" halfway. Says each step, and then "trained"."""
    is_main = comm.is_main_process()
    setup_logger(distributed_rank=comm.get_rank(), color=False)
    model, side_group = _Model(), dist.new_group() if plan.fault == "collective" else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = SimpleTrainer(
        DistributedDataParallel(model) if dist.is_initialized() else model, _Nothing(), optimizer
    )
    trainer.cfg = get_cfg()
    trainer.cfg.OUTPUT_DIR = "out"
    trainer.checkpointer = DetectionCheckpointer(model, "out", trainer=trainer)

    def before_step(trainer: Any) -> None:
        # A long wait for the run would count as the hang.
        if trainer.iter == workload.PERIOD and plan.fault not in ("down", "collective"):
            line.ask("begun")
        if trainer.iter == FAULT_AT and plan.fault != "down":
            line.ask("fault")
        line.say(time.monotonic())
        _misbehave(plan.fault, trainer, side_group)

    if is_main:
        if plan.fault == "down":
            # An import is no stall.
            importlib.import_module("d2_tracking.writers" if plan.ours else plan.tracker)
            line.ask("fault")
        writing = hooks.PeriodicWriter(_writers(plan, trainer), workload.PERIOD)
        trainer.register_hooks([hooks.CallbackHook(before_step=before_step), writing])
        last = hooks.CallbackHook(after_step=lambda t: t.iter == ITERATIONS - 1 and line.say("trained"))
        trainer.register_hooks([last])
    try:
        trainer.train(0, 10**6 if plan.fault == "orphans" else ITERATIONS)
    finally:
        _limit_files(resource.RLIM_INFINITY)


def _writers(plan: Plan, trainer: Any) -> list[Any]:
    if plan.tracker == "stock":
        return writers.make("stock", ("json", "tensorboard"))
    first = writers.make("stock", ("tensorboard",)) if plan.fault == "images" else []
    return first + writers.make("ours" if plan.ours else "direct", (plan.tracker,), trainer)


def _misbehave(fault: str, trainer: Any, side_group: Any) -> None:
    since = trainer.iter - FAULT_AT
    if fault == "images" and trainer.iter % workload.PERIOD == 0:
        trainer.storage.put_image("sample", workload.picture(60, 80))
    elif fault == "brackets" and since == 0:
        trainer.storage.put_scalar("bbox/AP-cell (red)", 50, smoothing_hint=False)
    elif fault == "raises" and since == 0:
        raise RuntimeError("the model broke")
    elif fault == "collective" and since == 0:
        dist.barrier(side_group)  # On DDP's own group, gloo may notice the mismatch. NCCL would not.
    elif fault == "disk" and since in (0, 3 * workload.PERIOD):
        _limit_files(resource.RLIM_INFINITY if since else 0)


def _limit_files(size: int) -> None:
    """Writes past that size fail in this process alone, which takes no root."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def launch(line: Line, plan: Plan, url: str) -> None:
    if plan.fault == "orphans":
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # As a script's shell does for `command &`.
    if not plan.ours:
        # What detectron2's `launch` does. In the 0.6 release it refuses to run without GPUs.
        torch.multiprocessing.spawn(_stock_rank, (line, plan, url), 2)
        return
    options = {"hang_seconds": HANG_SECONDS, "on_hang": "abort"} if plan.fault == "collective" else {}
    with d2_tracking.track(plan.tracker, project=writers.project(), **options):
        d2_tracking.launch(train, 2, dist_url=url, args=(line, plan))


def _stock_rank(rank: int, line: Line, plan: Plan, url: str) -> None:
    dist.init_process_group("gloo", url, world_size=2, rank=rank)
    train(line, plan)


def run_tool(line: Line, ours: bool, data: Path, tool: str, flags: list[str], options: list[str]) -> None:
    script = Path(detectron2.__file__).parents[1] / "tools" / tool
    command = [str(script), "--config-file", f"{data}/tiny.yaml", *flags, "OUTPUT_DIR", "out", *options]
    tiny.register(data)
    if ours:
        sys.exit(cli.main(["run", *command]))
    sys.argv = command
    runpy.run_path(str(script), run_name="__main__")
