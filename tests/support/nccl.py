"""gloo made to behave as NCCL does, by NCCL's and torch's documentation. No GPU has checked it.

- `all_reduce` and DDP's reductions return once they are queued. DDP's leave the gradients as they are.
- A copy to the host waits until the queue is empty, on any thread. A barrier is in the queue too.
- A rank that has died breaks no connection: the others wait for ever.
- `comm.gather` has a group of its own.
"""

import functools
import threading
import types
from contextlib import suppress

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

_queue = []


def _in_torch(function):
    """On a stack, it looks like a library's code, as it stands for C++."""
    code = function.__code__.replace(co_filename="<frozen nccl>")
    return types.FunctionType(code, globals() | {"__name__": "torch._C"}, closure=function.__closure__)


@_in_torch
def _drain():
    for work in list(_queue):
        try:
            work.wait()
        except RuntimeError:
            threading.Event().wait()
    _queue[:] = [work for work in _queue if not work.is_completed()]


@_in_torch
def stuck_kernel():
    threading.Event().wait()


@_in_torch
def _reduce(all_reduce, bucket):
    _queue.append(all_reduce(bucket.buffer().clone(), async_op=True))
    (done := torch.futures.Future()).set_result(bucket.buffer())
    return done


def finish():
    """Let this rank's queued collectives end before it exits, as destroying the process group does."""
    for work in _queue:
        with suppress(RuntimeError):
            work.wait()


def imitate():
    """Call it on every rank, once the process group exists."""
    all_reduce, barrier, make_ddp = dist.all_reduce, dist.barrier, DistributedDataParallel.__init__

    @_in_torch
    def queue_all_reduce(tensor, **options):
        _queue.append(all_reduce(tensor, **options, async_op=True))

    def hold_the_stream(*arguments, **options):
        _queue.append(barrier(*arguments, **options, async_op=True))
        _drain()

    def construct(ddp, *arguments, **options):
        make_ddp(ddp, *arguments, **options)
        ddp.register_comm_hook(all_reduce, _reduce)

    def draining(function):
        @_in_torch
        def call(*arguments, **options):
            _drain()
            return function(*arguments, **options)

        return call

    code = hold_the_stream.__code__.replace(co_filename="<frozen nccl>", co_name="barrier")
    module = globals() | {"__name__": dist.distributed_c10d.__name__}
    dist.barrier = types.FunctionType(code, module, closure=hold_the_stream.__closure__)
    dist.all_reduce, DistributedDataParallel.__init__ = queue_all_reduce, construct
    torch.Tensor.cpu, torch.save, torch.equal = map(draining, (torch.Tensor.cpu, torch.save, torch.equal))
    comm._get_global_gloo_group = functools.partial(lambda group: group, dist.new_group())
