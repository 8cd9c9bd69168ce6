"""Validation borrows the training's mapper, whatever that keeps."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.data import build_detection_test_loader

from d2_tracking.features.validation_loss.loading import repeatable

GLOBAL = np.random.default_rng()


class Transform:
    def __init__(self):
        self.generators = {"py": random.Random(1), "np": np.random.RandomState(2)}
        self.torch = torch.Generator().manual_seed(3)

    def __call__(self):
        draws = [generator.random() for generator in self.generators.values()]
        return [*draws, torch.rand(1, generator=self.torch).item()]


class Pipeline:
    def __init__(self):
        self.steps, self.lock = [Transform(), Transform()], threading.Lock()

    def __call__(self, record):
        return [step() for step in self.steps]


class Mosaic:
    def __init__(self):
        self.cache, self.calls = [], 0

    def __call__(self, record):
        self.cache.append(record["id"])
        self.calls += 1
        return self.calls, list(self.cache)


def with_a_global():
    GLOBAL.bit_generator.state = np.random.default_rng(4).bit_generator.state
    return lambda record: GLOBAL.random()


def draw_from_the_global(record):
    return GLOBAL.random()


class DrawsFromTheGlobal:
    def __call__(self, record):
        return GLOBAL.random()


def reseeded(mapper):
    with_a_global()
    return mapper


def counting():
    calls = []
    return lambda record: calls.append(1) or len(calls)


def with_a_closure():
    pipeline = Pipeline()
    return lambda record: pipeline(record)


RANDOM = [Pipeline, with_a_global, with_a_closure, lambda: partial(Pipeline.__call__, Pipeline())]
RANDOM += [lambda: reseeded(draw_from_the_global), lambda: reseeded(DrawsFromTheGlobal())]


def validate(mapper):
    loader = build_detection_test_loader([{"id": number} for number in range(3)], mapper=mapper)
    return list(repeatable(loader))


@pytest.mark.parametrize("make", [*RANDOM, counting, Mosaic, lambda: Mosaic().__call__])
def test_training_gets_what_it_would_have_got(make):
    def train(between):
        mapper = make()
        return [(mapper({"id": step}), between(mapper))[0] for step in range(10, 13)]

    assert train(validate) == train(id)


@pytest.mark.parametrize("make", RANDOM)
def test_each_validation_draws_the_same_and_each_image_differently(make):
    first = validate(mapper := make())
    mapper({"id": 0})
    assert validate(mapper) == first and first[0] != first[1]


def test_files_models_and_the_items_of_long_lists_are_shared_and_stay_usable(tmp_path):
    class Owner:
        def __init__(self):
            self.file = (tmp_path / "labels").open("w")

        def __del__(self):
            self.file.close()

    owner, model, records = Owner(), torch.nn.Linear(1, 1), [{"id": number} for number in range(1000)]

    def mapper(record):
        records.append(record)
        return id(owner), id(model), id(records[0])

    assert validate(mapper)[0] == [(id(owner), id(model), id(records[0]))]
    assert len(records) == 1000 and not owner.file.closed
