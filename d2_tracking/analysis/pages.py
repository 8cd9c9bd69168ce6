"""Rendering the templates of `show --html` and `compare --html`, whose pages need no script and no network.

Jinja escapes every value that a template prints, so users' text stays text.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..backends.display import format_iteration, format_number
from ..util import printable

Grid = list[list[str]]  # A table. The first row has the headings, and the first column names each row.

_NUMBER = re.compile(r"|[-+]?(\d[\d,.]*(e[-+]\d+)?|nan|inf)")
_BETWEEN_BREAKS_AND_TABS = re.compile(r"[^\n\t]+")


@dataclass(frozen=True)
class Page:
    """A page of HTML. `fragment` has its content and its style, as a notebook displays them."""

    title: str
    fragment: str

    @classmethod
    def render(cls, template: str, title: str, **values: Any) -> "Page":
        return cls(title, _templates.get_template(template).render(title=title, **values))

    def write(self, file: Path) -> None:
        """Save the page as a whole document."""
        template = _templates.get_template("document.html")
        document = template.render(title=self.title, fragment=self.fragment)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(document, encoding="utf-8")


def _without_controls(value: Any) -> Any:
    """Spell out the control characters in a text that a template prints, but for line breaks and tabs."""
    if type(value) is not str:  # A macro's output is of a subclass, and has been through this.
        return value
    return _BETWEEN_BREAKS_AND_TABS.sub(lambda match: printable(match[0]), value)


def _numeric_columns(grid: Grid) -> list[bool]:
    """Return for each column whether it holds only numbers, which are aligned to the right."""
    return [all(map(_NUMBER.fullmatch, cells)) for _, *cells in zip(*grid, strict=True)]


_templates = Environment(
    loader=FileSystemLoader(str(Path(__file__).with_name("templates"))),
    autoescape=True,
    finalize=_without_controls,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=format_number, count=format_iteration, numeric_columns=_numeric_columns)
