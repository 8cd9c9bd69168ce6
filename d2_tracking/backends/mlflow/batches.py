"""Records as metrics, parameters and tags, under names and in requests that a server accepts.

Names depend on their input alone, so every uploader arrives at the same ones.
"""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from ...journal.records import Config, Entry, Origin, Scalars, Summary
from ...util import digest
from .. import display
from ..display import shortened

_LONGEST_KEY = 250
_LONGEST_FILE_BYTES = 150  # Leaves room for an image's step and time within a file system's 255.
_CUT = " ... "

LONGEST_TAG = 8000
_LONGEST_PARAMETER = 6000
_MOST_BYTES = 900_000  # A request may have 1 MB, but the SDK splits by count only.
_ATTEMPT = " - attempt "
ENVIRONMENT = "run_environment."  # Begins the tags that say where the latest attempt ran.


@lru_cache(maxsize=1 << 15)
def legal_key(name: str) -> str:
    """For a metric, a parameter or a tag. A legal name stays as it is."""
    # MLflow wants a normalised relative path, since its file store makes one of each key.
    is_path = not name.startswith("..") and not {"", ".", ".."} & set(name.split("/"))
    if is_path and len(name) <= _LONGEST_KEY and re.fullmatch(r"[\w/.: -]+", name):
        return name
    return _rewritten(name, r"[^\w/.: -]", _LONGEST_KEY)


def legal_path(name: str) -> str:
    """For an artifact. The SDK puts paths into URLs unquoted, and the UI splits images' at + and %."""
    is_path = all(part and part == part.strip(". ") for part in name.split("/"))
    if is_path and re.fullmatch(r"[\w/. -]+", name) and len(name.encode()) <= _LONGEST_FILE_BYTES:
        return name
    return _rewritten(name, r"[^\w/. -]", _LONGEST_FILE_BYTES)


def legal_value(text: str, longest: int) -> str:
    """Protobuf refuses lone surrogates and PostgreSQL NULs. A cut spares the end: tracebacks need it."""
    return shortened(text.replace("\0", "").encode(errors="replace").decode(), longest)


def _rewritten(name: str, illegal: str, most_bytes: int) -> str:
    """What is readable of the name, then a digest that keeps it apart from its look-alikes."""
    text = name.replace("@", "_at_")
    text = re.sub(rf"(?:{illegal}| )+", lambda run: " " if " " in run[0] else "_", text)
    text = "/".join(filter(None, (part.strip("._ ") for part in text.split("/"))))
    encoded, suffix = text.encode(), f"-{digest(name, 8)}"
    half = (most_bytes - len(suffix) - len(_CUT)) // 2
    if len(encoded) + len(suffix) > most_bytes:
        text = encoded[:half].decode(errors="ignore") + _CUT + encoded[-half:].decode(errors="ignore")
    return (text or "unnamed") + suffix


def metrics(entries: Sequence[Entry], with_machine: bool) -> list[Metric]:
    """MLflow ignores a point that it has, provided that the timestamp is the same too."""
    found = []
    for entry in entries:
        record = entry.record
        if isinstance(record, Scalars | Summary):
            # Among points at one step, the newest counts as the metric's value.
            step = record.iteration if isinstance(record, Scalars) else 0
            time = int(record.time * 1000)
            values = record.values if isinstance(record, Scalars) else display.summary(record)
            for name, value in values.items():
                if name.startswith("machine/") and not with_machine:
                    continue
                # Infinity would be stored as the largest double, and flatten the rest of its chart.
                found.append(Metric(legal_key(name), value if math.isfinite(value) else math.nan, time, step))
    return found


def parameters(config: Config, segment: int, existing: Mapping[str, str]) -> list[Param]:
    """Parameters are write-once, so a changed value gets a key of its own, which sorts beside the first."""
    found = []
    for name, value in config.parameters.items():
        text = legal_value(str(value), _LONGEST_PARAMETER)
        key = legal_key(name)
        if key in existing:
            history = [key, *(legal_key(f"{name}{_ATTEMPT}{number}") for number in range(1, segment + 1))]
            key = history[-1]
            if key in existing or text == next(existing[k] for k in reversed(history) if k in existing):
                continue
        found.append(Param(key, text))
    return found


def source_tags(origin: Origin, existing: Mapping[str, str]) -> list[RunTag]:
    """They describe how the run began: neither a user's own nor the first attempt's are replaced."""
    tags = {
        "mlflow.source.name": origin.script,
        "mlflow.source.type": "LOCAL" if origin.script else "NOTEBOOK" if origin.python else "UNKNOWN",
        "mlflow.source.git.repoURL": origin.repository,
        "mlflow.source.git.branch": origin.branch,
        "mlflow.source.git.commit": origin.commit,
        "d2_tracking.command": command_line(origin),
    }
    return [RunTag(k, legal_value(v, LONGEST_TAG)) for k, v in tags.items() if v and k not in existing]


def environment_tags(origin: Origin) -> dict[str, str]:
    return {legal_key(ENVIRONMENT + k): legal_value(v, LONGEST_TAG) for k, v in origin.environment.items()}


def command_line(origin: Origin) -> str:
    return shlex.join([*filter(None, [origin.python, *origin.wrapper]), *origin.command])


def split(items: list[Any], most: int) -> Iterator[list[Any]]:
    """Metrics or parameters, a request's worth at a time."""
    begin = size = 0
    for index, item in enumerate(items):
        text = item.key + item.value if isinstance(item, Param) else item.key
        cost = 150 + len(text) * (2 if text.isascii() else 12)  # As JSON, at worst.
        if index - begin == most or size + cost > _MOST_BYTES:
            yield items[begin:index]
            begin, size = index, 0
        size += cost
    if items:
        yield items[begin:]
