"""Maps our names to ClearML's: of series, tasks, projects and files.

ClearML files each scalar and image under a title (the chart) and a series. That pair is called a
*place* here. `title/series` ends with our name, and different names get different places. No title has a
hyphen, because the server keys an event by `title-series`, so that (`a-b`, `c`) would overwrite (`a`, `b-c`).
"""

import re
from collections.abc import Callable

from ...journal.rules import PER_CLASS_SERIES, is_loss
from ...util import digest

_SCORE = re.compile(r"A[PR](\d*|[smlrcf])(@\d+)?|(m|fw)IoU|[mp]ACC|[PSR]Q(_th|_st)?")
_TIMES = {"time", "data_time", "rank_data_time"}
# The series under each of these prefixes have one unit, so they can share a chart.
_FAMILIES = {"rpn", "roi_head", "fast_rcnn", "mask_rcnn"}


Place = tuple[str, str]  # A title and a series.


def scalar_place(name: str) -> Place:
    """Return a scalar's place. Related series, such as the losses, share a title."""
    return _place(name, _scalar_chart)


def image_place(name: str) -> Place:
    """Return an image's place. Images whose names have the same prefix share a title."""
    return _place(name, lambda name: name.rpartition("/")[0] or "images")


def task_name(name: str) -> str:
    """Pad a name to the three characters that the server wants of a task, a model or a project."""
    return name.strip().ljust(3, "_")


def project_name(name: str) -> str:
    """Pad each part of a project's path, and drop the empty ones."""
    return "/".join(task_name(part) for part in name.split("/") if part.strip())


def file_name(name: str) -> str:
    """Return a name that is safe in a URL and on any storage. Different names stay different."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    if safe and safe == name:
        return name
    return f"{safe}.{digest(name, 12)}"


def _place(name: str, chart: Callable[[str], str]) -> Place:
    """Return a name's place. `chart` gives any name's chart, which is then made legal as a title."""

    def title(name: str) -> str:
        return chart(name).replace("/", " ").replace("-", "_") or "unnamed"

    prefix, _, leaf = name.rpartition("/")
    first, _, rest = name.partition("/")
    # `bbox/AP` splits at its slash, unless that would read the same as another name under its title.
    prefix_is_title = prefix and prefix == chart(name) and "-" not in prefix
    if prefix_is_title and title(rest) != first:
        return prefix, leaf
    return title(name), name


def _scalar_chart(name: str) -> str:
    prefix, _, leaf = name.rpartition("/")
    per_class = PER_CLASS_SERIES.fullmatch(name)
    if per_class:
        return f"{per_class['task'] or ''} {per_class['metric']} per class".lstrip()
    if re.fullmatch(r"machine/gpu\d+", prefix):
        return f"machine GPU {leaf}"
    if prefix == "machine" and leaf.endswith("_percent"):
        return "machine percent"
    if _SCORE.fullmatch(leaf):
        return prefix or "scores"
    if is_loss(leaf):
        return f"{prefix} losses".lstrip()
    if name in _TIMES:
        return "seconds per iteration"
    if prefix.rpartition("/")[2] in _FAMILIES or prefix.endswith(("/errors/dAP", "/errors/count")):
        return prefix
    return name
