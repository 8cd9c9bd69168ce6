"""Saving a checkpoint on rank 0 alone, while the other ranks go on with their step."""

from contextlib import ExitStack

from fvcore.common.checkpoint import Checkpointer

from ..compat import models, sharding
from ..compat.atomic import atomic_writes
from ..observe.loop import Loop
from ..plumbing.messages import logger


def save_alone(loop: Loop, checkpointer: Checkpointer, name: str, iteration: int) -> None:
    """Save what is whole and current on this rank, and say what is not."""
    parts = [checkpointer.model, *checkpointer.checkpointables.values()]
    if kind := sharding.sharded_model(models.held_by([loop.model, *parts])):
        return _refuse(f"the model is sharded over the ranks ({kind})")
    optimizers = sharding.sharded_optimizers(parts)
    with ExitStack() as undo:
        if loop.trainer:  # Its state says where to resume, and it may be a step further.
            undo.callback(setattr, loop.trainer, "iter", loop.trainer.iter)
            loop.trainer.iter = iteration
        undo.enter_context(atomic_writes(checkpointer))  # A subclass may not call the wrapped `save`.
        undo.enter_context(sharding.without_state(optimizers))
        undo.enter_context(sharding.no_collectives())
        try:
            type(checkpointer).save(checkpointer, name, **loop.extra_state | {"iteration": iteration})
        except sharding.NeedsOtherRanks as collective:
            return _refuse(f"the checkpointer needs the other ranks (it calls {collective})")
    logger.info("Saved %s.pth. Resuming goes on from iteration %d.", name, iteration + 1)
    for optimizer in optimizers:
        logger.warning(
            "%s.pth leaves out the state of %s, which is sharded over the ranks. After a resume, its "
            "momentum starts anew.",
            name,
            type(optimizer).__name__,
        )


def _refuse(why: str) -> None:
    logger.warning("Nothing is saved, since %s. Resuming goes on from the last periodic checkpoint.", why)
