"""The inside of torch's and detectron2's data loaders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import dataloader

from .patches import Around, wrapped


def innermost_dataset(loader: Any) -> Any:
    """Return the records under the loader's layers of batching, sampling and mapping."""
    while (inner := getattr(loader, "dataset", getattr(loader, "_dataset", None))) is not None:
        loader = inner
    return loader


def around_fetching(around: Around) -> AbstractContextManager[None]:
    """Wrap `next` of every `DataLoader`'s iterator."""
    return wrapped(dataloader._BaseDataLoaderIter, "__next__", around)


def workers_of(iterator: Any) -> int:
    return int(iterator._num_workers)


def starting_workers_with(start: Callable[..., None]) -> AbstractContextManager[None]:
    """Have each new worker call `start` with the loader's own `worker_init_fn` and the worker's id."""

    def construct(
        original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        own = loader.worker_init_fn
        loader.worker_init_fn = partial(start, own)
        try:
            original(iterator, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = own

    return wrapped(dataloader._MultiProcessingDataLoaderIter, "__init__", construct)
