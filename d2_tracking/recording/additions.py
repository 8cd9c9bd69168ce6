"""`put_table`, `put_text`, `put_figure` and `put_file`: what a script adds to its run."""

import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from ..delivery.boundary import contain
from ..journal.redaction import redact
from ..plumbing.messages import warn_once
from . import limits
from .added_figures import check_figure, picture_of
from .added_files import copy_of
from .added_tables import Rows
from .addition import AddedText, Addition, LeftOut
from .job import job
from .pending_puts import Put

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
    check_figure(figure)
    _put("figures", name, iteration, lambda folder: picture_of(figure))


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
    if not 0 <= (number := operator.index(iteration)) <= _LAST_ITERATION:
        raise ValueError(f"iteration must be from 0 to 2**63 - 1, not {number}.")
    return number


def _put(things: str, name: str, iteration: int | None, take: Callable[[Path], Addition]) -> None:
    """Record what `take` returns. It is given a folder for copies, and called without the job's lock."""
    with contain(f"record {things}"):
        if not job.is_main or job.clients.options(job.directory).disabled:
            return
        if get_worker_info() is not None or not job.records(job.directory):
            return warn_once(
                "What a loader worker or another child process gives to put_table, put_text, put_figure or "
                "put_file is not recorded. Call them in the training process, as from a hook."
            )
        with job.lock:
            folder = job.puts.folder_for_copies()
        if folder is None:
            return
        errors: list[Exception] = []
        with contain(f"read {things}", errors.append):
            if len(name) > limits.NAME_LENGTH:
                raise LeftOut(f"names longer than {limits.NAME_LENGTH} characters")
            content: Addition | LeftOut = take(folder)
        for error in errors:  # A new exception, since the frames of this one hold the script's data.
            unreadable = f"{things} that cannot be read", f"{type(error).__name__}: {error}"
            content = LeftOut(*((error.what, error.detail) if isinstance(error, LeftOut) else unreadable))
        with job.lock:
            job.puts.add(Put(redact(name).encode(errors="replace").decode(), iteration, content))
