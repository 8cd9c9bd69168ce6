"""Counting a semantic segmentation's pixels, where no `SemSegEvaluator` of the user's does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from pycocotools import mask as masks

from .. import randomness
from .semantic import Pixels, Regions, read_labels


class PixelCounter:
    """Counts as `SemSegEvaluator` does. That of the 0.6 release does not run on NumPy 1.24 and later."""

    def __init__(self, dataset: str) -> None:
        metadata = MetadataCatalog.get(dataset)
        with randomness.preserved():
            records = DatasetCatalog.get(dataset) if dataset in DatasetCatalog else []
        self._files = {r["file_name"]: r["sem_seg_file_name"] for r in records if "sem_seg_file_name" in r}
        self._names = [str(name) for name in metadata.get("stuff_classes", ())]
        self._ignore_label = metadata.get("ignore_label", 255)
        self._counts = np.zeros((len(self._names) + 1,) * 2, np.int64)
        self._predicted: dict[str, Regions] = {}

    def add(self, file: str, scores: Any) -> None:
        """Take a model's scores by class, row and column. An image with no label file is passed over."""
        if file not in self._files or not self._names:
            return
        predicted = scores.argmax(dim=0).cpu().numpy()
        truth = read_labels(self._files[file], np.int64)
        truth[truth == self._ignore_label] = len(self._names)
        cells = (truth * len(self._counts) + predicted).ravel()
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)
        self._predicted[file] = [
            (label, masks.encode(np.asfortranarray(predicted == label, np.uint8)))
            for label in np.unique(predicted).tolist()
        ]

    @staticmethod
    def total(counters: Sequence["PixelCounter"]) -> Pixels | None:
        """Add up the ranks' counts."""
        if not (
            predicted := {file: each for counter in counters for file, each in counter._predicted.items()}
        ):
            return None
        first, counts = counters[0], np.sum([counter._counts for counter in counters], axis=0)
        return Pixels(first._names, first._ignore_label, counts[:-1, :-1], first._files, predicted)
