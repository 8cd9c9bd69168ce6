"""When a trainer's hooks evaluate, and making them do so out of turn."""

from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.engine import EvalHook, HookBase, TrainerBase

from . import storages


class PeriodicEvaluation(HookBase):
    """The base of our own hooks that evaluate. It is no `EvalHook`, but shares its private names."""

    _period: int

    def _do_eval(self) -> None:
        raise NotImplementedError


def periods(trainer: TrainerBase) -> list[int]:
    """Return the period of each hook that evaluates before the end of training."""
    return [hook._period for hook in _periodic(trainer)]


def due(trainer: TrainerBase, iteration: int) -> list[EvalHook | PeriodicEvaluation]:
    """Return the hooks that evaluate after this step, each in its method `_do_eval`."""
    return [hook for hook in _periodic(trainer) if (iteration + 1) % hook._period == 0]


def evaluate(trainer: TrainerBase) -> None:
    """Have those hooks evaluate that are due after the step of the trainer's iteration."""
    for hook in due(trainer, trainer.iter):
        hook._do_eval()


@contextmanager
def set_back(trainer: TrainerBase, iteration: int) -> Iterator[None]:
    """Put the trainer and its storage at an earlier iteration, unseen by whoever watches the storage."""
    before = trainer.iter, trainer.storage._iter
    trainer.iter = trainer.storage._iter = iteration
    try:
        yield
    finally:
        trainer.iter, trainer.storage._iter = before


def _periodic(trainer: TrainerBase) -> list[EvalHook | PeriodicEvaluation]:
    evaluating = (hook for hook in storages.hooks(trainer) if isinstance(hook, EvalHook | PeriodicEvaluation))
    return [hook for hook in evaluating if getattr(hook, "_period", 0) > 0]
