"""The part of a detection report that training does not wait for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...analysis import matches
from ...journal.folder import RunFolder
from ...journal.records import Scalars
from ...plumbing.messages import is_first_time, logger
from ...recording.names import Name
from ...recording.segment_writer import SegmentWriter
from ..report import PICTURE_BYTES
from . import charts
from .errors import error_kinds
from .files import ImageFiles
from .gallery import Gallery
from .keeping import to_keep
from .matching import Matching
from .suspects import Suspect, suspects

_ABSENT_CLASSES = (
    "The model predicts classes of which %s has no object. As in tidecv, and unlike in AP, they count as 0 "
    "in the dAP of its error kinds, which may overstate what a fix would gain."
)


@dataclass(frozen=True)
class Finishing:
    """Holds all that the charts, error kinds and pictures need, so that another thread can record them."""

    folder: RunFolder
    dataset: str
    iteration: int
    name: Name
    recorded: Collection[str]  # The series that have a point at this iteration already.
    tasks: Mapping[str, Matching]
    names: Sequence[str]  # Of the classes, like the next.
    limbs: Sequence[Sequence[Sequence[int]]]
    files: ImageFiles

    def record(self, segment: SegmentWriter) -> None:
        # Boxes come first, but models such as Mask2Former fill them with zeros.
        ranked = sorted(self.tasks.values(), key=lambda matching: matching.task == "keypoints")
        lead = next((matching for matching in ranked if (matching.outcome == 1).any()), ranked[0])
        for matching in self.tasks.values():
            title = self._title(matching, "precision-recall")
            segment.append(charts.curves(title, self.iteration, matching, self.names))
            if matching.positives.any():
                self._keep(segment, matching)
            if not matching.is_rotated:
                doubted = [] if matching.task == "keypoints" else self._explain(segment, matching)
                if matching is lead:
                    self._show(segment, lead, doubted)

    def _title(self, matching: Matching, chart: str) -> str:
        return f"{self.dataset}/{self.name.series(matching.task)}/{chart}"

    def _keep(self, segment: SegmentWriter, matching: Matching) -> None:
        task = self.name.series(matching.task)
        kept = to_keep(matching, self.dataset, task, self.iteration, segment.number or 0, self.names)
        with segment.dropping("matches that the disk refused"):
            matches.keep(self.folder, kept)

    def _explain(self, segment: SegmentWriter, matching: Matching) -> list[Suspect]:
        """Record the error kinds and the suspect labels, and return the latter."""
        kinds, title = error_kinds(matching), self._title(matching, "errors")
        segment.append(charts.errors(title, self.iteration, kinds))
        if (series := charts.error_series(title, kinds)).keys().isdisjoint(self.recorded):
            segment.append(Scalars(iteration=self.iteration, values=series))
        has_absent = not matching.positives[matching.detections.label].all()
        if has_absent and is_first_time((_ABSENT_CLASSES, self.dataset)):
            logger.info(_ABSENT_CLASSES, self.dataset)
        doubted, title = suspects(matching), self._title(matching, "suspect labels")
        segment.append(
            charts.suspect_labels(title, self.iteration, matching, self.names, doubted, self.files)
        )
        return doubted

    def _show(self, segment: SegmentWriter, lead: Matching, doubted: Sequence[Suspect]) -> None:
        segment.append(
            charts.confusion(self._title(lead, "confusion matrix"), self.iteration, lead, self.names)
        )
        gallery = Gallery(lead, self.tasks, self.names, self.limbs, self.files)
        for kind, number, draw in gallery.pictures(doubted):
            title = f"{self.dataset}/{kind}{self.name.suffix}/{number}"
            segment.add_image(title, self.iteration, draw, PICTURE_BYTES)
