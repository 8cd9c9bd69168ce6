"""Evaluations of simulated models whose true AP is known, and how often intervals hold a true difference."""

from dataclasses import dataclass, replace

import numpy as np

from d2_tracking.analysis import intervals
from d2_tracking.analysis.matches import Matches, weighted

_BARS = np.array([0, 0.5, 1.2])  # The strength that a detection needs, at each of three IoU thresholds.


@dataclass(frozen=True)
class World:
    """Test sets, and two configs whose models find the same images and objects hard."""

    images: int = 50
    shares: tuple[float, ...] = (0.8, 0.5)  # For each class, the share of the images that hold it.
    crowding: float = 1  # The mean number of further objects of a class, in an image that holds it.
    skills: tuple[float, float] = (0.8, 1.0)  # Of the baseline's config and of the other.
    noise: float = 0.5  # How much two models of one skill disagree about an object.
    lapses: float = 0  # The share of the images in which the other config's models find nothing.
    seeds: tuple[int, int] = (1, 1)
    spreads: tuple[float, float] = (0, 0)  # The standard deviation of each config's skill over seeds.
    choices: int = 1  # The other run counts with the best of so many evaluations of equal models.
    keeps_matches: bool = True


class Images:
    """One test set. Each image also has a thing that may be taken for an object of some class."""

    def __init__(self, world, rng):
        self.world = world
        shape = world.images, len(world.shares)
        counts = (rng.random(shape) < world.shares) * rng.geometric(1 / (1 + world.crowding), shape)
        self.image, self.label = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), shape[1])
        self.ease = rng.normal(size=world.images)[self.image] + rng.normal(0, 0.5, len(self.image))
        self.look = rng.normal(0, 0.7, len(self.image))
        self.is_lapse = (rng.random(world.images) < world.lapses)[self.image]
        self.decoy_label = rng.choice(shape[1], world.images, p=np.divide(world.shares, sum(world.shares)))
        self.decoy_look = rng.normal(size=world.images)

    def matches(self, side, luck, rng):
        """Evaluates a model of the baseline's config (0) or the other (1). `luck` is its seed's z-score."""
        world = self.world
        skill = world.skills[side] + world.spreads[side] * luck - 100 * side * self.is_lapse
        strength = self.ease + skill + rng.normal(0, world.noise, len(self.image))
        image = np.append(self.image, np.arange(world.images))
        label = np.append(self.label, self.decoy_label)
        score = np.append(strength + self.look, self.decoy_look) + rng.normal(0, world.noise, len(image))
        outcome = np.append(strength, np.full(world.images, -np.inf)) > _BARS[:, None]
        order = np.lexsort([-score, label])
        found = image[order], label[order], score[order], outcome[:, order].astype(np.int8)
        classes = [f"class {number}" for number in range(len(world.shares))]
        about = "val", "bbox", 0, 1, 0, "", classes, list(range(world.images)), _BARS.tolist()
        return Matches(*about, np.linspace(0, 1, 101).tolist(), self.image, self.label, *found)


def scores(matches):
    """Returns the AP, and then each class's."""
    (per_class,) = weighted(matches, np.ones((1, len(matches.images)), np.int32))
    return np.append(np.nanmean(per_class), per_class)


def _expected(world, side):
    """Returns a config's `scores` on very many images, as a mean over its seeds."""
    images = Images(world, np.random.default_rng(1))
    nodes, weights = np.polynomial.hermite_e.hermegauss(5 if world.spreads[side] else 1)
    found = [scores(images.matches(side, luck, np.random.default_rng(2))) for luck in nodes]
    return np.average(found, axis=0, weights=weights)


def _changes(world, images, rng):
    """Returns the change of the AP, and then each class's, as `compare` finds them."""
    sides = []
    for side, seeds in enumerate(world.seeds):
        sides.append([images.matches(side, luck, rng) for luck in rng.normal(size=seeds)])
    if world.choices > 1:
        evaluations = [images.matches(1, 0, rng) for _ in range(world.choices)]
        sides[1] = [max(evaluations, key=lambda each: scores(each)[0])]
    errors = [None]  # Over seeds alone, a class has no interval.
    if world.keeps_matches:
        whole, per_class = intervals.image_errors(*(list(map(intervals.resampled, side)) for side in sides))
        errors = [whole, *map(per_class.get, sides[0][0].classes)]
    rows = zip(*(np.transpose(list(map(scores, side))) for side in sides), errors, strict=False)
    if world.seeds != (1, 1):
        return [intervals.between_groups(*row) for row in rows]
    choices = 1, world.choices
    return [intervals.between_checkpoints(other[0] - one[0], error, choices) for one, other, error in rows]


def coverage(world, trials, population=400_000):
    """Returns, for the AP and then for each class, how many intervals were given and how many held the truth.

    The truth is the difference on `population` images. An interval over seeds alone is of the images at hand,
    so there all trials have one test set, and the truth is the mean difference on it.
    """
    rng = np.random.default_rng(0)
    if world.keeps_matches:
        large = replace(world, images=population)
        truth = _expected(large, 1) - _expected(large, 0)
        found = [_changes(world, Images(world, rng), rng) for _ in range(trials)]
    else:
        images = Images(world, rng)
        found = [_changes(world, images, rng) for _ in range(trials)]
        truth = np.mean([[change.value for change in changes] for changes in found], axis=0)
    low = np.array([[change.low for change in changes] for changes in found], float)
    high = np.array([[change.high for change in changes] for changes in found], float)
    return np.isfinite(low).sum(axis=0), ((low <= truth) & (truth <= high)).sum(axis=0)
