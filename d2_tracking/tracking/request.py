"""The checked arguments of `track` and `d2-tracking run`. Checking them imports no detectron2."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..backends import check_installed, check_name
from ..core import adoption
from ..core.options import Options, check_naming, check_options
from ..journal.records import TrackerSettings


@dataclass(frozen=True)
class TrackRequest:
    """The trackers and options of a `track` block. `launch` pickles them, and each rank enters the same."""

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
) -> TrackRequest:
    """Check the arguments of `track`. Raises for a wrong one, and for a tracker that is not installed."""
    trackers = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    if not trackers:
        raise ValueError("`to` names no tracker. To record nothing, give disabled=True.")
    naming = check_naming(project, name, tags)
    given = check_options(options, for_track=True)
    disabled = Options.resolve(given).disabled
    for tracker in trackers:
        check_name(tracker)
        if not disabled and not adoption.is_switched_off(tracker):
            check_installed(tracker)
    return TrackRequest(dict.fromkeys(trackers, naming), given)
