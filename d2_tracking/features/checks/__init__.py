"""Checks a job's set-up before its first step or evaluation. `docs/checks.md` lists the mistakes.

The main process makes the checks. They repair nothing, and one that cannot be sure stays silent.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakSet

from PIL import Image
from torch.nn import Module
from torch.optim import Optimizer

from ...capture.datasets import OTHER_FORMAT
from ...capture.facts import ConfigSnapshot
from ...capture.media import is_on_host
from ...capture.samples import Inputs, Marked, Sample, SamplePainter, as_array, instances_of, samples_in
from ...core.dispatcher import Order, Subscriber, dispatcher, on
from ...core.events import Evaluation
from ...core.feature import Feature, Training
from ...core.findings import Mistake
from ...delivery.faults import log_errors
from ...ranks.membership import Ranks
from ...upstream import configs, frames, models, schedules, trainers
from ...upstream.configs import Config
from ...upstream.events import (
    DatasetLoaded,
    EvaluationStarted,
    HooksStarted,
    Loop,
    StepStarted,
    TrainingEnded,
)
from ...util import logger
from .inspection import Inspection, mistakes_in
from .labels import Labels, head_without_labels

_DOING = "check the set-up"
_QUICK_SECONDS = 0.4  # How long the first step waits for the labels to be read.
_END_SECONDS = 30  # Likewise the end of a training that has not failed.
_FIRST_BATCHES = 20  # So many have their labels checked.
# How long the other ranks wait for the main one's word. If they go on without it, DDP holds them up instead.
_WORD_SECONDS = 5
_STRICT_WORD_SECONDS = 1800  # With checks="error".
_EVALUATION_WORD_SECONDS = 60  # Likewise, before an evaluation.

_checked_optimizers: WeakSet[Optimizer] = WeakSet()  # A plain loop may open a new storage for each epoch.
_ordinals = {"training": itertools.count(), "evaluation": itertools.count()}  # They agree between ranks.


class Checks(Feature):
    """Checks a training just before its first step, when hooks such as the scheduler's have been set up.

    A plain loop counts as a training if it has an optimizer.
    """

    order = Order.DIAGNOSIS
    purpose = _DOING

    def __init__(self, training: Training, is_on_every_rank: bool = True) -> None:
        """A writer's checks are not on every rank, since the writer is not."""
        super().__init__(training)
        self._is_strict = False
        self._is_on_every_rank = is_on_every_rank
        self._has_begun = False
        self._inspection: Inspection | None = None
        self._batches = 0
        self._of_batches: list[Mistake] = []  # The mistakes that only a batch has shown.
        self._first_steps = self.undo.enter_context(ExitStack())
        self._first_steps.enter_context(dispatcher.including(_FirstSteps(training, self._step_is_due)))
        self.undo.callback(self._finish, 0)

    def _step_is_due(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._check()
        elif self._is_strict and self._of_batches:
            self._first_steps.close()
            _refuse([each.text for each in self._of_batches])
        elif self._inspection is None or max(self._batches, self.loop.steps) >= _FIRST_BATCHES:
            self._first_steps.close()

    def _check(self) -> None:
        """Make the checks if this is a training, and raise on every rank if they are to end it."""
        holders = []
        ranks = self.training.ranks
        with log_errors(_DOING):
            holders = _holders_if_training(self.loop)
            options = self.training.options  # Only now are those of the trainer's writers sure to be known.
            self._is_strict = options.checks == "error"
            if holders and ranks.is_main and options.checks != "off" and not options.disabled:
                self._inspect(holders)
        refused = [each.text for each in self.training.mistakes if each.is_certain and self._is_strict]
        # The other ranks wait in any case, so that none fails of a mistake that has yet to be found.
        if holders and self._is_on_every_rank:
            seconds = _STRICT_WORD_SECONDS if self._is_strict else _WORD_SECONDS
            refused = _word_of_main_rank(ranks, "training", refused, seconds)
        _refuse(refused)

    def _inspect(self, holders: list[object]) -> None:
        is_strict = self._is_strict
        inspection = Inspection(self.training, _trained_model(self.loop, holders), holders)
        self._inspection = inspection
        inspection.start(is_thorough=is_strict)
        inspection.wait(threading.TIMEOUT_MAX if is_strict else _QUICK_SECONDS)
        inspection.tell_facts()
        self._first_steps.enter_context(self.training.forwards.listening(self._forward_ended))

    def _forward_ended(self, model: Module, inputs: Inputs, output: Any, error: Exception | None) -> None:
        inspection = self._inspection
        if inspection is None or self._batches >= _FIRST_BATCHES:
            return
        self._batches += 1
        samples = samples_in(inputs)
        known = self.training.mistakes
        with log_errors(_DOING):
            inspection.add_batch(samples)
        self._of_batches += [each for each in self.training.mistakes if each.is_certain and each not in known]
        if self._batches == 1:
            self._draw(samples, inspection)

    def _draw(self, samples: Sequence[Sample], inspection: Inspection) -> None:
        """Have the encoder thread draw a batch. One that the loader has put on a GPU is not kept for that."""
        if not all(map(_is_drawable, samples)):
            return
        painter = SamplePainter(
            inspection.class_names, models.takes_rgb(inspection.model), may_use_device=False
        )
        marked = [Marked(dict(each)) for each in samples]

        def draw() -> Image.Image:
            picture = painter.sheet_of(marked)
            assert picture, "the samples are drawable"
            return picture

        self.training.record_picture("first batch", self.loop.iteration, draw)

    @on(EvaluationStarted)
    def _evaluation_started(self, event: EvaluationStarted) -> None:
        if self._inspection and not self.training.is_failing:
            self._inspection.check_evaluation(event)

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        error = event.error
        is_cut_short = error is not None or self.training.ranks.are_ending()
        self._finish(_QUICK_SECONDS if is_cut_short else _END_SECONDS)
        if not isinstance(error, Exception) or self.training.has_cause(error):
            return
        mistake = self.training.mistake_behind(str(error))
        if mistake:
            logger.error("The error follows from a mistake in the set-up: %s", mistake.text)
            self.training.name_cause(error, mistake.text)

    def _finish(self, seconds: float) -> None:
        """End the checks, and let go of the script's objects."""
        inspection = self._inspection
        self._inspection = None
        if inspection:
            inspection.finish(seconds)


class _FirstSteps(Subscriber):
    """Calls a function before each step, or once if a resume finds no step left.

    It is subscribed only for the first few steps, so that the rest cost nothing.
    """

    order = Order.REPORTS
    purpose = _DOING

    def __init__(self, training: Training, call: Callable[[], None]) -> None:
        self.loop = training.loop
        self._training = training
        self._call = call

    @on(StepStarted, may_raise=True)
    def _step_started(self, event: StepStarted) -> None:
        self._call()

    @on(HooksStarted, may_raise=True)
    def _hooks_started(self, event: HooksStarted) -> None:
        if event.error is None and event.loop.has_no_step_left:
            self._call()

    @on(TrainingEnded, may_raise=True)
    def _ended(self, event: TrainingEnded) -> None:
        loop = event.loop
        if event.error or loop.has_started or loop.storage.latest():
            return
        if 0 < (configs.max_iteration(self._training.config) or 0) <= loop.start:  # A plain loop's limit.
            self._call()


def check_evaluation(
    evaluation: Evaluation | None, event: EvaluationStarted, ranks: Ranks, mode: str
) -> None:
    """Check an evaluation outside training. `evaluation` is None on the ranks that do not record it."""
    texts = []
    if evaluation:
        with log_errors(_DOING):
            evaluation.mistakes = mistakes_in(evaluation, event)
        for mistake in evaluation.mistakes:
            mistake.log()
            texts.append(mistake.text)
    if mode == "error":
        _refuse(_word_of_main_rank(ranks, "evaluation", texts, _EVALUATION_WORD_SECONDS))


def check_loaded_set(event: DatasetLoaded, cfg: Config | None) -> None:
    """Log a training set that has no keypoints for the config's head.

    detectron2 is about to drop all its images, and to raise before there is a training or a run.
    """
    if cfg is None or not configs.drops_images_without_keypoints(cfg, event.name):
        return
    labels = Labels(event.name)
    with suppress(*OTHER_FORMAT):
        for record in event.records if isinstance(event.records, list) else ():
            labels.add_record(record)
            if labels.keypoints:
                return
        if labels.objects:
            head_without_labels("keypoint", labels, ConfigSnapshot(cfg)).log()


def _is_drawable(sample: Sample) -> bool:
    """Return whether a sample has an image, and nothing on a GPU."""
    fields = [getattr(each, "tensor", each) for each in instances_of(sample).values()]
    if not all(map(is_on_host, [*sample.values(), *fields])):
        return False
    pixels = as_array(sample.get("image"), may_use_device=False)
    return pixels is not None and pixels.ndim in (2, 3) and pixels.size > 0


def _holders_if_training(loop: Loop) -> list[object]:
    """Return the objects that hold a training's optimizer and scheduler.

    There are none if the loop is no training, or goes on with one that was checked in an earlier storage.
    """
    if loop.trainer:
        return [loop.trainer, *trainers.hooks(loop.trainer)]
    if loop.frame is None:
        return []
    for variables in (frames.values_in(loop.frame), list(loop.frame.f_globals.values())):
        optimizers = schedules.optimizers_in(variables)
        if optimizers:
            is_new = _checked_optimizers.isdisjoint(optimizers)
            _checked_optimizers.update(optimizers)
            return schedules.schedulers_in(variables) + optimizers if is_new else []
    return []


def _trained_model(loop: Loop, holders: list[object]) -> Module | None:
    """Return a trainer's model, or the one among a plain loop's variables that its optimizer updates."""
    if loop.trainer:
        return models.module_of(loop.model)
    groups = [group for optimizer in schedules.optimizers_in(holders) for group in optimizer.param_groups]
    updated = {id(each) for group in groups for each in group["params"]}
    global_values = list(loop.frame.f_globals.values()) if loop.frame else []
    candidates = models.outermost(models.held_by([*loop.models(), *global_values]))
    trained = [model for model in candidates if any(id(each) in updated for each in model.parameters())]
    return trained[0] if len(trained) == 1 else None


def _word_of_main_rank(ranks: Ranks, about: str, texts: list[str], seconds: float) -> list[str]:
    """Return the main rank's `texts` on every rank. No collective is used, since not all ranks need call."""
    channel = ranks.channel
    if channel is None:
        return texts
    topic = f"checks/{about}/{next(_ordinals[about])}"
    if channel.rank == 0:
        channel.post(topic, texts)
        return texts
    return list(channel.gather(topic, [0], seconds, ranks.are_ending).get(0, []))


def _refuse(texts: list[str]) -> None:
    if texts:
        raise ValueError("\n".join([*texts, 'To go on all the same, give checks="warn".']))
