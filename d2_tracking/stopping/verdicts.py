"""Taking the main process's decision to the other ranks, through the process group's store.

A collective would pair with the next step's wherever one rank evaluates alone, and hang or crash the job.
Here a rank that asks waits for the verdict, and the main process acts on one only if all have asked.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from detectron2.utils import comm

from ..compat import distributed
from ..delivery.boundary import contain
from ..plumbing.messages import warn_once
from ..ranks import channel
from ..recording.job import job

_WAIT_SECONDS = 120.0  # For the other ranks to ask. NCCL gives those that wait in a collective ten minutes.
_SECOND_WAIT_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_asked: Counter[str] = Counter()  # The trials of a sweep come to the same iterations.


@dataclass(frozen=True)
class Verdict:
    action: Literal["go on", "stop", "evaluate", "raise"] = "go on"
    text: str = ""


class Verdicts:
    """If the store fails, every verdict is to go on: the next collective will say what is wrong."""

    def __init__(self) -> None:
        self._rank, self._size = comm.get_rank(), comm.get_world_size()
        self._seconds = _WAIT_SECONDS
        self._store: Any = None

    def tell(self, occasion: str, verdict: Verdict) -> Verdict:
        """On the main process, give the verdict. Returns the one that stands."""
        if self._size == 1:
            return verdict
        with contain("reach the other ranks", lambda error: None):
            store, key = self._place(occasion)
            if verdict != Verdict() and not self._all_have(f"{key}/asked"):
                verdict, self._seconds = Verdict(), _SECOND_WAIT_SECONDS
                if not job.is_failing:
                    warn_once(
                        "Training should stop now, but goes on, since not every rank has asked whether to. "
                        "Evaluate on all ranks, and register EarlyStoppingHook on all."
                    )
            channel.put(store, key, json.dumps(asdict(verdict)))
            if verdict != Verdict():
                self._all_have(f"{key}/heard")  # The store may end with this process.
            return verdict
        return Verdict()

    def ask(self, occasion: str) -> Verdict:
        """On another rank, wait for the verdict."""
        with contain("reach the other ranks", lambda error: None):
            store, key = self._place(occasion)
            store.add(f"{key}/asked", 1)
            if text := _poll(lambda: channel.peek(store, key), float("inf")):
                store.add(f"{key}/heard", 1)
                return Verdict(**json.loads(text))
        return Verdict()

    def _place(self, occasion: str) -> tuple[Any, str]:
        _asked[occasion] += 1
        if self._store is None:
            store = distributed.default_store()
            self._store = channel.board(store, channel.attempt_at(store, self._rank, self._size), "stopping")
        return self._store, f"{occasion}/{_asked[occasion]}"

    def _all_have(self, key: str) -> bool:
        return bool(_poll(lambda: self._store.add(key, 0) == self._size - 1, self._seconds))


def _poll(look: Callable[[], Any], seconds: float) -> Any:
    """Return what `look` finds. Give up when the time is over, or the job is ending anyway."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while not (found := look()) and time.monotonic() < deadline and not job.is_failing:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return found
