"""An evaluation's matches: saving them, reading them, and computing AP from them by COCO's rule.

For each data set and task, a run keeps those of its latest and of its best evaluation. Each is an `.npz`
archive of the arrays, with the other fields in a member of JSON.

In the comments on array shapes, R is the number of resamples, I that of images, C that of classes and T that
of IoU thresholds. D is the number of detections, and H that of the true ones, the hits.
"""

# zipfile would import the first of these on the thread of a report, while a loader may be forking.
import encodings.cp437  # noqa: F401
import json
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..journal.folder import RunFolder
from ..util import digest, replacing

READ_ERRORS = (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)  # Of a damaged file.
SCORE_THRESHOLDS = [step / 20 for step in range(1, 20)]  # Among these, the best single one is sought.
_ABOUT = "about.json"


@dataclass(frozen=True)
class Matches:
    """The outcome of each detection in one evaluation: enough to compute AP on any selection of its images.

    There are G objects, D detections and T IoU thresholds.
    """

    dataset: str
    task: str  # As the run names it, such as "bbox_2".
    iteration: int
    segment: int  # The number of the journal's segment that recorded the evaluation.
    AP: float
    labels: str  # A digest. Two evaluations with the same digest have the same images, classes and objects.
    classes: list[str]
    images: list[Any]  # Their ids. The arrays give classes and images by their indices in these two lists.
    thresholds: list[float]
    recall_points: list[float]
    # For each object that counts:
    object_image: Any  # (G,)
    object_class: Any  # (G,)
    # For each detection, by class and then by falling score:
    detection_image: Any  # (D,)
    detection_class: Any  # (D,)
    detection_score: Any  # (D,)
    outcome: Any  # (T, D) 1 is true, 0 is false, and -1 does not count.
    files: list[str] = field(default_factory=list)  # The images' file names. Older runs lack them.


_ARRAYS = [each.name for each in fields(Matches) if each.type is Any]


def keep(folder: RunFolder, matches: Matches) -> None:
    """Save matches in a run, and delete those of the same task that are neither the latest nor the best."""
    directory = _directory(folder, matches.dataset, matches.task)
    directory.mkdir(parents=True, exist_ok=True)
    about = {name: value for name, value in vars(matches).items() if name not in _ARRAYS}
    with replacing(directory / f"{matches.iteration:07d}.npz") as draft:
        with draft.open("wb") as file:
            np.savez_compressed(file, **{name: getattr(matches, name) for name in _ARRAYS})
        with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_ABOUT, json.dumps(about))
    wanted = {kept.path for kept in _last_and_best(folder, directory).values()}
    for path in set(directory.glob("*.npz")) - wanted:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Kept:
    """A file of matches, with what can be read of it at little cost."""

    path: Path
    iteration: int
    AP: float
    labels: str


def find(folder: RunFolder, dataset: str, task: str, at: Literal["last", "best"]) -> Kept | None:
    """Return the file of a run's latest or best evaluation, or None if it has kept none."""
    return _last_and_best(folder, _directory(folder, dataset, task)).get(at)


def read(path: Path) -> Matches:
    with np.load(path) as archive:
        return Matches(**json.loads(archive[_ABOUT]), **{name: archive[name] for name in _ARRAYS})


def _directory(folder: RunFolder, dataset: str, task: str) -> Path:
    return folder.path / "matches" / digest(json.dumps([dataset, task]))


def _last_and_best(folder: RunFolder, directory: Path) -> dict[str, Kept]:
    """Return the "last" and the "best" of the files that are readable and that no resume has abandoned.

    If there is no such file, the result is empty.
    """
    abandoned_from = folder.abandoned_from()
    files = []
    by_iteration = sorted(directory.glob("*.npz"), key=lambda path: (len(path.name), path.name))
    for path in by_iteration:
        with suppress(*READ_ERRORS), zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read(_ABOUT))
            if about["iteration"] < abandoned_from.get(about["segment"], np.inf):
                files.append(Kept(path, about["iteration"], about["AP"], about["labels"]))
    if not files:
        return {}
    return {"last": files[-1], "best": max(files, key=lambda kept: kept.AP)}


def weighted(matches: Matches, image_counts: Any) -> Any:
    """Return (R, C): each class's AP in percent, or NaN where the class has no object.

    `image_counts` is (R, I), and says how often each resample has each image.
    """
    scores = np.full((len(image_counts), len(matches.classes)), np.nan)
    class_starts = np.searchsorted(matches.detection_class, np.arange(len(matches.classes) + 1))  # (C + 1,)
    for label in np.unique(matches.object_class).tolist():
        object_images = matches.object_image[matches.object_class == label]
        positives = image_counts.take(object_images, axis=1).sum(axis=1)  # (R,)
        detections = slice(class_starts[label], class_starts[label + 1])
        weights = image_counts.take(matches.detection_image[detections], axis=1)  # (R, D)
        ap = _class_ap(weights, matches.outcome[:, detections], positives, matches.recall_points)  # (R,)
        scores[:, label] = np.where(positives > 0, ap, np.nan)
    return scores


def mean_of_classes(scores: Any) -> Any:
    """Average (R, C) to (R,). As in COCO's AP, a class that has no object, and so is NaN, is left out."""
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=1) / (~np.isnan(scores)).sum(axis=1)


def _class_ap(weights: Any, outcomes: Any, positives: Any, recall_points: list[float]) -> Any:
    """Return (R,): one class's AP in percent on each resample, as the mean over the IoU thresholds.

    Precision peaks only at hits, so it is computed only there.

    Args:
        weights: (R, D), how often each detection counts. The detections are sorted by falling score.
        outcomes: (T, D), as in `Matches.outcome`.
        positives: (R,), the number of objects.
    """
    detections_before = _running_sum(weights)  # (R, D + 1)
    # Column n of these two is for n true detections: the recall, and how many recall points that reaches.
    recall = np.arange(positives.max() + 1) / np.maximum(positives, 1)[:, None]
    points_reached = np.searchsorted(recall_points, recall, side="right").astype(np.int16)
    total = np.zeros(len(weights))  # (R,) The sum of the precisions at all thresholds and recall points.
    for outcome in outcomes:
        hits = np.flatnonzero(outcome == 1)  # (H,)
        if not len(hits):
            continue
        ignored = np.flatnonzero(outcome == -1)
        # The rest are (R, H). The counts are of the detections up to and including each hit.
        num_true = _running_sum(weights.take(hits, axis=1))[:, 1:]
        num_ignored = _running_sum(weights.take(ignored, axis=1)).take(np.searchsorted(ignored, hits), axis=1)
        precision = num_true / np.maximum(detections_before.take(hits + 1, axis=1) - num_ignored, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]  # The best from each hit on.
        points = np.take_along_axis(points_reached, num_true, axis=1)
        new_points = np.diff(points, axis=1, prepend=np.int16(0))  # The recall points that each hit adds.
        total += np.einsum("ij,ij->i", envelope, new_points)
    return 100 * total / (len(outcomes) * len(recall_points))


def _running_sum(weights: Any) -> Any:
    """Turn (R, N) into (R, N + 1), where column n is the sum of a row's first n values."""
    sums = np.zeros((len(weights), weights.shape[1] + 1), np.int32)
    np.cumsum(weights, axis=1, dtype=np.int32, out=sums[:, 1:])
    return sums


def average_precision(is_true: Any, positives: int, recall_points: Sequence[float]) -> float:
    """Return one class's AP in percent at one IoU threshold, or 0 if the class has no object.

    `is_true` is (D,), for the detections that count, by falling score. `positives` is the number of objects.
    """
    if not positives:
        return 0.0
    hits = np.flatnonzero(is_true)  # (H,) Precision peaks only at these.
    num_true = np.arange(1, len(hits) + 1)  # (H,)
    precision = num_true / (hits + 1)  # (H,)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]  # (H,) The best precision from each hit on.
    # For each recall point, the first hit that reaches it. If none does, this is H, and the precision is 0.
    first_hit = np.searchsorted(num_true / positives, recall_points, side="left")
    return float(100 * np.append(envelope, 0)[first_hit].mean())
