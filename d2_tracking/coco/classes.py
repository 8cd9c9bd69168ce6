"""The classes of COCO files, as a model must know them."""

import re
from collections.abc import Sequence
from typing import Any

from .file import CocoFile
from .objects import Entry


def align_classes(files: Sequence[CocoFile]) -> None:
    """Give files with the same classes one numbering, and warn of files that no one model can fit.

    Tools number the classes of each export by themselves, but a model knows a class only by its place.
    """
    for file in files:
        supersets = [other for other in files if set(file.classes) <= set(other.classes)]
        fullest = max(supersets, key=lambda other: len(other.classes))
        if file.classes != fullest.classes and _has_unique_names(file) and _has_unique_names(fullest):
            ids = {category["name"]: category["id"] for category in fullest.categories}
            new = {category["id"]: ids[category["name"]] for category in file.categories}
            for annotation in file.annotations:
                annotation["category_id"] = new[annotation["category_id"]]
            file.content["categories"] = fullest.categories
            file.warn(f"lists its classes differently from {fullest.path}, whose numbering it now follows.")
        if file.classes != files[0].classes and set(file.classes) & set(files[0].classes):
            file.warn(f"has other classes than {files[0].path}, so no model fits both.")


def warn_of_namesakes(files: Sequence[CocoFile]) -> None:
    """Point out classes whose names differ only in case, and one file's classes that share a name."""
    seen: dict[str, tuple[CocoFile, Entry]] = {}
    for file in files:
        # Roboflow lists a parent without objects, which may have the name of a class. That does no harm.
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


def keypoint_metadata(file: CocoFile) -> dict[str, Any]:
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
