"""Checks a job's set-up before its first step or evaluation. `docs/checks.md` lists the mistakes.

The main process makes the checks. They repair nothing, and one that cannot be sure stays silent.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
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
from ...core.findings import CHECKING, Mistake
from ...delivery.faults import log_errors
from ...ranks.membership import Ranks
from ...upstream import configs, models, schedules, trainers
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

_QUICK_SECONDS = 0.5  # Until so long after the checks began, the first step waits for the labels to be read.
_END_SECONDS = 30  # How long the end of a training waits for them, unless it has failed.
_FIRST_BATCHES = 20  # So many have their labels checked.
_PATIENCE_SECONDS = 5  # How long the other ranks wait for the main one to begin its checks.
_EVALUATION_PATIENCE_SECONDS = 60  # Likewise with checks="error", before an evaluation.
_LONGEST_SECONDS = 1800  # Likewise with it before a training, and for the checks to end.

_checked_optimizers: WeakSet[Optimizer] = WeakSet()  # A plain loop may open a new storage for each epoch.
_ordinals = {"training": itertools.count(), "evaluation": itertools.count()}  # They agree between ranks.


class Checks(Feature):
    """Checks a training just before its first step, when hooks such as the scheduler's have been set up.

    A plain loop counts as a training if it has an optimizer.
    """

    order = Order.DIAGNOSIS
    purpose = CHECKING

    def __init__(self, training: Training, is_on_every_rank: bool = True) -> None:
        """A writer's checks are not on every rank, since the writer is not."""
        super().__init__(training)
        self._mode = "off"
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
        elif self._mode == "error" and self._of_batches:
            self._first_steps.close()
            _refuse([each.text for each in self._of_batches])
        elif self._inspection is None or max(self._batches, self.loop.steps) >= _FIRST_BATCHES:
            self._first_steps.close()

    def _check(self) -> None:
        """Make the checks if this is a training, and raise on every rank if they are to end it."""
        holders = []
        with log_errors(CHECKING):
            self._mode = self.training.options.checks  # Only now are a trainer's writers sure to have joined.
            holders = _holders_if_training(self.loop)
        if not holders:
            return
        inspect = partial(self._inspect, holders)
        if self._is_on_every_rank:
            # The others wait for a mere warning too, so that none fails of a mistake not yet found.
            patience = _LONGEST_SECONDS if self._mode == "error" else _PATIENCE_SECONDS
            refused = _on_main_rank(self.training.ranks, "training", inspect, patience)
        else:
            refused = inspect()
        if refused and self.loop.trainer:  # Hooks take themselves apart there, but the script may try again.
            self.undo.enter_context(trainers.without_after_train(self.loop.trainer))
        _refuse(refused)
        if self.loop.trainer is None:
            _checked_optimizers.update(schedules.optimizers_in(holders))

    def _inspect(self, holders: list[object]) -> list[str]:
        """Begin the inspection, and return the texts of the mistakes for which the training is refused."""
        is_strict = self._mode == "error"
        with log_errors(CHECKING):
            if self._mode == "off" or self.training.options.disabled or not self.training.ranks.is_main:
                return []
            began = time.monotonic()
            inspection = Inspection(self.training, _trained_model(self.loop, holders), holders)
            self._inspection = inspection
            inspection.start(is_thorough=is_strict)
            seconds_left = _QUICK_SECONDS - (time.monotonic() - began)
            inspection.wait(math.inf if is_strict else seconds_left)
            inspection.tell_facts()
            self._first_steps.enter_context(self.training.forwards.listening(self._forward_ended))
        return [each.text for each in self.training.mistakes if each.is_certain and is_strict]

    def _forward_ended(self, model: Module, inputs: Inputs, output: Any, error: Exception | None) -> None:
        inspection = self._inspection
        if inspection is None or self._batches >= _FIRST_BATCHES:
            return
        self._batches += 1
        samples = samples_in(inputs)
        known = self.training.mistakes
        with log_errors(CHECKING):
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
        self._finish(_QUICK_SECONDS if error else _END_SECONDS)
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
    purpose = CHECKING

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

    def inspect() -> list[str]:
        if evaluation is None:
            return []
        with log_errors(CHECKING):
            evaluation.mistakes = mistakes_in(evaluation, event)
        for mistake in evaluation.mistakes:
            mistake.log()
        return [mistake.text for mistake in evaluation.mistakes]

    if mode == "error":
        _refuse(_on_main_rank(ranks, "evaluation", inspect, _EVALUATION_PATIENCE_SECONDS))
    else:
        inspect()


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
            if labels.objects_with["keypoint"]:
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
    for variables in (loop.local_values(), loop.global_values()):
        optimizers = schedules.optimizers_in(variables)
        if optimizers:
            new = [each for each in optimizers if each not in _checked_optimizers]
            return new + [each for each in schedules.schedulers_in(variables) if each.optimizer in new]
    return []


def _trained_model(loop: Loop, holders: list[object]) -> Module | None:
    """Return a trainer's model, or the one among a plain loop's variables that its optimizer updates."""
    if loop.trainer:
        return loop.model
    groups = [group for optimizer in schedules.optimizers_in(holders) for group in optimizer.param_groups]
    updated = {id(each) for group in groups for each in group["params"]}
    candidates = loop.visible_models()
    trained = [model for model in candidates if any(id(each) in updated for each in model.parameters())]
    return trained[0] if len(trained) == 1 else None


def _on_main_rank(ranks: Ranks, about: str, find: Callable[[], list[str]], patience: float) -> list[str]:
    """Call `find` on the main rank, and return its result on every rank.

    The other ranks wait for `patience` seconds until it begins, and then until it has ended. They wait on
    the store, since a collective would time out, or hang if the main rank makes no checks.
    """
    channel = ranks.channel
    if channel is None:
        return find()
    topic = f"checks/{about}/{next(_ordinals[about])}"
    if channel.rank == 0:
        channel.post(topic, None)
        texts = find()
        channel.post(topic, texts)
        return texts
    if not channel.gather(topic, [0], patience, ranks.are_ending):
        return []
    answers = channel.gather(topic, [0], _LONGEST_SECONDS, ranks.are_ending, lambda texts: texts is not None)
    return list(answers.get(0, []))


def _refuse(texts: list[str]) -> None:
    if texts:
        raise ValueError("\n".join([*texts, 'To go on all the same, give checks="warn", or --checks warn.']))
