"""Finding the files of an evaluation's images, also of those that other ranks have evaluated."""

import os
from collections.abc import Mapping
from typing import Any

from detectron2.data import MetadataCatalog

from ...compat.cocoeval import Annotation


class ImageFiles:
    """Gives the path and the size of an image by its id.

    `entries` are the COCO file's images, and `seen` the paths that this rank has read, both by id.
    """

    def __init__(self, dataset: str, entries: Mapping[Any, Annotation], seen: Mapping[Any, str]) -> None:
        self._entries, self._seen = entries, seen
        self._root = str(MetadataCatalog.get(dataset).get("image_root") or "")
        for image, path in seen.items():
            if image in entries and (name := self.name(image)) and path.endswith(name):
                self._root = path.removesuffix(name)
                break

    def name(self, image: Any) -> str:
        entry = self._entries[image]
        # LVIS gives only an address, which ends in COCO's folder and file name.
        return str(entry.get("file_name") or "/".join(entry.get("coco_url", "").split("/")[-2:]))

    def path(self, image: Any) -> str:
        return self._seen.get(image) or os.path.join(self._root, self.name(image))

    def size(self, image: Any) -> tuple[int, int]:
        return int(self._entries[image]["width"]), int(self._entries[image]["height"])
