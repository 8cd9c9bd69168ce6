"""Connections to a run through wandb-core, the SDK's helper process, which can die or freeze in any call."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import psutil
import wandb
from wandb.errors import Error

from ...util import CallThread, call_within
from ..base import Target, Unavailable
from .history import History

T = TypeVar("T")
_PING_SECONDS = 5
_USERS_RUN_IS_LOST = (
    "the script has finished its W&B run, or that run's wandb-core died or froze. "
    "Run `d2-tracking sync` after training to deliver the rest"
)


class Connection(ABC):
    """Calls the SDK on other threads, and gives up on a call when wandb-core or the server fails.

    `check_server` is called during a long wait, and raises if the server is in trouble.
    """

    settings: Any  # The SDK's `Settings`.
    history: History
    run: Any = None  # The SDK's `Run`.

    def __init__(self, check_server: Callable[[], object]) -> None:
        self.stop_requested = threading.Event()  # Set by the Stop button of W&B's interface.
        self._check_server = check_server

    @abstractmethod
    def check(self) -> None:
        """Raise `Unavailable` unless wandb-core works."""

    def drop(self) -> None:  # noqa: B027
        """Disconnect, and leave the run as the server has it. What was not sent yet may be lost."""

    @contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.drop()
            raise

    def call(self, call: Callable[[], T]) -> T:
        """Make a call of the SDK on another thread, and wait for as long as wandb-core and the server work.

        It needs no time limit, since an uploader that is stuck gets replaced.
        """
        future = call_within(0, call)
        with self.dropped_on_error():  # Or the call would go on beside the next one.
            while not self.wait(future):
                pass
        if future.exception():  # If wandb-core has died, that explains more than the call's own error.
            self.check()
        return future.result()

    def wait(self, future: "Future[Any]", seconds: float = 1) -> bool:
        """Wait a while for a call, and return whether it has ended.

        If it has not, this raises when wandb-core or the server fails, since the SDK would retry for ever.
        """
        if wait([future], seconds).done:
            return True
        self.check()
        self._check_server()
        return False


class OwnConnection(Connection):
    """An uploader's connection. It starts a wandb-core of its own, and kills that when it is dropped."""

    finishing: "Future[None]"  # The call that `finish` has begun.

    def __init__(self, check_server: Callable[[], object], target: Target) -> None:
        super().__init__(check_server)
        os.environ.pop("WANDB_SERVICE", None)  # It would lead the SDK to the training process's wandb-core.
        if "WANDB_DIR" not in os.environ:
            os.environ.setdefault("WANDB_DATA_DIR", str(target.directory / "wandb/data"))
            os.environ.setdefault("WANDB_CACHE_DIR", str(target.directory / "wandb/cache"))
        self._setup = wandb.setup()
        self.settings = self._setup.settings
        if self.settings.mode == "disabled":
            raise Unavailable("it is switched off. Unset WANDB_MODE=disabled, or run `wandb enabled`")
        cores = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
        self._core = max(cores, key=psutil.Process.create_time)

    def start(self) -> None:
        """Create or resume the run that `settings` describes."""
        # By default the Stop button of W&B's interface raises KeyboardInterrupt in this process.
        # The lambda is needed: wandb 0.31 would deep-copy a bound method, and fail at the event's lock.
        options = wandb.Settings(stop_fn=lambda: self.stop_requested.set())
        self.run = self.call(lambda: wandb.init(settings=options))
        self.history = History(self.run)

    def finish(self, exit_code: int, preempted: bool) -> None:
        """Begin to flush and end the run. That lasts as long as its uploads do."""
        if preempted:
            self.call(self.run.mark_preempting)
        self.finishing = call_within(0, lambda: self.run.finish(exit_code))

    def bytes_read(self) -> int:
        """Return a count that grows with wandb-core's uploads, whose progress the SDK does not report."""
        with suppress(psutil.Error, AttributeError):  # Only Linux counts them.
            return int(self._core.io_counters().read_chars)
        return 0

    def check(self) -> None:
        with suppress(psutil.Error):
            if self._core.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                return
        raise Unavailable("wandb-core died or was stopped. Check the machine's free memory")

    def drop(self) -> None:
        with suppress(psutil.Error):
            self._core.kill()
            self._core.wait(1)
        if self._setup is not None:
            call_within(2, wandb.teardown)
            call_within(2, self._setup.asyncer.join)  # A failed `teardown` leaves that event loop running.
            self._setup = None


class UsersConnection(Connection):
    """A connection to the run that the user's script has opened, through the user's own wandb-core."""

    def __init__(self, check_server: Callable[[], object], target: Target) -> None:
        super().__init__(check_server)
        if wandb.run and wandb.run.id == target.id:
            self.run = wandb.run
        elif "launcher_dir" in target.extra:
            self.run = _attach(target.id, target.extra["launcher_dir"], target.extra["launcher_server"])
        else:
            raise Unavailable(_USERS_RUN_IS_LOST)
        self.settings = self.run.settings
        self.history = History.shared_with_script(self.run)

    def check(self) -> None:
        ping = _ping_thread(self.run).call_within(_PING_SECONDS, self.run.status)
        if not ping.done() or ping.exception():
            raise Unavailable(_USERS_RUN_IS_LOST)


def log_in(settings: Any) -> None:
    """Put the login in the SDK's settings. Without a terminal, the SDK does not ask for one."""
    settings.silent = True  # Or the SDK would wait for the server, to print the user's name.
    try:
        wandb.login(verify=False)
    except Error as error:
        raise Unavailable(
            f"not logged in ({error}). Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
        ) from error


@cache
def _ping_thread(run: Any) -> CallThread:
    """Return the thread for all of a run's pings, so that a frozen wandb-core blocks only one thread."""
    return CallThread("asking wandb-core")


@cache
def _attach(run_id: str, root_dir: str, base_url: str) -> Any:
    """Attach to a run that the launching process has opened, and return the run.

    The launcher's wandb-core tells neither the run's folder nor its server, so those are given here.
    """
    settings = wandb.setup().settings
    settings.root_dir = root_dir
    settings.base_url = base_url
    with suppress(Unavailable):  # The run may be offline.
        log_in(settings)
    earlier = wandb.run
    run = wandb.attach(run_id)
    wandb.run = earlier  # Or a `wandb.finish()` in the rank would now end the launcher's run.
    return run
