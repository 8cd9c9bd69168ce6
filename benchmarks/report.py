"""Figures as Markdown."""

import math
from collections.abc import Iterable, Sequence

Row = Sequence[str]


def number(value: float, unit: str = "") -> str:
    """Three significant digits, and no exponent."""
    places = max(0, 2 - math.floor(math.log10(abs(value)))) if value and math.isfinite(value) else 0
    return f"{value:,.{min(places, 3)}f} {unit}".strip()


def table(head: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def targets(*rows: Row) -> str:
    return table(("Measure", "d2_tracking", "Peer", "Ratio", "Target", "Result"), rows)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def compared(
    measure: str, ours: float, peer: str, theirs: float, unit: str, bound: float, at_least: bool = False
) -> Row:
    ratio = ours / theirs
    target = f"{'at least' if at_least else 'at most'} {bound:.3g}"
    met = ratio >= bound if at_least else ratio <= bound
    return (
        measure,
        number(ours, unit),
        f"{number(theirs, unit)} ({peer})",
        number(ratio),
        target,
        verdict(met),
    )


def bounded(measure: str, ours: float, unit: str, bound: float, peer: str = "") -> Row:
    return measure, number(ours, unit), peer, "", f"under {bound:g} {unit}", verdict(ours < bound)


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
