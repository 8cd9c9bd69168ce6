"""The config, with its secrets hidden, and the little that recording needs to know from it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import yaml

from ..compat import configs
from ..journal.records import Cell, Config, Record, Table
from ..journal.redaction import Redactor


class ConfigSnapshot:
    def __init__(self, cfg: Any, redactor: Redactor) -> None:
        self._defaults = configs.defaults(cfg)
        plain = configs.plain(cfg)
        redactor.value("", plain)  # A first pass learns the secrets, which may also stand under other keys.
        self._tree = redactor.value("", plain)
        self.parameters = dict(flatten(self._tree))

    @cached_property
    def text(self) -> str:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        return str(yaml.dump(self._tree, Dumper=dumper, allow_unicode=True, width=1 << 30))

    @property
    def images_per_step(self) -> int | None:
        size = self.parameters.get(
            "SOLVER.IMS_PER_BATCH", self.parameters.get("dataloader.train.total_batch_size")
        )
        return size if isinstance(size, int) else None

    @property
    def tasks(self) -> list[str]:
        """What the model predicts besides boxes, in COCO's words."""
        keys = {
            "segm": ("MODEL.MASK_ON", "model.roi_heads.mask_head._target_"),
            "keypoints": ("MODEL.KEYPOINT_ON", "model.roi_heads.keypoint_head._target_"),
        }
        return [task for task, names in keys.items() if any(map(self.parameters.get, names))]

    def datasets(self, split: str) -> list[str]:
        """The names of the "train" or "test" data sets."""
        lazy = self.parameters.get(f"dataloader.{split}.dataset.names")
        names = self.parameters.get(f"DATASETS.{split.upper()}", lazy) or []
        return [str(name) for name in (names if isinstance(names, list) else [names])]

    def records(self, iteration: int) -> Iterator[Record]:
        yield Config(text=self.text, parameters=self.parameters)
        if self._defaults is not None:
            defaults = dict(flatten(self._defaults))
            rows: list[list[Cell]] = [
                [key, str(defaults[key]) if key in defaults else None, str(value)]
                for key, value in sorted(self.parameters.items())
                if key not in defaults or defaults[key] != value
            ]
            name = "config/changes from defaults"
            yield Table(iteration=iteration, name=name, columns=["key", "default", "value"], rows=rows)


def flatten(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
