"""What is wrong with a sample, as the model gets it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module

from ..compat import models
from .samples import Sample, as_array, instances_of

_MOST_OF_A_KIND = 3


@dataclass
class Flaws:
    """The faults that were found in one sample, as sentences for the report."""

    texts: list[str] = field(default_factory=list)
    instances: set[int] = field(default_factory=set)  # The places of those that have one.

    def add(self, wrong: NDArray[np.bool_], what: str, values: NDArray[Any] | None = None) -> None:
        places = np.flatnonzero(wrong).tolist()
        self.instances.update(places)
        for place in places[:_MOST_OF_A_KIND]:
            shown = "" if values is None else ", ".join(f"{each:g}" for each in np.ravel(values[place]))
            self.texts.append(f"instance {place} has {what}" + (f": {shown}" if shown else ""))
        if more := places[_MOST_OF_A_KIND:]:
            self.texts[-1] += f" (as do {len(more)} more)"


class Inspector:
    """Finds non-finite values, empty boxes and labels that the model cannot take in a sample."""

    def __init__(self, model: Module, may_use_device: bool) -> None:
        self._classes, self._segmentation = models.class_count(model), models.segmentation_labels(model)
        self._may_use_device = may_use_device

    def flaws_of(self, sample: Sample) -> Flaws:
        flaws = Flaws()
        for key, array in self._arrays(sample).items():
            if array.dtype.kind == "f" and (count := int((~np.isfinite(array)).sum())):
                what = "pixels" if key == "image" else f"values in {key!r}"
                flaws.texts.append(f"non-finite {what}: {count} of {array.size}")
            elif key == "sem_seg" and self._segmentation:
                count, ignored = self._segmentation
                if wrong := [each for each in np.unique(array) if not 0 <= each < count and each != ignored]:
                    labels = ", ".join(f"{each:g}" for each in wrong[:5])
                    flaws.texts.append(f"sem_seg has a class id out of range (0 to {count - 1}): {labels}")
        for key, array in self._arrays(instances_of(sample)).items():
            if len(array):
                self._check_field(flaws, key, array)
        return flaws

    def _check_field(self, flaws: Flaws, key: str, array: NDArray[Any]) -> None:
        if key == "gt_boxes":
            finite = np.isfinite(array).all(axis=1)
            boxes = np.where(finite[:, None], array, 0)
            sides = boxes[:, 2:4] - (boxes[:, :2] if boxes.shape[1] == 4 else 0)  # Rotated ones give sides.
            flaws.add(~finite, "a non-finite box", array)
            flaws.add(finite & (sides <= 0).any(axis=1), "an empty box", array)
        elif key == "gt_classes" and array.ndim == 1:
            known = f" (0 to {self._classes - 1})" if self._classes else ""
            wrong = (array < 0) | (array >= (self._classes or np.inf))
            flaws.add(wrong, f"a class id out of range{known}", array)
        elif array.dtype.kind == "f":
            flaws.add(~np.isfinite(array.reshape(len(array), -1)).all(axis=1), f"non-finite {key}")

    def _arrays(self, values: Sample) -> dict[str, NDArray[Any]]:
        found = {key: as_array(value, self._may_use_device) for key, value in values.items()}
        return {key: array for key, array in found.items() if array is not None}
