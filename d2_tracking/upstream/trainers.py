"""Using the private names of `EventStorage`, detectron2's writers, trainers and their evaluation hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from detectron2.engine import DefaultTrainer, EvalHook, HookBase, TrainerBase
from detectron2.utils import events
from detectron2.utils.events import EventStorage, EventWriter, JSONWriter
from fvcore.common.history_buffer import HistoryBuffer

from .patches import afterwards, assigned, defining_class, wrapped_for

# The 0.6 release smooths over a series' last samples, main over its samples in the last iterations.
WINDOW_COUNTS_ITERATIONS = hasattr(EventStorage, "count_samples")


def entered() -> list[EventStorage]:
    """Return the storages whose `with` blocks are open, the outermost first."""
    return events._CURRENT_STORAGE_STACK  # type: ignore[no-any-return]


def first_iteration(storage: EventStorage) -> int:
    """Return the earliest iteration of any scalar in the storage, or the present one if that is earlier."""
    firsts = (history.values()[0][1] for history in list(storage.histories().values()) if history.values())
    return int(min([storage.iter, *firsts]))


def puts_since(history: HistoryBuffer, seen: int) -> tuple[int, list[tuple[float, int]]]:
    """Return how many values a series has ever had, and the (value, iteration) pairs after `seen` of them."""
    count = history._count
    if count == seen:
        return count, []
    if count <= history._max_length:
        # Counted from the front, since the metrics thread of detectron2 main may be appending just now.
        return count, history._data[seen:count]
    return count, history._data[seen - count :]


def put_now(storage: EventStorage) -> dict[str, float]:
    """Return the last value of each series that was put at the storage's present iteration."""
    return {name: value for name, (value, at) in list(storage.latest().items()) if at == storage.iter}


def take_back(storage: EventStorage, name: str) -> None:
    """Undo the last put of a series."""
    history = storage._history[name]
    history._data.pop()
    history._count -= 1
    if history._data:
        storage._latest_scalars[name] = history._data[-1]
    else:
        del storage._history[name], storage._latest_scalars[name], storage._smoothing_hints[name]


def images(storage: EventStorage) -> list[tuple[str, Any, int]]:
    return storage._vis_data  # type: ignore[no-any-return]


def histograms(storage: EventStorage) -> list[dict[str, Any]]:
    return storage._histograms  # type: ignore[no-any-return]


def hooks(trainer: TrainerBase | None) -> list[HookBase]:
    """Return the trainer's own list of hooks. A plain loop, which has no trainer, has none."""
    return getattr(trainer, "_hooks", [])


def has_hook(trainer: TrainerBase | None, kind: type[HookBase]) -> bool:
    return any(isinstance(hook, kind) for hook in hooks(trainer))


def writers(trainer: TrainerBase | None) -> Iterator[EventWriter]:
    """Yield the writers of a trainer's `PeriodicWriter` hooks."""
    for hook in hooks(trainer):
        yield from getattr(hook, "_writers", ())


def json_window(writer: JSONWriter) -> int:
    """Return over how many values the writer smooths."""
    return int(writer._window_size)


def json_path(writer: JSONWriter) -> str | None:
    name = getattr(writer._file_handle, "name", None)
    return name if isinstance(name, str) else None


def is_closed(writer: JSONWriter) -> bool:
    return bool(getattr(writer._file_handle, "closed", False))


class PeriodicEvaluation(HookBase):
    """The base class of our hooks that evaluate. They have `EvalHook`'s private names, to be read alike."""

    _period: int

    def _do_eval(self) -> None:
        raise NotImplementedError


def evaluation_periods(trainer: TrainerBase | None) -> list[int]:
    """Return the period of each hook that evaluates before the end of training."""
    return [hook._period for hook in _periodic(trainer)]


def builds_own_test_loader(trainer: TrainerBase | None) -> bool:
    """Return whether a trainer overrides `DefaultTrainer.build_test_loader`."""
    return defining_class(trainer, "build_test_loader") not in (None, DefaultTrainer)


def without_after_train(trainer: TrainerBase) -> AbstractContextManager[None]:
    """Keep `train()` from calling its hooks' `after_train` on its way out."""
    return wrapped_for(trainer, "after_train", lambda original: None)


def evaluates_at_the_end(trainer: TrainerBase | None) -> bool:
    evaluating = (hook for hook in hooks(trainer) if isinstance(hook, EvalHook))
    return any(getattr(hook, "_eval_after_train", True) for hook in evaluating)


def due_evaluations(trainer: TrainerBase, iteration: int) -> list[EvalHook | PeriodicEvaluation]:
    """Return the hooks that evaluate after this step, each in its method `_do_eval`."""
    return [hook for hook in _periodic(trainer) if (iteration + 1) % hook._period == 0]


def stock_eval_hook(trainer: TrainerBase | None) -> EvalHook | None:
    """Return the first hook with `EvalHook`'s own evaluation. It has a barrier, so every rank runs it."""
    for hook in hooks(trainer):
        if defining_class(hook, "_do_eval") is EvalHook:
            return hook
    return None


def after_each_evaluation(hook: EvalHook, then: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `then` whenever the hook has evaluated without an error."""
    return wrapped_for(hook, "_do_eval", afterwards(lambda *args, **kwargs: then()))


def evaluate_now(trainer: TrainerBase) -> None:
    """Run the periodic evaluations that are due at the trainer's present iteration."""
    for hook in due_evaluations(trainer, trainer.iter):
        hook._do_eval()


@contextmanager
def set_back(trainer: TrainerBase, iteration: int) -> Iterator[None]:
    """Put the trainer and its storage at an earlier iteration inside the block, without any event."""
    with assigned(trainer, "iter", iteration), assigned(trainer.storage, "_iter", iteration):
        yield


def _periodic(trainer: TrainerBase | None) -> list[EvalHook | PeriodicEvaluation]:
    evaluating = (hook for hook in hooks(trainer) if isinstance(hook, EvalHook | PeriodicEvaluation))
    return [hook for hook in evaluating if getattr(hook, "_period", 0) > 0]
