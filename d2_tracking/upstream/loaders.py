"""Looking inside torch's and detectron2's data loaders, and finding the sample on which one has failed.

A worker sends the training process only the text of its traceback. So the sample has to be found in the
worker, which `SampleError` does.
"""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from functools import partial
from itertools import dropwhile
from types import FrameType
from typing import Any

from detectron2.data import DatasetFromList, samplers
from torch._utils import ExceptionWrapper
from torch.utils.data import (
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    dataloader,
)
from torch.utils.data._utils import worker

from ..delivery.faults import log_errors
from .frames import error_in_flight, frames_of
from .patches import Around, Original, assigned, wrapped

_DYING_SECONDS = 2
_MOST_LAYERS = 20  # A loader's `dataset` may be the loader itself.
_NAME_KEYS = ("file_name", "image_id")


def records_of(loader: Any) -> Sequence[Any] | None:
    """Return the list of records under a loader's layers of batching, sampling and mapping.

    Returns None if there is none, if reading it would run the script's code, or if a layer such as `Subset`
    leaves some of it out.
    """
    layers = list(_layers(loader))[1:]
    if not layers:
        return None
    records: Sequence[Any] = layers.pop()
    getter = getattr(type(records), "__getitem__", None)
    if getter not in (list.__getitem__, DatasetFromList.__getitem__) or not records:
        return None
    for layer in layers:
        is_indexed = isinstance(layer, Dataset) and not isinstance(layer, IterableDataset)
        if is_indexed and isinstance(layer, Sized) and len(layer) < len(records):
            return None
    return records


def samples_a_part(loader: Any, records: Sized) -> bool:
    """Return whether a loader's sampler takes only a part of the records, as a rank's share."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    return isinstance(sampler, Sized) and len(sampler) < len(records)


def samples_all(loader: Any, records: Sized) -> bool:
    """Return whether a loader is sure to take every record, on one rank or another.

    Only the stock samplers tell. A script may split its data with a sampler of its own.
    """
    sampler: Any = None
    for layer in _layers(loader):
        sampling = getattr(layer, "batch_sampler", None)
        if sampling is not None:
            sampler = getattr(sampling, "sampler", None)
        else:
            sampler = getattr(layer, "sampler", sampler)
    if type(sampler) in (samplers.TrainingSampler, samplers.InferenceSampler):
        return bool(sampler._size == len(records))
    if type(sampler) is samplers.RepeatFactorTrainingSampler:
        return bool(len(sampler._int_part) == len(records) and sampler._int_part.all())
    return type(sampler) in (RandomSampler, SequentialSampler, DistributedSampler)


def mapped(loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return a loader's records and their mapper, or None if it has no `MapDataset`."""
    for layer in _layers(loader):
        if hasattr(layer, "_map_func"):
            mapper = getattr(layer._map_func, "_obj", layer._map_func)  # Out of its `PicklableWrapper`.
            return layer._dataset, mapper
    return None


def around_fetching(around: Around) -> AbstractContextManager[None]:
    """Wrap `next` of every `DataLoader`'s iterator."""
    return wrapped(dataloader._BaseDataLoaderIter, "__next__", around)


def workers_of(iterator: Any) -> int:
    return int(iterator._num_workers)


def _layers(layer: Any) -> Iterator[Any]:
    """Yield a loader or a data set, and then each data set below it."""
    for _ in range(_MOST_LAYERS):
        if layer is None:
            return
        yield layer
        layer = getattr(layer, "dataset", getattr(layer, "_dataset", None))


def is_loading(frames: list[FrameType]) -> bool:
    """Return whether an error's frames lead through a loader."""
    return any(map(_is_of_a_loader, frames))


def relayed_error(frames: list[FrameType]) -> Any:
    """Return the `ExceptionWrapper` in which an error has come from a worker, or None."""
    is_relayed = is_loading(frames) and frames[-1].f_code.co_name == "reraise"
    return frames[-1].f_locals.get("self") if is_relayed else None


def worker_signal(frames: list[FrameType]) -> int | None:
    """Return the signal that has killed a worker of the loader that an error's frames lead through.

    A dying worker's connections break before torch learns of its death, so this waits a moment for that.
    """
    iterator = next((each.f_locals["self"] for each in frames if each.f_code.co_name == "_next_data"), None)
    workers = getattr(iterator, "_workers", ())
    deadline = time.monotonic() + _DYING_SECONDS
    while workers and all(each.is_alive() for each in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    return next((-each.exitcode for each in workers if (each.exitcode or 0) < 0), None)


def record_being_mapped(frames: list[FrameType]) -> dict[str, str] | None:
    """Return the `file_name` or `image_id` of the sample on which an error's frames were working."""
    # The variables of a generator, such as the one that groups samples, hold those that came before.
    from_loader = dropwhile(lambda frame: not _is_of_a_loader(frame), frames)
    inner = [frame for frame in from_loader if not frame.f_code.co_flags & inspect.CO_GENERATOR]
    for frame in inner:
        if frame.f_code.co_name == "read_image":
            return {"file_name": str(frame.f_locals.get("file_name"))}
    for frame in inner:
        values = list(frame.f_locals.values())
        first_arguments = [each[0] for each in values if type(each) is tuple and each]  # As in `*args`.
        for value in values + first_arguments:
            if isinstance(value, dict) and any(key in value for key in _NAME_KEYS):
                return {key: str(value[key]) for key in _NAME_KEYS if key in value}
    return None


def _is_of_a_loader(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.utils.data", "detectron2.data.common"))


class SampleError(ExceptionWrapper):
    """Carries a worker's error to the training process as torch's wrapper does, with the failing sample."""

    record: dict[str, str] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with log_errors("find the sample that failed"):
            self.record = record_being_mapped(frames_of(error_in_flight()))


def workers_naming_samples() -> AbstractContextManager[None]:
    """Have the workers that start inside the block send a `SampleError`."""

    def construct(original: Original, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        with assigned(loader, "worker_init_fn", partial(_start_worker, loader.worker_init_fn)):
            original(iterator, loader, *args, **kwargs)

    return wrapped(dataloader._MultiProcessingDataLoaderIter, "__init__", construct)


def _start_worker(own: Callable[[int], None] | None, number: int) -> None:
    """Install `SampleError` in a new worker, and call the loader's own `worker_init_fn`."""
    worker.ExceptionWrapper = SampleError
    if own:
        own(number)
