"""Turning a list of dicts or a DataFrame into columns, and rows of plain cells."""

import json
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from ..capture import limits
from ..capture.media import copy_of, is_on_host
from ..core.additions import AddedTable, LeftOut
from ..journal.records import Cell
from ..journal.redaction import redactor, surely_names_a_secret
from ..journal.rules import FreeNames

_ADVICE = "save it, and use put_file"


class Rows:
    """The rows that `put_table` was given.

    The constructor runs on every rank. It checks each cell's type, and reads no tensor. It stops looking at a
    table that is past a limit, so that refusing one is quick. Only the main rank calls `table`.
    """

    def __init__(self, rows: Any) -> None:
        pandas = sys.modules.get("pandas")  # Whoever has a DataFrame has imported it.
        is_frame = pandas is not None and isinstance(rows, pandas.DataFrame)
        if not is_frame and not isinstance(rows, list | tuple):
            raise TypeError(f"rows must be a list of dicts or a pandas DataFrame, not {type(rows).__name__}.")
        labels = list(rows.columns) if is_frame else _keys(rows[: limits.TABLE_ROWS])
        self._fits = len(rows) <= limits.TABLE_ROWS and len(rows) * len(labels) <= limits.TABLE_CELLS
        self._rows: list[list[Any]] = []
        if self._fits and is_frame:
            labels, self._rows = _of_frame(rows)
        elif self._fits:
            self._rows = [[row.get(key) for key in labels] for row in rows]
        self._columns = list(map(FreeNames().claim, map(_heading, labels))) if self._fits else []
        self._is_on_host = True
        self._least_bytes = 0  # What its JSON would take at least.
        for row in self._rows:
            for column, value in zip(self._columns, row, strict=True):
                self._check(value, column)

    def table(self, is_failing: bool) -> AddedTable:
        """Return the cells, or raise `LeftOut`. A failing job's GPU is not read."""
        if not self._fits:
            what = f"tables of more than {limits.TABLE_ROWS} rows or {limits.TABLE_CELLS} cells"
            raise LeftOut(what, _ADVICE)
        if self._least_bytes > limits.TABLE_BYTES:
            raise _too_large()
        if is_failing and not self._is_on_host:
            raise LeftOut("tables that were still on the GPU when the job was ending")
        redactor.read_process()
        rows = [list(map(_cell, self._columns, row)) for row in self._rows]
        size = len(json.dumps([self._columns, rows], ensure_ascii=False).encode(errors="replace"))
        if size > limits.TABLE_BYTES:
            raise _too_large()
        return AddedTable(self._columns, rows, size)

    def _check(self, value: Any, column: str) -> None:
        """Raise TypeError for a value that cannot be a cell. Note its size, and whether it is on a GPU."""
        self._least_bytes += _length(value)
        if value is None or isinstance(value, str | int | float) or self._least_bytes > limits.TABLE_BYTES:
            return
        if isinstance(value, torch.Tensor):
            self._is_on_host &= is_on_host(value)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            self._check(list(value.flat), column)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            items = value.values() if isinstance(value, Mapping) else value
            for item in items:
                self._check(item, column)
        elif not (isinstance(value, numbers.Number) or _is_missing(value) or _has_text(value)):
            raise TypeError(
                f"The column {column!r} holds a {type(value).__name__}. A cell must be a number, a text, "
                "None, a list or dict of those, or something with a text of its own, such as a date."
            )


def _keys(rows: Sequence[Any]) -> list[Any]:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"rows must be a list of dicts, but row {number} is a {type(row).__name__}.")
    return list(dict.fromkeys(key for row in rows for key in row))


def _of_frame(frame: Any) -> tuple[list[Any], list[list[Any]]]:
    """Return a DataFrame's column labels and rows. The index comes first, unless it only counts the rows."""
    index = frame.index
    levels = range(index.nlevels)
    if index.nlevels == 1 and index.name is None and list(index) == list(range(len(index))):
        levels = range(0)
    labels = ["index" if index.names[level] is None else index.names[level] for level in levels]
    columns = [list(index.get_level_values(level)) for level in levels]
    columns += [list(frame.iloc[:, place]) for place in range(frame.shape[1])]
    return [*labels, *frame.columns], [list(row) for row in zip(*columns, strict=True)]


def _length(value: Any) -> int:
    """Return how many characters or items a value has, without reading them."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape)
    return len(value) if isinstance(value, str | bytes | Mapping | list | tuple | set | frozenset) else 0


def _heading(label: Any) -> str:
    """Return a column's name. The levels of a pandas `MultiIndex` are joined with slashes."""
    if isinstance(label, tuple):
        label = "/".join(filter(None, map(str, label)))
    return redactor.text(str(label))


def _cell(column: str, value: Any) -> Cell:
    """Return a value as a cell. Lists and dicts become JSON, and a secret's column is redacted."""
    plain = _plain(value)
    if surely_names_a_secret(column):
        plain = redactor.value(column, plain)
    elif isinstance(plain, list | dict):
        plain = redactor.value("", plain)  # Before JSON escapes its texts.
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict) else plain


def _plain(value: Any) -> Any:
    """Return the value in JSON's types. What JSON or a tracker has no number for becomes text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 1 << 63 else str(value)
    if isinstance(value, numbers.Real | Decimal):
        number = float(value)
        if math.isnan(number):
            return None
        return number if math.isfinite(number) else str(number)
    if isinstance(value, torch.Tensor | np.ndarray | np.bool_):
        array = copy_of(value)
        unpacked = array.item() if array.size == 1 else array.tolist()
        return _plain(unpacked)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return None if _is_missing(value) else str(value)


def _is_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _has_text(value: object) -> bool:
    return type(value).__str__ is not object.__str__


def _too_large() -> LeftOut:
    return LeftOut(f"tables of more than {limits.TABLE_BYTES >> 20} MiB", _ADVICE)
