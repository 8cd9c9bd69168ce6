"""Making the ids of a COCO file unique whole numbers, and dropping entries that it repeats."""

import json
from collections import Counter
from typing import Any

from .objects import Entry, Warn, identifier, update

# Entries with one id are the same thing if they agree in these.
_IDENTITY = {"images": ("file_name", "width", "height"), "categories": ("name", "keypoints")}


def repair_ids(content: Entry, warn: Warn) -> bool:
    """Repair the ids in place, and return whether anything changed."""
    annotations = content.get("annotations", [])
    changed = _drop_repeats(content, "images") | _drop_repeats(content, "categories")
    if len(content["categories"]) == 1 and all(each.get("category_id") is None for each in annotations):
        for annotation in annotations:
            changed |= update(annotation, category_id=content["categories"][0]["id"])
    changed |= _renumber(content, "images", "image_id") | _renumber(content, "categories", "category_id")
    changed |= _renumber_annotations(annotations, warn)
    _warn_of_namesakes(content, warn)
    return changed


def _drop_repeats(content: Entry, key: str) -> bool:
    kept: dict[Any, Entry] = {}
    for place, entry in enumerate(content[key], 1):
        if (each := identifier(entry.get("id"))) is None:
            raise ValueError(f'entry {place} of "{key}" has no "id".')
        if (first := kept.setdefault(each, entry)) is entry:
            continue
        for field in _IDENTITY[key]:
            if not first.get(field) and entry.get(field):
                first[field] = entry[field]
            elif entry.get(field) and identifier(first[field]) != identifier(entry[field]):
                raise ValueError(
                    f'several "{key}" have the id {each!r}, one with the {field} {first[field]!r} and one '
                    f"with {entry[field]!r}. Give each its own id, also in the annotations. If the file "
                    "joins several exports, give each of those its own --coco instead."
                )
    return update(content, **{key: list(kept.values())})


def _renumber(content: Entry, key: str, reference: str) -> bool:
    ids = [identifier(entry["id"]) for entry in content[key]]
    numeric = all(isinstance(each, int) for each in ids)
    new = {each: each if numeric else place for place, each in enumerate(ids, 1)}
    changed = False
    for entry, each in zip(content[key], ids, strict=True):
        changed |= update(entry, id=new[each])
    for place, annotation in enumerate(content.get("annotations", ()), 1):
        if (each := identifier(annotation.get(reference))) is None:
            raise ValueError(
                f'annotation {place} has no "{reference}". Give it the id of one of the "{key}".'
            )
        if each not in new:
            raise ValueError(f'annotation {place} has the {reference} {each!r}, which "{key}" lacks.')
        changed |= update(annotation, **{reference: new[each]})
    return changed


def _renumber_annotations(annotations: list[Entry], warn: Warn) -> bool:
    ids = [annotation.get("id") for annotation in annotations]
    # pycocotools takes a match with annotation 0 for no match.
    if all(type(each) is int and 0 < each < 2**53 for each in ids) and len(set(ids)) == len(ids):
        return False
    if len(set(map(str, ids))) < len(ids):
        distinct = {json.dumps(annotation, sort_keys=True): annotation for annotation in annotations}
        if repeats := len(annotations) - len(distinct):
            warn(f"{repeats} of its {len(annotations)} annotations repeat another exactly, and are left out.")
            annotations[:] = distinct.values()
    for place, annotation in enumerate(annotations, 1):
        annotation["id"] = place
    return True


def _warn_of_namesakes(content: Entry, warn: Warn) -> None:
    """Roboflow lists a parent without objects, which may have the name of a class. That does no harm."""
    used = {annotation["category_id"] for annotation in content.get("annotations", ())}
    names = Counter(
        (category["name"], str(category.get("supercategory")))
        for category in content["categories"]
        if category["id"] in used
    )
    for (name, _), count in names.most_common(1):
        if count > 1:
            warn(
                f"{count} categories are called {name!r}, and a model will learn to tell them apart. "
                "If they are one class, give them one id."
            )
