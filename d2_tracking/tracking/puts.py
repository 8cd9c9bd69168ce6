"""`put_table`, `put_text`, `put_figure` and `put_file`: what a script adds to its run."""

import io
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from torch.utils.data import get_worker_info

from ..capture import limits
from ..capture.drawing import stretched
from ..core.additions import AddedFigure, AddedText, Addition, LeftOut, copy_of
from ..core.job import job
from ..core.pending_puts import Put
from ..delivery.faults import log_errors
from ..journal.redaction import redact
from ..util import warn_once
from .tables import Rows

_LAST_ITERATION = (1 << 63) - 1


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
            raise LeftOut(f"texts of more than {limits.TEXT_LENGTH} characters", "save it, and use put_file")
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
    _put("files", name, iteration, lambda folder: copy_of(os.path.expanduser(os.fsdecode(path)), folder))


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
