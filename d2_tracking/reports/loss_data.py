"""Loaders of validation images with their targets."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

from detectron2.config import CfgNode, instantiate
from detectron2.data import DatasetMapper, MapDataset, build_detection_test_loader
from detectron2.engine import TrainerBase
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..compat import loaders
from ..compat.configs import Config
from . import mapper_copy, randomness


def test_loaders(trainer: TrainerBase | None, cfg: Config | None) -> dict[str, Any]:
    """Return a loader for each test set of a trainer's yacs config or a LazyConfig."""
    if isinstance(cfg, CfgNode) and cfg.DATASETS.TEST:
        build = getattr(trainer, "build_test_loader", build_detection_test_loader)
        return {name: with_targets(build(cfg, name), trainer, cfg) for name in cfg.DATASETS.TEST}
    if cfg is not None and "test" in cfg.get("dataloader", ()):
        return {"": with_targets(instantiate(cfg["dataloader"].test), trainer, cfg)}
    raise ValueError("no config names a test set; give ValidationLossHook a data_loader")


def with_targets(loader: DataLoader, trainer: TrainerBase | None, cfg: Config | None) -> Any:
    """Return a loader of the same images and shards, with training's targets and the test's augmentations."""
    found = loaders.mapped(loader)
    if found is None or not _is_indexed(loader):
        raise ValueError("the test loader is not one of detectron2's; give ValidationLossHook a data_loader")
    records, test_mapper = found
    mapper = _training_mapper(trainer, cfg)
    if isinstance(mapper, DatasetMapper) and isinstance(test_mapper, DatasetMapper):
        mapper = copy.copy(mapper)
        mapper.augmentations = test_mapper.augmentations
    return _like(loader, MapDataset(records, mapper))


def repeatable(loader: DataLoader) -> Any:
    """Return a loader that treats an image alike on every rank, at every validation, leaving no trace."""
    if type(loader) is not DataLoader or not _is_indexed(loader):
        return loader
    return _like(loader, _Seeded(loader.dataset))


def _training_mapper(trainer: TrainerBase | None, cfg: Config | None) -> Any:
    if found := loaders.mapped(getattr(trainer, "data_loader", None)):
        return found[1]
    if isinstance(cfg, CfgNode):
        return DatasetMapper(cfg, is_train=True)
    if cfg is not None and "mapper" in cfg.get("dataloader", {}).get("train", ()):
        return instantiate(cfg["dataloader"].train.mapper)
    raise ValueError("neither a trainer nor a config has a training mapper; use ValidationLossHook")


def _is_indexed(loader: DataLoader) -> bool:
    return getattr(loader, "batch_sampler", None) is not None and not isinstance(
        loader.dataset, IterableDataset
    )


def _like(loader: DataLoader, dataset: Any) -> Any:
    kept = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
    return DataLoader(dataset, **{name: getattr(loader, name) for name in kept})


class _Seeded(Dataset):
    """Loads each image from a seed of its own, with a copy of the data set's mapper.

    The seed also goes to the generators that the mapper holds, as albumentations 2 has them.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        load, generators = self._copy
        with randomness.preserved():
            randomness.seed(int(index), generators)
            return load(index)

    @cached_property
    def _copy(self) -> tuple[Callable[[int], Any], list[Any]]:
        """The copy's `__getitem__` and its generators. They are made in the process that loads."""
        found = loaders.mapped(self._dataset)
        if type(self._dataset) is not MapDataset or not found:
            return mapper_copy.copy_of(self._dataset.__getitem__)
        mapper, generators = mapper_copy.copy_of(found[1])
        return MapDataset(found[0], mapper).__getitem__, generators
