"""Ending a training early: telling the other ranks, and doing what the last step would have done.

The main process's decision travels through the process group's store. A collective would pair with the next
step's wherever one rank evaluates alone, and hang or crash the job. The exchange has three steps:

1. Every other rank posts that it has "asked", and waits for the decision.
2. The main process posts the decision. Unless all ranks have asked in time, that is to go on.
3. Every other rank posts that it has "heard", and the main process waits for that before it acts.

If its decision is to go on anyway, the main process waits for nobody.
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
from ...upstream.events import Loop
from ...upstream.models import instances_in
from ...util import logger, warn_once
from .judge import MissingSeries

_WAIT_SECONDS = 120.0  # For the other ranks to ask. NCCL gives those that wait in a collective ten minutes.
_SECOND_WAIT_SECONDS = 5.0  # Once they have failed to.

# How often each occasion has come up in this process, since the trials of a sweep reach the same iterations.
_occasions: Counter[str] = Counter()

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    """What the main process tells every rank to do, after an evaluation or on resuming.

    The actions are:
        go on: keep training.
        stop: save the final checkpoint, and leave the loop.
        stay stopped: leave the loop without saving, since the run has stopped early before.
        evaluate: make up for the evaluation that the previous attempt did not finish.
        refuse: raise `MissingSeries`.
        raise: raise Optuna's `TrialPruned` if the main process has, and else `RuntimeError`.
    """

    action: Literal["go on", "stop", "stay stopped", "evaluate", "refuse", "raise"] = "go on"
    text: str = ""  # The reason to stop, or the error's message.
    outcome: str = ""  # The main process's error as an encoded `Outcome`, so that no other rank is blamed.

    @classmethod
    def to_raise(cls, error: BaseException) -> "Decision":
        """Return the decision that makes the other ranks raise too, given the main process's error.

        They must, since the script may catch the error and go on. For an exit or an interrupt, the decision
        is to go on.
        """
        if not isinstance(error, Exception):
            return cls()
        outcome = Outcome.by_error(error)
        if not outcome:
            return cls()
        encoded = replace(outcome, is_agreed=bool(outcome.pruned_by)).encode()
        if isinstance(error, MissingSeries):
            return cls("refuse", str(error), encoded)
        return cls("raise", f"The main process could not judge the evaluation: {error!r}", encoded)

    def exception(self) -> BaseException:
        """Return what the other ranks raise for a decision that has an `outcome`."""
        outcome = Outcome.decode(self.outcome)
        if outcome.pruned_by:
            return outcome.exception()
        error_type = MissingSeries if self.action == "refuse" else RuntimeError
        return outcome.attach(error_type(self.text))


class DecisionChannel:
    """Takes the main process's decisions to the other ranks.

    If the store fails, every decision is to go on: the next collective will say what is wrong.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._wait_seconds = _WAIT_SECONDS

    def share(self, occasion: str, decision: Decision) -> Decision:
        """Return the decision that all ranks act on. Only the main process's `decision` counts.

        Every rank must call this with the same `occasion`. The other ranks block until the main process has.
        """
        if comm.get_world_size() == 1:
            return decision
        _occasions[occasion] += 1
        topic = f"{occasion}/{_occasions[occasion]}"
        with log_errors("reach the other ranks", lambda error: None):
            if self._ranks.is_main:
                return self._tell(topic, decision)
            return self._ask(topic)
        return Decision()

    @cached_property
    def _exchange(self) -> Exchange:
        return Exchange("stopping", Seat.in_process_group())

    def _tell(self, topic: str, decision: Decision) -> Decision:
        if decision != Decision() and not self._wait_for_others("asked", topic):
            decision = Decision()
            self._wait_seconds = _SECOND_WAIT_SECONDS
            if not self._ranks.are_ending():
                warn_once(
                    "Training should stop now, but goes on, since not every rank has asked whether to. "
                    "Evaluate on all ranks, and register EarlyStoppingHook on all."
                )
        self._exchange.post(topic, asdict(decision))
        if decision != Decision():
            self._wait_for_others("heard", topic)  # The store may end with this process.
        return decision

    def _ask(self, topic: str) -> Decision:
        self._exchange.post("asked", topic)
        answers = self._exchange.gather(topic, [0], math.inf, self._ranks.are_ending)
        if not answers:
            return Decision()
        self._exchange.post("heard", topic)
        return Decision(**answers[0])

    def _wait_for_others(self, step: Literal["asked", "heard"], topic: str) -> bool:
        """Wait until every other rank has taken this step for the topic. Return False if some did not."""
        others = self._exchange.others
        arrived = self._exchange.gather(
            step, others, self._wait_seconds, self._ranks.are_ending, lambda posted: posted == topic
        )
        return len(arrived) == len(others)


def final_checkpoints(training: Training) -> list[tuple[Checkpointer, str]]:
    """Return each checkpointer that would save a final checkpoint on this rank, with the checkpoint's name.

    Without a `PeriodicCheckpointer`, the main process falls back on one plain `Checkpointer`.
    """
    loop = training.loop
    periodic = loop.periodic_checkpointers() or _find_instances(loop, PeriodicCheckpointer)
    if periodic or not training.ranks.is_main:
        return [(each.checkpointer, f"{each.file_prefix}_final") for each in periodic]
    plain = [each for each in _find_instances(loop, Checkpointer) if each.save_dir]
    # A checkpointer without an optimizer or the like is mostly made just to load weights, so it goes last.
    plain.sort(key=lambda each: not each.checkpointables)
    return [(each, "model_final") for each in plain[:1]]


def save_and_write(training: Training, iteration: int) -> None:
    """Save the final checkpoint, and call a plain loop's writers. A trainer's hooks call its own writers."""
    loop = training.loop
    if loop.trainer:
        # The trainer's state says where to resume, and its `iter` may already be a step further.
        loop.trainer.iter = iteration
    checkpoints = final_checkpoints(training)
    if not checkpoints and training.ranks.is_main:
        logger.warning("No final checkpoint is saved, since this training has no checkpointer.")
    for checkpointer, name in checkpoints:
        checkpointer.save(name, **loop.extra_state | {"iteration": iteration})
    if not loop.trainer:
        for writer in _find_instances(loop, EventWriter):
            if not isinstance(writer, CommonMetricPrinter):  # It divides by 0 if it writes twice in one step.
                writer.write()


def _find_instances(loop: Loop, kind: type[T]) -> list[T]:
    """Return the instances of a class among the trainer's attributes, or a plain loop's local variables.

    Lists and tuples are searched too, one level deep. Each instance is returned once.
    """
    values: list[Any] = list(vars(loop.trainer).values()) if loop.trainer else loop.local_values()
    for value in list(values):
        if type(value) in (list, tuple):
            values += value
    return instances_in(values, kind)
