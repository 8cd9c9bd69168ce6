"""The mean of a model's training losses over a data set, leaving no trace in training."""

import math
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from detectron2.utils import comm
from torch.nn import Module
from torch.utils.data import DataLoader

from ..compat import validation
from ..delivery.boundary import contain
from ..plumbing.messages import logger, warn_once
from ..recording.names import validation_series
from . import loss_data, randomness

Losses = dict[str, float]


def validation_losses(
    model: Module, get_loaders: Callable[[], Mapping[str, DataLoader]], iteration: int, together: bool = True
) -> dict[str, Losses]:
    """Return the mean losses for each of the loaders, or nothing after a fault on any rank.

    With `together`, every rank must call this. Each then makes one collective call, whatever went wrong.
    """
    share: dict[str, list[Losses]] = {}
    faults: list[str] = []
    with (
        contain(
            "compute the validation loss", lambda error: faults.append(f"{type(error).__name__}: {error}")
        ),
        randomness.preserved(),
    ):
        for name, loader in get_loaders().items():
            share[name] = _per_image(model, loss_data.repeatable(loader), iteration)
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
    original = validation.ModelState(model)
    with torch.no_grad(), validation.scratch_storage(iteration), validation.alone():
        try:
            _prepare(model)
            prepared = validation.ModelState(model)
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
        if validation.is_noisy(module):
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
    randomness.seed(
        zlib.crc32(ascii(image.get("image_id", os.path.basename(image.get("file_name", "")))).encode())
    )
    result = model(sample)
    if isinstance(result, torch.Tensor):
        return {"total_loss": float(result)}
    return {name: float(value) for name, value in result.items()}


def _mean(values: list[float]) -> float:
    """Sum exactly, so that the order of the shards cannot matter."""
    return (math.fsum(values) if all(map(math.isfinite, values)) else sum(values)) / len(values)
