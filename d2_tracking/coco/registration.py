"""Registers the data sets of `--coco` in this process, and in every process that is started from it.

New processes learn of the data sets through environment variables. DETECTRON2_ENV_MODULE names this module,
so detectron2 imports it and calls `setup_environment` while it is still being imported itself. That is why
detectron2 is imported only inside functions here.

A file's masks may be RLE, or missing on some objects. The config cannot be adjusted for that: it exists only
in the ranks, and a LazyConfig or a custom mapper may keep its settings anywhere. So for such files this
module wraps `annotations_to_instances` and the mask head's constructor, which every config ends up calling.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from ..upstream.patches import Original, around_making_instances, around_making_mask_heads
from .file import CocoFile
from .objects import Entry

_MODULE = "DETECTRON2_ENV_MODULE"
_USERS_MODULE = "_D2_TRACKING_ENV_MODULE"  # What DETECTRON2_ENV_MODULE was before we replaced it.
_DATASETS = "_D2_TRACKING_COCO"  # A JSON list of `CheckedDataset`s.

_wrappers = ExitStack()  # Never closed, since the wrappers stay for the life of the process.


class CheckedDataset(NamedTuple):
    """A data set that is ready to be registered. It reaches new processes as JSON."""

    name: str
    metadata: dict[str, Any]
    path: str  # Of the COCO file, or of its repaired copy.
    images: str  # The folder.
    has_rle: bool
    missing_masks: str  # Why a mask head cannot use the data set, or "" if it can.


def checked(datasets: Sequence[Sequence[str]]) -> list[CheckedDataset]:
    """Check and repair data sets, each given as a name, a JSON file and an image folder.

    Raise ValueError for one that cannot be used. detectron2 is not imported.
    """
    names = [name for name, _, _ in datasets]
    if len(set(filter(str.strip, names))) < len(names):
        raise ValueError(f"--coco: each data set needs a name of its own, not {names}.")
    files = [CocoFile(path, images) for _, path, images in datasets]
    warn_of_namesakes(files)
    _align_classes(files)
    return [
        CheckedDataset(
            name,
            {"thing_classes": file.classes} | _keypoint_metadata(file),
            _readable_path(file),
            file.images,
            _has_rle(file.annotations),
            file.missing_masks,
        )
        for name, file in zip(names, files, strict=True)
    ]


def register_everywhere(entries: list[CheckedDataset]) -> None:
    """Register the data sets here and in every process started from here. A taken name raises ValueError."""
    if not entries:
        return
    from detectron2.data import DatasetCatalog

    for name, *_ in entries:
        if name in DatasetCatalog:
            raise ValueError(f"--coco: the name {name!r} is taken by another data set. Choose another.")
    _register(entries)
    os.environ[_DATASETS] = json.dumps(registered() + entries)
    module = os.environ.get(_MODULE, "")
    if module != __name__:
        os.environ[_USERS_MODULE] = module
        os.environ[_MODULE] = __name__


def setup_environment() -> None:
    """Run the user's own environment module, and register the data sets. detectron2 calls this on import."""
    from detectron2.utils.env import setup_custom_environment

    users_module = os.environ.get(_USERS_MODULE)
    if users_module:
        setup_custom_environment(users_module)
    _register(registered())


def registered() -> list[CheckedDataset]:
    """Return the data sets of `--coco`, in any process of the job."""
    return [CheckedDataset(*fields) for fields in json.loads(os.environ.get(_DATASETS, "[]"))]


def _register(entries: list[CheckedDataset]) -> None:
    from detectron2.data.datasets import register_coco_instances

    for entry in entries:
        register_coco_instances(entry.name, entry.metadata, entry.path, entry.images)
        if entry.has_rle or entry.missing_masks:
            _accept_mixed_masks()
        if entry.missing_masks:
            _refuse_mask_heads(f"--coco {entry.name}: {entry.missing_masks}")


def _readable_path(file: CocoFile) -> str:
    """Return the file's path, or if it was repaired, the path of a temporary copy with the repairs.

    Repairs in memory are not enough, since `COCOEvaluator` opens the file itself.
    """
    text = file.repaired_json()
    if text is None:
        return os.path.abspath(file.path)
    try:
        directory = tempfile.mkdtemp(prefix="d2-tracking-coco-")
        # Remove the copy at exit. Unlike an `atexit` handler, a finalizer does not run in a forked child.
        Finalize(None, shutil.rmtree, (directory, True), exitpriority=-1)
        copy = Path(directory, Path(file.path).name)
        copy.write_text(text)
    except OSError as error:
        raise ValueError(f"{file.path}: cannot write a repaired copy ({error}). Set TMPDIR.") from None
    return str(copy)


def _align_classes(files: Sequence[CocoFile]) -> None:
    """Give files with the same classes one numbering, and warn of files that no one model can fit.

    Tools number the classes of each export separately, but a model knows a class only by its index.
    """
    for file in files:
        supersets = [other for other in files if set(file.classes) <= set(other.classes)]
        fullest = max(supersets, key=lambda other: len(other.classes))
        if file.classes != fullest.classes and _has_unique_names(file) and _has_unique_names(fullest):
            id_by_name = {category["name"]: category["id"] for category in fullest.categories}
            new_ids = {category["id"]: id_by_name[category["name"]] for category in file.categories}
            for annotation in file.annotations:
                annotation["category_id"] = new_ids[annotation["category_id"]]
            file.content["categories"] = fullest.categories
            file.warn(f"lists its classes differently from {fullest.path}, whose numbering it now follows.")
        if file.classes != files[0].classes and set(file.classes) & set(files[0].classes):
            file.warn(f"has other classes than {files[0].path}, so no model fits both.")


def warn_of_namesakes(files: Sequence[CocoFile]) -> None:
    """Warn of classes whose names differ only in case, and of classes that share a name within one file."""
    seen: dict[str, tuple[CocoFile, Entry]] = {}
    for file in files:
        # Roboflow lists a parent category that has no objects and may be named like a class. It does no harm.
        used = {annotation["category_id"] for annotation in file.annotations}
        for category in file.categories:
            if category["id"] not in used:
                continue
            name = category["name"]
            other_file, other = seen.setdefault(name.casefold(), (file, category))
            if other["name"] != name or (other_file is file and other is not category):
                file.warn(
                    f"its class {name!r} counts as another than {other['name']!r} of {other_file.path}. "
                    "If they are one class, give them one name and one id."
                )


def _keypoint_metadata(file: CocoFile) -> dict[str, Any]:
    """Return the keypoints' names and mirror pairs, without which detectron2 refuses to train on them."""
    lists = [category["keypoints"] for category in file.categories if category.get("keypoints")]
    if not lists:
        return {}
    names = list(map(str, lists[0]))
    by_lower_case = {name.lower(): name for name in names}
    flips = []
    for left in by_lower_case:
        right = re.sub(r"^l(?=[_ -])|(?<=[_ -])l$", "r", left.replace("left", "right"))
        if right != left and right in by_lower_case:
            flips.append((by_lower_case[left], by_lower_case[right]))
    return {"keypoint_names": names, "keypoint_flip_map": flips}


def _has_unique_names(file: CocoFile) -> bool:
    return len(set(file.classes)) == len(file.classes)


def _has_rle(annotations: list[Entry]) -> bool:
    """Return whether an object other than a crowd has an RLE mask. Training leaves crowds out."""
    return any(isinstance(each.get("segmentation"), dict) and not each["iscrowd"] for each in annotations)


@cache
def _accept_mixed_masks() -> None:
    """Let mappers take RLE under the format "polygon", and images on which only some objects have masks."""
    _wrappers.enter_context(around_making_instances(_to_instances))


def _refuse_mask_heads(message: str) -> None:
    """Make building a mask head raise ValueError. Otherwise it would crash on some batch or in evaluation."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError(message)

    _wrappers.enter_context(around_making_mask_heads(refuse))


def _to_instances(
    original: Original, annos: list[Entry], image_size: Any, mask_format: str = "polygon", **kwargs: Any
) -> Any:
    """Call `annotations_to_instances`, with the arguments changed only where it would otherwise raise.

    Masks are dropped if some objects lack one. They become bitmasks if some are no polygons: those are RLE,
    or more usually the arrays into which a mapper has decoded it.
    """
    if not all("segmentation" in each for each in annos):  # A custom mapper may pass on masks that none uses.
        annos = [{key: each[key] for key in each if key != "segmentation"} for each in annos]
    elif not all(isinstance(each["segmentation"], list) for each in annos):
        mask_format = "bitmask"
    return original(annos, image_size, mask_format, **kwargs)
