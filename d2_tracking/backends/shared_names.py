"""Keeping things of different kinds apart, in a tracker that has one set of names for them all."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from ..journal.records import Histogram, Image, Record, Scalars, Table, Text

R = TypeVar("R", bound=Record)
_KEY = "kinds_of_names"


class SharedNames:
    """A name belongs to the kind that had it first. A table, text or image that comes later gets a suffix.

    `memory` is the target's, so that a record which is sent again gets the same name. `own` holds the
    names that the backend itself uses. For one thread at a time.
    """

    def __init__(self, memory: dict[str, Any], own: Iterable[str] = ()) -> None:
        self._memory = memory
        self._series = set(own)
        memory.setdefault(_KEY, {})

    def apart(self, record: R) -> R:
        """Return the record under a name that nothing of another kind has, such as `lr (image)`."""
        if isinstance(record, Scalars):
            self._series.update(record.values)
        elif isinstance(record, Histogram):
            self._series.add(record.name)
        elif isinstance(record, Table | Text | Image):
            kinds = self._memory[_KEY]
            if record.name not in kinds:  # A new dict, since another thread may be saving the old one.
                first = Scalars.kind if record.name in self._series else record.kind
                kinds = self._memory[_KEY] = kinds | {record.name: first}
            if kinds[record.name] != record.kind:
                return replace(record, name=f"{record.name} ({record.kind})")
        return record
