"""The classes of COCO files, as a model must know them."""

import re
from collections.abc import Sequence
from typing import Any

from .file import CocoFile


def align_classes(files: Sequence[CocoFile]) -> None:
    """Give files with the same classes one numbering, and warn of files that no one model can fit.

    Tools number the classes of each export by themselves, but a model knows a class only by its place.
    """
    for file in files:
        names = set(file.classes)
        fullest = max((f for f in files if names <= set(f.classes)), key=lambda f: len(f.classes))
        if file.classes != fullest.classes and all(
            len(set(f.classes)) == len(f.classes) for f in (file, fullest)
        ):
            ids = {category["name"]: category["id"] for category in fullest.categories}
            new = {category["id"]: ids[category["name"]] for category in file.categories}
            for annotation in file.content.get("annotations", ()):
                annotation["category_id"] = new[annotation["category_id"]]
            file.content["categories"], file.repaired = fullest.categories, True
            file.warn(f"lists its classes differently from {fullest.path}, whose numbering it now follows.")
    for file in files[1:]:
        if file.classes != files[0].classes and set(file.classes) & set(files[0].classes):
            file.warn(f"has other classes than {files[0].path}, so no model fits both.")


def keypoint_metadata(file: CocoFile) -> dict[str, Any]:
    """Return the keypoints' names and mirror pairs, without which detectron2 refuses to train on them."""
    names = next((list(map(str, c["keypoints"])) for c in file.categories if c.get("keypoints")), None)
    if names is None:
        return {}
    by_lower_case = {name.lower(): name for name in names}
    mirrored = {name: re.sub(r"left|^l(?=[_ -])|(?<=[_ -])l$", _right, name.lower()) for name in names}
    flips = [
        (name, by_lower_case[other])
        for name, other in mirrored.items()
        if other != name.lower() and other in by_lower_case
    ]
    return {"keypoint_names": names, "keypoint_flip_map": flips}


def _right(left: re.Match[str]) -> str:
    return "right" if left[0] == "left" else "r"
