"""Reading from an error's frames whether a data loader has raised it, and on which sample."""

import inspect
import time
from collections.abc import Mapping
from itertools import dropwhile, islice
from types import FrameType
from typing import Any

from detectron2.data import MapDataset, ToIterableDataset, samplers

_SEEDED_SAMPLERS = ("TrainingSampler", "RandomSubsetTrainingSampler", "RepeatFactorTrainingSampler")
_DYING_SECONDS = 2


def is_loading(frames: list[FrameType]) -> bool:
    """Return whether an error's frames lead through a loader."""
    return any(_is_of_a_loader(frame) for frame in frames)


def relayed_error(frames: list[FrameType]) -> Any:
    """Return the `ExceptionWrapper` in which an error has come from a worker, or None."""
    is_relayed = is_loading(frames) and frames[-1].f_code.co_name == "reraise"
    return frames[-1].f_locals.get("self") if is_relayed else None


def worker_signal(frames: list[FrameType]) -> int | None:
    """Return the signal that has killed a worker of the loader that an error's frames lead through.

    A dying worker's connections break before torch learns of its death, so this waits a moment for that.
    """
    workers = getattr(_loader_iterator(frames), "_workers", ())
    deadline = time.monotonic() + _DYING_SECONDS
    while workers and all(each.is_alive() for each in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    return next((-each.exitcode for each in workers if (each.exitcode or 0) < 0), None)


def record_being_mapped(frames: list[FrameType]) -> dict[str, str] | None:
    """Return the `file_name` or `image_id` of the sample on which an error's frames were working."""
    # The variables of a generator, such as the one that groups samples, hold those that came before.
    inner = [each for each in dropwhile(lambda each: not _is_of_a_loader(each), frames) if not _yields(each)]
    if reading := [frame for frame in inner if frame.f_code.co_name == "read_image"]:
        return {"file_name": str(reading[0].f_locals.get("file_name"))}
    for frame in inner:
        values = list(frame.f_locals.values())
        for value in [*values, *(each[0] for each in values if type(each) is tuple and each)]:
            if isinstance(value, dict) and (names := names_in(value)):
                return names
    return None


def records_of_failed_task(frames: list[FrameType]) -> list[dict[str, str]]:
    """Return the samples that a worker was given when it failed, by drawing the sampler's indices again.

    That is possible for detectron2's training loaders, whose samplers have a seed of their own.
    """
    iterator = _loader_iterator(frames)
    dataset = getattr(iterator, "_dataset", None)
    if type(dataset) is not ToIterableDataset or not getattr(iterator, "_in_order", True):
        return []
    assert iterator is not None and dataset is not None
    mapped, sampler = dataset.dataset, dataset.sampler
    is_seeded = any(type(sampler) is getattr(samplers, name, None) for name in _SEEDED_SAMPLERS)
    is_dealt_out = dataset.shard_sampler and getattr(dataset, "shard_chunk_size", 1) in (1, _size(iterator))
    if not (is_seeded and is_dealt_out and type(mapped) is MapDataset):
        return []
    task, size, workers = iterator._rcvd_idx - 1, _size(iterator), iterator._num_workers
    if getattr(dataset, "shard_chunk_size", 1) == size:  # Main deals the indices out by whole batches.
        indices = islice(sampler, task * size, (task + 1) * size)
    else:
        first = task // workers * workers * size + task % workers
        indices = islice(sampler, first, first + size * workers, workers)
    return [names_in(mapped._dataset[int(index)]) for index in indices]


def names_in(record: Any) -> dict[str, str]:
    keys = ("file_name", "image_id") if isinstance(record, Mapping) else ()
    return {key: str(record[key]) for key in keys if key in record}


def _loader_iterator(frames: list[FrameType]) -> Any:
    return next((each.f_locals["self"] for each in frames if each.f_code.co_name == "_next_data"), None)


def _size(iterator: Any) -> int:
    return int(getattr(iterator._index_sampler, "batch_size", 1))


def _yields(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_of_a_loader(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.utils.data", "detectron2.data.common"))
