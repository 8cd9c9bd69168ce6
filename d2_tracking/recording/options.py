"""The options of writers, `track` and `d2-tracking run`."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from ..journal.records import TrackerSettings

_TRUTH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def _option(default: Any, help: str, *choices: str, track_only: bool = False) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "track_only": track_only})


@dataclass(frozen=True)
class Options:
    drain_seconds: float = _option(30.0, "the longest wait for delivery at the end")
    journal_dir: str | None = _option(None, "where the journal goes, instead of OUTPUT_DIR/tracking")
    every_iteration: bool = _option(
        False, "send raw losses at every iteration, not one smoothed point a write"
    )
    checkpoints: str = _option("best", "which checkpoints to upload", "best", "all", "none")
    disabled: bool = _option(False, "record nothing")
    hang_seconds: float = _option(
        300.0, "report a hang after this long; 0 switches that off", track_only=True
    )
    on_hang: str = _option("report", "what to do about a hang", "report", "abort", track_only=True)
    grace_seconds: float = _option(
        25.0, "time to checkpoint after a signal; 0 leaves signals alone", track_only=True
    )
    diagnosis: bool = _option(True, "explain failures and slowness", track_only=True)
    evaluation_report: bool = _option(True, "per-class tables, curves and prediction images", track_only=True)
    validation_loss: bool = _option(
        False, "compute the loss on the test set at each evaluation", track_only=True
    )

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> "Options":
        """Checked arguments, over `D2_TRACKING_<OPTION>` variables, over defaults."""
        values = dict(given)
        for name in OPTIONS.keys() - given.keys():
            variable = f"D2_TRACKING_{name.upper()}"
            if text := os.environ.get(variable, "").strip():
                values[name] = _checked(name, _parsed(name, text), variable)
        return cls(**values)


OPTIONS = {option.name: option for option in fields(Options)}


def check_options(options: Mapping[str, Any], for_track: bool) -> dict[str, Any]:
    """Return the given options in normal form, without those that are None."""
    for name in options:
        if name not in OPTIONS:
            close = get_close_matches(name, [*OPTIONS, "project", "name", "tags"], 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(OPTIONS)}."
            raise TypeError(f"Unknown option {name!r}. {hint}")
        if OPTIONS[name].metadata["track_only"] and not for_track:
            raise TypeError(f"{name} is an option of `track` and `d2-tracking run`, not of a writer.")
    return {name: _checked(name, value, name) for name, value in options.items() if value is not None}


def merge_options(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    for name in earlier.keys() & later.keys():
        if earlier[name] != later[name]:
            raise ValueError(
                f"Options hold for the whole run, but {name} was given as both "
                f"{earlier[name]!r} and {later[name]!r}."
            )
    return {**earlier, **later}


def check_naming(project: str | None, name: str | None, tags: Iterable[str] | None) -> TrackerSettings:
    for what, text in (("project", project), ("name", name)):
        if text is not None and not isinstance(text, str):
            raise TypeError(f"{what} must be a string, not {text!r}.")
        if text is not None and not text.strip():
            raise ValueError(f"{what} must not be empty.")
    listed = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str | Mapping) else [tags]
    if tags is not None and not all(isinstance(tag, str) and tag for tag in listed):
        raise TypeError(f"tags must be a list of non-empty strings, not {tags!r}.")
    naming = TrackerSettings()
    if project:
        naming["project"] = project
    if name:
        naming["name"] = name
    if tags is not None:
        naming["tags"] = [str(tag) for tag in listed]
    return naming


def _parsed(name: str, text: str) -> Any:
    default = OPTIONS[name].default
    if isinstance(default, bool):
        return _TRUTH.get(text.lower(), text)
    try:
        return float(text) if isinstance(default, float) else text
    except ValueError:
        return text


def _checked(name: str, value: Any, called: str) -> Any:
    default, choices = OPTIONS[name].default, OPTIONS[name].metadata["choices"]
    if choices:
        valid, expected = value in choices, f"one of {', '.join(map(repr, choices))}"
    elif isinstance(default, bool):
        valid, expected = value in (True, False), "true or false"
    elif isinstance(default, float):
        valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
        expected = "a number of seconds, 0 or more"
    else:
        valid = isinstance(value, str | os.PathLike) and "://" not in str(value) and bool(str(value))
        expected = "the path of a local or mounted directory"
    if not valid:
        raise ValueError(f"{called} must be {expected}, not {value!r}.")
    return os.path.realpath(os.path.expanduser(value)) if name == "journal_dir" else value
