"""Changing a yacs config or a LazyConfig in place, frozen or not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from detectron2.config import CfgNode, LazyConfig
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from .configs import plain


class Leaf:
    """One value of a config, which can be read and replaced."""

    def __init__(self, node: Any, key: Any) -> None:
        self._node, self._key = node, key
        self.strict = isinstance(node, CfgNode)  # yacs keeps each key's type.

    def example(self) -> Any:
        """Return a value of the type that belongs here."""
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
