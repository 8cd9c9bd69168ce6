"""The pictures of a detection report: choosing images, and drawing predictions beside the ground truth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from detectron2.data.catalog import Metadata

from ...capture.drawing import DrawnObject, Panel, draw_figures, sheet
from ...capture.media import Picture
from ...journal.records import Box
from ...journal.redaction import redact
from ...upstream.evaluators import Annotation
from .error_kinds import Suspect
from .matching import Matching
from .photos import ImageFiles, read_photo, shown_size
from .report import PICTURES, evenly_spaced
from .shapes import index_by_key

Drawing = Callable[[], Picture]  # Called later, on another thread.


def limbs_of(category: Annotation, metadata: Metadata) -> list[tuple[int, int]]:
    """Return the pairs of keypoints to join with a line, counted from 0.

    They come from the category's `skeleton`, or else from the metadata's `keypoint_connection_rules`.
    """
    return _skeleton_limbs(category) or _metadata_limbs(metadata)


def _skeleton_limbs(category: Annotation) -> list[tuple[int, int]]:
    """Read a `skeleton`. COCO counts keypoints from 1. Some labelling tools count from 0, or give names."""
    pairs = [list(map(str, pair)) for pair in category.get("skeleton") or () if len(pair) == 2]
    ends = {end for pair in pairs for end in pair}
    index = index_by_key(map(str, category.get("keypoints") or ()))
    if all(map(str.isdecimal, ends)):
        first = 0 if "0" in ends else 1
        index = {end: int(end) - first for end in ends}
    return [(index[one], index[other]) for one, other in pairs if {one, other} <= index.keys()]


def _metadata_limbs(metadata: Metadata) -> list[tuple[int, int]]:
    index = index_by_key(metadata.get("keypoint_names") or ())
    rules = metadata.get("keypoint_connection_rules") or ()
    return [(index[one], index[other]) for one, other, *_ in rules if {one, other} <= index.keys()]


@dataclass(frozen=True)
class _Side:
    """The left or the right half of a picture, before it is drawn."""

    title: str
    subtitle: str
    figures: Sequence[DrawnObject]


@dataclass(frozen=True)
class Gallery:
    """Chooses the images of a report, and the objects and detections to draw on them."""

    main: Matching  # The task that decides what is right and wrong.
    matchings: Mapping[str, Matching]  # By task. These add their masks and keypoints.
    class_names: Sequence[str]
    limbs: Sequence[Sequence[Sequence[int]]]  # For each class.
    files: ImageFiles

    def pictures(self, suspects: Sequence[Suspect]) -> Iterator[tuple[str, int, Drawing]]:
        """Yield each picture's kind and number, with a function that draws it."""
        objects = self.main.objects
        labelled_images = np.unique(objects.image[~objects.ignored]).tolist()
        for number, image in enumerate(evenly_spaced(labelled_images), 1):
            yield "predictions", number, self._predictions_picture(image)
        for number, image in enumerate(self._worst_images(), 1):
            yield "worst images", number, self._predictions_picture(image)
        for number, suspect in enumerate(suspects[:PICTURES], 1):
            yield "suspect labels", number, self._suspect_picture(suspect)

    def _worst_images(self) -> list[int]:
        """Return the images with the most missed objects and false detections, if they have any."""
        main = self.main
        mistakes = np.bincount(main.objects.image[main.is_missed], minlength=len(main.images))  # By image.
        mistakes += np.bincount(main.detections.image[main.is_false], minlength=len(main.images))
        return [image for image in np.argsort(-mistakes, kind="stable")[:PICTURES] if mistakes[image]]

    def _predictions_picture(self, image: int) -> Drawing:
        main = self.main
        truth = self._figures("objects", image, ~main.objects.ignored, main.is_missed)
        predicted = self._figures("detections", image, main.is_shown, main.is_false)
        title = f"Predictions: {_marked_share(predicted)} false"
        right = _Side(title, f"score > {main.score_threshold}", predicted)
        return self._drawing(image, f"Ground truth: {_marked_share(truth)} missed", truth, right)

    def _suspect_picture(self, suspect: Suspect) -> Drawing:
        main = self.main
        image = main.detections.image[suspect.detection]
        is_suspect = np.zeros(len(main.objects), bool)
        if suspect.object is not None:
            is_suspect[suspect.object] = True
        truth = self._figures("objects", image, ~main.objects.ignored, is_suspect)
        is_evidence = np.arange(len(main.detections)) == suspect.detection
        (figure,) = self._figures("detections", image, is_evidence, is_evidence)
        subtitle = f"{figure.label}, with a score of {figure.score:.2f}"
        right = _Side(suspect.reason.capitalize(), subtitle, [figure])
        return self._drawing(image, "Ground truth", truth, right)

    def _drawing(self, image: int, truth_title: str, truth: list[DrawnObject], right: _Side) -> Drawing:
        """Return a function that draws a picture. It keeps the figures alive, but not the matchings."""
        image_id = self.main.images[image]
        path = self.files.path(image_id)
        left = _Side(truth_title, PurePath(redact(path)).name, truth)
        return partial(_draw_sides, path, self.files.size(image_id), left, right)

    def _figures(
        self, table: Literal["objects", "detections"], image: int, is_shown: Any, is_marked: Any
    ) -> list[DrawnObject]:
        """Return the objects or the detections to draw on an image.

        `is_shown` and `is_marked` have an entry for each row of the table. A marked figure is drawn in red.
        """
        shapes = getattr(self.main, table)
        # All tasks of an evaluation have the same objects and detections, in the same order.
        by_task = {task: getattr(matching, table) for task, matching in self.matchings.items()}
        by_task = {task: other for task, other in by_task.items() if len(other) == len(shapes)}
        figures = []
        for row in shapes.on(image):
            if not is_shown[row]:
                continue
            x, y, width, height = shapes.box[row].tolist()
            label = int(shapes.label[row])
            score = float(shapes.score[row]) if table == "detections" else None
            mask = by_task["segm"].mask(row) if "segm" in by_task else None
            keypoints = by_task["keypoints"].outline[row] if "keypoints" in by_task else None
            figure = DrawnObject(
                box=[x, y, x + width, y + height],
                class_id=label,
                label=self.class_names[label],
                score=score,
                is_marked=bool(is_marked[row]),
                mask=mask,
                keypoints=keypoints,
                limbs=self.limbs[label],
            )
            figures.append(figure)
        return figures


def _marked_share(figures: Sequence[DrawnObject]) -> str:
    """Return a text such as "2 of 7"."""
    return f"{sum(figure.is_marked for figure in figures)} of {len(figures)}"


def _draw_sides(file: str, size: tuple[int, int], truth: _Side, predicted: _Side) -> Picture:
    """Draw the two sides on copies of an image. The figures' coordinates refer to an image of `size`."""
    photo = read_photo(file, shown_size(size))
    scale = max(photo.size) / max(size)
    panels = []
    layers = {}
    for name, side in (("ground_truth", truth), ("predictions", predicted)):
        panels.append(Panel(side.title, side.subtitle, draw_figures(photo, scale, side.figures)))
        layers[name] = [_box(figure, scale, photo.size) for figure in side.figures]
    return Picture(sheet(panels), photo, layers)


def _box(figure: DrawnObject, scale: float, size: tuple[int, int]) -> Box:
    """Return a figure's box on the scaled image, for trackers that draw boxes themselves."""
    corners = figure.corners(scale, size).round(2)  # (4, 2)
    score = None if figure.score is None else round(figure.score, 4)
    return Box(
        xyxy=[*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()],
        class_id=figure.class_id,
        label=figure.label,
        score=score,
    )
