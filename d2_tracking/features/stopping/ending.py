"""Ending a training early: telling the other ranks, and doing what the last step would have done.

The main process's decision travels through the process group's store. A collective would pair with the next
step's wherever one rank evaluates alone, and hang or crash the job. Here a rank that asks waits for the
decision, and the main process acts on one only if all have asked.
"""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ...core.feature import Training
from ...delivery.faults import log_errors
from ...ranks.exchange import Exchange, Seat
from ...ranks.membership import Ranks
from ...ranks.outcome import Outcome
from ...upstream import frames
from ...upstream.events import Loop
from ...util import logger, warn_once
from .judge import MissingSeries

_WAIT_SECONDS = 120.0  # For the other ranks to ask. NCCL gives those that wait in a collective ten minutes.
_SECOND_WAIT_SECONDS = 5.0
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

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._seconds = _WAIT_SECONDS

    def share(self, occasion: str, decision: Decision) -> Decision:
        """Return the decision that stands. Only the main process's counts, and the others wait for it."""
        if comm.get_world_size() == 1:
            return decision
        _asked[occasion] += 1
        topic = f"{occasion}/{_asked[occasion]}"
        with log_errors("reach the other ranks", lambda error: None):
            return self._tell(topic, decision) if self._ranks.is_main else self._ask(topic)
        return Decision()

    @cached_property
    def _exchange(self) -> Exchange:
        return Exchange("stopping", Seat.in_process_group())

    def _tell(self, topic: str, decision: Decision) -> Decision:
        if decision != Decision() and not self._all_have("asked", topic):
            decision = Decision()
            self._seconds = _SECOND_WAIT_SECONDS
            if not self._ranks.are_ending():
                warn_once(
                    "Training should stop now, but goes on, since not every rank has asked whether to. "
                    "Evaluate on all ranks, and register EarlyStoppingHook on all."
                )
        self._exchange.post(topic, asdict(decision))
        if decision != Decision():
            self._all_have("heard", topic)  # The store may end with this process.
        return decision

    def _ask(self, topic: str) -> Decision:
        self._exchange.post("asked", topic)
        told = self._exchange.gather(topic, [0], math.inf, self._ranks.are_ending)
        if not told:
            return Decision()
        self._exchange.post("heard", topic)
        return Decision(**told[0])

    def _all_have(self, step: Literal["asked", "heard"], topic: str) -> bool:
        others = self._exchange.others
        found = self._exchange.gather(
            step, others, self._seconds, self._ranks.are_ending, lambda posted: posted == topic
        )
        return len(found) == len(others)


def final_checkpoints(training: Training) -> list[tuple[Checkpointer, str]]:
    """Return each checkpointer that would save this rank's final checkpoint, with that one's name."""
    loop = training.loop
    periodic = loop.periodic_checkpointers() or _held(loop, PeriodicCheckpointer)
    if periodic or not training.ranks.is_main:
        return [(each.checkpointer, f"{each.file_prefix}_final") for each in periodic]
    others = [each for each in _held(loop, Checkpointer) if each.save_dir]
    # One without an optimizer or the like is mostly made just to load weights.
    others.sort(key=lambda each: not each.checkpointables)
    return [(each, "model_final") for each in others[:1]]


def save_and_write(training: Training, iteration: int) -> None:
    """Save the final checkpoint, and call a plain loop's writers. A trainer's hooks call its own."""
    loop = training.loop
    if loop.trainer:
        loop.trainer.iter = iteration  # Its state says where to resume, and it may be a step further.
    if not (checkpoints := final_checkpoints(training)) and training.ranks.is_main:
        logger.warning("No final checkpoint is saved, since this training has no checkpointer.")
    for checkpointer, name in checkpoints:
        checkpointer.save(name, **loop.extra_state | {"iteration": iteration})
    for writer in [] if loop.trainer else _held(loop, EventWriter):
        if not isinstance(writer, CommonMetricPrinter):  # It divides by 0 if it writes twice in one step.
            writer.write()


def _held(loop: Loop, kind: type[T]) -> list[T]:
    """Return what the trainer, or the function around a plain loop, has of a kind, also in a list."""
    things: list[Any] = [*vars(loop.trainer).values()] if loop.trainer else []
    things += frames.values_in(loop.frame) if loop.frame and not loop.trainer else []
    things += [each for value in things if type(value) in (list, tuple) for each in value]
    return list({id(each): each for each in things if issubclass(type(each), kind)}.values())
