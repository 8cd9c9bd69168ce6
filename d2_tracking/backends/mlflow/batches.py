"""Converts records to MLflow's metrics, parameters and tags, with names and sizes that a server accepts.

A rewritten name depends on the original alone, so every uploader arrives at the same one.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mlflow.entities import Metric, Param

from ...journal.records import Config, Entry, Origin, Scalars, Summary
from ...util import digest
from .. import display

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
    """Return a name that MLflow accepts for a metric, a parameter or a tag. A legal name stays as it is."""
    # MLflow wants a normalised relative path, since its file store makes one of each key.
    is_path = not name.startswith("..") and not {"", ".", ".."} & set(name.split("/"))
    if is_path and len(name) <= _LONGEST_KEY and re.fullmatch(r"[\w/.: -]+", name):
        return name
    return _rewritten(name, r"[^\w/.: -]", _LONGEST_KEY)


def legal_path(name: str) -> str:
    """Return a name that is safe in an artifact's path. A safe name stays as it is.

    The SDK puts paths into URLs unquoted, and the UI splits an image's path at + and %.
    """
    is_path = all(part and part == part.strip(". ") for part in name.split("/"))
    if is_path and re.fullmatch(r"[\w/. -]+", name) and len(name.encode()) <= _LONGEST_FILE_BYTES:
        return name
    return _rewritten(name, r"[^\w/. -]", _LONGEST_FILE_BYTES)


def legal_value(text: str, longest: int) -> str:
    """Return a text that a server can store. If it is too long, it loses its middle."""
    text = text.replace("\0", "")  # PostgreSQL refuses NULs.
    text = text.encode(errors="replace").decode()  # Protobuf refuses lone surrogates.
    return display.shortened(text, longest)


def _rewritten(name: str, illegal: str, most_bytes: int) -> str:
    """Return the readable part of a name, then a digest that keeps it apart from similar names.

    `illegal` is a regular expression for one character that must go.
    """

    def separator(match: re.Match[str]) -> str:
        return " " if " " in match[0] else "_"

    text = name.replace("@", "_at_")
    text = re.sub(rf"(?:{illegal}| )+", separator, text)
    parts = [part.strip("._ ") for part in text.split("/")]
    text = "/".join(filter(None, parts))
    encoded = text.encode()
    suffix = f"-{digest(name, 8)}"
    if len(encoded) + len(suffix) > most_bytes:
        half = (most_bytes - len(suffix) - len(_CUT)) // 2
        text = encoded[:half].decode(errors="ignore") + _CUT + encoded[-half:].decode(errors="ignore")
    return (text or "unnamed") + suffix


def metrics(entries: Sequence[Entry], with_machine: bool) -> list[Metric]:
    """Return the entries' scalars and summaries as metrics. `with_machine` keeps the `machine/` series.

    Each has its record's time, since MLflow ignores a repeated point only if the timestamp is the same too.
    """
    points = []
    for entry in entries:
        record = entry.record
        if isinstance(record, Scalars):
            values = record.values
            step = record.iteration
        elif isinstance(record, Summary):
            values = display.summary(record)
            step = 0  # Among points at one step, the newest counts as the metric's value.
        else:
            continue
        time = int(record.time * 1000)
        for name, value in values.items():
            if name.startswith("machine/") and not with_machine:
                continue
            # Infinity would be stored as the largest double, and flatten the rest of its chart.
            if not math.isfinite(value):
                value = math.nan
            points.append(Metric(legal_key(name), value, time, step))
    return points


def parameters(config: Config, segment: int, existing: Mapping[str, str]) -> list[Param]:
    """Return the parameters to log for an attempt's config, given those that the run has.

    Parameters are write-once, so a changed value gets the key `NAME - attempt N`, which sorts beside `NAME`.
    """
    new = []
    for name, value in config.parameters.items():
        text = legal_value(str(value), _LONGEST_PARAMETER)
        key = legal_key(name)
        if key in existing:
            keys = [key, *(legal_key(f"{name}{_ATTEMPT}{number}") for number in range(1, segment + 1))]
            earlier_texts = [existing[each] for each in keys if each in existing]
            key = keys[-1]
            if key in existing or text == earlier_texts[-1]:
                continue
        new.append(Param(key, text))
    return new


def source_tags(origin: Origin, existing: Mapping[str, str]) -> dict[str, str]:
    """Return the tags that say how the run began. Those of the user or an earlier attempt stay."""
    if origin.script:
        source_type = "LOCAL"
    elif origin.python:
        source_type = "NOTEBOOK"
    else:
        source_type = "UNKNOWN"
    tags = {
        "mlflow.source.name": origin.script,
        "mlflow.source.type": source_type,
        "mlflow.source.git.repoURL": origin.repository,
        "mlflow.source.git.branch": origin.branch,
        "mlflow.source.git.commit": origin.commit,
        "d2_tracking.command": origin.command_line(),
    }
    return {key: legal_value(text, LONGEST_TAG) for key, text in tags.items() if text and key not in existing}


def environment_tags(origin: Origin) -> dict[str, str]:
    """Return the tags that say where an attempt ran."""
    return {legal_key(ENVIRONMENT + k): legal_value(v, LONGEST_TAG) for k, v in origin.environment.items()}


def split(items: list[Any], most: int) -> Iterator[list[Any]]:
    """Yield metrics or parameters in batches that have at most `most` items and fit in a request."""
    batch: list[Any] = []
    batch_bytes = 0
    for item in items:
        text = item.key
        if isinstance(item, Param):
            text += item.value
        bytes_per_character = 2 if text.isascii() else 12  # As JSON, at worst.
        item_bytes = 150 + len(text) * bytes_per_character
        if len(batch) == most or batch_bytes + item_bytes > _MOST_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(item)
        batch_bytes += item_bytes
    if batch:
        yield batch
