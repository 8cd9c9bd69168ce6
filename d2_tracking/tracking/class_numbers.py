"""Refusing a `--coco` data set whose classes are numbered otherwise than a checkpoint's."""

from collections.abc import Iterable
from pathlib import Path

from torch.nn import Module

from ..capture.facts import ConfigSnapshot
from ..coco import registration
from ..core.dispatcher import Order, Subscriber, dispatcher, on
from ..core.job import job
from ..core.placement import Placement
from ..delivery.faults import log_errors
from ..journal.output_dir import OutputDir
from ..journal.redaction import redact
from ..upstream import configs, evaluators, models
from ..upstream.configs import Config
from ..upstream.events import CheckpointLoaded, EvaluationStarted, TrainingEnded
from ..upstream.models import Model


class CheckClassNumbers(Subscriber):
    """Raises ValueError if a checkpoint is evaluated or resumed on a `--coco` set with other class numbers.

    A model knows a class only by its number, and the run that saved it knows the names. A checkpoint that no
    run knows passes, and so does fine-tuning, which teaches the model the new numbers.

    Each rank checks for itself, without a collective. If only some can read the journal, their error ends
    the others as any rank's error does.
    """

    order = Order.TRACKING
    purpose = "check the class numbers"

    def __init__(self) -> None:
        self.datasets = {each.name: each.metadata["thing_classes"] for each in registration.registered()}
        self._placement = Placement()  # The job's own is kept only by a main process that records.

    @on(CheckpointLoaded, may_raise=True)
    def _loaded(self, event: CheckpointLoaded) -> None:
        training_sets = []
        with log_errors(self.purpose):
            if isinstance(event.model, Module):
                self._placement.note_loaded(event, _output_dirs())
                if event.resumes and job.config is not None:
                    training_sets = ConfigSnapshot(job.config).datasets("train")
        self._check(training_sets[:1], event.model, job.config)  # A run takes its classes from the first.

    @on(EvaluationStarted, may_raise=True)
    def _evaluation_started(self, event: EvaluationStarted) -> None:
        loop = dispatcher.loops.training
        if loop and (loop.steps or loop.step is not None):
            return  # The weights are this training's.
        names = [event.dataset, *map(evaluators.dataset_name, evaluators.members(event.evaluator))]
        self._check(names, event.model, job.config if event.cfg is None else event.cfg)

    @on(TrainingEnded)
    def _training_ended(self, event: TrainingEnded) -> None:
        if event.loop.steps:  # Training a head alone may have changed none of the weights that are sampled.
            self._placement = Placement()

    def _check(self, names: Iterable[str | None], model: Model, cfg: Config | None) -> None:
        """Raise unless the classes of each `--coco` set among these begin with the model's."""
        datasets = [name for name in names if name in self.datasets]
        if not datasets:
            return
        learnt = []
        outputs = None
        with log_errors(self.purpose):
            named_files = [Path(name).absolute() for name in [configs.weights(cfg)] if name]
            checkpoint = self._placement.provenance_of(model, named_files, _output_dirs())
            learnt = checkpoint.classes
            module = models.module_of(model)
            outputs = None if module is None else models.class_count(module)
        for name in datasets:
            classes = list(map(redact, self.datasets[name]))  # As a journal has them.
            has_new_head = outputs == len(classes) != len(learnt)
            if classes[: len(learnt)] != learnt and not has_new_head:
                raise ValueError(
                    f"--coco {name} numbers its classes {classes}, but {checkpoint.description} has learnt "
                    f"{learnt}. Also give the --coco files of its training, first and in their order, so "
                    "that this file follows them. Or number this file's categories as the checkpoint does."
                )


def _output_dirs() -> list[OutputDir]:
    """Return the job's output directory. `Placement` also looks for a checkpoint's run beside its file."""
    directory = job.directory_in_use()
    return [job.clients.output_dir(directory)] if job.clients.has_journal(directory) else []
