"""Using the global random generators without training noticing."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def preserved() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in _generators()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    for generator in _generators():
        generator.manual_seed(value)


def _generators() -> list[Any]:
    # `torch.manual_seed` would queue a seed for a CUDA that is not in use yet, and that cannot be undone.
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
