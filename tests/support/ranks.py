"""A toy model under real DDP, and cheap ranks for it, forked from a warm process."""

import json
import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import SimpleTrainer, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter
from detectron2.utils.logger import setup_logger
from fvcore.common.checkpoint import PeriodicCheckpointer
from torch.nn.parallel import DistributedDataParallel

from . import nccl
from .ports import free_url

FOREVER = 10**7


def start_ranks(start, function, size=2, backend="gloo", host_names=False):
    """Jobs that each run `function(gate)` as one rank. Rank 0 hosts the store.

    The backend "nccl" is an imitation. With `host_names`, each rank takes its machine for its own.
    """
    url = free_url()

    def as_rank(rank):
        def run(gate):
            os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "100")
            if host_names:
                socket.gethostname = lambda: f"node{rank}"
            dist.init_process_group("gloo", url, world_size=size, rank=rank)
            if backend == "nccl":
                nccl.imitate()
            function(gate)
            nccl.finish()

        return run

    return [start.function(as_rank(rank)) for rank in range(size)]


def srun(rank, tasks, nodes=1, job=7, **more):
    """The variables of one of srun's tasks."""
    each = tasks // nodes
    variables = {
        "PROCID": rank,
        "NTASKS": tasks,
        "LOCALID": rank % each,
        "NODEID": rank // each,
        "JOB_ID": job,
    }
    variables |= {
        "STEP_ID": 0,
        "STEP_NUM_TASKS": tasks,
        "STEP_NUM_NODES": nodes,
        "STEP_NODELIST": "localhost",
    }
    return {f"SLURM_{name}": value for name, value in (variables | more).items()}


class Counter(torch.nn.Module):
    """Each step adds exactly 1 to the weight, so a checkpoint shows how many steps it holds."""

    def __init__(self):
        super().__init__()
        self.steps = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, data):
        return {"loss_count": -self.steps}


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, seconds=0.002):
        self.seconds = seconds

    def __iter__(self):
        while True:
            time.sleep(self.seconds)
            yield torch.ones(1)


def _parts(output_dir):
    setup_logger(str(output_dir), distributed_rank=comm.get_rank(), color=False)
    model = Counter()
    return DistributedDataParallel(model) if comm.get_world_size() > 1 else model, torch.optim.SGD(
        model.parameters(), lr=1
    )


class CountingTrainer(SimpleTrainer):
    """`writers` are functions of the trainer. `extra` hooks come first, where they could do most harm."""

    def __init__(self, output_dir="out", extra=(), writers=(), data=None, evaluate=None, max_iter=FOREVER):
        model, optimizer = _parts(output_dir)
        super().__init__(model, Numbers() if data is None else data, optimizer)
        self.cfg = get_cfg()
        self.cfg.OUTPUT_DIR, self.cfg.SOLVER.MAX_ITER = str(output_dir), max_iter
        self.checkpointer = DetectionCheckpointer(model, str(output_dir), trainer=self)
        self.register_hooks([*extra, hooks.EvalHook(10, evaluate) if evaluate else None])
        if comm.is_main_process():
            writers = [JSONWriter(f"{output_dir}/metrics.json"), *(writer(self) for writer in writers)]
            self.register_hooks(
                [hooks.PeriodicCheckpointer(self.checkpointer, 1000), hooks.PeriodicWriter(writers, 20)]
            )

    def fit(self):
        """Resumes, if there is a checkpoint."""
        self.checkpointer.resume_or_load("")
        self.train(self.iter + 1 if self.checkpointer.has_checkpoint() else 0, self.cfg.SOLVER.MAX_ITER)


def at(iteration, action, rank=0):
    """A hook that calls `action()` on one rank, after one step."""

    def after_step(trainer):
        if (trainer.iter, comm.get_rank()) == (iteration, rank):
            action()

    return hooks.CallbackHook(after_step=after_step)


def plain_loop(output_dir="out", each_step=lambda iteration: None, periodic=True, max_iter=FOREVER):
    """As in `plain_train_net.py`. Without `periodic`, it only calls `storage.step()`."""
    model, optimizer = _parts(output_dir)
    checkpointer = DetectionCheckpointer(model, str(output_dir), optimizer=optimizer)
    start = checkpointer.resume_or_load("").get("iteration", -1) + 1
    saver = PeriodicCheckpointer(checkpointer, 1000, max_iter, file_prefix="plain")
    writer = JSONWriter(f"{output_dir}/metrics.json") if comm.is_main_process() else None
    with EventStorage(start) as storage:
        for data, iteration in zip(Numbers(), range(start, max_iter), strict=False):
            if periodic:
                storage.iter = iteration
            optimizer.zero_grad()
            (loss := model(data)["loss_count"]).backward()
            optimizer.step()
            storage.put_scalar("total_loss", loss.item())
            each_step(iteration)
            if writer and iteration % 20 == 19:
                writer.write()
            saver.step(iteration, epoch=7) if periodic else storage.step()


def last_checkpoint(output_dir):
    """Its content, having checked that weights, iteration and the trainer's state agree."""
    name = Path(output_dir, "last_checkpoint").read_text()
    saved = torch.load(Path(output_dir, name), weights_only=True)
    assert saved["model"]["steps"].item() == saved["iteration"] + 1, saved
    assert saved.get("trainer", saved)["iteration"] == saved["iteration"]
    return saved


def notes(*output_dirs):
    """What the ranks of `launched.py` have said of themselves, in the order of their ranks."""
    files = [file for directory in output_dirs for file in Path(directory).glob("rank*.json")]
    return sorted((json.loads(file.read_text()) for file in files), key=lambda note: note["rank"])


def assert_quiet(*jobs):
    """iopath prints a traceback of its own in every process that uses it."""
    for job in jobs:
        lines = job.output.splitlines()
        following = [after for line, after in zip(lines, lines[1:], strict=False) if "Traceback" in line]
        assert all("iopath" in line for line in following), job.output[-5000:]
        for noise in ("leaked", "resource_tracker", "terminate called", "frame #", "Tracking could not"):
            assert noise not in job.output, job.output[-5000:]
