"""Applying values that a tracker gives as text to a config, in the types that the config has."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from ..analysis.redacted_config import flatten
from ..compat import config_edits, configs
from ..compat.configs import Config
from ..journal.redaction import redactor
from ..plumbing.literals import from_text, to_text

_PLACEHOLDER = re.compile(r"<[A-Za-z_][\w.]*>")  # See `configs.plain`.


def apply(cfg: Config, texts: Mapping[str, str], complaint: str) -> str:
    """Set the values of these dotted keys, and return the changes as a line for the log.

    Raises ValueError with `complaint`, whose two fields take the edit and what is wrong with it.
    """
    leaves, now = dict(config_edits.leaves(cfg)), dict(flatten(configs.plain(cfg)))
    applied = []
    for key, text in texts.items():
        if key in now and text == to_text(now[key]):
            continue
        applied.append(f"{key} = {redactor.value(key, text)}")
        try:
            _set(leaves, key, text, now.get(key))
        except ValueError as error:
            raise ValueError(complaint.format(applied[-1], error)) from None
    return "; ".join(applied)


def _set(leaves: dict[str, config_edits.Leaf], key: str, text: str, now: Any) -> None:
    if key not in leaves:
        close = get_close_matches(key, leaves, 1)
        raise ValueError("the config has no such key" + (f" (the closest is {close[0]})" if close else ""))
    if any(mark in text for mark in _PLACEHOLDER.findall(to_text(now))) and not isinstance(now, str):
        raise ValueError("it holds objects that only the config file can make")
    leaf = leaves[key]
    is_interpolation = not leaf.strict and "${" in text and not text.lstrip().startswith(("[", "{"))
    leaf.set(text if is_interpolation else from_text(text, leaf.example(), leaf.strict))
