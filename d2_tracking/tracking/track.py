"""`track`, and the life of its block in one process."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ..analysis.run import Run
from ..backends import SWEEP_VALUES
from ..core.clients import Client
from ..core.dispatcher import Order, Subscriber, dispatcher, on
from ..core.events import RanksSpawning, RunUsed
from ..core.job import job
from ..core.options import Options, TrackRequest, make_request, merge_options
from ..integrations.edits import ApplyEdits, ApplySweep
from ..journal.folder import RunFolder
from ..journal.records import TrackerSettings
from ..launching.launch import launch
from ..upstream.events import LaunchCalled
from ..util import logger
from .class_numbers import CheckClassNumbers
from .features import EveryEvaluation, guarded
from .following import FollowTrainings

_NO_WORK = (
    "no training or evaluation was seen. Tracking follows trainers, loops that move an EventStorage on, and "
    "inference_on_dataset. In ranks that the script spawns itself, use d2_tracking.track"
)
_NO_LOSS = (
    "a loop moved its EventStorage on, but either its writers never wrote, "
    "or it has none and put no loss or other value of its own at each step"
)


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


@contextmanager
def tracking(request: TrackRequest) -> Iterator[Run]:
    """Enter a `track` block. Inside another block, only add the request's trackers and options to that one.

    Blocks nest when `main()` calls `track` and is itself launched from a block.
    """
    with ExitStack() as undo:
        block = Block.current
        if block:
            block.widen(request)
        else:
            block = undo.enter_context(Block(request).installed())
        yield Run(block.locate)


class Block(Subscriber):
    """The outermost `track` block of a process: a client of the job, which starts the block's features.

    Around `launch`, the block and the run are in different processes. So the main rank writes the run's path
    into a temporary file, the *mailbox*, from which the launcher's `Run` reads it.
    """

    order = Order.TRACKING
    purpose = "follow the job"
    current: ClassVar["Block | None"] = None

    def __init__(self, request: TrackRequest) -> None:
        self._client = Client(request.trackers, request.options, wrapper=request.wrapper)
        self._mailbox = request.mailbox
        self._folder: RunFolder | None = None
        self._has_ranks = False
        self._trainings = FollowTrainings()
        self._sweep = ApplySweep(is_unchanged=bool(request.wrapper))
        self._class_numbers = CheckClassNumbers()
        self._features = ExitStack()

    @contextmanager
    def installed(self) -> Iterator["Block"]:
        """Track what happens inside the `with` statement, and end the open runs when it is left."""
        with ExitStack() as undo:
            if self._mailbox is None:
                with suppress(OSError):
                    mailbox = undo.enter_context(tempfile.NamedTemporaryFile(prefix="d2_tracking-"))
                    self._mailbox = mailbox.name
                    undo.callback(self._close_mailbox)
            job.acquire(self._client)
            Block.current = self
            undo.callback(setattr, Block, "current", None)
            undo.enter_context(dispatcher.including(self))
            undo.push(lambda kind, error, trace: self._end(error))
            undo.push(self._features)  # The guards tell other ranks of an error.
            self._start_features()
            yield self

    def widen(self, request: TrackRequest) -> None:
        """Add the trackers and options of an inner block. They stay until this block ends."""
        client = self._client
        before = Options.resolve(client.options)
        client.options = merge_options(client.options, request.options)
        trackers = dict(client.trackers)
        for tracker, naming in request.trackers.items():
            trackers[tracker] = naming | trackers.get(tracker, TrackerSettings())
        client.trackers = trackers
        job.acquire(client)
        if Options.resolve(client.options) != before:
            self._start_features()

    def locate(self) -> RunFolder | None:
        """Return the latest run of this process, or of the main rank that it has launched."""
        mailbox = self._mailbox
        if not mailbox:
            return self._folder
        with suppress(OSError):
            path = os.fsdecode(Path(mailbox).read_bytes())
            is_known = self._folder and str(self._folder.path) == path
            if path and not is_known:
                self._folder = RunFolder(Path(path))
        return self._folder

    @on(LaunchCalled)
    def _launch_called(self, event: LaunchCalled) -> None:
        event.launchers.append(launch)

    @on(RanksSpawning)
    def _ranks_spawning(self, event: RanksSpawning) -> None:
        """Have each rank enter the same block, with whatever inner blocks have added by now."""
        self._has_ranks = True
        client = self._client
        request = TrackRequest(client.trackers, client.options, client.wrapper, self._mailbox)
        event.contexts.append(partial(tracking, request))

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        if event.run.folder is self._folder and not self._has_ranks:
            return  # The mailbox names it already, as when a loop opens a storage for each step.
        self._folder = event.run.folder
        if self._mailbox:
            with suppress(OSError), open(self._mailbox, "r+b") as file:
                file.truncate(file.write(os.fsencode(event.run.folder.path)))

    def _start_features(self) -> None:
        options = Options.resolve(self._client.options)
        self._features.close()
        if not options.disabled:
            for subscriber in (ApplyEdits(self._client), self._trainings, EveryEvaluation(options)):
                self._features.enter_context(dispatcher.including(subscriber))
        if os.environ.get(SWEEP_VALUES):  # It decides what is trained, and so holds if nothing is recorded.
            self._features.enter_context(dispatcher.including(self._sweep))
        if self._class_numbers.datasets:
            self._features.enter_context(dispatcher.including(self._class_numbers))
        self._features.enter_context(guarded(options))

    def _end(self, error: BaseException | None) -> None:
        has_no_run = job.records() and not (self._has_ranks or job.open_runs or self.locate())
        job.release(self._client, error)
        if has_no_run:
            self._say_why_nothing_was_recorded(error)

    def _say_why_nothing_was_recorded(self, error: BaseException | None) -> None:
        has_seen_a_loop = self._trainings.has_seen_a_loop
        if isinstance(error, SystemExit) and not has_seen_a_loop:
            return  # The script may only have printed its usage.
        if error:
            reason = f"{type(error).__name__} came before any training or evaluation"
        else:
            reason = _NO_LOSS if has_seen_a_loop else _NO_WORK
        message = f"d2-tracking: nothing was recorded: {reason}."
        if self._client.wrapper:
            print(message, file=sys.stderr)
        else:
            logger.warning(message)

    def _close_mailbox(self) -> None:
        self.locate()
        self._mailbox = None
