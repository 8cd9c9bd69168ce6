"""Each image's matches, which a run keeps for its latest and its best evaluation of each task."""

# zipfile would import the first of these on the thread of a report, while a loader may be forking.
import encodings.cp437  # noqa: F401
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..journal.folder import RunFolder
from ..util import digest, replacing

_ABOUT = "about.json"


@dataclass(frozen=True)
class Matches:
    """All that is needed to compute AP on any selection of an evaluation's images."""

    dataset: str
    task: str  # As the run names it, such as "bbox_2".
    iteration: int
    segment: int  # That which recorded the evaluation.
    AP: float
    labels: str  # A digest. Two evaluations with the same one have the same images, classes and objects.
    classes: list[str]
    images: list[Any]  # Their ids. The arrays give classes and images by their places in these lists.
    thresholds: list[float]
    recall_points: list[float]
    # For each object that counts:
    object_image: Any
    object_class: Any
    # For each detection, by class and then by falling score:
    detection_image: Any
    detection_class: Any
    detection_score: Any
    outcome: Any  # With a row for each threshold: 1 is true, 0 false, and -1 does not count.


_ARRAYS = [field.name for field in fields(Matches) if field.type is Any]


def keep(folder: RunFolder, matches: Matches) -> None:
    """Save them, and remove those of the same task that are neither the latest nor the best."""
    directory = _directory(folder, matches.dataset, matches.task)
    directory.mkdir(parents=True, exist_ok=True)
    about = {name: value for name, value in vars(matches).items() if name not in _ARRAYS}
    with replacing(directory / f"{matches.iteration:07d}.npz") as draft:
        with draft.open("wb") as file:
            np.savez_compressed(file, **{name: getattr(matches, name) for name in _ARRAYS})
        with zipfile.ZipFile(draft, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_ABOUT, json.dumps(about))
    for path in set(directory.glob("*.npz")) - set(_chosen(folder, directory).values()):
        path.unlink(missing_ok=True)


def load(folder: RunFolder, dataset: str, task: str, at: Literal["last", "best"] = "last") -> Matches | None:
    """Return the matches of a run's latest or best evaluation, if it has kept any."""
    path = _chosen(folder, _directory(folder, dataset, task)).get(at)
    if path is None:
        return None
    with np.load(path) as archive:
        return Matches(**json.loads(archive[_ABOUT]), **{name: archive[name] for name in _ARRAYS})


def _directory(folder: RunFolder, dataset: str, task: str) -> Path:
    return folder.path / "matches" / digest(json.dumps([dataset, task]))


def _chosen(folder: RunFolder, directory: Path) -> dict[str, Path]:
    """Find the latest and the best among the files that are whole and that no resume has abandoned."""
    abandoned_from, scores = folder.abandoned_from(), {}
    for path in sorted(directory.glob("*.npz"), key=lambda path: (len(path.name), path.name)):
        with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read(_ABOUT))
            if about["iteration"] < abandoned_from.get(about["segment"], np.inf):
                scores[path] = about["AP"]
    return {"last": list(scores)[-1], "best": max(scores, key=scores.__getitem__)} if scores else {}
