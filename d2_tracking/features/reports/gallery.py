"""The pictures of a detection report: choosing images, and drawing predictions beside the ground truth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from detectron2.data.catalog import Metadata

from ...capture.drawing import Figure, Panel, draw_figures, sheet
from ...capture.media import Picture
from ...journal.records import Box
from ...journal.redaction import redact
from ...upstream.evaluators import Annotation
from .error_kinds import Suspect
from .matching import Matching
from .photos import ImageFiles, read_photo, shown_size
from .report import PICTURES, spread
from .shapes import index_by_key


def limbs_of(category: Annotation, metadata: Metadata) -> list[tuple[int, int]]:
    """Return pairs of keypoints, counted from 0: the category's skeleton, or else the metadata's rules."""
    return _of_skeleton(category) or _of_rules(metadata)


def _of_skeleton(category: Annotation) -> list[tuple[int, int]]:
    """COCO counts keypoints from 1. Some labelling tools count from 0, or give names."""
    pairs = [[str(end) for end in pair] for pair in category.get("skeleton") or () if len(pair) == 2]
    ends = {end for pair in pairs for end in pair}
    places = index_by_key(map(str, category.get("keypoints") or ()))
    if all(map(str.isdecimal, ends)):
        first = 0 if "0" in ends else 1
        places = {end: int(end) - first for end in ends}
    return [(places[one], places[other]) for one, other in pairs if {one, other} <= set(places)]


def _of_rules(metadata: Metadata) -> list[tuple[int, int]]:
    places = index_by_key(metadata.get("keypoint_names") or ())
    rules = metadata.get("keypoint_connection_rules") or ()
    return [(places[one], places[other]) for one, other, *_ in rules if {one, other} <= set(places)]


@dataclass(frozen=True)
class Side:
    title: str
    subtitle: str
    figures: Sequence[Figure]


def _draw_sides(file: str, size: tuple[int, int], truth: Side, predicted: Side) -> Picture:
    """Draw both sides on the image's file. The figures refer to `size`."""
    plain = read_photo(file, shown_size(size))
    scale = max(plain.size) / max(size)
    sides = {"ground_truth": truth, "predictions": predicted}
    panels = [
        Panel(side.title, side.subtitle, draw_figures(plain, scale, side.figures)) for side in sides.values()
    ]
    layers = {name: [_box(each, scale, plain.size) for each in side.figures] for name, side in sides.items()}
    return Picture(sheet(panels), plain, layers)


def _as_corners(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y + height]


def _box(figure: Figure, scale: float, size: tuple[int, int]) -> Box:
    """Return a figure's box on the scaled image, for trackers that draw boxes themselves."""
    corners = figure.corners(scale, size).round(2)
    return Box(
        xyxy=[*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()],
        class_id=figure.class_id,
        label=figure.label,
        score=None if figure.score is None else round(figure.score, 4),
    )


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
            _draw_sides, path, self.files.size(key), Side(title, PurePath(redact(path)).name, truth), right
        )

    def _figures(self, side: str, image: int, is_shown: Any, is_marked: Callable[[int], Any]) -> list[Figure]:
        shapes = getattr(self.lead, side)
        # All tasks of an evaluation have the same objects and detections, in the same order.
        others = {task: getattr(matching, side) for task, matching in self.tasks.items()}
        others = {task: each for task, each in others.items() if len(each) == len(shapes)}
        return [
            Figure(
                box=_as_corners(*shapes.box[place].tolist()),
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
