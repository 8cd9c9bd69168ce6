"""A comparison's runs and config as rows of text, for the terminal and the page alike."""

import json
from typing import TYPE_CHECKING, Any

from .. import output

if TYPE_CHECKING:
    from .comparison import Comparison

Grid = list[list[str]]  # The first row has the headings, and the first column says what each row is about.
_MOST_KEYS_BESIDE = 4


def grids(comparison: "Comparison") -> list[Grid]:
    """Return the table of runs. Many differing keys get a table of their own, with a row for each key."""
    runs, config = comparison.runs, comparison.config
    metrics = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    table = [["run", "status", "iteration", *metrics]]
    for run in runs:
        iteration = "" if run["iteration"] is None else f"{run['iteration']:,}"
        table.append([run["label"], run["status"], iteration, *(_result(run, name) for name in metrics)])
    keys = [[key, *map(setting, values)] for key, values in config.items()]
    if len(keys) > max(_MOST_KEYS_BESIDE, len(runs)):
        return [table, [["config", *(run["label"] for run in runs)], *keys]]
    return [[[*row, *(key[place] for key in keys)] for place, row in enumerate(table)]]


def setting(value: Any) -> str:
    """Return a config's value as text."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _result(run: dict[str, Any], name: str) -> str:
    """Return a value, with its iteration unless that is the run's last."""
    iteration = run["evaluated_at"].get(name)
    is_earlier = iteration is not None and iteration < (run["iteration"] or 0)
    return output.number(run["metrics"].get(name)) + (f" at {iteration:,}" if is_earlier else "")
