"""The four `EventWriter`s, one for each tracker."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

from detectron2.engine import HookBase, TrainerBase
from detectron2.utils.events import EventWriter, get_event_storage

from .core.clients import Client, Source, resolve_source
from .core.dispatcher import dispatcher
from .core.job import job
from .core.options import make_request
from .delivery.faults import log_errors
from .features.checks import Checks
from .upstream import trainers
from .upstream.events import Loop


class TrackerWriter(EventWriter):
    """An `EventWriter` that sends training to a tracker. Each subclass names its tracker.

        class Trainer(DefaultTrainer):
            def build_writers(self):
                return [*super().build_writers(), ClearMLWriter(self)]

    `write` only appends to a journal on the local disk. An uploader, as a rule a process of its own, sends
    that to the tracker. So no step waits for the network or for the tracker's SDK.
    """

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
        """Make a writer on any rank; only the main one records. The run begins when training does.

        Args:
            source: a trainer, a config (yacs or LazyConfig) or an output directory.
            project: where the tracker files the run. By default "detectron2".
            name: the run's name. By default that of the output directory.
            tags: the run's tags.
            options: `drain_seconds`, `journal_dir`, `every_iteration`, `checkpoints`, `checks` and
                `disabled`.
        """
        request = make_request(self._tracker, project, name, tags, options, for_track=False)
        self._directory, cfg = resolve_source(source)
        self._client = Client(
            request.trackers, request.options, self._directory, cfg, writer=weakref.ref(self)
        )
        if isinstance(source, TrainerBase):
            self._client.trainer = weakref.ref(source.register_hooks.__self__)  # Hooks are given a proxy.
        job.acquire(self._client)
        job.use(self._directory, cfg)
        if isinstance(source, TrainerBase) and job.records(self._directory):
            _Rejoin.add(self._client, source)

    def write(self) -> None:
        """Put what is new in the current storage into the journal. Called by `PeriodicWriter`, or by you."""
        client = self._client
        storage = get_event_storage()
        if client.pid != os.getpid():  # This is a copy in a forked child.
            return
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
    """Begins the run of a trainer's writers at each `train()`, also after an earlier one has closed them.

    It has no state, so checkpoints stay as they are.
    """

    def __init__(self) -> None:
        self._clients: list[Client] = []

    @classmethod
    def add(cls, client: Client, trainer: TrainerBase) -> None:
        """Add a writer's client to the trainer's one hook of this class, and register that if need be."""
        hooks = trainers.hooks(trainer)
        loop = dispatcher.loops.follow(trainer)
        if loop:  # A hook has made the writer during training, so the list of hooks must not change.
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
            loop = dispatcher.loops.follow(self.trainer)
            if loop:
                for client in self._clients:
                    job.join(client, loop)
                self._start_checks(loop)

    def _start_checks(self, loop: Loop) -> None:
        """Have the set-up checked, unless a `track` block does that."""
        if job.clients.block and job.clients.options(None).checks != "off":
            return
        if job.clients.options(self._clients[0].directory).checks != "off":
            job.follow(loop).add(Checks, is_on_every_rank=False)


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
