"""Ending a training early: telling the other ranks, and doing what the last step would have done.

The main process's decision travels through the process group's store. A collective would pair with the next
step's wherever one rank evaluates alone, and hang or crash the job. Here a rank that asks waits for the
decision, and the main process acts on one only if all have asked.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ...core.job import job
from ...core.outcome import Outcome
from ...delivery.faults import log_errors
from ...ranks import channel
from ...upstream import distributed, frames
from ...upstream.events import Loop
from ...util import logger, warn_once
from .judge import MissingSeries

_WAIT_SECONDS = 120.0  # For the other ranks to ask. NCCL gives those that wait in a collective ten minutes.
_SECOND_WAIT_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_asked: Counter[str] = Counter()  # The trials of a sweep come to the same iterations.

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    """What the main process tells every rank to do, after an evaluation or on resuming."""

    action: Literal["go on", "stop", "stay stopped", "evaluate", "refuse", "raise"] = "go on"
    text: str = ""
    outcome: str = ""  # That of the main process's error, encoded, so that no other rank is blamed for it.

    @classmethod
    def to_raise(cls, error: BaseException) -> "Decision":
        """Return one that has the other ranks raise too, since a script may catch the error and go on."""
        if not (isinstance(error, Exception) and (outcome := Outcome.by_error(error))):
            return cls()
        encoded = replace(outcome, is_agreed=bool(outcome.pruned_by)).encode()
        if isinstance(error, MissingSeries):
            return cls("refuse", str(error), encoded)
        return cls("raise", f"The main process could not judge the evaluation: {error!r}", encoded)

    def exception(self) -> BaseException:
        outcome = Outcome.decode(self.outcome)
        if outcome.pruned_by:
            return outcome.exception()
        return outcome.attach((MissingSeries if self.action == "refuse" else RuntimeError)(self.text))


class DecisionChannel:
    """Shares the main process's decisions with the other ranks.

    If the store fails, every decision is to go on: the next collective will say what is wrong.
    """

    def __init__(self) -> None:
        self._rank, self._size = comm.get_rank(), comm.get_world_size()
        self._seconds = _WAIT_SECONDS
        self._store: Any = None
        self._earlier_cause = job.cause  # The script may have caught an error, and gone on without tracking.

    def share(self, occasion: str, decision: Decision) -> Decision:
        """Return the decision that stands. Only the main process's counts, and the others wait for it."""
        if self._size == 1:
            return decision
        with log_errors("reach the other ranks", lambda error: None):
            key = self._key(occasion)
            return self._tell(key, decision) if job.is_main else self._ask(key)
        return Decision()

    def _tell(self, key: str, decision: Decision) -> Decision:
        if decision != Decision() and not self._all_have(f"{key}/asked"):
            decision, self._seconds = Decision(), _SECOND_WAIT_SECONDS
            if not self._is_job_ending():
                warn_once(
                    "Training should stop now, but goes on, since not every rank has asked whether to. "
                    "Evaluate on all ranks, and register EarlyStoppingHook on all."
                )
        channel.put(self._store, key, json.dumps(asdict(decision)))
        if decision != Decision():
            self._all_have(f"{key}/heard")  # The store may end with this process.
        return decision

    def _ask(self, key: str) -> Decision:
        self._store.add(f"{key}/asked", 1)
        if not (text := self._poll(lambda: channel.peek(self._store, key), float("inf"))):
            return Decision()
        self._store.add(f"{key}/heard", 1)
        return Decision(**json.loads(text))

    def _key(self, occasion: str) -> str:
        _asked[occasion] += 1
        if self._store is None:
            store = distributed.default_store()
            self._store = channel.board(store, channel.attempt_at(store, self._rank, self._size), "stopping")
        return f"{occasion}/{_asked[occasion]}"

    def _all_have(self, key: str) -> bool:
        return bool(self._poll(lambda: self._store.add(key, 0) == self._size - 1, self._seconds))

    def _poll(self, look: Callable[[], Any], seconds: float) -> Any:
        """Return what `look` finds. Give up when the time is over, or the job is ending anyway."""
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while not (found := look()) and time.monotonic() < deadline and not self._is_job_ending():
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return found

    def _is_job_ending(self) -> bool:
        return job.cause not in (None, self._earlier_cause)


def final_checkpoints(loop: Loop) -> list[tuple[Checkpointer, str]]:
    """Return each checkpointer that would save this rank's final checkpoint, with that one's name."""
    periodic = loop.periodic_checkpointers() or _held(loop, PeriodicCheckpointer)
    if periodic or not job.is_main:
        return [(each.checkpointer, f"{each.file_prefix}_final") for each in periodic]
    others = [each for each in _held(loop, Checkpointer) if each.save_dir]
    # One without an optimizer or the like is mostly made just to load weights.
    others.sort(key=lambda each: not each.checkpointables)
    return [(each, "model_final") for each in others[:1]]


def save_and_write(loop: Loop, iteration: int) -> None:
    """Save the final checkpoint, and call a plain loop's writers. A trainer's hooks call its own."""
    if loop.trainer:
        loop.trainer.iter = iteration  # Its state says where to resume, and it may be a step further.
    if not (checkpoints := final_checkpoints(loop)) and job.is_main:
        logger.warning("No final checkpoint is saved, since this training has no checkpointer.")
    for checkpointer, name in checkpoints:
        checkpointer.save(name, **loop.extra_state | {"iteration": iteration})
    for writer in [] if loop.trainer else _held(loop, EventWriter):
        if not isinstance(writer, CommonMetricPrinter):  # It divides by 0 if it writes twice in one step.
            writer.write()


def leave(loop: Loop, iteration: int, reason: str) -> None:
    """Have the loop left. Every rank calls this at the same point."""
    for run in job.trainings.runs_of(loop):
        run.why_early = reason
    loop.ends_after = iteration


def _held(loop: Loop, kind: type[T]) -> list[T]:
    """Return what the trainer, or the function around a plain loop, has of a kind, also in a list."""
    things: list[Any] = [*vars(loop.trainer).values()] if loop.trainer else []
    things += frames.values_in(loop.frame) if loop.frame and not loop.trainer else []
    things += [each for value in things if type(value) in (list, tuple) for each in value]
    return list({id(each): each for each in things if issubclass(type(each), kind)}.values())
