"""A config's values as a task's parameters, and telling which of them a user has edited.

A parameter's name is its dotted key, and its value is a `str` as it is, or else a `repr`. Its description
holds the value as it was recorded, and survives both cloning and editing.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...plumbing.literals import from_text, to_text
from .api import Json

SECTION = "Config"
VARIABLES = "Environment"  # The SDK's section for environment variables.
WORLD_SIZE = "SOLVER.REFERENCE_WORLD_SIZE"
# `DefaultTrainer` scales these to the number of ranks, so their values have a meaning only together.
SCALED = {
    *(WORLD_SIZE, "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.STEPS", "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD"),
}


def parameter(key: str, value: Any, section: str = SECTION) -> Json:
    text = to_text(value)
    about = {"type": type(value).__name__, "description": as_recorded(text)}
    return {"section": section, "name": key, "value": text, **about}


def as_recorded(text: str) -> str:
    text = text.strip()
    if len(text) <= 80 and text.isascii() and text.isprintable():
        return f"Recorded as {text}".strip()
    return f"Recorded with checksum {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"


class Parameters:
    """Those of a task, from its `hyperparams`."""

    def __init__(self, sections: Mapping[str, Mapping[str, Json]]) -> None:
        self.items = {item["name"]: item for item in sections.get(SECTION, {}).values()}
        self.texts = {key: str(item.get("value", "")) for key, item in self.items.items()}
        self.edits = _edited(sections.get(SECTION, {}))
        self.edited_variables = _edited(sections.get(VARIABLES, {}))
        # Where the SDK's own `Task.init` keeps detectron2's trailing arguments. It never replays them.
        self.opts = str(sections.get("Args", {}).get("opts", {}).get("value", "")).strip()
        self.opts = "" if self.opts in ("[]", "None") else self.opts

    def to_keep(self) -> dict[str, Json]:
        """What must outlive this run for a clone of it to repeat it."""
        keys = self.edits.keys() | (SCALED if SCALED & self.edits.keys() else set())
        return {key: item for key, item in self.items.items() if key in keys}

    def not_in(self, config: Mapping[str, Any], applied: bool) -> list[str]:
        """The edits that a config lacks. Scaling explains a difference only if they were `applied`."""
        rescaled = applied and to_text(config.get(WORLD_SIZE)) != self.texts.get(WORLD_SIZE)
        return sorted(
            key
            for key, text in self.edits.items()
            if not (rescaled and key in SCALED) and not (key in config and means(text, config[key]))
        )


def _edited(section: Mapping[str, Json]) -> dict[str, str]:
    texts = [(item, str(item.get("value", ""))) for item in section.values()]
    return {item["name"]: text for item, text in texts if item.get("description") != as_recorded(text)}


def means(text: str, value: Any) -> bool:
    """Return whether a parameter's text stands for this value of a config."""
    with suppress(ValueError):
        return text == to_text(value) or _listed(from_text(text, value, strict=False)) == _listed(value)
    return False


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
