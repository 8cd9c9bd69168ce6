"""What both guards add to a step that does nothing else.

python -m benchmarks.guard_cost
"""

import statistics
import time
from contextlib import nullcontext

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer
from torch.nn import Identity, Linear

from d2_tracking.core.options import Options
from d2_tracking.tracking.features import guarded

STEPS = 100_000


class Idle(TrainerBase):
    model = Linear(256, 256)  # The pre-emption guard samples two parameters, however many there are.

    def run_step(self):
        pass


def trainer():
    Idle().train(0, STEPS)


def plain_loop():
    saver = PeriodicCheckpointer(Checkpointer(Identity()), 2 * STEPS)
    with EventStorage() as storage:
        for storage.iter in range(STEPS):
            saver.step(storage.iter)


def microseconds(loop, guards):
    with guards:
        began = time.thread_time()
        loop()
        return (time.thread_time() - began) / STEPS * 1e6


if __name__ == "__main__":
    for loop in (trainer, plain_loop):
        added = [
            microseconds(loop, guarded(Options(diagnosis=False))) - microseconds(loop, nullcontext())
            for _ in range(5)
        ]
        print(f"{loop.__name__}: {statistics.median(added):.1f} µs a step on the training thread")
    with guarded(Options(diagnosis=False)), EventStorage():
        began = time.process_time()
        time.sleep(5)
        print(f"monitor thread: {(time.process_time() - began) / 5 * 1e3:.1f} ms of CPU a second")
