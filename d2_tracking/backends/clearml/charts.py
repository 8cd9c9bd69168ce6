"""Keeping a chart within what the server returns: 4,000 series, shared equally among a task's charts."""

from bisect import bisect_right
from collections.abc import Iterable

from . import names
from .task import Task

_RETURNED = 4000
_LARGEST = 100  # COCO's 80 classes stay in one chart.
_PART = 30  # With this, the boxes and masks of LVIS's 1,203 classes leave room for 50 other charts.


class Charts:
    """Gives each series its chart, and splits a chart that has too many."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._sizes: dict[str, int] = {}

    def places(self, series: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Return a title and a series for each name of one record. A large chart is split by the alphabet."""
        places = {name: names.scalar_place(name) for name in series}
        for title, members in _by_title(places).items():
            if starts := self._starts_of_parts(title, members):
                for name in members:
                    part = bisect_right(starts, name) + 1
                    places[name] = f"{title} ({part:03d} of {len(starts) + 1})", name
        for title, members in _by_title(places).items():
            self._sizes[title] = max(self._sizes.get(title, 0), len(members))
        if places and max(self._sizes.values()) > _RETURNED // len(self._sizes):
            self._task.notify(
                f"this task has so many charts that the server leaves series out of the larger ones (it "
                f"shares {_RETURNED} among them). Run.metrics() has them all"
            )
        return places

    def _starts_of_parts(self, title: str, members: list[str]) -> list[str]:
        """Return the first name of each part but the first. They are remembered, so no series ever moves."""
        memory = self._task.target.memory
        known: dict[str, list[str]] = memory["split_charts"] or {}
        if title not in known and len(members) > _LARGEST:
            memory["split_charts"] = known = known | {title: sorted(members)[_PART::_PART]}
            self._task.notify(
                f"the {len(members)} series of {title!r} are in {len(known[title]) + 1} charts, in "
                "alphabetical order, since the server returns only part of a large chart"
            )
        return known.get(title, [])


def _by_title(places: dict[str, tuple[str, str]]) -> dict[str, list[str]]:
    charts: dict[str, list[str]] = {}
    for name, (title, _) in places.items():
        charts.setdefault(title, []).append(name)
    return charts
