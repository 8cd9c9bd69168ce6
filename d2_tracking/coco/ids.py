"""Making the ids of a COCO file unique whole numbers, and dropping entries that it repeats."""

import json
import re
from typing import Any

from .objects import Entry, Warn


def repair_ids(content: Entry, warn: Warn) -> None:
    """Repair the ids of images, categories and annotations in place."""
    annotations = content.get("annotations", [])
    _drop_repeats(content, "images", ["file_name", "width", "height"])
    _drop_repeats(content, "categories", ["name", "keypoints"])
    if len(content["categories"]) == 1 and all(each.get("category_id") is None for each in annotations):
        for annotation in annotations:
            annotation["category_id"] = content["categories"][0]["id"]
    _renumber(content, "images", "image_id")
    _renumber(content, "categories", "category_id")
    _renumber_annotations(annotations, warn)


def _identifier(value: Any) -> int | str:
    """Return one value for 7, 7.0 and "7"."""
    text = str(value).strip()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    return text


def _drop_repeats(content: Entry, key: str, fields: list[str]) -> None:
    """Keep one entry for each id. Those that share an id must agree in `fields`."""
    kept: dict[int | str, Entry] = {}
    for entry in content[key]:
        entry["id"] = _identifier(entry["id"])
        first = kept.setdefault(entry["id"], entry)
        for field in filter(entry.get, fields):
            first[field] = first.get(field) or entry[field]
            if _identifier(first[field]) != _identifier(entry[field]):
                raise ValueError(
                    f'several "{key}" have the id {entry["id"]!r}, one with the {field} {first[field]!r} and '
                    f"one with {entry[field]!r}. Give each its own id, also in the annotations. If the file "
                    "joins several exports, give each of those its own --coco instead."
                )
    content[key] = list(kept.values())


def _renumber(content: Entry, key: str, reference: str) -> None:
    """Number the entries from 1 if any has text for an id, and make the annotations refer to them."""
    entries = {entry["id"]: entry for entry in content[key]}
    if str in map(type, entries):
        for place, entry in enumerate(content[key], 1):
            entry["id"] = place
    for place, annotation in enumerate(content.get("annotations", []), 1):
        given = _identifier(annotation.get(reference))
        if given not in entries:
            raise ValueError(
                f'annotation {place} has the "{reference}" {given}. Give it the id of one of the "{key}".'
            )
        annotation[reference] = entries[given]["id"]


def _renumber_annotations(annotations: list[Entry], warn: Warn) -> None:
    ids = [annotation.get("id") for annotation in annotations]
    # pycocotools takes a match with annotation 0 for no match, and keeps ids as floats.
    if len({each for each in ids if type(each) is int and 0 < each < 2**53}) == len(ids):
        return
    distinct = {json.dumps(annotation, sort_keys=True): annotation for annotation in annotations}
    if len(distinct) < len(ids):
        warn(f"{len(ids) - len(distinct)} of its annotations repeat another exactly, and are left out.")
    annotations[:] = distinct.values()
    for place, annotation in enumerate(annotations, 1):
        annotation["id"] = place
