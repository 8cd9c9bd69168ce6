"""Evaluations of two simulated models, whose true difference in AP is known."""

import numpy as np

from d2_tracking.analysis import bootstrap
from d2_tracking.analysis.matches import Matches


def two_models(rng, images):
    """Both find the same images hard, and the second is a little better. Three objects are in each."""
    image = np.repeat(np.arange(images), 3)
    label = rng.integers(2, size=len(image))
    ease = rng.normal(size=images)[image] + rng.normal(0, 0.5, len(image))
    for skill in (0.3, 0.5):
        strength = ease + skill + rng.normal(0, 0.5, len(image))
        score = strength + rng.normal(size=len(image))
        order = np.lexsort([-score, label])
        found = image[order], label[order], score[order], (strength[order] > 0)[None].astype(np.int8)
        about = "val", "bbox", 0, 1, 0, "", ["a", "b"], list(range(images)), [0.5], np.linspace(0, 1, 101)
        yield Matches(*about, image, label, *found)


def coverage(images, trials):
    """Returns the share of test sets of this size whose interval holds the difference on a million images."""
    rng, many = np.random.default_rng(0), 10**6
    first, second = (
        bootstrap.weighted(each, np.ones((1, many), np.int32)).mean() for each in two_models(rng, many)
    )
    covered = 0
    for _ in range(trials):
        one, other = (bootstrap.resampled(each) for each in two_models(rng, images))
        low, high = bootstrap.interval(bootstrap.mean_of_classes(other - one))
        covered += low <= second - first <= high
    return covered / trials
