"""Scoring a model's outputs for `TrackingEvaluator`, where no evaluator of the user's does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..compat.cocoeval import Annotation
from .detection import scoring
from .detection.report import DetectionReport
from .report import Report
from .segmentation.counting import PixelCounter
from .segmentation.semantic import SemanticReport


@dataclass
class Share:
    """What one rank has predicted. A part is None until an output has had it."""

    dataset: str
    wants_pixels: bool
    detections: list[Annotation] | None = None
    pixels: PixelCounter | None = None

    def add(self, image: dict[str, Any], output: Any) -> None:
        if "instances" in output:
            self.detections = self.detections or []
            self.detections += scoring.detections(output["instances"], image["image_id"])
        if "sem_seg" in output and self.wants_pixels:
            self.pixels = self.pixels or PixelCounter(self.dataset)
            self.pixels.add(image.get("file_name", ""), output["sem_seg"])


class Scorer:
    """Makes the reports from all ranks' shares. It reads the ground truth only once."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._truth: Any = None

    def reports(
        self, shares: Sequence[Share], empty: DetectionReport, sigmas: Sequence[float]
    ) -> Iterator[Report]:
        """Yield the semantic report, and the detection report if any rank has detected.

        The latter is `empty`, which has been shown this rank's inputs and is filled here. `sigmas` are those
        of the keypoints.
        """
        semantic = SemanticReport(self._dataset)
        semantic.pixels = PixelCounter.total([share.pixels for share in shares if share.pixels])
        yield semantic
        if any(share.detections is not None for share in shares):
            self._truth = self._truth or scoring.load_truth(self._dataset)
            predicted = [each for share in shares for each in share.detections or ()]
            for task, evaluation in scoring.evaluations(self._dataset, self._truth, predicted, sigmas):
                empty.add(self._truth, task, evaluation)
            yield empty
