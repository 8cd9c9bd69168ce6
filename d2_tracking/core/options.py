"""The options of writers, `track` and `d2-tracking run`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from ..delivery.upload_queue import DRAIN_SECONDS
from ..journal.records import TrackerSettings
from ..journal.redaction import redact


@dataclass(frozen=True)
class Kind:
    """What an option takes."""

    expected: str  # Completes "... must be".
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _is_local_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and "://" not in str(value) and bool(str(value))


def _one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(map(repr, choices))}", choices.__contains__, choices=choices)


SWITCH = Kind(
    "true or false",
    (True, False).__contains__,
    lambda text: ConfigParser.BOOLEAN_STATES.get(text.lower(), text),
)
_SECONDS = Kind("a number of seconds, 0 or more", _is_amount, float, "SECONDS")
_AMOUNT = Kind("a number, 0 or more", _is_amount, float, "NUMBER")
_COUNT = Kind("a whole number, 0 or more", lambda n: isinstance(n, Integral) and _is_amount(n), int, "N")
_DIRECTORY = Kind("the path of a local or mounted directory", _is_local_path)
_SERIES = Kind(
    "a series' name, such as 'bbox/AP'", lambda n: isinstance(n, str) and bool(n), metavar="SERIES"
)


def _option(default: Any, kind: Kind, help: str, track_only: bool = True) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, "track_only": track_only})


def _shared(default: Any, kind: Kind, help: str) -> Any:
    """Declare an option that writers take too."""
    return _option(default, kind, help, track_only=False)


@dataclass(frozen=True)
class Options:
    drain_seconds: float | None = _shared(
        None, _SECONDS, "the longest wait for delivery at the end; default: for as long as it moves"
    )
    journal_dir: str | None = _shared(
        None, _DIRECTORY, "where the journal goes, instead of OUTPUT_DIR/tracking"
    )
    every_iteration: bool = _shared(
        False, SWITCH, "send raw losses at every iteration, not one smoothed point a write"
    )
    checkpoints: str = _shared("best", _one_of("best", "all", "none"), "which checkpoints to upload")
    disabled: bool = _shared(False, SWITCH, "record nothing")
    hang_seconds: float = _option(300.0, _SECONDS, "report a hang after this long; 0 switches that off")
    on_hang: str = _option("report", _one_of("report", "abort"), "what to do about a hang")
    grace_seconds: float = _option(
        25.0, _SECONDS, "time to checkpoint after a signal; 0 leaves signals alone"
    )
    diagnosis: bool = _option(True, SWITCH, "explain failures and slowness")
    evaluation_report: bool = _option(True, SWITCH, "per-class tables, curves and prediction images")
    validation_loss: bool = _option(False, SWITCH, "compute the loss on the test set at each evaluation")
    patience: int = _option(0, _COUNT, "stop after this many evaluations without a gain; 0 never stops")
    min_delta: float = _option(0.0, _AMOUNT, "an improvement of this much or less is no gain")
    monitor: str | None = _option(None, _SERIES, "the series to go by; default: the first AP, mIoU or PQ")
    monitor_mode: str | None = _option(None, _one_of("min", "max"), "default: min for a loss, else max")
    save_best: bool | None = _option(None, SWITCH, "keep model_best.pth; default: if --patience is given")

    @property
    def first_wait(self) -> float:
        """The seconds for which delivery is awaited at a run's end, whether or not it moves."""
        return DRAIN_SECONDS if self.drain_seconds is None else self.drain_seconds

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
        naming["project"] = redact(project)
    if name:
        naming["name"] = redact(name)
    if tags is not None:
        naming["tags"] = [redact(str(tag)) for tag in listed]
    return naming


def _parsed(name: str, text: str) -> Any:
    try:
        return OPTIONS[name].metadata["kind"].parse(text)
    except ValueError:
        return text


def _checked(name: str, value: Any, called: str) -> Any:
    kind = OPTIONS[name].metadata["kind"]
    if not kind.accepts(value):
        raise ValueError(f"{called} must be {kind.expected}, not {value!r}.")
    return os.path.realpath(os.path.expanduser(value)) if name == "journal_dir" else value
