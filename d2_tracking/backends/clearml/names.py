"""Where a name goes in ClearML, which files everything under a title (the chart) and a series.

`title/series` ends with the name, and different names stay different. No title has a hyphen, because
the server keys an event by `title-series`, so that (`a-b`, `c`) would overwrite (`a`, `b-c`).
"""

import re
from collections.abc import Callable

from ...journal.rules import PER_CLASS_SERIES, is_loss
from ...util import digest

_SCORE = re.compile(r"A[PR](\d*|[smlrcf])(@\d+)?|(m|fw)IoU|[mp]ACC|[PSR]Q(_th|_st)?")
_TIMES = {"time", "data_time", "rank_data_time"}
# Within each of these, detectron2's series have one unit.
_FAMILIES = {"rpn", "roi_head", "fast_rcnn", "mask_rcnn"}


def scalar_place(name: str) -> tuple[str, str]:
    return _place(name, _scalar_chart)


def image_place(name: str) -> tuple[str, str]:
    return _place(name, lambda name: name.rpartition("/")[0] or "images")


def plot_place(name: str) -> tuple[str, str]:
    # The UI draws a title's plots into one figure, so each has a title of its own.
    return _place(name, lambda name: name)


def task_name(name: str) -> str:
    """The server wants three characters, for a task, a model and each part of a project's path."""
    return name.strip().ljust(3, "_")


def project_name(name: str) -> str:
    return "/".join(task_name(part) for part in name.split("/") if part.strip())


def file_name(name: str) -> str:
    """Safe in a URL and on any storage, and different for different names."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    if safe and safe == name:
        return name
    return f"{safe}.{digest(name, 12)}"


def _place(name: str, chart: Callable[[str], str]) -> tuple[str, str]:
    def title(name: str) -> str:
        return chart(name).replace("/", " ").replace("-", "_") or "unnamed"

    prefix, _, leaf = name.rpartition("/")
    first, _, rest = name.partition("/")
    # `bbox/AP` splits at its slash, unless that would read the same as another name under its title.
    if prefix and prefix == chart(name) and "-" not in prefix and title(rest) != first:
        return prefix, leaf
    return title(name), name


def _scalar_chart(name: str) -> str:
    prefix, _, leaf = name.rpartition("/")
    if match := PER_CLASS_SERIES.fullmatch(name):
        return f"{match['task'] or ''} {match['metric']} per class".lstrip()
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
