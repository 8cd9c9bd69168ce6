"""Doing at an early end what the loop would have done in its last step."""

from typing import Any, TypeVar

from detectron2.utils.events import CommonMetricPrinter, EventWriter
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..compat import frames
from ..observe.loop import Loop
from ..plumbing.messages import logger
from ..recording.job import job

T = TypeVar("T")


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
