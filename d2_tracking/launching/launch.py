"""`launch`: detectron2's, for CPUs too."""

import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..capture import adoption
from ..compat import distributed
from ..compat.patches import Patches

rank_contexts: list[Callable[[], AbstractContextManager[Any]]] = []


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: timedelta = timedelta(minutes=30),
    worker_start_method: str | None = None,
) -> None:
    size = num_gpus_per_machine
    if size * num_machines <= 1:
        main_func(*args)
        return
    if dist_url in (None, "auto"):
        store = dist.TCPStore("127.0.0.1", 0, 1, True, wait_for_workers=False)
        dist_url = f"tcp://127.0.0.1:{store.port}"
        del store
    handed = adoption.for_ranks() | adoption.handed_over
    plan = (size, num_machines, machine_rank, dist_url, timeout, worker_start_method, handed, rank_contexts)
    torch.multiprocessing.start_processes(_rank, (main_func, args, plan), size)


def _rank(local_rank: int, main_func: Callable[..., Any], args: Sequence[Any], plan: Any) -> None:
    size, machines, machine_rank, url, timeout, method, handed, contexts = plan
    multiprocessing.set_start_method(method or "forkserver", force=True)
    multiprocessing.set_forkserver_preload(["torch", "detectron2.engine"])
    adoption.handed_over.update(handed)
    if gpus := torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    rank = machine_rank * size + local_rank
    dist.init_process_group("nccl" if gpus else "gloo", url, timeout, size * machines, rank)
    distributed.create_local_group([list(range(n * size, (n + 1) * size)) for n in range(machines)])
    comm.synchronize()
    distributed.allow_cpu_ddp(Patches())
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        main_func(*args)
