"""Saving and reading an evaluation's matches, from which `compare` computes its intervals.

For each data set and task, a run keeps those of its latest and of its best evaluation. Each is an `.npz`
archive of the arrays, with the other fields in a member of JSON.
"""

# zipfile would import the first of these on the thread of a report, while a loader may be forking.
import encodings.cp437  # noqa: F401
import json
import zipfile
import zlib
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
