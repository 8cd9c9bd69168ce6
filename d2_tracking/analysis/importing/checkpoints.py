"""Which checkpoints an attempt has left, and at which iterations. None is ever loaded."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...journal.checkpoints import MOST_METRICS, extra_best, is_final, is_named_best, overall, save_name
from ...journal.records import Scalars
from ...journal.series import Points, as_series, best, headlines_of
from .attempts import Attempt, LoggedSave, Values, numbered_iteration
from .growing_file import to_text
from .history import History
from .job_files import JobFiles


@dataclass(frozen=True)
class SavedFile:
    path: Path
    name: str  # As in a run's notes of its saves.
    iteration: int
    time: float

    def metrics(self, history: History) -> Values:
        """Return its results, but for those of single classes. The final ones are stamped one step later."""
        scores = history.scores_at(self.iteration) | (
            history.scores_at(self.iteration + 1) if is_final(self.path) else {}
        )
        return dict(list(overall(scores).items())[:MOST_METRICS])


def iteration_of(attempt: Attempt, save: LoggedSave) -> int:
    if (numbered := numbered_iteration(save.path.name)) is not None:
        return numbered
    if is_final(save.path):
        return attempt.max_iteration - 1 if attempt.max_iteration else attempt.iteration
    return attempt.iteration_at(save.position)


def logged_file(files: JobFiles, attempt: Attempt, save: LoggedSave) -> SavedFile | None:
    """Return the file of a save, unless it is gone or unfinished, or a later save has replaced it."""
    relative = _relative(attempt, save.path)
    following = files.attempts[files.attempts.index(attempt) :]
    saves = (
        s for each in reversed(following) for s in reversed(each.saves) if _relative(each, s.path) == relative
    )
    path = files.directory / relative
    if not path.is_file() or next(saves) is not save or not (save.is_finished or _is_tagged(path)):
        return None
    name = save_name(path, path.parent == files.directory)
    return SavedFile(path, name, iteration_of(attempt, save), files.time_of(save.position.stamp))


def unlogged_files(
    files: JobFiles, attempt: Attempt, history: History, is_complete: bool
) -> Iterator[SavedFile]:
    """Yield the last training's checkpoints by their names, for a log that tells of no saves."""
    if files.later_training(attempt) or any(each.saves for each in files.attempts):
        return
    for path in sorted(files.directory.glob("*.pth")):
        iteration = numbered_iteration(path.name)
        if is_final(path) and is_complete:
            iteration = attempt.max_iteration - 1 if attempt.max_iteration else attempt.iteration
        elif iteration is None and is_named_best(path):
            iteration = _best_iteration(history)
        if iteration is not None and iteration <= attempt.iteration and path.is_file():
            yield SavedFile(path, path.name, iteration, files.ended(attempt))


def _relative(attempt: Attempt, path: PurePosixPath) -> PurePosixPath:
    """Return a logged path within the output directory, which may have moved since."""
    own = attempt.setup.directory
    return path.relative_to(own) if own and path.is_relative_to(own) else PurePosixPath(path.name)


def _is_tagged(path: Path) -> bool:
    """A checkpoint is written in place, and `last_checkpoint` only after that."""
    tag = path.with_name("last_checkpoint")
    with suppress(OSError):
        return (
            to_text(tag.read_bytes()).strip() == path.name and tag.stat().st_mtime >= path.stat().st_mtime - 1
        )
    return False


def best_file(files: Sequence[SavedFile], history: History) -> SavedFile | None:
    """Return the best-scoring of these files, unless it is offered for its name anyway."""
    headline, _ = _headline(history)
    by_path = {file.path: file for file in files if file.path.is_file()}
    chosen = extra_best({path: file.metrics(history).get(headline, 0) for path, file in by_path.items()})
    return by_path[chosen] if chosen else None


def _best_iteration(history: History) -> int | None:
    point = best(_headline(history)[1])
    return point[0] if point else None


def _headline(history: History) -> tuple[str, Points]:
    iterations = (at for attempt in history.trainings for at in attempt.scores)
    series = as_series(Scalars(iteration=at, values=history.scores_at(at)) for at in iterations)
    return next(((name, series[name]) for name in headlines_of(series)), ("", []))
