"""The loaders for the validation loss: test images with their targets, loaded alike at every validation."""

import copy
import inspect
import io
import pickle
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cached_property
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from detectron2.config import CfgNode, instantiate
from detectron2.data import DatasetMapper, MapDataset, build_detection_test_loader
from detectron2.engine import TrainerBase
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...upstream import loaders
from ...upstream.configs import Config
from ...upstream.side_effects import GENERATORS, random_state_preserved, seed_generators

# A copy of a mapper shares objects of these types with the original.
_NOT_COPIED = (type, np.ndarray, torch.Tensor, Module, TrainerBase)
_LONGEST_COPIED = 256  # A longer list or dict is data, such as the records that a mosaic draws from.


def loaders_for_test_sets(
    trainer: TrainerBase | None, cfg: Config | None, but_for: Collection[str | None] = ()
) -> dict[str, Any]:
    """Return a loader with targets for each test set of a yacs config or a LazyConfig, by name.

    A config's only test set has the name "". Of several, those in `but_for` are left out.
    """
    if isinstance(cfg, CfgNode) and cfg.DATASETS.TEST:
        build = getattr(trainer, "build_test_loader", build_detection_test_loader)
        names = [name for name in cfg.DATASETS.TEST if name not in but_for]
        by_name = {name: with_targets(build(cfg, name), trainer, cfg) for name in names}
        if len(by_name) == 1 and not but_for:
            return {"": by_name[names[0]]}
        return by_name
    if cfg is not None and "test" in cfg.get("dataloader", ()):
        return {"": with_targets(instantiate(cfg["dataloader"].test), trainer, cfg)}
    raise ValueError(
        "no config names a test set; set DATASETS.TEST, or give ValidationLossHook a data_loader"
    )


def with_targets(loader: DataLoader, trainer: TrainerBase | None, cfg: Config | None) -> Any:
    """Return a copy of a test loader that uses the training's mapper, with the test's augmentations."""
    mapped = loaders.mapped(loader)
    if mapped is None or not _is_indexed(loader):
        raise ValueError("the test loader is not one of detectron2's; give ValidationLossHook a data_loader")
    records, test_mapper = mapped
    mapper = _training_mapper(trainer, cfg)
    if isinstance(mapper, DatasetMapper) and isinstance(test_mapper, DatasetMapper):
        mapper = copy.copy(mapper)
        mapper.augmentations = test_mapper.augmentations
    return _with_dataset(loader, MapDataset(records, mapper))


def repeatable(loader: DataLoader) -> Any:
    """Return a loader that augments an image alike on every rank and at every validation.

    It leaves the state of the original's mapper alone. A subclass of `DataLoader`, or a loader that does not
    fetch by index, is returned as it is.
    """
    if type(loader) is not DataLoader or not _is_indexed(loader):
        return loader
    return _with_dataset(loader, _SeededDataset(loader.dataset))


def _training_mapper(trainer: TrainerBase | None, cfg: Config | None) -> Any:
    """Return the mapper of the trainer's loader, or else build one from the config."""
    mapped = loaders.mapped(getattr(trainer, "data_loader", None))
    if mapped:
        return mapped[1]
    if isinstance(cfg, CfgNode):
        return DatasetMapper(cfg, is_train=True)
    if cfg is not None and "mapper" in cfg.get("dataloader", {}).get("train", ()):
        return instantiate(cfg["dataloader"].train.mapper)
    raise ValueError("neither a trainer nor a config has a training mapper; use ValidationLossHook")


def _is_indexed(loader: DataLoader) -> bool:
    """Return whether a loader fetches its samples by index, in batches."""
    has_batch_sampler = getattr(loader, "batch_sampler", None) is not None
    return has_batch_sampler and not isinstance(loader.dataset, IterableDataset)


def _with_dataset(loader: DataLoader, dataset: Any) -> Any:
    """Return a new loader of `dataset`, with the same shards, batches and workers as `loader`."""
    kept = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
    return DataLoader(dataset, **{name: getattr(loader, name) for name in kept})


class _SeededDataset(Dataset):
    """Loads each image from a seed of its own, with a copy of the data set's mapper.

    The random generators that the mapper holds are seeded too. albumentations 2, for one, has its own.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        load, generators = self._copy
        with random_state_preserved():
            seed_generators(int(index), generators)
            return load(index)

    @cached_property
    def _copy(self) -> tuple[Callable[[int], Any], list[Any]]:
        """The `__getitem__` of a copy of the data set, and its generators. Each worker makes its own copy."""
        mapped = loaders.mapped(self._dataset)
        if type(self._dataset) is not MapDataset or not mapped:
            return _copy_of_mapper(self._dataset.__getitem__)
        records, original = mapped
        mapper, generators = _copy_of_mapper(original)
        return MapDataset(records, mapper).__getitem__, generators


def _copy_of_mapper(function: Any) -> tuple[Any, list[Any]]:
    """Return a copy of a mapper or another callable, and the random generators of that copy.

    The mapper is pickled, as for a spawned loader worker, with its closure and the globals that it names.
    Arrays, models, the items of long lists and whatever cannot be pickled stay shared with the original.
    """
    if inspect.isfunction(type(function).__call__):
        function = function.__call__  # cloudpickle copies a method's globals, and not those of a class.
    stream = io.BytesIO()
    pickler = _MapperPickler(stream)
    with ExitStack() as afterwards:
        module = inspect.getmodule(function)
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            afterwards.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler.dump(function)
    stand_ins = {key: stand_in for key, (_, stand_in) in pickler.kept.items()}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return stand_ins[key]

    stream.seek(0)
    generators = [each for each in stand_ins.values() if isinstance(each, GENERATORS)]
    return Unpickler(stream).load(), generators


class _MapperPickler(cloudpickle.Pickler):
    """Pickles a mapper, but keeps random generators, long containers and shared objects out of the pickle.

    Each of those has a *stand-in*, which takes its place when the pickle is loaded: a new generator, a
    shallow copy, or the object itself.
    """

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        # Each original and its stand-in, by the original's id. Holding the original keeps that id unique.
        self.kept: dict[int, tuple[Any, Any]] = {}

    def persistent_id(self, thing: Any) -> int | None:
        if id(thing) in self.kept:
            return id(thing)
        if isinstance(thing, list | deque | dict | set) and len(thing) > _LONGEST_COPIED:
            stand_in: Any = copy.copy(thing)
        elif isinstance(thing, torch.Generator):  # Older torch cannot pickle it.
            stand_in = torch.Generator(thing.device)
        elif isinstance(thing, _NOT_COPIED) or not self._can_pickle(thing):
            stand_in = thing
        elif isinstance(thing, GENERATORS):
            stand_in = copy.deepcopy(thing)
        else:
            return None
        self.kept[id(thing)] = thing, stand_in
        return id(thing)

    def _can_pickle(self, thing: Any) -> bool:
        if isinstance(thing, FunctionType) or type(thing) in self.dispatch_table:
            return True
        try:
            thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # noqa: BLE001 (files, locks and database handles each refuse in their own way)
            return False
        return not hasattr(type(thing), "__del__")  # A copy would close what the original still uses.
