"""Records as ClearML's events: scalars, plots and console lines."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from ...journal.records import End, Log, Record, Scalars, Summary, Text
from .. import display
from . import names, plots
from .api import Json
from .charts import Charts

_SCALAR = "training_stats_scalar"
_SINGLE_VALUE = -(2**31)  # The iteration that makes a scalar one of the UI's single values.
_FLOAT32_MAX = 3.4028234e38


def to_events(records: Iterable[Record], charts: Charts) -> tuple[list[Json], Counter[str]]:
    """The events, and a count of the values that ClearML cannot store, by reason."""
    first: list[Json] = []
    last: list[Json] = []
    left_out: Counter[str] = Counter()
    for record in records:
        for name, event in _events(record, charts):
            # The server fails a whole batch for one such value, and the SDK would draw it as 0.
            if not abs(event.get("value", 0)) <= _FLOAT32_MAX:
                left_out["NaN, infinite or beyond 32-bit floats, which ClearML cannot store"] += 1
                continue
            # The table of last values takes the first 2,000 series that arrive, so classes come last.
            (last if names.is_per_class(name) else first).append(event | {"timestamp": timestamp(record)})
    return first + last, left_out


def timestamp(record: Record) -> int:
    return int(record.time * 1000)


def _events(record: Record, charts: Charts) -> Iterator[tuple[str, Json]]:
    if isinstance(record, Scalars):
        for name, place in charts.places(record.values).items():
            yield name, placed(_SCALAR, place, record.iteration) | {"value": record.values[name]}
    elif isinstance(record, Summary):
        for name, value in display.summary(record).items():
            yield name, placed(_SCALAR, ("Summary", name), _SINGLE_VALUE) | {"value": value}
    elif isinstance(record, plots.Plot):
        figure = json.dumps(plots.figure(record), separators=(",", ":"), allow_nan=False)
        yield "", placed("plot", names.plot_place(record.name), record.iteration) | {"plot_str": figure}
    elif isinstance(record, Log):
        yield "", _console(record.text)
    elif isinstance(record, Text):
        yield "", _console(f"{record.name}, at iteration {record.iteration}:\n{record.text}")
    elif isinstance(record, End) and record.reason:
        yield "", _console(display.ending(record.status, record.reason))


def placed(type: str, place: tuple[str, str], iteration: int) -> Json:
    return {"type": type, "metric": place[0], "variant": place[1], "iter": iteration}


def _console(text: str) -> Json:
    # Encoded as it will be stored, so that a line that is sent again can be recognised.
    return {"type": "log", "level": "info", "msg": text.removesuffix("\n").encode(errors="replace").decode()}
