"""`DiagnosisHook`, and the subscribers that watch a training for failures and slowness."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn import Module

from ..core.dispatcher import Order, Subscriber, on
from ..core.events import QuestionHeard, RunUsed
from ..core.findings import Outlet
from ..core.job import job
from ..ranks.channel import Peers
from ..ranks.monitor import Monitor
from ..ranks.shared_monitor import GuardHook
from ..upstream import events as e
from ..upstream.events import Loop
from ..upstream.loaders import workers_naming_samples
from ..upstream.steps import Forwards
from .failures.analysis import FailureAnalysis
from .failures.batches import Inputs, RecentBatches, terms_in
from .slowness.pace import PaceWatch
from .slowness.timing import WARM_UP_STEPS, WINDOW_STEPS, Stopwatch, Timing


class DiagnosisHook(GuardHook):
    """Says why training has failed or is slow: in the log, `failure_report.txt` and the writers' run.

    Register it on every rank, anywhere in the list. An error on one rank then ends the others too.
    """

    def _guard(self, loop: Loop, monitor: Monitor) -> None:
        if not Diagnosis.follows(loop):
            loop.during.enter_context(workers_naming_samples())
            Diagnosis(loop, monitor)


@contextmanager
def diagnosed(peers: Peers) -> Iterator[None]:
    """Diagnose every training in the block."""
    with workers_naming_samples(), job.subscribers.including(_DiagnoseEveryLoop(peers)):
        try:
            yield
        finally:
            Diagnosis.cancel()


class Diagnosis(Subscriber):
    """Follows one loop on this rank, until that ends. A new one takes the place of the last."""

    order, purpose = Order.DIAGNOSIS, "diagnose the training"

    def __init__(self, loop: Loop, peers: Peers) -> None:
        self.cancel()
        job.causes.forget()
        self.loop, self._peers = loop, peers
        self._batches, self._outlet = RecentBatches(), Outlet(loop)
        self._analysis = FailureAnalysis(loop, self._batches, peers, self._outlet)
        self._pace: PaceWatch | None = None
        self._steps = 0
        self._timings: list[Timing] = []
        self._unusual_until = 0  # The first step after an evaluation or a checkpoint may wait for it too.
        self._undo = undo = loop.during.enter_context(ExitStack())
        undo.callback(self._batches.clear)
        undo.callback(self._stop_pace, has_failed=True)
        self._stopwatch, self._forwards = Stopwatch(loop), Forwards(loop, self._forward_ended)
        undo.callback(self._stopwatch.close)
        undo.callback(self._forwards.close)
        undo.enter_context(job.subscribers.including(self))
        self._forwards.find_models()

    @classmethod
    def cancel(cls) -> None:
        if active := job.subscribers.find(cls):
            active._undo.close()

    @classmethod
    def follows(cls, loop: Loop) -> bool:
        return (active := job.subscribers.find(cls)) is not None and active.loop is loop

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        if event.loop is self.loop:
            self._forwards.find_models()

    @on(e.StepStarted)
    def _step_started(self, event: e.StepStarted) -> None:
        if not self.loop.trainer:
            self._stopwatch.batch_taken()

    def _forward_ended(self, model: Module, inputs: Inputs, output: Any, error: Exception | None) -> None:
        self._batches.add(self.loop.step or self.loop.iteration, model, inputs, output, error)
        if self._stopwatch.times_waits:
            self._stopwatch.forward_ended(terms_in(output).values())

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if self._stopwatch.times_waits:
            self._stopwatch.end_wait()
        if event.error and event.loop is self.loop and isinstance(event.error, Exception):
            self._analysis.explain(event.error)
        self._batches.free_device_memory()

    @on(e.EvaluationEnded)
    def _evaluated(self, event: e.EvaluationEnded) -> None:
        self._unusual_until = self._steps + 2

    @on(e.CheckpointSaved)
    def _saved(self, event: e.CheckpointSaved) -> None:
        self._unusual_until = self._steps + 2

    @on(e.StepEnded)
    def _step_ended(self, event: e.StepEnded) -> None:
        if event.loop is not self.loop:
            return
        self._batches.free_device_memory()
        timing, self._steps = self._stopwatch.step_ended(), self._steps + 1
        if self._steps == self._unusual_until and self._is_reporting():
            self._unusual_until += 1
        if self._pace:
            if self._steps > self._unusual_until:
                self._timings.append(timing)
            if self._steps % WINDOW_STEPS == WARM_UP_STEPS:
                number = self._steps // WINDOW_STEPS
                self._pace.add(number, self.loop.completed or 0, self._timings, self._stopwatch.workers)
                self._timings = []
            if (stride := self._pace.windows.stride) and not self._steps % stride:
                self._stopwatch.time_waits()
        elif self._steps == WARM_UP_STEPS:
            self._pace = PaceWatch(self._peers, self._outlet)
        elif self._steps == 1 and not self._batches.kept:
            self._forwards.find_models()  # A plain loop's checkpointer has shown its model by now.

    @on(e.TrainingEnded)
    def _ended(self, event: e.TrainingEnded) -> None:
        if event.loop is self.loop:
            self._stop_pace(has_failed=event.error is not None)
            if isinstance(event.error, Exception):
                self._analysis.explain(event.error)

    @on(QuestionHeard)
    def _asked(self, event: QuestionHeard) -> None:
        self._analysis.answer(event.question)

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        self._outlet.run_opened(event.folder)

    def _is_reporting(self) -> bool:
        """Return whether an evaluation report shares the interpreter, which makes rank 0 seem slow."""
        return not all(run.segment.reports.wait(0) for run in job.trainings.runs_of(self.loop))

    def _stop_pace(self, has_failed: bool) -> None:
        if pace := self._pace:
            self._pace = None
            pace.close(has_failed)


class _DiagnoseEveryLoop(Subscriber):
    order, purpose = Order.DIAGNOSIS, "diagnose the training"

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    @on(e.StorageEntered)
    def _entered(self, event: e.StorageEntered) -> None:
        """Start early, since a plain loop takes a batch, and may train on it, before it moves its storage."""
        self._follow(event.loop)

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        self._follow(event.loop)

    def _follow(self, loop: Loop) -> None:
        if job.observer.loops.training is loop and not Diagnosis.follows(loop):
            Diagnosis(loop, self._peers)
