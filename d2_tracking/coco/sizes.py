"""Reconciling the sizes that a COCO file gives with those of the images, as detectron2 reads them.

Where the two differ, the labels may be drawn on either. They are believed to be drawn on one only if they
overflow the other. Images whose sizes differ in the same way share a cause, and are judged together.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from .headers import Header, Size, stated_size
from .moving import MIRRORING, move_object
from .objects import Entry, Warn, update

_LEAST_EVIDENCE = 0.1  # The share of the images that must overflow, so that one stray box decides nothing.


class _Difference(Enum):
    NONE = auto()
    ROUNDED = auto()
    TURNED = auto()
    RESIZED = auto()
    OTHER = auto()


_CURES = {
    _Difference.TURNED: (
        "Its EXIF orientation turns it, and the labels do not show whether they were drawn before or after "
        'that. If on the upright picture, exchange "width" and "height" in the file. If on the stored '
        "pixels, remove the orientation from the image, as with `exiftool -Orientation= FILE`."
    ),
    _Difference.RESIZED: (
        "It seems to be resized, and the labels do not show which size they were drawn on. Give the images "
        'that were labelled as IMAGES, or correct "width" and "height" if the labels fit these.'
    ),
    _Difference.OTHER: (
        "It was cropped, stretched or turned after labelling, has lost its EXIF orientation, or is another "
        'image. Give the images that were labelled as IMAGES, or correct "width" and "height" if the labels '
        "fit these."
    ),
}


@dataclass
class SizedImage:
    """An entry of "images", with the size that it states and the header of its file."""

    entry: Entry
    stated: Size
    header: Header
    is_measured: bool  # Whether the entry had no size.
    objects: list[Entry] = field(default_factory=list)

    @property
    def difference(self) -> _Difference:
        (width, height), real = self.stated, self.header.upright
        if self.stated == real:
            return _Difference.NONE
        if self.stated == self.header.stored:
            return _Difference.TURNED
        if abs(width - real[0]) <= 1 and abs(height - real[1]) <= 1:
            return _Difference.ROUNDED
        return _Difference.RESIZED if have_one_shape(self.stated, real) else _Difference.OTHER

    def overflows(self, size: Size) -> bool:
        """Return whether the labels cannot have been drawn on an image of this size."""
        for annotation in self.objects:
            x, y, width, height = annotation["bbox"]
            if x + 0.75 * width > size[0] or y + 0.75 * height > size[1]:  # Boxes often stick out a little.
                return True
            if isinstance(mask := annotation.get("segmentation"), dict) and mask["size"] != [*size[::-1]]:
                return True
        return False


def have_one_shape(one: Size, other: Size) -> bool:
    """Return whether one size is a multiple of the other, but for rounding."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


class Sizes:
    """The two sizes of each image. `reconcile` needs annotations that have their boxes and areas."""

    def __init__(self, images: list[Entry], headers: list[Header], warn: Warn) -> None:
        self._warn = warn
        self.pictures: dict[Any, SizedImage] = {}
        for image, header in zip(images, headers, strict=True):
            stated = stated_size(image)
            self.pictures[image["id"]] = SizedImage(image, stated or header.upright, header, stated is None)

    def canvases(self) -> dict[Any, Entry]:
        """Return the images, each large enough for labels that were drawn on either of its sizes."""
        canvases = {}
        for key, picture in self.pictures.items():
            width, height = map(max, picture.stated, picture.header.upright)
            canvases[key] = {**picture.entry, "width": width, "height": height}
        return canvases

    def reconcile(self, annotations: list[Entry]) -> bool:
        """Give each image its real size, and move its objects onto it. Return whether any changed."""
        for annotation in annotations:
            self.pictures[annotation["image_id"]].objects.append(annotation)
        groups = defaultdict(list)
        for picture in self.pictures.values():
            if picture.objects:
                groups[picture.difference].append(picture)
        agreeing = groups.pop(_Difference.NONE, [])
        moved = {difference: self._settle(group) for difference, group in groups.items()}
        self._settle_unseen_turns(agreeing, moved.get(_Difference.TURNED))
        changed = False
        for picture in self.pictures.values():
            width, height = picture.header.upright
            changed |= update(picture.entry, width=width, height=height)
        return changed

    def _settle(self, group: list[SizedImage]) -> bool:
        """Return whether the labels had to be moved."""
        first = group[0]
        difference = first.difference
        against_stated = sum(each.overflows(each.stated) for each in group) / len(group)
        against_real = sum(each.overflows(each.header.upright) for each in group) / len(group)
        stated, real = ("{}x{}".format(*size) for size in (first.stated, first.header.upright))
        fact = (
            f"{len(group)} of its {len(self.pictures)} images are not of the size that it gives, such as "
            f"{first.entry['file_name']!r}, which is {real} and not {stated}."
        )
        if not against_real and against_stated >= _LEAST_EVIDENCE:
            self._warn(f"{fact} The labels fit only the real sizes, so those are used.")
            return False
        are_on_stated = not against_stated and against_real >= _LEAST_EVIDENCE
        if difference is _Difference.TURNED and are_on_stated:
            self._turn(group)
            self._warn(f"{fact} The labels fit only the stored pixels, and are turned as EXIF turns those.")
        elif difference is _Difference.ROUNDED or (difference is _Difference.RESIZED and are_on_stated):
            for picture in group:
                for annotation in picture.objects:
                    move_object(annotation, Header(picture.stated), picture.header.upright)
            self._warn(f"{fact} The labels are scaled to the real sizes.")
        else:
            raise ValueError(f"{fact} {_CURES[difference]}")
        return True

    def _settle_unseen_turns(self, agreeing: list[SizedImage], were_others_turned: bool | None) -> None:
        """A half turn, a mirroring or a square's turn leaves the size alone. The other images must tell."""
        unseen, are_others_upright = [], were_others_turned is False
        for picture in agreeing:
            if picture.header.stored != picture.stated and not picture.is_measured:
                are_others_upright = True
            elif picture.header.orientation != 1:
                unseen.append(picture)
        if were_others_turned and not are_others_upright:
            self._turn([each for each in unseen if not each.is_measured])
            unseen = [each for each in unseen if each.is_measured]
        if unseen and (were_others_turned or not are_others_upright):
            self._warn(
                f"EXIF turns or mirrors {len(unseen)} of its {len(self.pictures)} images, such as "
                f"{unseen[0].entry['file_name']!r}, and their labels are taken to be drawn on the upright "
                "picture. If your tool ignores EXIF, remove the orientation from those images."
            )

    @staticmethod
    def _turn(pictures: list[SizedImage]) -> None:
        for picture in pictures:
            for annotation in picture.objects:
                if picture.header.orientation in MIRRORING and annotation.get("keypoints"):
                    raise ValueError(
                        f"EXIF mirrors {picture.entry['file_name']!r}, whose keypoints were drawn on the "
                        "stored pixels, so left and right are in doubt. Remove the image's orientation."
                    )
                move_object(annotation, picture.header, picture.header.upright)
