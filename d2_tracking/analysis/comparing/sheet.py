"""A comparison as CSV, with a row for each run."""

import csv
from typing import TYPE_CHECKING, Any, TextIO

from ...plumbing.text import no_formula, printable
from .. import output
from .grid import setting

if TYPE_CHECKING:
    from .comparison import Comparison


def write(comparison: "Comparison", stream: TextIO) -> None:
    rows = []
    for place, run in enumerate(comparison.runs):
        row = {
            "run": run["label"],
            **{key: run[key] for key in ("id", "status", "iteration")},
            **run["metrics"],
        }
        row |= {
            f"config.{key}" if key in row else key: values[place] for key, values in comparison.config.items()
        }
        for each in comparison.differences_of(place):
            change, series = each.change, each.evaluation.series
            row |= {
                f"{series} difference": change.value,
                f"{series} low": change.low,
                f"{series} high": change.high,
            }
        rows.append(output.strict(row))
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(stream, lineterminator="\n").writerows([_cell(value) for value in line] for line in lines)


def _cell(value: Any) -> Any:
    return value if type(value) in (int, float) else no_formula(printable(setting(value)))
