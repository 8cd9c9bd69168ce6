"""Loaders of validation images with their targets."""

import copy
from typing import Any

from detectron2.config import CfgNode, instantiate
from detectron2.data import DatasetMapper, MapDataset, build_detection_test_loader
from detectron2.engine import TrainerBase
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..compat import loaders
from ..compat.configs import Config
from . import mapper_state, randomness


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
    if type(loader.dataset) is MapDataset and (found := loaders.mapped(loader)):
        mapper = mapper_state.duplicate(found[1])
        return _like(loader, _Seeded(MapDataset(found[0], mapper)))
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
    """Seeds by image. That includes the generators of a mapper's own, as albumentations 2 has them."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._generators: list[Any] | None = None  # Found late: a spawned worker has global ones of its own.

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        if self._generators is None:
            found = loaders.mapped(self._dataset)
            self._generators = mapper_state.generators_of(found[1] if found else self._dataset)
        with randomness.preserved(self._generators):
            randomness.seed(int(index), self._generators)
            return self._dataset[index]
