"""`put_table`, `put_text`, `put_figure` and `put_file`, which check and copy what a script adds."""

import io
import json
import math
import numbers
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils.data import get_worker_info

from ..capture import limits
from ..capture.drawing import stretched
from ..capture.media import copy_of, is_on_host
from ..core.job import job
from ..core.puts import AddedFigure, AddedTable, AddedText, Addition, LeftOut, Put, copy_to_draft
from ..delivery.faults import log_errors
from ..journal.records import Cell
from ..journal.redaction import redact, redactor, surely_names_a_secret
from ..journal.rules import FreeNames
from ..util import warn_once

_LAST_ITERATION = (1 << 63) - 1

_ADVICE = "save it, and use put_file"


def put_table(name: str, rows: Any, iteration: int | None = None) -> None:
    """Add a table to the run, for every tracker and for `Run.table`.

    Call it on any rank: each checks the types, and only the main one records.

    Args:
        name: what the trackers call it. It may be used again at other iterations.
        rows: a list of dicts, or a pandas DataFrame.
        iteration: by default the current one.
    """
    iteration = _checked(name, iteration)
    checked = Rows(rows)
    _put("tables", name, iteration, lambda folder: checked.table(job.is_failing))


def put_text(name: str, text: str, iteration: int | None = None) -> None:
    """Add plain text to the run. No tracker reads it as markup. The rest is as for `put_table`."""
    iteration = _checked(name, iteration)
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}.")

    def take(folder: Path) -> Addition:
        if len(text) > limits.TEXT_LENGTH:
            raise LeftOut(f"texts of more than {limits.TEXT_LENGTH} characters", _ADVICE)
        return AddedText(text)

    _put("texts", name, iteration, take)


def put_figure(name: str, figure: Any, iteration: int | None = None) -> None:
    """Add a matplotlib figure or a PIL image to the run, as it looks now. It is neither changed nor closed.

    The rest is as for `put_table`.
    """
    iteration = _checked(name, iteration)
    _check_figure(figure)
    _put("figures", name, iteration, lambda folder: _picture_of(figure))


def put_file(name: str, path: str | os.PathLike[str], iteration: int | None = None) -> None:
    """Add a file to the run. It is copied before the call returns, so it may then be changed or deleted.

    The file has to exist on the main rank only. The rest is as for `put_table`.
    """
    iteration = _checked(name, iteration)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}.")
    _put(
        "files", name, iteration, lambda folder: copy_to_draft(os.path.expanduser(os.fsdecode(path)), folder)
    )


def _checked(name: str, iteration: Any) -> int | None:
    """Raise for a name or an iteration that cannot be right, and return the iteration as an `int`."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}.")
    if not name.strip():
        raise ValueError("name must not be empty.")
    if iteration is None:
        return None
    if isinstance(iteration, bool) or not hasattr(iteration, "__index__"):
        raise TypeError(f"iteration must be an int or None, not {type(iteration).__name__}.")
    number = operator.index(iteration)
    if not 0 <= number <= _LAST_ITERATION:
        raise ValueError(f"iteration must be from 0 to 2**63 - 1, not {number}.")
    return number


def _put(things: str, name: str, iteration: int | None, take: Callable[[Path], Addition]) -> None:
    """Record a put, or count it as left out if it cannot be read or is past a limit.

    Args:
        things: its kind in the plural, for messages.
        take: copies the script's data, given a folder for files. It is called without the job's lock.
    """
    with log_errors(f"record {things}"):
        if not job.ranks.is_main or job.clients.options(job.directory).disabled:
            return
        if get_worker_info() is not None or not job.records(job.directory):
            return warn_once(
                "What a loader worker or another child process gives to put_table, put_text, put_figure or "
                "put_file is not recorded. Call them in the training process, as from a hook."
            )
        folder = job.folder_for_copies()
        if folder is None:
            return
        errors: list[Exception] = []
        with log_errors(f"read {things}", errors.append):
            if len(name) > limits.NAME_LENGTH:
                raise LeftOut(f"names longer than {limits.NAME_LENGTH} characters")
            content: Addition | LeftOut = take(folder)
        for error in errors:  # A new exception, since the frames of this one hold the script's data.
            if isinstance(error, LeftOut):
                content = LeftOut(error.what, error.detail)
            else:
                content = LeftOut(f"{things} that cannot be read", f"{type(error).__name__}: {error}")
        job.put(Put(redact(name).encode(errors="replace").decode(), iteration, content))


def _check_figure(figure: object) -> None:
    """Raise TypeError unless it is a matplotlib figure or a PIL image."""
    if isinstance(figure, PIL.Image.Image) or _is_matplotlib(figure):
        return
    cure = ""
    if _is_matplotlib(getattr(figure, "figure", None)):
        cure = " Give its `.figure`."
    elif hasattr(figure, "__array__"):
        cure = " For an array, use PIL.Image.fromarray or EventStorage.put_image."
    raise TypeError(f"figure must be a matplotlib Figure or a PIL image, not {type(figure).__name__}.{cure}")


def _picture_of(figure: Any) -> AddedFigure:
    """Return a picture of a figure or image, without changing that. Raises `LeftOut` if it is too large."""
    is_image = isinstance(figure, PIL.Image.Image)
    width, height = figure.size if is_image else figure.get_size_inches() * figure.dpi
    if width * height > limits.IMAGE_PIXELS:
        raise LeftOut(f"images of more than {limits.IMAGE_PIXELS} pixels")
    if not is_image:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi="figure", pil_kwargs={"compress_level": 0})
        figure = PIL.Image.open(png)
    return AddedFigure(_in_colour(figure))


def _in_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy in RGB, or in RGBA if some of it is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow would cut depths and scores off at 255.
        image = PIL.Image.fromarray(stretched(np.array(image)))
    copy = image.convert("RGBA")
    copy.info = {}  # The colour profile of another mode would not fit.
    return copy.convert("RGB") if copy.getchannel("A").getextrema() == (255, 255) else copy


def _is_matplotlib(figure: object) -> bool:
    module = sys.modules.get("matplotlib.figure")  # Whoever has a figure has imported it.
    return module is not None and isinstance(figure, module.Figure)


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
