"""Reading yacs configs and LazyConfigs alike, and changing them in place, frozen or not."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from detectron2.config import CfgNode, LazyConfig, get_cfg
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from .models import instances_in

Config: TypeAlias = CfgNode | DictConfig | Mapping[str, Any]


def is_config(value: object) -> bool:
    return isinstance(value, Mapping)


def if_config(value: Any) -> Config | None:
    """Return the value if it is a config, and otherwise None."""
    return value if is_config(value) else None


def among(things: Iterable[Any]) -> list[Config]:
    """Return the yacs configs and LazyConfigs among these objects, each once."""
    return instances_in(things, CfgNode | DictConfig)


def of(trainer: object) -> Config | None:
    """Return a trainer's config, or None if it has none."""
    return if_config(getattr(trainer, "cfg", None))


def output_dir(cfg: Config | None) -> str | None:
    """Return the output directory, from the keys that `default_setup` reads."""
    found = _first(cfg, "OUTPUT_DIR", "output_dir", "train.output_dir")
    return str(found) if found else None


def max_iteration(cfg: Config | None) -> int | None:
    found = _first(cfg, "SOLVER.MAX_ITER", "train.max_iter")
    return found if isinstance(found, int) else None


def evaluation_period(cfg: Config | None) -> int:
    found = _first(cfg, "TEST.EVAL_PERIOD", "train.eval_period")
    return found if isinstance(found, int) else 0


def test_sets(cfg: Config) -> list[str]:
    """Return a yacs config's test sets. A LazyConfig has one loader, and so no list."""
    return list(_first(cfg, "DATASETS.TEST") or ())


def drops_images_without_keypoints(cfg: Config, dataset: str) -> bool:
    """Return whether this is a yacs config's only training set, and images without keypoints are left out."""
    is_only_set = list(_first(cfg, "DATASETS.TRAIN") or ()) == [dataset]
    least = _first(cfg, "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE")
    return bool(is_only_set and least and _first(cfg, "MODEL.KEYPOINT_ON"))


def weights(cfg: Config | None) -> str:
    """Return the path or URL of the initial weights, or "" if there are none."""
    return str(_first(cfg, "MODEL.WEIGHTS", "train.init_checkpoint") or "")


def _first(cfg: Config | None, *keys: str) -> Any:
    """Return the value of the first dotted key that is set and not empty or 0, or else None."""
    for key in keys:
        node: Any = cfg
        with suppress(OmegaConfBaseException):  # An interpolation that cannot be resolved gives no value.
            for part in key.split("."):
                node = node.get(part) if is_config(node) else None
            if node:
                return node
    return None


def is_yacs(cfg: Config) -> bool:
    return isinstance(cfg, CfgNode)


def is_lazy(cfg: Config) -> bool:
    return isinstance(cfg, DictConfig)


def yacs_defaults() -> dict[str, Any]:
    return dict(plain(get_cfg()))


def plain(value: Any) -> Any:
    """Convert a config, or a value in one, to JSON's types.

    Interpolations stay unresolved, since they can read secrets from the environment.
    """
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, partial):
        positional = {"args": value.args} if value.args else {}
        value = {"partial": value.func, **positional, **value.keywords}
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain_item(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | os.PathLike | Enum | torch.dtype | torch.device):
        return str(value)
    return f"<{type(value).__qualname__}>"


def _plain_item(key: object, value: Any) -> Any:
    """Convert one value of a mapping, as `plain` does.

    A `_target_` is named by the outermost package that exports it, as in `LazyConfig.save`. Unlike that, this
    imports nothing.
    """
    if key == "_target_" and callable(value) and hasattr(value, "__qualname__"):
        modules = str(value.__module__).split(".")
        outer, *inner = value.__qualname__.split(".")
        for count in range(1, len(modules)):
            package = ".".join(modules[:count])
            with suppress(KeyError, AttributeError):
                if reduce(getattr, inner, sys.modules[package].__dict__[outer]) is value:
                    return f"{package}.{value.__qualname__}"
    return plain(value)


class Leaf:
    """One value of a config, which can be read and replaced."""

    def __init__(self, node: Any, key: Any) -> None:
        self._node = node
        self._key = key
        self.strict = isinstance(node, CfgNode)  # yacs keeps each key's type.

    def example(self) -> Any:
        """Return the present value, to show which type a new one needs. None if it cannot be resolved."""
        with suppress(OmegaConfBaseException):  # A missing value, or an interpolation that leads nowhere.
            value = self._node[self._key]
            return value if isinstance(value, tuple) else plain(value)
        return None

    def set(self, value: Any) -> None:
        if isinstance(self._node, DictConfig):
            with read_write(self._node):
                self._node[self._key] = value
        else:
            self._node[self._key] = value  # yacs freezes attributes only.


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Leaf]]:
    """Yield each value of a config with its dotted key. Interpolations are not followed."""
    for key in list(node):
        is_opaque = isinstance(node, DictConfig) and (
            OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key)
        )
        if not is_opaque and isinstance(node[key], Mapping) and node[key]:
            yield from leaves(node[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", Leaf(node, key)


def merge_opts(cfg: CfgNode | DictConfig, opts: list[str]) -> None:
    """Merge overrides as detectron2's tools merge their trailing arguments."""
    if isinstance(cfg, CfgNode):
        cfg.merge_from_list(opts)  # It assigns items, which a frozen config allows.
    else:
        LazyConfig.apply_overrides(cfg, opts)
