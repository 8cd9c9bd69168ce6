"""Formatting numbers, text and tables for `show` and `compare`."""

from rich import box
from rich.style import StyleType
from rich.table import Table
from rich.text import Text

from ..backends.display import rounded
from ..util import printable


def number(value: float | None) -> str:
    """Format a value with about four significant digits. None gives an empty text."""
    if value is None:
        return ""
    if abs(value) < 1e7:
        return f"{rounded(value):.10g}"
    return f"{value:.4g}"


def iteration(value: int | None) -> str:
    """Format an iteration with commas between its thousands. None gives an empty text."""
    return "" if value is None else f"{value:,}"


def text(content: str, style: StyleType = "") -> Text:
    """Return text in which neither rich's markup nor a control character has any effect."""
    return Text(printable(content), style)


def table(*headings: str) -> Table:
    """Return an empty table whose cells wrap, so that a narrow terminal cuts nothing off."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        result.add_column(text(heading), overflow="fold")
    return result
