"""Using random generators without training noticing."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@contextmanager
def preserved() -> Iterator[None]:
    """Put back the state of the global generators when the block is left."""
    python = random.getstate()
    numpy = np.random.get_state()
    of_torch = [(generator, generator.get_state()) for generator in _torch_generators()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in of_torch:
            generator.set_state(state)


def seed(value: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators with the value, and each of those given with another that depends on it."""
    for generator in (random, np.random, *_torch_generators()):
        _seed_one(generator, value)
    seeds = np.random.SeedSequence(value).generate_state(len(own)).tolist()
    for generator, number in zip(own, seeds, strict=True):
        _seed_one(generator, number)


def _seed_one(generator: Any, value: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    else:
        generator.seed(value)


def _torch_generators() -> list[torch.Generator]:
    # `torch.manual_seed` would queue a seed for a CUDA that is not in use yet, and that cannot be undone.
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]
