"""Noting which weights are loaded and saved, so that their run can be found again."""

from typing import TYPE_CHECKING

from fvcore.common.checkpoint import Checkpointer
from torch.nn import Module

from ..compat import models
from ..compat.atomic import atomic_if_possible
from ..observe.events import CheckpointLoaded, CheckpointSaved, CheckpointSaving
from .subscribers import Order, Subscriber, on
from .tracked_run import RunState
from .weights import Weights

if TYPE_CHECKING:
    from .job import Job


class CheckpointNotes(Subscriber):
    """Tells the job's runs of each checkpoint that is loaded or saved."""

    order, purpose = Order.RECORDING, "record a checkpoint"

    def __init__(self, job: "Job") -> None:
        self._job = job

    @on(CheckpointLoaded)
    def _loaded(self, event: CheckpointLoaded) -> None:
        job = self._job
        if job.records() and isinstance(event.model, Module):
            with job.lock:
                job.trainings.parts["model"], job.just_trained = event.model, []
                job.runs.note_load(event, job.directory_in_use())

    @on(CheckpointSaving)
    def _saving(self, event: CheckpointSaving) -> None:
        """Keep a save from rewriting a file that an uploader may be reading."""
        event.during.enter_context(atomic_if_possible(event.checkpointer, event.again))

    @on(CheckpointSaved)
    def _saved(self, event: CheckpointSaved) -> None:
        """A save outside training belongs to the run of its weights, if it is in that run's directory."""
        job, loop, model = self._job, self._job.observer.loops.training, event.checkpointer.model
        with job.lock:
            runs, iteration = job.trainings.runs_of(loop), int(loop.storage.iter) if loop else 0
            runs = runs or [run for run in job.runs.open if run.state is RunState.PREPARED]
            if not runs and job.records():
                found = job.runs.provenance(model, job.directory_in_use())
                directory = str(found.directory)
                if found.run_exists and job.clients.place(directory).holds(event.file):
                    runs, iteration = [job.runs.at(found.folder, directory)], found.iteration or 0
            if not runs:
                return
            iteration = iteration if event.iteration is None else event.iteration
            trained = model if loop is None or loop.model is None else loop.model
            mark, others = Weights(model).mark, _second_models(event.checkpointer, trained)
            for run in runs:
                run.note_saved(event.file, iteration, mark, others)
                job.offer_checkpoints(run)


def _second_models(checkpointer: Checkpointer, trained: Module) -> list[str]:
    """Return the marks of the models that a checkpointer saves and that are not the trained one."""
    saved = models.held_by([checkpointer.model, *checkpointer.checkpointables.values()])
    if models.path_in(trained, checkpointer.model):  # It saves the student in an ensemble with its teacher.
        saved += checkpointer.model.children()
    marks = [Weights(each).mark for each in saved if not models.is_part_of(trained, each)]
    own = Weights(trained).mark if marks else ""  # As a rule there is no second model to tell it from.
    return [mark for mark in marks if mark not in ("", own)]
