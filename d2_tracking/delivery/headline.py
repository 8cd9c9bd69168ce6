"""The best and last value of each headline metric.

They are derived on the way out, from a few points kept beside the cursor, so they survive a resume
without anyone rereading the journal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..journal.records import Entry, Scalars, Start, Summary, is_headline
from ..journal.series import best_and_last


def with_summary(entries: Sequence[Entry], known: dict[str, dict[str, float]]) -> list[Entry]:
    """Updates `known`, and adds a `Summary` after the entries if they changed it."""
    touched: set[str] = set()
    for entry in entries:
        record = entry.record
        if isinstance(record, Start) and record.rewind is not None:
            for name, points in known.items():
                known[name] = {at: value for at, value in points.items() if int(at) < record.rewind}
                touched.add(name)
        elif isinstance(record, Scalars):
            for name in filter(is_headline, record.values):
                if math.isfinite(record.values[name]):
                    known.setdefault(name, {})[str(record.iteration)] = record.values[name]
                    touched.add(name)
    values: dict[str, float] = {}
    for name in sorted(touched):
        values |= best_and_last(name, sorted((int(at), value) for at, value in known[name].items()))
    if not values:
        return list(entries)
    return [*entries, replace(entries[-1], record=Summary(time=entries[-1].record.time, values=values))]
