"""Our names in W&B's terms. Each depends on its input alone, so it is the same after a restart."""

import re

from ...util import digest

AXIS = "iteration"
# In an adopted run `iteration` may be the user's own axis, whose last value their rows inherit.
ADOPTED_AXIS = "detectron2/iteration"
STATUS = "detectron2/status"
REASON = "detectron2/reason"
ENVIRONMENT = "run_environment"  # In the config.

_ESCAPE = "series/"
_MOST_FILE_BYTES = 150  # A media key becomes part of a file's name.
_LONGEST_ARTIFACT = 128


def series(name: str) -> str:
    """The name itself, unless W&B or we reserve it. `define_metric` takes `*` for a wildcard."""
    if name in ("", AXIS) or name.startswith(("_", "detectron2/", _ESCAPE)) or "*" in name:
        return _ESCAPE + name.replace("%", "%25").replace("*", "%2A")
    return name


def media(name: str) -> str:
    """The SDK makes a path of the key, so one that would lead elsewhere is rewritten."""
    key = series(name)
    is_path = not {"", ".", ".."} & set(key.split("/"))
    if len(key.encode()) <= _MOST_FILE_BYTES and key.isprintable() and is_path:
        return key
    tail = key.encode()[-_MOST_FILE_BYTES + 20 :].decode(errors="ignore")
    tail = tail if is_path else tail.replace("/", "_")
    return f"{_ESCAPE}{digest(name, 8)} {''.join(filter(str.isprintable, tail))}"


def marker_column(key: str) -> str:
    """Return the history key of a journal's marker. Two journals may report to one W&B run."""
    return f"_d2_tracking_{digest(key, 8)}"


def run_id(key: str) -> str:
    return _legal(key, 64)


def artifact(run: str | None, name: str) -> str:
    return _legal(f"{run}-{name}", _LONGEST_ARTIFACT)


def project(name: str) -> str:
    return re.sub(r"[/\\#?%:]", "-", name)[:128]


def tags(given: list[str]) -> tuple[str, ...]:
    return tuple(tag[:64] for tag in given if tag)


def _legal(name: str, length: int) -> str:
    legal = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    return name if legal == name and len(name) <= length else f"{legal[: length - 9]}-{digest(name, 8)}"
