"""`track`: everything, with no subclass."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from ..journal.run import Run
from .block import tracking
from .request import make_request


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
    process has something to record. A run ends with its training, and leaving the block undoes every patch.

    Args:
        to: one or several of "clearml", "tensorboard", "wandb" and "mlflow".
        project, name, tags: as for the writers.
        options: those of the writers, and `hang_seconds`, `on_hang`, `grace_seconds`, `diagnosis`,
            `evaluation_report`, `validation_loss`, `patience`, `min_delta`, `monitor`, `monitor_mode` and
            `save_best`.

    Yields:
        The `Run`; the latest, if the block trains several times.
    """
    return tracking(make_request(to, project, name, tags, options))
