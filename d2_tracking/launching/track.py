"""`track`: everything, with no subclass."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from ..backends import check_installed, check_name
from ..capture import adoption
from ..capture.options import Options, check_naming, check_options
from ..journal.run import Run
from .session import Request, tracking


def track(
    to: str | Iterable[str] = "tensorboard",
    *,
    project: str | None = None,
    name: str | None = None,
    tags: Iterable[str] | None = None,
    **options: Any,
) -> AbstractContextManager[Run]:
    """Record whatever trains or evaluates inside the block, and guard it against hangs and signals.

    Use it in a notebook, inside `main()` on every rank, or around `launch()`. No run exists until the main
    process has something to record. Leaving the block ends the run and undoes every patch.

    Args:
        to: one or several of "clearml", "tensorboard", "wandb" and "mlflow".
        project, name, tags: as for the writers.
        options: those of the writers, and `hang_seconds`, `on_hang`, `grace_seconds`,
            `evaluation_report` and `validation_loss`.

    Yields:
        The `Run`; the latest, if the block trains several times.
    """
    return tracking(make_request(to, project, name, tags, options))


def make_request(
    to: str | Iterable[str],
    project: str | None,
    name: str | None,
    tags: Iterable[str] | None,
    options: dict[str, Any],
) -> Request:
    trackers = list(to) if isinstance(to, Iterable) and not isinstance(to, str) else [to]
    if not trackers:
        raise ValueError("`to` names no tracker. To record nothing, give disabled=True.")
    naming = check_naming(project, name, tags)
    given = check_options(options, for_track=True)
    disabled = Options.resolve(given).disabled
    for tracker in trackers:
        check_name(tracker)
        if not disabled and not adoption.is_switched_off(tracker):
            check_installed(tracker)
    return Request(dict.fromkeys(trackers, naming), given)
