"""Explains why a training is slow: it waits for data, or for one slow rank."""

from typing import Any

from torch.nn import Module

from ...core.dispatcher import Order, on
from ...core.feature import Feature, Training
from ...upstream import events as e
from ...upstream.steps import terms_in
from .pace import PaceWatch
from .timing import WARM_UP_STEPS, WINDOW_STEPS, Stopwatch, Timing


class Slowness(Feature):
    """Times a training's steps, and hands their timings to a `PaceWatch` a window at a time.

    It leaves out the warm-up, and each step that evaluates or saves. It also leaves out the step after such a
    step, in which ranks may still be waiting for the one that evaluated or saved.
    """

    order = Order.DIAGNOSIS
    purpose = "diagnose the training"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._pace: PaceWatch | None = None  # None until the warm-up has ended.
        self._steps = 0
        self._timings: list[Timing] = []
        self._skip_until = 0  # The last value of `_steps` whose timing is left out.
        self._stopwatch = Stopwatch(self.loop)
        self.undo.callback(self._stop_pace, has_failed=True)
        self.undo.callback(self._stopwatch.close)
        self.undo.enter_context(training.forwards.listening(self._forward_ended))

    @on(e.StepStarted)
    def _step_started(self, event: e.StepStarted) -> None:
        if not self.loop.trainer:
            self._stopwatch.batch_taken()

    def _forward_ended(self, model: Module, inputs: object, output: Any, error: Exception | None) -> None:
        if self._stopwatch.times_waits:
            self._stopwatch.forward_ended(terms_in(output).values())

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if self._stopwatch.times_waits:
            self._stopwatch.end_wait()

    @on(e.EvaluationEnded)
    def _evaluated(self, event: e.EvaluationEnded) -> None:
        self._skip_until = self._steps + 2

    @on(e.CheckpointSaved)
    def _saved(self, event: e.CheckpointSaved) -> None:
        self._skip_until = self._steps + 2

    @on(e.StepEnded)
    def _step_ended(self, event: e.StepEnded) -> None:
        timing = self._stopwatch.step_ended()
        self._steps += 1
        if self._steps == self._skip_until and self._is_reporting():
            self._skip_until += 1
        if self._pace is None:
            if self._steps == WARM_UP_STEPS:
                self._pace = PaceWatch(self.training)
            return
        if self._steps > self._skip_until:
            self._timings.append(timing)
        if self._steps % WINDOW_STEPS == WARM_UP_STEPS:
            number = self._steps // WINDOW_STEPS
            self._pace.add(number, self.loop.completed or 0, self._timings, self._stopwatch.workers)
            self._timings = []
        stride = self._pace.windows.stride
        if stride and not self._steps % stride:
            self._stopwatch.time_waits()

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        self._stop_pace(has_failed=event.error is not None)

    def _is_reporting(self) -> bool:
        """Return whether an evaluation report is being made. Its thread makes rank 0 seem slow."""
        return not all(run.segment.reports.wait(0) for run in self.training.runs)

    def _stop_pace(self, has_failed: bool) -> None:
        if self._pace:
            self._pace.close(has_failed)
            self._pace = None
