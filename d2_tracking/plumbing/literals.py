"""A config's values as text, and back."""

import ast
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", list: "a list", dict: "a dict"}


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def from_text(text: str, like: Any, strict: bool) -> Any:
    """The value that replaces `like`. Unless `strict`, None fits any type, and a fraction an `int`."""
    if isinstance(like, str):
        return text
    value: Any = _WORDS.get(text.strip().lower(), text)
    with suppress(ValueError, TypeError, SyntaxError):
        value = ast.literal_eval(text.strip())
    kind, wanted = (list if isinstance(each, tuple) else type(each) for each in (value, like))
    if like is None or (value is None and not strict):
        return value
    if kind is wanted or (kind, wanted) == (int, float):
        return type(like)(value)
    if (kind, wanted) == (float, int) and (value.is_integer() or not strict):
        return int(value) if value.is_integer() else value
    raise ValueError(f"it must be {_KINDS.get(wanted, f'of type {wanted.__name__}')}")
