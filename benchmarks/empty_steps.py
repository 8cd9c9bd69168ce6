"""Steps that do as little as diagnosis can follow, so that its few microseconds stand out from the noise."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import quantiles
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from d2_tracking.core.dispatcher import Order, Subscriber, dispatcher, on
from d2_tracking.core.job import job
from d2_tracking.core.options import Options
from d2_tracking.features.preemption import LatestCheckpointer
from d2_tracking.features.slowness import timing
from d2_tracking.ranks.channel import RankChannel
from d2_tracking.ranks.exchange import Seat
from d2_tracking.tracking.features import EveryTraining
from d2_tracking.upstream.events import StepEnded
from d2_tracking.upstream.loaders import workers_naming_samples
from tests.support import detector

from .line import Line

Loop = Callable[["_Parts"], None]

_STEPS, _FIRST_STEPS = 1000, 400
# The checks would wait for a rank 0, and there is none. They are over before the steps that count.
_OPTIONS = Options(grace_seconds=0, checks="off")


class _FourLosses(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.losses = dict(zip("abcd", torch.ones(4), strict=True))

    def forward(self, batch: Any, computes: bool) -> dict[str, torch.Tensor]:
        return self.losses | {"a": self.weight.clone()} if computes else self.losses


class _Idle(torch.optim.Optimizer):
    def step(self, closure: None = None) -> None:
        pass


class _Parts:
    """One step in `period` computes. With the stride for a period, those are the ones that are timed."""

    def __init__(self, period: int) -> None:
        self.model, self._period = _FourLosses(), period
        self.optimizer = _Idle(self.model.parameters(), {})
        self.data: Any = [next(detector.batches())] * _STEPS
        if period == 1:
            self.data = torch.utils.data.DataLoader(self.data, None, collate_fn=list)

    def step(self, iteration: int, batch: Any) -> None:
        if iteration % timing.WINDOW_STEPS == timing.WARM_UP_STEPS:
            time.sleep(0.004)  # As a real step does, this leaves time for the thread that sums up a window.
        losses = self.model(batch, computes := not iteration % self._period)
        if computes:
            losses["a"].backward()
            self.optimizer.step()


def _trainer(parts: _Parts) -> None:
    class Trainer(SimpleTrainer):
        def run_step(self) -> None:
            parts.step(self.iter, next(self._data_loader_iter))
            self._write_metrics({}, 0.0)

    with mock.patch.object(SimpleTrainer, "write_metrics", lambda *_: None):
        Trainer(parts.model, parts.data, parts.optimizer).train(0, _STEPS)


def _plain_loop(parts: _Parts) -> None:
    saver = PeriodicCheckpointer(Checkpointer(parts.model), 2 * _STEPS)
    with EventStorage() as storage:
        for storage.iter, batch in enumerate(parts.data):
            parts.step(storage.iter, batch)
            saver.step(storage.iter)


class _Clock(Subscriber):
    """Notes the thread's CPU time twice. It also has the loops observed, as recording would."""

    order, purpose = Order.RECORDING, "time the steps"

    def __init__(self) -> None:
        self.times: list[float] = []

    @on(StepEnded)
    def _step_ended(self, event: StepEnded) -> None:
        if event.loop.steps in (_FIRST_STEPS, _STEPS):
            self.times.append(time.thread_time())


def time_diagnosis(line: Line, rounds: int) -> None:
    """For each loop, says the microseconds that diagnosis adds to the mean step of a rank that has peers.

    They are for steps that do nothing else, for steps with a backward pass, and for those if all are timed.
    """
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job.ranks.monitor = SimpleNamespace(channel=RankChannel("cost", Seat(store, 1, 2)), shutdown=None)
    timing._CHANGE = 1e9  # The machine's noise is large beside these steps, and is no change of pace.

    def microseconds(loop: Loop, period: int, stride: int | None) -> float:
        with ExitStack() as undo:
            undo.enter_context(dispatcher.including(clock := _Clock()))
            if stride:
                undo.enter_context(mock.patch.object(timing, "_STRIDE", stride))
                undo.enter_context(workers_naming_samples())
                diagnosis = EveryTraining(_OPTIONS, LatestCheckpointer())
                undo.enter_context(dispatcher.including(diagnosis))
            loop(_Parts(period))
        return 1e6 * (clock.times[1] - clock.times[0]) / (_STEPS - _FIRST_STEPS)

    def added(loop: Loop, period: int, stride: int) -> list[float]:
        """The quartiles of the differences between two runs in a row."""
        count = rounds if period == 1 else 5 * rounds
        pairs = ([microseconds(loop, period, each) for each in (stride, None)] for _ in range(count))
        return quantiles(with_it - without for with_it, without in pairs)

    loops, stride = {"a trainer": _trainer, "a plain loop": _plain_loop}, timing._STRIDE
    ways = (stride, stride), (1, stride), (1, 1)
    line.say({name: [added(loop, *way) for way in ways] for name, loop in loops.items()})
