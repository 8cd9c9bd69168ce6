"""One record as one line of strict JSON, with a checksum."""

import json
import math
import re
import zlib
from dataclasses import fields
from typing import Any

from . import records

_TYPES: dict[str, type[records.Record]] = {
    cls.kind: cls for cls in vars(records).values() if isinstance(cls, type) and hasattr(cls, "kind")
}
_FIELDS = {kind: [field.name for field in fields(cls)] for kind, cls in _TYPES.items()}
_OPENING = b'{"kind":"'
_CLOSING = b',"crc":"%08x"}\n'
_CLOSING_SIZE = len(_CLOSING % 0)
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def encode(record: records.Record) -> bytes:
    content = {"kind": record.kind, **vars(record)}
    try:
        text = _to_json(content)
    except ValueError:
        text = _to_json(_spell_out(content))
    body = text[:-1].encode("utf-8", "replace")
    return body + _CLOSING % zlib.crc32(body)


def decode(line: bytes) -> records.Record | None:
    """The record on a complete line, or None if the line is damaged."""
    body = line[:-_CLOSING_SIZE]
    if line[-_CLOSING_SIZE:] != _CLOSING % zlib.crc32(body):
        return None
    try:
        content = json.loads(body + b"}")
        kind = content["kind"]
        if kind in ("scalars", "summary"):
            content["values"] = {name: float(value) for name, value in content["values"].items()}
        return _TYPES[kind](**{name: content[name] for name in _FIELDS[kind] if name in content})
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def mark(kind: str) -> bytes:
    """Bytes that every line with a record of this kind contains."""
    return _OPENING + kind.encode() + b'"'


def salvage(line: bytes) -> records.Record | None:
    """The whole record at the end of a damaged line: damage to a newline joins two lines."""
    for opening in re.finditer(re.escape(_OPENING), line):
        if record := decode(line[opening.start() :]):
            return record
    return None


def _spell_out(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out(item) for item in value]
    return value
