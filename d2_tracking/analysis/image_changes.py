"""Finding the test images on which two sides of a comparison differ most, from their kept matches."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np

from .matches import SCORE_THRESHOLDS, Matches

_MOST_IMAGES = 5  # Of those with more mistakes, and as many of those with fewer.


@dataclass(frozen=True)
class MistakesByImage:
    """One evaluation's missed objects and false detections on each image, at its best score threshold.

    Each run has a threshold of its own, since two equally good models may give different scores.
    """

    images: list[Any]  # Their ids.
    files: list[str]  # Empty in older runs.
    missed: Any  # (I,) for I images.
    false: Any  # (I,)

    @classmethod
    def of(cls, matches: Matches) -> "MistakesByImage | None":
        """Count the mistakes at IoU 0.5, or return None if the evaluator had no such threshold."""
        at_50 = np.flatnonzero(np.isclose(matches.thresholds, 0.5))
        if not len(at_50):
            return None
        outcome = matches.outcome[at_50[0]]  # (D,)

        def f1(threshold: float) -> float:
            kept = outcome[matches.detection_score > threshold]
            return float(2 * (kept == 1).sum() / ((kept >= 0).sum() + len(matches.object_image)))

        def per_image(images: Any) -> Any:
            return np.bincount(images, minlength=len(matches.images))

        is_kept = matches.detection_score > max(reversed(SCORE_THRESHOLDS), key=f1)
        found = per_image(matches.detection_image[is_kept & (outcome == 1)])
        false = per_image(matches.detection_image[is_kept & (outcome == 0)])
        return cls(matches.images, matches.files, per_image(matches.object_image) - found, false)


@dataclass(frozen=True)
class ImageChange:
    """One image's mistakes. Each list has the baseline's count and then the other side's."""

    file: str
    missed: list[float]  # For a group of seeds, these are means.
    false: list[float]

    @property
    def change(self) -> float:
        """How many more mistakes the other side makes."""
        return self.missed[1] + self.false[1] - self.missed[0] - self.false[0]


def changed_most(baseline: Sequence[MistakesByImage], other: Sequence[MistakesByImage]) -> list[ImageChange]:
    """Return the images with the most added mistakes and those with the most removed, by falling `change`."""
    change = _mean_mistakes(other) - _mean_mistakes(baseline)  # (I,)
    rising = np.argsort(change, kind="stable").tolist()
    more = [image for image in rising[::-1][:_MOST_IMAGES] if change[image] > 0]
    fewer = [image for image in rising[:_MOST_IMAGES] if change[image] < 0]
    files = next((each.files for each in (*other, *baseline) if each.files), None)
    changes = []
    for image in [*more, *reversed(fewer)]:
        missed = [mean(int(each.missed[image]) for each in side) for side in (baseline, other)]
        false = [mean(int(each.false[image]) for each in side) for side in (baseline, other)]
        file = files[image] if files else f"image {other[0].images[image]}"
        changes.append(ImageChange(file, missed, false))
    return changes


def _mean_mistakes(side: Sequence[MistakesByImage]) -> Any:
    return np.mean([each.missed + each.false for each in side], axis=0)
