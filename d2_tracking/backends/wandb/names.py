"""Maps our names to those that W&B accepts. Each depends on its input alone, so a restart gets the same."""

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
    """Return a series' key in the history: its name, with a prefix if W&B or we reserve that.

    `*` is escaped too, since `define_metric` takes it for a wildcard.
    """
    if name in ("", AXIS) or name.startswith(("_", "detectron2/", _ESCAPE)) or "*" in name:
        return _ESCAPE + name.replace("%", "%25").replace("*", "%2A")
    return name


def media(name: str) -> str:
    """Return the history key for an image, a table or a panel.

    The SDK makes a file's path of the key. So a key is rewritten if it is too long or unprintable, or if the
    path would lead elsewhere.
    """
    key = series(name)
    is_path = not {"", ".", ".."} & set(key.split("/"))
    if len(key.encode()) <= _MOST_FILE_BYTES and key.isprintable() and is_path:
        return key
    tail = key.encode()[-_MOST_FILE_BYTES + 20 :].decode(errors="ignore")
    tail = "".join(filter(str.isprintable, tail))
    if not is_path:
        tail = tail.replace("/", "_")
    return f"{_ESCAPE}{digest(name, 8)} {tail}"


def marker_column(key: str) -> str:
    """Return the history key of a journal's marker. Two journals may report to one W&B run."""
    return f"_d2_tracking_{digest(key, 8)}"


def run_id(key: str) -> str:
    """Return the id of the W&B run that we create for a `Target.key`."""
    return _legal(key, 64)


def artifact(run: str | None, name: str) -> str:
    """Return an artifact's name. It begins with the run's id, since all runs of a project share the names."""
    return _legal(f"{run}-{name}", _LONGEST_ARTIFACT)


def project(name: str) -> str:
    return re.sub(r"[/\\#?%:]", "-", name)[:128]


def tags(given: list[str]) -> tuple[str, ...]:
    return tuple(tag[:64] for tag in given if tag)


def _legal(name: str, length: int) -> str:
    """Return a name that is legal for a run or an artifact. If it has to change, it ends with a digest."""
    legal = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    if legal == name and len(name) <= length:
        return name
    return f"{legal[: length - 9]}-{digest(name, 8)}"
