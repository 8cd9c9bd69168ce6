"""The `EventWriter`s."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

from detectron2.engine import HookBase, TrainerBase
from detectron2.utils.events import EventWriter, get_event_storage

from .backends import check_installed
from .core import adoption
from .core.clients import Client, Source, examine
from .core.dispatcher import dispatcher
from .core.job import job
from .core.options import Options, check_naming, check_options
from .delivery.faults import log_errors
from .upstream import trainers


class TrackerWriter(EventWriter):
    """An `EventWriter` that records into the journal. Each subclass names the tracker that gets the run."""

    _tracker: ClassVar[str]

    def __init__(
        self,
        source: Source,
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
        self._directory, cfg = examine(source)
        self._client = Client({self._tracker: naming}, given, self._directory, cfg, writer=weakref.ref(self))
        if isinstance(source, TrainerBase):
            self._client.trainer = weakref.ref(source.register_hooks.__self__)  # Hooks are given a proxy.
        job.acquire(self._client)
        job.use(self._directory, cfg)
        if isinstance(source, TrainerBase) and job.records(self._directory):
            _Rejoin.add(self._client, source)

    def write(self) -> None:
        """Put what is new in the current storage into the journal. Called by `PeriodicWriter`, or by you."""
        client, storage = self._client, get_event_storage()
        if client.pid == os.getpid():
            if client not in job.clients:
                with log_errors("use a writer again"):
                    job.acquire(client)
            client.is_spent = client.is_closed = False
            job.write(storage, self._directory)
            job.interrupt_if_aborted()

    def close(self) -> None:
        """End the run once training has left its storage, and wait for its delivery."""
        self._client.is_closed = True
        if not trainers.entered():  # Otherwise later hooks may still put results, or raise.
            with log_errors("end the run"):
                job.release(self._client)


class _Rejoin(HookBase):
    """Brings a trainer's writers back when it trains once more. It has no state to be checkpointed."""

    def __init__(self) -> None:
        self._clients: list[Client] = []

    @classmethod
    def add(cls, client: Client, trainer: TrainerBase) -> None:
        hooks = trainers.hooks(trainer)
        if loop := dispatcher.loops.follow(trainer):  # A hook has made the writer, and `hooks` is in use.
            with log_errors("begin the run"):
                job.join(client, loop)
            return
        if not trainers.has_hook(trainer, cls):
            trainer.register_hooks([cls()])
            hooks.insert(0, hooks.pop())  # People reorder hooks by their places from the end.
        next(hook for hook in hooks if isinstance(hook, cls))._clients.append(client)

    def before_train(self) -> None:
        with log_errors("begin the run"):
            for client in self._clients:
                client.is_closed = False
                job.acquire(client)
            if loop := dispatcher.loops.follow(self.trainer):
                for client in self._clients:
                    job.join(client, loop)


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
