"""A config as a run records it, whether it comes from a live job or from a file."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import yaml

from ..journal.redaction import redactor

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
_INNER_MODULES = re.compile(r"(\b_target_['\"]?: ['\"]\w+\.)(?:[a-z_]\w*\.)+")


class RedactedConfig:
    """A config of JSON's types, with its secrets hidden. `parameters` has its leaves by dotted key."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        redactor.read_process()
        redactor.value("", tree)  # A first pass learns the secrets, which may also stand under other keys.
        self._tree = redactor.value("", tree)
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
        return datasets_in(self.parameters, split)


def datasets_in(parameters: Mapping[str, Any], split: str) -> list[str]:
    lazy = parameters.get(f"dataloader.{split}.dataset.names")
    names = parameters.get(f"DATASETS.{split.upper()}", lazy) or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def differences_in_testing(own: Mapping[str, Any], other: Mapping[str, Any], is_tta: bool) -> str:
    """Say in which keys that bear on testing the `other` config differs from a run's `own`."""
    # A yacs config has every key, unless its version differs. A LazyConfig leaves defaults out.
    keys = (
        [key for key in {**own, **other} if (key in own and key in other) or key[:1].islower()] if own else []
    )
    return "; ".join(
        f"{key} = {other.get(key)}, not {own.get(key)}"
        for key in sorted(keys)
        if not is_same_value(key, own.get(key), other.get(key))
        if _OF_TESTING.fullmatch(key) and not _NOT_OF_TESTING.search(key)
        if not key.startswith("TEST.AUG.") or (is_tta and own.get("TEST.AUG.ENABLED"))
    )


def is_same_value(key: str, one: Any, other: Any) -> bool:
    """Return whether two values of a key are equal, however much of a `_target_`'s module each spells out.

    Older runs name the module that defines a target, and newer ones the package that exports it.
    """
    return bool(one == other) or len({_INNER_MODULES.sub(r"\1", repr({key: x})) for x in (one, other)}) == 1


def flatten(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
