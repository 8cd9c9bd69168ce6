"""The config, with its secrets hidden, and the little that recording needs to know from it."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import yaml

from ..compat import configs
from ..journal.records import Cell, Config, Record, Table
from ..journal.redaction import Redactor

# The keys that decide how a model is tested, in yacs configs and LazyConfigs, and the exceptions among them.
_OF_TESTING = re.compile(
    r"(MODEL|TEST|model|dataloader\.(test\.mapper|evaluator))\..*|.*[._]TEST[._]?.*|INPUT\.FORMAT"
)
_NOT_OF_TESTING = re.compile(
    r"^(DATASETS\.TEST|MODEL\.(WEIGHTS|DEVICE)|TEST\.(EVAL_PERIOD|EXPECTED_RESULTS|PRECISE_BN.*))$"
    r"|(?<![a-z])(train|loss|criterion|freeze|batch_size|per_batch|positive_fraction|vis_period|output_dir)(?![a-z])"
    r"|dataset_name$",
    re.IGNORECASE,
)


class ConfigSnapshot:
    def __init__(self, cfg: configs.Config, redactor: Redactor) -> None:
        self._has_defaults = configs.is_yacs(cfg)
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
        """Return the names of the "train" or "test" data sets."""
        lazy = self.parameters.get(f"dataloader.{split}.dataset.names")
        names = self.parameters.get(f"DATASETS.{split.upper()}", lazy) or []
        return [str(name) for name in (names if isinstance(names, list) else [names])]

    def records(self, iteration: int) -> Iterator[Record]:
        yield Config(text=self.text, parameters=self.parameters)
        if self._has_defaults:
            defaults = dict(flatten(configs.yacs_defaults()))
            rows: list[list[Cell]] = [
                [key, str(defaults[key]) if key in defaults else None, str(value)]
                for key, value in sorted(self.parameters.items())
                if key not in defaults or defaults[key] != value
            ]
            name = "config/changes from defaults"
            yield Table(iteration=iteration, name=name, columns=["key", "default", "value"], rows=rows)


def differences_in_testing(own: Mapping[str, Any], other: Mapping[str, Any], is_tta: bool) -> str:
    """Say in which keys that bear on testing the `other` config differs from a run's `own`."""
    # A yacs config has every key, unless its version differs. A LazyConfig leaves defaults out.
    keys = (
        [key for key in {**own, **other} if (key in own and key in other) or key[:1].islower()] if own else []
    )
    return "; ".join(
        f"{key} = {other.get(key)}, not {own.get(key)}"
        for key in sorted(keys)
        if own.get(key) != other.get(key)
        if _OF_TESTING.fullmatch(key) and not _NOT_OF_TESTING.search(key)
        if not key.startswith("TEST.AUG.") or (is_tta and own.get("TEST.AUG.ENABLED"))
    )


def flatten(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
