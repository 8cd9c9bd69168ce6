"""`ValidationLossHook`, and the mean of a model's training losses over a validation set.

Computing it leaves no trace in training: the model's state and the random generators are put back, and the
images go through a copy of the training's mapper.
"""

import copy
import inspect
import io
import math
import os
import pickle
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from numbers import Integral
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from detectron2.config import CfgNode, instantiate
from detectron2.data import DatasetMapper, MapDataset, build_detection_test_loader
from detectron2.data.samplers import InferenceSampler
from detectron2.engine import BestCheckpointer, PeriodicWriter, TrainerBase
from detectron2.utils import comm
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..core.dispatcher import dispatcher, on
from ..core.events import Evaluation
from ..core.feature import EvaluationFeature
from ..core.naming import validation_series
from ..delivery.faults import log_errors
from ..upstream import configs, evaluators, loaders, models, side_effects, trainers
from ..upstream.configs import Config
from ..upstream.events import EvaluationEnded, Loop
from ..upstream.side_effects import GENERATORS, random_state_preserved, seed_generators
from ..upstream.trainers import PeriodicEvaluation
from ..util import logger, warn_once

_LOADER = "build_detection_test_loader(cfg, name, mapper=DatasetMapper(cfg, is_train=True))"
_READERS = (PeriodicWriter, BestCheckpointer)

Losses = dict[str, float]

_NOT_COPIED = (type, np.ndarray, torch.Tensor, torch.nn.Module, TrainerBase)
_LONGEST_COPIED = 256  # A longer list or dict is data, such as the records that a mosaic draws from.


class ValidationLossHook(PeriodicEvaluation):
    """Puts `validation/total_loss` and its parts into the storage, whenever `EvalHook` would evaluate.

    Register it on every rank. Training goes exactly as it would without it.
    """

    def __init__(self, period: int, data_loader: Any = None, model: torch.nn.Module | None = None) -> None:
        """
        Args:
            period: iterations between validations. With 0, only after training.
            data_loader: yields this rank's share of the images once, with their targets. By default the
                test sets of the trainer's config.
            model: by default the trainer's.
        """
        if not isinstance(period, int | Integral) or isinstance(period, bool) or period < 0:
            raise ValueError(f"period must be a whole number of iterations, 0 or more, not {period!r}.")
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(data_loader, str):
            raise TypeError(f"data_loader must be a loader, not a data set's name. Use {_LOADER}.")
        if data_loader is not None:
            try:
                len(data_loader)
            except TypeError:
                raise ValueError(
                    f"data_loader has no length, and a training loader never ends. Use {_LOADER}."
                ) from None
        self._period = period
        self._loaders: Mapping[str, Any] | None = None if data_loader is None else {"": data_loader}
        self._model = model

    def before_train(self) -> None:
        if self._loaders is None and getattr(self.trainer, "cfg", None) is None:
            raise ValueError(
                "This trainer has no `cfg` to name a test set. Give ValidationLossHook a data_loader."
            )
        hooks = trainers.hooks(self.trainer)
        if sum(isinstance(hook, ValidationLossHook) for hook in hooks) > 1:
            raise ValueError(
                "Two ValidationLossHooks would overwrite each other's series. "
                "Register one, and list the data sets in cfg.DATASETS.TEST."
            )
        # `register_hooks` appends, and what is put after a reader's turn is dropped or judged a period late.
        # Moving up is safe while the trainer walks the list: all that is passed has had its turn.
        place = hooks.index(self) if self in hooks else 0
        if readers := [at for at, hook in enumerate(hooks[:place]) if isinstance(hook, _READERS)]:
            hooks.insert(readers[0], hooks.pop(place))

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if self._period and done % self._period == 0 and done != self.trainer.max_iter:
            self._do_eval()

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # After a failure, other ranks might not answer.
            self._do_eval()

    def _do_eval(self) -> None:
        side_effects.await_metrics(self.trainer)
        model = self.trainer.model if self._model is None else self._model
        with dispatcher.observer.evaluating():
            means = _validation_losses(model, self._get_loaders, self.trainer.iter)
        for dataset, losses in means.items():
            self.trainer.storage.put_scalars(**validation_series(losses, dataset), smoothing_hint=False)

    def _get_loaders(self) -> Mapping[str, Any]:
        if self._loaders is None:
            loaders = _test_loaders(self.trainer, self.trainer.cfg)
            self._loaders = loaders if len(loaders) > 1 else {"": next(iter(loaders.values()))}
        return self._loaders


class ValidationLoss(EvaluationFeature):
    """Follows an evaluation with the loss on the same images.

    It decides only by what every rank knows, since all of them must join the collective, or none.
    """

    purpose = "record the validation loss"

    def __init__(
        self, evaluation: Evaluation, loop: Loop | None, last_trainer: TrainerBase | None, cfg: Config | None
    ) -> None:
        """
        Args:
            loop: the one in which the evaluation happens, if any.
            last_trainer: lends its mapper, if the loop has no trainer.
            cfg: the config that the script has set up last, for want of the trainer's or the caller's.
        """
        super().__init__(evaluation)
        self._training_loop = loop
        self._last_trainer = last_trainer
        self._cfg = cfg

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        start = event.start
        loop = self._training_loop
        trainer = loop.trainer if loop else None
        has_hook = trainers.has_hook(trainer, ValidationLossHook)
        if event.error or has_hook or start.evaluator is None or models.is_tta(start.model):
            return
        if trainer and event.follows_error:
            return
        cfg = next((each for each in (configs.of(trainer), start.cfg) if each is not None), self._cfg)
        # Someone who evaluates on one rank alone gives it all the images, or tells the evaluator.
        sampler = getattr(getattr(start.loader, "batch_sampler", None), "sampler", None)
        together = isinstance(sampler, InferenceSampler) and all(
            map(evaluators.is_distributed, evaluators.members(start.evaluator))
        )
        side_effects.await_metrics(trainer)
        means = _validation_losses(
            start.model,
            lambda: {"": _with_targets(start.loader, trainer or self._last_trainer, cfg)},
            int(loop.storage.iter) if loop else 0,
            together,
        )
        if not means:
            return
        # Hooks such as `BestCheckpointer` read the storage before the evaluation has its name.
        is_one_of_several = cfg is not None and start.dataset and len(configs.test_sets(cfg)) > 1
        early = validation_series(means[""], start.dataset if is_one_of_several else None)
        if loop and loop.has_started and early.keys().isdisjoint(trainers.put_now(loop.storage)):
            loop.storage.put_scalars(**early, smoothing_hint=False)
            self.evaluation.provisional = list(early)
        self.evaluation.losses = means[""]


def _validation_losses(
    model: Module, get_loaders: Callable[[], Mapping[str, DataLoader]], iteration: int, together: bool = True
) -> dict[str, Losses]:
    """Return the mean losses for each of the loaders, or nothing after a fault on any rank.

    With `together`, every rank must call this. Each then makes one collective call, whatever went wrong.
    """
    share: dict[str, list[Losses]] = {}
    faults: list[str] = []
    with (
        log_errors(
            "compute the validation loss", lambda error: faults.append(f"{type(error).__name__}: {error}")
        ),
        random_state_preserved(),
    ):
        for name, loader in get_loaders().items():
            share[name] = _per_image(model, repeatable(loader), iteration)
    shares = comm.all_gather((share, faults)) if together else [(share, faults)]
    if faults := [fault for _, found in shares for fault in found]:
        warn_once(
            f"Tracking could not compute the validation loss ({faults[0]}). Training goes on.", __name__
        )
        return {}
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for share, _ in shares:
        for name, images in share.items():
            for losses in images:
                for key, value in {**losses, "total_loss": sum(losses.values())}.items():
                    values[name][key].append(value)
    means = {name: {key: _mean(each) for key, each in found.items()} for name, found in values.items()}
    for name, found in means.items():
        series = validation_series(found, name)
        logger.info("%s", "  ".join(f"{key}: {value:.4g}" for key, value in series.items()))
    return means


def _per_image(model: Module, loader: DataLoader, iteration: int) -> list[Losses]:
    while isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module  # Its forward pass broadcasts buffers, which uneven shards would deadlock on.
    original = side_effects.ModelState(model)
    with torch.no_grad(), side_effects.scratch_storage(iteration), side_effects.alone():
        try:
            _prepare(model)
            prepared = side_effects.ModelState(model)
            found = []
            for sample in _samples(loader):
                found.append(_losses(model, sample))
                prepared.restore()  # Or an image's loss would depend on those before it on its rank.
            return found
        finally:
            original.restore(thorough=True)


def _prepare(model: Module) -> None:
    if not model.training:
        model.train()
    for module in model.modules():
        if side_effects.is_noisy(module):
            module.training = False
        if getattr(module, "vis_period", 0):
            module.vis_period = 0


def _samples(loader: DataLoader) -> Iterator[Any]:
    """Yield single images, since padding and normalising make a loss depend on the rest of its batch."""
    for batch in loader:
        if isinstance(batch, list) and all(isinstance(each, dict) for each in batch):
            yield from ([each] for each in batch)
        else:
            yield batch


def _losses(model: Module, sample: Any) -> Losses:
    image = sample[0] if isinstance(sample, list) and isinstance(sample[0], dict) else {}
    if set(image) >= {"image"} and set(image) <= {"image", "file_name", "image_id", "height", "width"}:
        raise ValueError("the images come without targets; they need labels and a mapper with is_train=True")
    # Anchors and proposals are sampled at random.
    seed_generators(
        zlib.crc32(ascii(image.get("image_id", os.path.basename(image.get("file_name", "")))).encode())
    )
    result = model(sample)
    if isinstance(result, torch.Tensor):
        return {"total_loss": float(result)}
    return {name: float(value) for name, value in result.items()}


def _mean(values: list[float]) -> float:
    """Sum exactly, so that the order of the shards cannot matter."""
    return (math.fsum(values) if all(map(math.isfinite, values)) else sum(values)) / len(values)


def _test_loaders(trainer: TrainerBase | None, cfg: Config | None) -> dict[str, Any]:
    """Return a loader for each test set of a trainer's yacs config or a LazyConfig."""
    if isinstance(cfg, CfgNode) and cfg.DATASETS.TEST:
        build = getattr(trainer, "build_test_loader", build_detection_test_loader)
        return {name: _with_targets(build(cfg, name), trainer, cfg) for name in cfg.DATASETS.TEST}
    if cfg is not None and "test" in cfg.get("dataloader", ()):
        return {"": _with_targets(instantiate(cfg["dataloader"].test), trainer, cfg)}
    raise ValueError("no config names a test set; give ValidationLossHook a data_loader")


def _with_targets(loader: DataLoader, trainer: TrainerBase | None, cfg: Config | None) -> Any:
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
        with random_state_preserved():
            seed_generators(int(index), generators)
            return load(index)

    @cached_property
    def _copy(self) -> tuple[Callable[[int], Any], list[Any]]:
        """The copy's `__getitem__` and its generators. They are made in the process that loads."""
        found = loaders.mapped(self._dataset)
        if type(self._dataset) is not MapDataset or not found:
            return _copy_of_mapper(self._dataset.__getitem__)
        mapper, generators = _copy_of_mapper(found[1])
        return MapDataset(found[0], mapper).__getitem__, generators


def _copy_of_mapper(function: Any) -> tuple[Any, list[Any]]:
    """Return a copy of a mapper or another callable, and the random generators of that copy.

    It is pickled, as for a spawned loader worker, together with its closure and the globals that it names.
    Arrays, models, the items of long lists and whatever cannot be pickled stay shared with the original.
    """
    if inspect.isfunction(type(function).__call__):
        function = function.__call__  # cloudpickle copies a method's globals, and not those of a class.
    pickler = _Pickler(stream := io.BytesIO())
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
    return Unpickler(stream).load(), [each for each in stand_ins.values() if isinstance(each, GENERATORS)]


class _Pickler(cloudpickle.Pickler):
    """Keeps generators and what is shared out of the pickle, each with the object that stands in for it."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.kept: dict[int, tuple[Any, Any]] = {}  # By id. Holding the original keeps that id unique.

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
