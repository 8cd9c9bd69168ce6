"""Using random generators without training noticing."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@contextmanager
def preserved(own: Sequence[Any] = ()) -> Iterator[None]:
    """Put back the state of the global generators, and of those given."""
    restorers = list(map(_restorer, _with_global(own)))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def seed(value: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators with the value, and each of those given with another that depends on it."""
    seeds = np.random.SeedSequence(value).generate_state(len(own)).tolist()
    for generator, number in [*zip(own, seeds, strict=True), *((each, value) for each in _with_global(()))]:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number)


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, random.SystemRandom):
        return lambda: None  # It has no state.
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _with_global(own: Sequence[Any]) -> list[Any]:
    # `torch.manual_seed` would queue a seed for a CUDA that is not in use yet, and that cannot be undone.
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [*own, random, np.random, torch.default_generator, *on_gpus]
