"""When a trainer's hooks evaluate, and making them do so, or not, out of turn."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from detectron2.engine import EvalHook, HookBase, TrainerBase

from . import storages
from .patches import wrapped


class PeriodicEvaluation(HookBase):
    """The base of our own hooks that evaluate. It is no `EvalHook`, but shares its private names."""

    _period: int

    def _do_eval(self) -> None:
        raise NotImplementedError


def periods(trainer: TrainerBase) -> list[int]:
    """Return the period of each hook that evaluates before the end of training."""
    return [hook._period for hook in _periodic(trainer)]


def evaluate(trainer: TrainerBase) -> None:
    """Have those hooks evaluate that are due after the step of the trainer's iteration."""
    for hook in _due(trainer, trainer.iter):
        hook._do_eval()


@contextmanager
def as_finished(trainer: TrainerBase, last: int) -> Iterator[None]:
    """Have the trainer look as if it had been meant to end with this step, and had evaluated that already.

    `after_train` hooks tell success from failure by comparing `iter` with `max_iter`.
    """
    with ExitStack() as undo:
        undo.callback(setattr, trainer, "max_iter", trainer.max_iter)
        trainer.iter = trainer.max_iter = last + 1
        for hook in _due(trainer, last):
            undo.enter_context(wrapped(hook, "_do_eval", lambda original, *args, **kwargs: None))
        yield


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


def _due(trainer: TrainerBase, iteration: int) -> list[EvalHook | PeriodicEvaluation]:
    return [hook for hook in _periodic(trainer) if (iteration + 1) % hook._period == 0]
