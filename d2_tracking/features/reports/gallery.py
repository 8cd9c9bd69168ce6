"""The pictures of a detection report: choosing images, and drawing predictions beside the ground truth."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.data.catalog import Metadata
from PIL import Image, ImageDraw
from pycocotools import mask as masks

from ...capture.drawing import (
    MISTAKE,
    Colour,
    Panel,
    class_colour,
    draw_label,
    one_line,
    panel_size,
    read_photo,
    sheet,
)
from ...capture.media import Picture
from ...coco.objects import as_rle
from ...journal.records import Box
from ...journal.redaction import redact
from ...upstream.evaluators import Annotation
from .error_kinds import Suspect
from .matching import Matching
from .report import PICTURES, spread

_MOST_LABELS = 50  # More would hide the image.


class ImageFiles:
    """Gives the path and the size of an image by its id.

    `entries` are the COCO file's images, and `seen` the paths that this rank has read, both by id.
    """

    def __init__(self, dataset: str, entries: Mapping[Any, Annotation], seen: Mapping[Any, str]) -> None:
        self._entries, self._seen = entries, seen
        self._root = str(MetadataCatalog.get(dataset).get("image_root") or "")
        for image, path in seen.items():
            if image in entries and (name := self.name(image)) and path.endswith(name):
                self._root = path.removesuffix(name)
                break

    def name(self, image: Any) -> str:
        entry = self._entries[image]
        # LVIS gives only an address, which ends in COCO's folder and file name.
        return str(entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:]))

    def path(self, image: Any) -> str:
        return self._seen.get(image) or os.path.join(self._root, self.name(image))

    def size(self, image: Any) -> tuple[int, int]:
        return int(self._entries[image]["width"]), int(self._entries[image]["height"])


def limbs_of(category: Annotation, metadata: Metadata) -> list[tuple[int, int]]:
    """Return pairs of keypoints, counted from 0: the category's skeleton, or else the metadata's rules."""
    return _of_skeleton(category) or _of_rules(metadata)


def _of_skeleton(category: Annotation) -> list[tuple[int, int]]:
    """COCO counts keypoints from 1. Some labelling tools count from 0, or give names."""
    pairs = [[str(end) for end in pair] for pair in category.get("skeleton") or () if len(pair) == 2]
    ends = {end for pair in pairs for end in pair}
    places = {str(name): place for place, name in enumerate(category.get("keypoints") or ())}
    if all(map(str.isdecimal, ends)):
        first = 0 if "0" in ends else 1
        places = {end: int(end) - first for end in ends}
    return [(places[one], places[other]) for one, other in pairs if {one, other} <= set(places)]


def _of_rules(metadata: Metadata) -> list[tuple[int, int]]:
    places = {name: place for place, name in enumerate(metadata.get("keypoint_names") or ())}
    rules = metadata.get("keypoint_connection_rules") or ()
    return [(places[one], places[other]) for one, other, *_ in rules if {one, other} <= set(places)]


@dataclass(frozen=True)
class Figure:
    """An object or a detection, as it is to be drawn."""

    box: Sequence[float]
    class_id: int
    label: str
    score: float | None
    is_marked: bool
    mask: Any
    keypoints: Any
    limbs: Sequence[Sequence[int]]  # Pairs of keypoints, counted from 0.


@dataclass(frozen=True)
class Side:
    title: str
    subtitle: str
    figures: Sequence[Figure]


def _draw_sides(file: str, size: tuple[int, int], truth: Side, predicted: Side) -> Picture:
    """Draw both sides on the image's file. The figures refer to `size`."""
    plain = read_photo(file, panel_size(size))
    sides = {"ground_truth": truth, "predictions": predicted}
    panels = [Panel(side.title, side.subtitle, _draw(plain, size, side.figures)) for side in sides.values()]
    layers = {name: [_box(each, plain, size) for each in side.figures] for name, side in sides.items()}
    return Picture(sheet(panels), plain, layers)


def _draw(plain: Image.Image, size: tuple[int, int], figures: Sequence[Figure]) -> Image.Image:
    image, scale = plain.copy(), max(plain.size) / max(size)
    for each in figures:
        if each.mask:
            image.paste(class_colour(each.class_id), mask=_mask(each.mask, size).resize(image.size))
    draw = ImageDraw.Draw(image)
    for each in figures:
        draw.rectangle(_box(each, image, size)["xyxy"], outline=_colour(each), width=2)
        if each.keypoints is not None:
            _draw_keypoints(draw, each, scale, size)
    for each in reversed(sorted(figures, key=lambda each: not each.is_marked)[:_MOST_LABELS]):
        text = one_line(each.label) + ("" if each.score is None else f" {each.score:.2f}")
        draw_label(image, _box(each, image, size)["xyxy"], text, _colour(each))
    return image


def _colour(figure: Figure) -> Colour:
    return MISTAKE if figure.is_marked else class_colour(figure.class_id)


def _box(figure: Figure, image: Image.Image, size: tuple[int, int]) -> Box:
    """Scale the box from `size` to the image, and cut it to that.

    A model that has diverged predicts huge boxes, on which Pillow stalls every thread or crashes the process.
    """
    x, y, width, height = (value * max(image.size) / max(size) for value in figure.box)
    corners = np.nan_to_num([[x, y], [x + width, y + height]]).clip(0, image.size)
    return Box(
        xyxy=[round(value, 2) for value in np.sort(corners, axis=0).ravel().tolist()],
        class_id=figure.class_id,
        label=figure.label,
        score=None if figure.score is None else round(figure.score, 4),
    )


def _mask(mask: Any, size: tuple[int, int]) -> Image.Image:
    pixels = masks.decode(as_rle(mask, size[1], size[0]))
    return Image.fromarray(np.ascontiguousarray(pixels) * np.uint8(120))


def _draw_keypoints(draw: Any, figure: Figure, scale: float, size: tuple[int, int]) -> None:
    """Leave out those that are unlabelled, unsure or far outside the image."""
    # A prediction's third value is a score; detectron2 cuts there.
    least = 0 if figure.score is None else 0.05
    seen = {
        place: ((x + 0.5) * scale, (y + 0.5) * scale)
        for place, (x, y, visibility) in enumerate(np.reshape(figure.keypoints, (-1, 3)).tolist())
        if visibility > least and abs(x) < 2 * size[0] and abs(y) < 2 * size[1]
    }
    for one, other in figure.limbs:
        if one in seen and other in seen:
            draw.line([seen[one], seen[other]], class_colour(figure.class_id), 2)
    for x, y in seen.values():
        draw.ellipse([x - 3, y - 3, x + 3, y + 3], "white", "black")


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
