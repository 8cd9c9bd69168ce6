"""The intervals against a simulated truth. `benchmarks/coverage.py` has more cases and more trials."""

from dataclasses import replace

import numpy as np
import pytest

from d2_tracking.analysis import intervals
from d2_tracking.analysis.matches import weighted
from tests.support.simulated import Images, World, coverage


@pytest.mark.parametrize(
    "tail, degrees, expected",
    [(0.025, 1, 12.706), (0.025, 2, 4.303), (0.025, 9, 2.262), (0.001, 20, 3.552), (0.025, 10**5, 1.960)],
)
def test_the_quantiles_are_those_of_the_tables(tail, degrees, expected):
    assert intervals.t_quantile(tail, degrees) == pytest.approx(expected, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [
        World(10, shares=(1,)),
        World(60, shares=(0.8, 0.03), crowding=0, noise=1),
        World(60, shares=(1,), crowding=0, skills=(1, 1), noise=0, lapses=0.04),
        World(30, shares=(1,), noise=0.1, seeds=(2, 4), spreads=(0.6, 0.02)),
        World(30, shares=(1,), skills=(1, 1), choices=5),
    ],
    ids=["few images", "a rare class", "rare failures", "unequal groups", "the best of several"],
)
def test_the_intervals_hold_the_truth(world):
    given, held = coverage(world, trials=100, population=50_000)
    assert given[0] == 100
    assert (held >= 0.935 * given).all()


def test_an_interval_over_many_images_is_no_wider_than_it_must_be():
    world = World(300, shares=(1,), crowding=0)
    rng = np.random.default_rng(0)
    test_sets = [Images(world, rng) for _ in range(300)]
    pairs = [[images.matches(side, 0, rng) for side in (0, 1)] for images in test_sets]
    once = np.ones((1, world.images), np.int32)
    spread = np.std([weighted(other, once) - weighted(one, once) for one, other in pairs])
    errors = [
        intervals.image_errors(*([intervals.resampled(each)] for each in pair))[0] for pair in pairs[:10]
    ]
    assert np.mean([error.margin() for error in errors]) == pytest.approx(1.96 * spread, rel=0.15)


def test_a_class_with_one_object_has_no_interval_and_widens_that_of_the_whole():
    rng = np.random.default_rng(0)
    images = Images(World(100, shares=(1, 0), crowding=0), rng)
    images.label[0] = 1
    found = images.matches(0, 0, rng)
    is_rare = found.detection_class == 1
    sides = [replace(found, outcome=np.where(is_rare, 0, found.outcome)) for _ in range(2)]
    sides[1].outcome[:, is_rare] = 1
    whole, per_class = intervals.image_errors(*([intervals.resampled(each)] for each in sides))
    assert intervals.between_checkpoints(100, per_class["class 1"]) == intervals.Change(100)
    assert intervals.between_checkpoints(50, whole).low < 0


def test_seeds_that_all_agree_claim_no_certainty():
    assert intervals.between_groups([30, 30], [31, 31, 31], None) == intervals.Change(1)


def test_the_size_of_a_batch_does_not_change_the_resamples(monkeypatch):
    """Two runs with different numbers of detections must still be paired."""
    rng = np.random.default_rng(0)
    kept = Images(World(images=31), rng).matches(0, 0, rng)
    at_once = intervals.resampled(kept).ap
    monkeypatch.setattr(intervals, "_FEW_DETECTIONS", 0)
    np.testing.assert_allclose(intervals.resampled(kept).ap, at_once)
