"""One connection to a run through wandb-core, which can die or freeze in the middle of any call."""

import atexit
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import psutil
import wandb

from ...plumbing.time_limit import call_within
from ..base import Unavailable
from . import internals
from .sharing import SharedHistory

T = TypeVar("T")
_CALL_SECONDS = 30
_PING_PERIOD = 2
_PING_SECONDS = 8
_USERS_CURE = "Run `d2-tracking sync` after training to deliver the rest"
_pings: "WeakKeyDictionary[Any, tuple[Future[Any], float]]" = WeakKeyDictionary()


class Session:
    """Calls the SDK on other threads, and gives up on a call when wandb-core or the server fails."""

    when_dead: str
    run: Any = None
    shared: SharedHistory | None = None

    def __init__(self, check_server: Callable[[], object]) -> None:
        self.defined: set[str] = set()  # Keys whose axis has been declared.
        self.finishing: Future[None] | None = None
        self.finished_at = 0.0
        self._check_server = check_server

    def check(self) -> None:
        """Raise `Unavailable` unless wandb-core works."""
        raise NotImplementedError

    def drop(self) -> None:
        """Leave the run as the server has it. What was not sent yet may be lost."""

    def call(self, call: Callable[[], T], seconds: float = _CALL_SECONDS) -> T:
        future = call_within(0, call)
        if not self.wait(future, seconds):
            self.drop()
            raise Unavailable(f"wandb-core did not answer within {seconds:.0f} s")
        if error := future.exception():
            self.check()
            if isinstance(error, ConnectionError):
                raise Unavailable(self.when_dead) from error
        return future.result()

    def wait(self, future: "Future[Any]", seconds: float) -> bool:
        """The SDK waits and retries without limit, so watch what it depends on meanwhile."""
        began = asked = time.monotonic()
        while not wait([future], 0.25).done:
            self.check()
            if time.monotonic() - asked > _PING_PERIOD:
                self._check_server()
                asked = time.monotonic()
            if time.monotonic() - began > seconds:
                return False
        return True


class OwnSession(Session):
    """Has a wandb-core of its own, which goes when the session does."""

    when_dead = "wandb-core died or was stopped. Check the machine's free memory"

    def __init__(self, check_server: Callable[[], object]) -> None:
        super().__init__(check_server)
        self.stop_requested = threading.Event()
        self.core: psutil.Process | None = None
        self._dropped = False

    def start(self, **settings: Any) -> None:
        os.environ.pop("WANDB_SERVICE", None)
        others = psutil.Process().children()
        wandb.setup()
        self.core = next(child for child in psutil.Process().children() if child not in others)
        # Runs before the SDK's own exit handler, which would report the run as finished.
        atexit.register(self.drop)
        # By default the Stop button of W&B's interface raises KeyboardInterrupt in this process.
        options = wandb.Settings(stop_fn=self.stop_requested.set, **settings)
        self.run = self.call(lambda: wandb.init(settings=options), max(_CALL_SECONDS, options.init_timeout))

    def finish(self, exit_code: int, preempted: bool) -> None:
        """Begin to flush and end the run. That lasts as long as its uploads do."""

        def finish() -> None:
            if preempted:
                self.run.mark_preempting()
            self.run.finish(exit_code)
            self.finished_at = time.monotonic()

        self.finishing = call_within(0, finish)

    def check(self) -> None:
        with suppress(psutil.Error):
            if self.core and self.core.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                return
        raise Unavailable(self.when_dead)

    def drop(self) -> None:
        if self._dropped:
            return
        self._dropped = True
        atexit.unregister(self.drop)
        if self.core:
            with suppress(psutil.Error):
                self.core.kill()
                self.core.wait(1)
        call_within(2, internals.forget_core)
        if self.run and not self.run.offline:
            shutil.rmtree(Path(self.run.dir).parent, ignore_errors=True)  # Copies of what the journal has.


class UsersSession(Session):
    """The live run of the training process. It and its wandb-core are the user's."""

    when_dead = f"the wandb-core of the script's own run died or froze. {_USERS_CURE}"

    def __init__(self, check_server: Callable[[], object], run: Any) -> None:
        super().__init__(check_server)
        self.run = run
        self.shared = run and SharedHistory.of(run)

    def check(self) -> None:
        if self.run is None or internals.is_finished(self.run):
            raise Unavailable(f"the script finished its W&B run before training ended. {_USERS_CURE}")
        # Kept between sessions, or each retry would take a frozen wandb-core for healthy.
        ping, pinged = _pings.get(self.run, (None, 0.0))
        age = time.monotonic() - pinged
        if ping and (ping.exception() if ping.done() else age > _PING_SECONDS):
            raise Unavailable(self.when_dead)
        if ping is None or (ping.done() and age > _PING_PERIOD):
            _pings[self.run] = call_within(0, self.run.status), time.monotonic()


def end_leftover(pid: int, created: float) -> None:
    """wandb-core ends itself when its parent dies, unless it was stopped at the time."""
    with suppress(psutil.Error):
        core = psutil.Process(pid)
        if core.create_time() == created and core.status() == psutil.STATUS_STOPPED:
            core.kill()
