"""A config in the form that a run records, whether it comes from a live job or a file, and comparing two.

A config's *parameters* are its leaves by dotted key, such as `{"SOLVER.BASE_LR": 0.02}`.
"""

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
# Matches a `_target_` up to its last module. The group ends after the top-level package.
_INNER_MODULES = re.compile(r"(\b_target_['\"]?: ['\"]\w+\.)(?:[a-z_]\w*\.)+")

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


def differences_in_testing(own: Mapping[str, Any], other: Mapping[str, Any], is_tta: bool) -> str:
    """Describe how the `other` parameters differ from a run's `own` in the keys that affect testing.

    The result reads as "INPUT.MIN_SIZE_TEST = 600, not 800". It is empty if nothing differs, or if the run
    has no config. The keys of `TEST.AUG` count only if `is_tta`, and the run's config has it enabled.
    """
    if not own:
        return ""
    uses_tta = is_tta and own.get("TEST.AUG.ENABLED")
    differences = []
    for key in sorted({*own, *other}):
        # A yacs config has every key, unless its version differs. A LazyConfig leaves defaults out.
        is_lazy = key[:1].islower()
        is_comparable = is_lazy or (key in own and key in other)
        if not is_comparable or is_same_value(key, own.get(key), other.get(key)):
            continue
        affects_testing = _OF_TESTING.fullmatch(key) and not _NOT_OF_TESTING.search(key)
        if affects_testing and (uses_tta or not key.startswith("TEST.AUG.")):
            differences.append(f"{key} = {other.get(key)}, not {own.get(key)}")
    return "; ".join(differences)


def is_same_value(key: str, one: Any, other: Any) -> bool:
    """Return whether two values of a key are equal, however much of a `_target_`'s module each spells out.

    Older runs name the module that defines a target, and newer ones the package that exports it.
    """
    if one == other:
        return True
    return _INNER_MODULES.sub(r"\1", repr({key: one})) == _INNER_MODULES.sub(r"\1", repr({key: other}))


def flatten(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested mappings with its joined keys. An empty mapping is a leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
