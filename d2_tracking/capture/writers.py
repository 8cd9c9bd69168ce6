"""The `EventWriter`s."""

from collections.abc import Iterable
from typing import Any, ClassVar

from detectron2.utils.events import EventWriter, get_event_storage

from ..backends import check_installed
from . import adoption, registry
from .follower import Follower
from .options import Options, check_naming, check_options


class TrackerWriter(EventWriter):
    _tracker: ClassVar[str]

    def __init__(
        self,
        source: Any,
        *,
        project: str | None = None,
        name: str | None = None,
        tags: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        """Make it on any rank; only the main one records. Nothing is started until training is.

        Args:
            source: a trainer, a config (yacs or LazyConfig) or an output directory.
            project: where the tracker files the run. By default "detectron2".
            name: the run's name. By default that of the output directory.
            tags: the run's tags.
            options: `drain_seconds`, `journal_dir`, `every_iteration`, `checkpoints` and `disabled`.
        """
        naming = check_naming(project, name, tags)
        given = check_options(options, for_track=False)
        if not Options.resolve(given).disabled and not adoption.is_switched_off(self._tracker):
            check_installed(self._tracker)
        self._follower = registry.for_writer(self, source, self._tracker, naming, given)

    def write(self) -> None:
        """Put what is new in the current storage into the journal. Called by `PeriodicWriter`, or by you."""
        self._follower.write(get_event_storage())

    def close(self) -> None:
        """End the run once training has left its storage, waiting at most `drain_seconds` for delivery."""
        self._follower.close()


def follower_of(writer: TrackerWriter) -> Follower:
    return writer._follower


class ClearMLWriter(TrackerWriter):
    """Reports to a ClearML task, on the server that `clearml.conf` or ClearML's variables name."""

    _tracker = "clearml"


class TensorBoardWriter(TrackerWriter):
    """Writes TensorBoard event files into the run's folder, apart from the stock writer's."""

    _tracker = "tensorboard"


class WandbWriter(TrackerWriter):
    """Reports to a Weights & Biases run, as W&B's own login and variables say."""

    _tracker = "wandb"


class MLflowWriter(TrackerWriter):
    """Reports to an MLflow run, on the server or in the local store that MLflow's own settings name."""

    _tracker = "mlflow"
