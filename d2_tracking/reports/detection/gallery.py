"""Which images a detection report shows, and what is on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from ...journal.redaction import redact
from ...recording.image_store import Picture
from ..report import PICTURES, spread
from .drawing import Figure, Side, compare
from .files import ImageFiles
from .matching import Matching
from .suspects import Suspect


@dataclass(frozen=True)
class Gallery:
    """Chooses the images of a report, and the objects and detections to draw on them.

    The `lead` task says what is right and wrong. The other tasks add their masks and keypoints.
    """

    lead: Matching
    tasks: Mapping[str, Matching]
    names: Sequence[str]
    limbs: Sequence[Sequence[Sequence[int]]]  # For each class.
    files: ImageFiles

    def pictures(self, suspects: Sequence[Suspect]) -> Iterator[tuple[str, int, Callable[[], Picture]]]:
        """Yield each picture's kind and number, with a function that draws it."""
        lead, count = self.lead, len(self.lead.images)
        labelled = np.unique(lead.objects.image[~lead.objects.ignored]).tolist()
        mistakes = np.bincount(lead.objects.image[lead.missed], minlength=count)
        mistakes += np.bincount(lead.detections.image[lead.false], minlength=count)
        worst = [image for image in np.argsort(-mistakes, kind="stable")[:PICTURES] if mistakes[image]]
        for kind, images in (("predictions", spread(labelled)), ("worst images", worst)):
            yield from ((kind, number, self._outcome(image)) for number, image in enumerate(images, 1))
        for number, suspect in enumerate(suspects[:PICTURES], 1):
            yield "suspect labels", number, self._suspicion(suspect)

    def _outcome(self, image: int) -> Callable[[], Picture]:
        lead = self.lead
        truth = self._figures("objects", image, ~lead.objects.ignored, lead.missed.__getitem__)
        predicted = self._figures("detections", image, lead.shown, lead.false.__getitem__)
        missed, false = (f"{sum(f.is_marked for f in side)} of {len(side)}" for side in (truth, predicted))
        right = Side(f"Predictions: {false} false", f"score ≥ {lead.threshold:.2f}", predicted)
        return self._drawing(image, f"Ground truth: {missed} missed", truth, right)

    def _suspicion(self, suspect: Suspect) -> Callable[[], Picture]:
        lead, image = self.lead, self.lead.detections.image[suspect.detection]
        truth = self._figures("objects", image, ~lead.objects.ignored, lambda at: at == suspect.object)
        only = np.arange(len(lead.detections)) == suspect.detection
        (claim,) = self._figures("detections", image, only, only.__getitem__)
        right = Side(
            suspect.reason.capitalize(), f"{claim.label}, with a score of {claim.score:.2f}", [claim]
        )
        return self._drawing(image, "Ground truth", truth, right)

    def _drawing(self, image: int, title: str, truth: list[Figure], right: Side) -> Callable[[], Picture]:
        key = self.lead.images[image]
        path = self.files.path(key)
        return partial(
            compare, path, self.files.size(key), Side(title, PurePath(redact(path)).name, truth), right
        )

    def _figures(self, side: str, image: int, is_shown: Any, is_marked: Callable[[int], Any]) -> list[Figure]:
        shapes = getattr(self.lead, side)
        # All tasks of an evaluation have the same objects and detections, in the same order.
        others = {task: getattr(matching, side) for task, matching in self.tasks.items()}
        others = {task: each for task, each in others.items() if len(each) == len(shapes)}
        return [
            Figure(
                box=shapes.box[place].tolist(),
                class_id=int(shapes.label[place]),
                label=self.names[shapes.label[place]],
                score=float(shapes.score[place]) if side == "detections" else None,
                is_marked=bool(is_marked(place)),
                mask=others["segm"].mask(place) if "segm" in others else None,
                keypoints=others["keypoints"].outline[place] if "keypoints" in others else None,
                limbs=self.limbs[shapes.label[place]],
            )
            for place in shapes.on(image)
            if is_shown[place]
        ]
