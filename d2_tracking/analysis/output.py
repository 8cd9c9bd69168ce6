"""What `show` and `compare` share in giving results to people and to programs."""

from rich import box
from rich.style import StyleType
from rich.table import Table
from rich.text import Text

from ..backends.display import rounded
from ..util import printable


def number(value: float | None) -> str:
    return "" if value is None else f"{rounded(value):.10g}" if abs(value) < 1e7 else f"{value:.4g}"


def text(content: str, style: StyleType = "") -> Text:
    """Return a line that a terminal shows as it is."""
    return Text(printable(content), style)


def table(*headings: str) -> Table:
    """Return an empty table whose cells wrap, so that a narrow terminal cuts nothing off."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(text(heading), overflow="fold")
    return made
