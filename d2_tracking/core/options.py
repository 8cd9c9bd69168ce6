"""The options of writers, `track` and `d2-tracking run`: their defaults, their checks and their variables.

Checking them imports no detectron2.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from ..backends import check_installed, check_name, is_switched_off
from ..delivery.upload_queue import DRAIN_SECONDS
from ..journal.records import TrackerSettings
from ..journal.redaction import redact


@dataclass(frozen=True)
class Kind:
    """The type of an option: how its values are checked, parsed from text, and shown by `--help`."""

    expected: str  # Completes "... must be".
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any] = str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _is_local_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and "://" not in str(value) and bool(str(value))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and _is_amount(value)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _parse_switch(text: str) -> bool | str:
    """Read "1", "yes", "true", "on" and their opposites. Any other text is returned, to be refused."""
    return ConfigParser.BOOLEAN_STATES.get(text.lower(), text)


def _one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(map(repr, choices))}", choices.__contains__, choices=choices)


SWITCH = Kind("true or false", (True, False).__contains__, _parse_switch)
_SECONDS = Kind("a number of seconds, 0 or more", _is_amount, float, "SECONDS")
_AMOUNT = Kind("a number, 0 or more", _is_amount, float, "NUMBER")
_COUNT = Kind("a whole number, 0 or more", _is_count, int, "N")
_DIRECTORY = Kind("the path of a local or mounted directory", _is_local_path)
_SERIES = Kind("a series' name, such as 'bbox/AP'", _is_name, metavar="SERIES")


def _option(default: Any, kind: Kind, help: str, track_only: bool = True) -> Any:
    """Declare an option of `track` and `d2-tracking run`."""
    return field(default=default, metadata={"kind": kind, "help": help, "track_only": track_only})


def _shared(default: Any, kind: Kind, help: str) -> Any:
    """Declare an option that writers take too."""
    return _option(default, kind, help, track_only=False)


@dataclass(frozen=True)
class Options:
    """The value of every option. Each field is also a flag of `d2-tracking run`, and a variable."""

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
    checks: str = _shared("warn", _one_of("warn", "error", "off"), "what to do about a mistake in the set-up")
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
        """Return the given options, with the rest from `D2_TRACKING_<OPTION>` variables, or else defaults.

        `given` must have passed `check_options`. A variable with a wrong value raises ValueError.
        """
        values = dict(given)
        for name in OPTIONS.keys() - given.keys():
            variable = f"D2_TRACKING_{name.upper()}"
            text = os.environ.get(variable, "").strip()
            if text:
                values[name] = _checked(name, _parsed(name, text), variable)
        return cls(**values)


OPTIONS = {option.name: option for option in fields(Options)}


@dataclass(frozen=True)
class TrackRequest:
    """A writer's or a `track` block's trackers and options. `launch` pickles a block's for its ranks."""

    trackers: dict[str, TrackerSettings]
    options: dict[str, Any]
    wrapper: tuple[str, ...] = ()  # Under `d2-tracking run`, Python's arguments before the script's path.
    mailbox: str | None = None  # A file in which the main rank tells the launcher where the run is.


def make_request(
    to: str | Iterable[str],
    project: str | None,
    name: str | None,
    tags: Iterable[str] | None,
    options: dict[str, Any],
    for_track: bool = True,
) -> TrackRequest:
    """Check the arguments of `track` or of a writer. Raises for a wrong one, and for a missing SDK."""
    trackers = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    if not trackers:
        raise ValueError("`to` names no tracker. To record nothing, give disabled=True.")
    naming = check_naming(project, name, tags)
    given = check_options(options, for_track)
    disabled = Options.resolve(given).disabled
    for tracker in trackers:
        check_name(tracker)
        if not disabled and not is_switched_off(tracker):
            check_installed(tracker)
    return TrackRequest(dict.fromkeys(trackers, naming), given)


def check_options(options: Mapping[str, Any], for_track: bool) -> dict[str, Any]:
    """Return a caller's options in normal form, without those that are None.

    Raises TypeError for a name that the caller may not give, and ValueError for a wrong value.
    """
    for name in options:
        if name not in OPTIONS:
            close = get_close_matches(name, [*OPTIONS, "project", "name", "tags"], 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(OPTIONS)}."
            raise TypeError(f"Unknown option {name!r}. {hint}")
        if OPTIONS[name].metadata["track_only"] and not for_track:
            raise TypeError(f"{name} is an option of `track` and `d2-tracking run`, not of a writer.")
    return {name: _checked(name, value, name) for name, value in options.items() if value is not None}


def merge_options(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return two clients' options together. Raises ValueError if they give one option two values."""
    for name in earlier.keys() & later.keys():
        if earlier[name] != later[name]:
            raise ValueError(
                f"Options hold for the whole run, but {name} was given as both "
                f"{earlier[name]!r} and {later[name]!r}."
            )
    return {**earlier, **later}


def check_naming(project: str | None, name: str | None, tags: Iterable[str] | None) -> TrackerSettings:
    """Return a run's project, name and tags as redacted settings. Raises TypeError or ValueError."""
    for what, text in (("project", project), ("name", name)):
        if text is not None and not isinstance(text, str):
            raise TypeError(f"{what} must be a string, not {text!r}.")
        if text is not None and not text.strip():
            raise ValueError(f"{what} must not be empty.")
    listed: list[Any] = [tags]  # A string is one tag.
    if isinstance(tags, Iterable) and not isinstance(tags, str | Mapping):
        listed = list(tags)
    if tags is not None and not all(map(_is_name, listed)):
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
    """Return a variable's text as the option's type, or unchanged, so that `_checked` refuses it."""
    try:
        return OPTIONS[name].metadata["kind"].parse(text)
    except ValueError:
        return text


def _checked(name: str, value: Any, shown_as: str) -> Any:
    """Return an option's value in normal form, or raise a ValueError that calls the option `shown_as`."""
    kind = OPTIONS[name].metadata["kind"]
    if not kind.accepts(value):
        raise ValueError(f"{shown_as} must be {kind.expected}, not {value!r}.")
    if name == "journal_dir":
        return os.path.realpath(os.path.expanduser(value))
    return value
