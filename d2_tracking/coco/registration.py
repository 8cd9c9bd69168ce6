"""Registering COCO-format data sets in this process, and in every process started from it.

detectron2 imports the module that DETECTRON2_ENV_MODULE names while it is being imported itself. That is
this module, so it imports detectron2 only inside functions.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from .classes import align_classes, keypoint_metadata, warn_of_namesakes
from .file import CocoFile
from .masks import accept_mixed_masks, has_rle, refuse_mask_heads

_MODULE = "DETECTRON2_ENV_MODULE"
_USERS_MODULE = "_D2_TRACKING_ENV_MODULE"
_DATASETS = "_D2_TRACKING_COCO"


class CheckedDataset(NamedTuple):
    """A data set that is ready to be registered. It reaches new processes as JSON."""

    name: str
    metadata: dict[str, Any]
    path: str
    images: str
    has_rle: bool
    missing_masks: str  # Why a mask head cannot use it, if so.


def checked(datasets: Sequence[Sequence[str]]) -> list[CheckedDataset]:
    """Check data sets, each a name, a JSON file and an image folder, without importing detectron2."""
    names = [name for name, _, _ in datasets]
    if len(set(filter(str.strip, names))) < len(names):
        raise ValueError(f"--coco: each data set needs a name of its own, not {names}.")
    files = [CocoFile(path, images) for _, path, images in datasets]
    warn_of_namesakes(files)
    align_classes(files)
    return [
        CheckedDataset(
            name,
            keypoint_metadata(file),
            _readable_path(file),
            file.images,
            has_rle(file.annotations),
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
    os.environ[_DATASETS] = json.dumps(json.loads(os.environ.get(_DATASETS, "[]")) + entries)
    module = os.environ.get(_MODULE, "")
    if module != __name__:
        os.environ[_USERS_MODULE] = module
        os.environ[_MODULE] = __name__


def setup_environment() -> None:
    """Called by detectron2 in each new process."""
    from detectron2.utils.env import setup_custom_environment

    if users := os.environ.get(_USERS_MODULE):
        setup_custom_environment(users)
    _register([CheckedDataset(*fields) for fields in json.loads(os.environ.get(_DATASETS, "[]"))])


def _register(entries: list[CheckedDataset]) -> None:
    from detectron2.data.datasets import register_coco_instances

    for entry in entries:
        register_coco_instances(entry.name, entry.metadata, entry.path, entry.images)
        if entry.has_rle or entry.missing_masks:
            accept_mixed_masks()
        if entry.missing_masks:
            refuse_mask_heads(f"--coco {entry.name}: {entry.missing_masks}")


def _readable_path(file: CocoFile) -> str:
    """Return the file's path, or that of a repaired copy, since `COCOEvaluator` opens it itself."""
    text = file.repaired_json()
    if text is None:
        return os.path.abspath(file.path)
    try:
        directory = tempfile.mkdtemp(prefix="d2-tracking-coco-")
        # Unlike an `atexit` handler, it does not run in a forked child.
        Finalize(None, shutil.rmtree, (directory, True), exitpriority=-1)
        copy = Path(directory, Path(file.path).name)
        copy.write_text(text)
    except OSError as error:
        raise ValueError(f"{file.path}: cannot write a repaired copy ({error}). Set TMPDIR.") from None
    return str(copy)
