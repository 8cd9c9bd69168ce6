"""A comparison in a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding

from ...plumbing.text import printable
from .. import output
from . import verdicts
from .grid import Grid, grids

if TYPE_CHECKING:
    from .comparison import Comparison

_GAP = 2


def show(comparison: "Comparison", console: Console) -> None:
    """Print the table first, and then each difference as soon as it is known."""
    parts = [part for grid in grids(comparison) for part in _fitted(grid, console.width)]
    for number, (headings, *rows) in enumerate(parts):
        table = output.table(*headings)
        for row in rows:
            table.add_row(*map(output.text, row))
        console.line(min(number, 1))
        console.print(table, soft_wrap=False)
    for place in range(len(comparison.runs)):
        for difference in comparison.differences_of(place):
            console.line()
            console.print(
                output.text(verdicts.heading(difference, comparison.baseline), "bold"), soft_wrap=False
            )
            details = [verdicts.verdict(difference, comparison.baseline)]
            if moved := verdicts.moved_most(difference):
                details.append(f"Moved most: {moved}")
            for detail in details:
                console.print(Padding(output.text(detail), (0, 0, 0, 2), expand=False), soft_wrap=False)
    if notes := comparison.notes:
        console.line()
        console.print(output.text(" ".join(notes), "dim"), soft_wrap=False)


def _fitted(grid: Grid, width: int) -> Iterator[Grid]:
    """Split a table that is too wide into several, each of which begins with the first column."""
    widths = [
        min(max(cell_len(printable(cell)) for cell in column), width // 2)
        for column in zip(*grid, strict=True)
    ]
    chosen = [0]
    for place in range(1, len(widths)):
        if len(chosen) > 1 and sum(widths[each] + _GAP for each in chosen) + widths[place] > width:
            yield [[row[each] for each in chosen] for row in grid]
            chosen = [0]
        chosen.append(place)
    yield [[row[each] for each in chosen] for row in grid]
