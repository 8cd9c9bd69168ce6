"""A config in the form that a run records, whether it comes from a live job or a file.

A config's *parameters* are its leaves by dotted key, such as `{"SOLVER.BASE_LR": 0.02}`.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import yaml

from ..journal.redaction import redactor

# The keys that turn on each task besides boxes, in a yacs config and in a LazyConfig.
_TASK_KEYS = {
    "segm": ("MODEL.MASK_ON", "model.roi_heads.mask_head._target_"),
    "keypoints": ("MODEL.KEYPOINT_ON", "model.roi_heads.keypoint_head._target_"),
}


class RedactedConfig:
    """A yacs config or a LazyConfig as a tree of JSON's types, with its secrets hidden."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        redactor.read_process()
        redactor.value("", tree)  # A first pass learns the secrets, which may also stand under other keys.
        self._tree = redactor.value("", tree)
        self.parameters = dict(flatten(self._tree))

    @cached_property
    def text(self) -> str:
        """The config as YAML, with no line wrapped."""
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        return str(yaml.dump(self._tree, Dumper=dumper, allow_unicode=True, width=1 << 30))

    @property
    def images_per_step(self) -> int | None:
        """The batch size over all ranks, or None if the config does not give it."""
        lazy = self.parameters.get("dataloader.train.total_batch_size")
        size = self.parameters.get("SOLVER.IMS_PER_BATCH", lazy)
        return size if isinstance(size, int) else None

    @property
    def tasks(self) -> list[str]:
        """Which of COCO's tasks "segm" and "keypoints" the model predicts."""
        return [task for task, keys in _TASK_KEYS.items() if any(map(self.parameters.get, keys))]

    def datasets(self, split: str) -> list[str]:
        """Return the names of the "train" or "test" data sets."""
        return datasets_in(self.parameters, split)


def datasets_in(parameters: Mapping[str, Any], split: str) -> list[str]:
    """Return the names of the "train" or "test" data sets in a config's parameters."""
    lazy = parameters.get(f"dataloader.{split}.dataset.names")
    names = parameters.get(f"DATASETS.{split.upper()}", lazy) or []
    if not isinstance(names, list):
        names = [names]
    return list(map(str, names))


def flatten(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested mappings with its joined keys. An empty mapping is a leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
