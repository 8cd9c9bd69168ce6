"""Reading learning rates and their schedule from optimizers and schedulers, without changing either."""

import copy
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from detectron2.solver import LRMultiplier, WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler
from torch.optim import Optimizer, lr_scheduler

from .models import instances_in

_SCHEDULER = getattr(lr_scheduler, "LRScheduler", lr_scheduler._LRScheduler)  # torch 1.13 has the second.
_SAMPLES = 100  # At so many iterations a schedule is searched for its peak, and at the end of its warm-up.


@dataclass(frozen=True)
class Schedule:
    """The course of the learning rate. All counts are in iterations."""

    length: int
    warmup: int
    decay_in_warmup: int | None  # Where the rate is first stepped down, if the warm-up has not ended then.
    peak: float  # The highest multiple of the base rate.
    peak_at: int


def optimizers_in(holders: Iterable[object]) -> list[Optimizer]:
    """Return the optimizers among these objects and their attributes."""
    return _instances(holders, Optimizer)


def schedulers_in(holders: Iterable[object]) -> list[Any]:
    """Return the learning rate schedulers among these objects and their attributes."""
    return _instances(holders, _SCHEDULER)


def base_rates(holders: list[object]) -> list[float]:
    """Return the rate that the scheduler multiplies for each parameter group. Empty if that is unknown."""
    scheduler = _only(schedulers_in(holders))
    if hasattr(scheduler, "base_lrs"):
        return list(map(float, scheduler.base_lrs))
    return _of_groups(holders, "initial_lr")


def present_rates(holders: Iterable[object]) -> list[float]:
    """Return each parameter group's rate. Empty unless the objects hold exactly one optimizer."""
    return _of_groups(holders, "lr")


def schedule_in(holders: Iterable[object], max_iteration: int) -> Schedule | None:
    """Read the only scheduler among these objects. None unless it is one of detectron2's.

    Those compute a rate from the iteration alone. torch's go by the rate before, and cannot look ahead.
    """
    scheduler = _only(schedulers_in(holders))
    if not type(scheduler).__module__.startswith("detectron2."):
        return None
    if isinstance(scheduler, LRMultiplier):
        length = int(scheduler._max_iter)
        warmup, decays = _phases_of(scheduler._multiplier, length)
    else:  # Such as DeepLab's `WarmupPolyLR`.
        length = int(getattr(scheduler, "max_iters", max_iteration))
        warmup = int(getattr(scheduler, "warmup_iters", 0))
        decays = list(getattr(scheduler, "milestones", ()))
    if length < 1:
        return None
    iterations = {*range(0, length, math.ceil(length / _SAMPLES)), min(warmup, length - 1)}
    multiples = {iteration: _multiple_at(scheduler, iteration) for iteration in sorted(iterations)}
    peak_at = max(multiples, key=multiples.__getitem__)
    decay = next((each for each in decays if 0 < each <= warmup), None)
    return Schedule(length, warmup, decay, multiples[peak_at], peak_at)


def _phases_of(multiplier: Any, length: int) -> tuple[int, list[int]]:
    """Return the length of a `ParamScheduler`'s warm-up, and the iterations at which it steps down."""
    if not isinstance(multiplier, WarmupParamScheduler):
        return 0, []
    warmup = round(multiplier._lengths[0] * length)
    inner = multiplier._schedulers[1]
    starts_after_warmup = multiplier._interval_scaling[1] == "rescaled"
    if starts_after_warmup or not isinstance(inner, MultiStepParamScheduler):
        return warmup, []
    later_values = zip(inner._milestones, inner._param_schedule[1:], strict=False)
    milestones = [milestone for milestone, value in later_values if value < inner._param_schedule[0]]
    return warmup, [round(each * length / inner._num_updates) for each in milestones]


def _multiple_at(scheduler: Any, iteration: int) -> float:
    twin = copy.copy(scheduler)
    twin.base_lrs = [1.0]
    twin.last_epoch = iteration
    return float(twin.get_lr()[0])


def _of_groups(holders: Iterable[object], key: str) -> list[float]:
    groups = getattr(_only(optimizers_in(holders)), "param_groups", [])
    if not all(key in group for group in groups):
        return []
    return [float(group[key]) for group in groups]


def _instances(holders: Iterable[object], kind: type) -> list[Any]:
    return instances_in(map(_unproxied, holders), kind, depth=2)


def _unproxied(thing: Any) -> Any:
    """Return the object behind a weak proxy, such as the trainer that `DefaultTrainer` checkpoints."""
    return thing.__reduce__.__self__ if type(thing) in weakref.ProxyTypes else thing


def _only(found: list[Any]) -> Any:
    return found[0] if len(found) == 1 else None
