"""The inside of torch's and detectron2's data loaders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import dataloader

from .patches import Around, wrapped


def innermost_dataset(loader: Any) -> Any:
    """Return the records under the loader's layers of batching, sampling and mapping."""
    while (inner := _layer_below(loader)) is not None:
        loader = inner
    return loader


def mapped(loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return a loader's records and their mapper, or None if it has no `MapDataset`."""
    while loader is not None and not hasattr(loader, "_map_func"):
        loader = _layer_below(loader)
    return None if loader is None else (loader._dataset, getattr(loader._map_func, "_obj", loader._map_func))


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


def _layer_below(loader: Any) -> Any:
    return getattr(loader, "dataset", getattr(loader, "_dataset", None))
