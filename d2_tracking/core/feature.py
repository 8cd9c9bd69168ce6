"""`Feature`, the `Training` that it is handed, and the `Finding` that it may report."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from PIL import Image
from torch.nn import Module

from ..capture.media import Picture
from ..delivery.faults import log_errors
from ..journal.records import HANG_REPORT, FindingKind, Record, Text
from ..journal.redaction import redact
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import Event, Loop, StepEnded, TrainingStarted
from ..upstream.steps import Forwards
from .clients import Setup
from .dispatcher import Order, Subscriber, dispatcher, on
from .evaluations import Evaluations
from .events import Evaluation, RunUsed
from .runs import Runs
from .tracked_run import TrackedRun

F = TypeVar("F", bound="Feature")
P = ParamSpec("P")

# The name under which trackers show each kind of finding.
FINDING_TITLES: dict[FindingKind, str] = {
    "hang": HANG_REPORT,
    "non_finite": "failure report",
    "out_of_memory": "failure report",
    "bad_sample": "failure report",
    "slow_rank": "slowness report",
    "slow_data": "slowness report",
}
_MOST_WAITING = 10_000  # Calls of `record` and `report` that wait for a run. Most ranks never get one.


@dataclass(frozen=True)
class Finding:
    """What a feature has found to be wrong with a training."""

    kind: FindingKind
    rank: int | None  # None if it is about all ranks, or none stands out.
    iteration: int
    text: str

    def record(self, run: TrackedRun) -> None:
        """Record the finding in a run. Any thread may, since this does not need the job's lock."""
        name = FINDING_TITLES[self.kind]
        run.record(
            Text(iteration=self.iteration, name=name, text=self.text, finding=self.kind, rank=self.rank)
        )


class Feature(Subscriber):
    """Follows one training on one rank. `Training.add` makes it, for `track` or for the feature's hook.

    It gets the events of its own loop, and those that are about no loop, such as `CheckpointSaved`:

        class TrialRun(Feature):
            order = Order.STOPPING
            purpose = "end the trial run"

            @on(StepEnded)
            def _step_ended(self, event: StepEnded) -> None:
                if self.loop.steps == 100:
                    self.training.stop("a trial run ends after 100 steps")

    A context that it enters on `self.undo` is left when the training ends, or when another feature of its
    class replaces it. docs/architecture.md says how to add a feature.
    """

    loop: Loop

    def __init__(self, training: "Training") -> None:
        self.training = training
        self.loop = training.loop
        self.undo = self.loop.during.enter_context(ExitStack())


class EvaluationFeature(Subscriber):
    """Follows one call of `inference_on_dataset` on one rank, and adds to its `Evaluation` when it ends."""

    order = Order.REPORTS

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation


class Training(Subscriber):
    """All that a feature may touch: one loop, its config and directory, the other ranks, and its runs.

    Every rank has one, but only the main rank's has runs. On the others, `record` and `report` do nothing.
    """

    order = Order.TRACKING
    purpose = "follow the training"
    loop: Loop

    def __init__(self, loop: Loop, setup: Setup, runs: Runs, evaluations: Evaluations) -> None:
        self.loop = loop
        self.ranks = setup.ranks
        self.forwards = Forwards(loop)
        self._setup = setup
        self._runs = runs
        self._evaluations = evaluations
        self._features: dict[object, Feature] = {}  # By class.
        self._waiting: deque[Callable[[TrackedRun], None]] = deque(maxlen=_MOST_WAITING)
        self._waiting_lock = threading.Lock()

    @property
    def config(self) -> Config | None:
        """The trainer's config, or else the one that the script has set up last."""
        return configs.of(self.loop.trainer) or self._setup.cfg

    @property
    def output_dir(self) -> str | None:
        """The run's output directory.

        Without a run, as on other ranks, it is that of the trainer's config or of the checkpointer, or else
        the one that a writer or `track` would record in. None if there is no such directory.
        """
        recorded_in = self._runs.directory_of(self.loop)
        if recorded_in:
            return recorded_in
        checkpointer = getattr(self.loop.trainer or self.loop.periodic, "checkpointer", None)
        own = configs.output_dir(configs.of(self.loop.trainer)) or getattr(checkpointer, "save_dir", None)
        clients = self._setup.clients
        if not own and (clients.block or clients.waiting_writers()):
            return self._setup.directory
        return own or None

    @property
    def model(self) -> Module | None:
        """The model that is trained. In a plain loop it is None until a checkpointer has shown the model.

        `loop.models()` gives all the models in such a loop's variables.
        """
        return self._setup.model_of(self.loop)

    @property
    def runs(self) -> list[TrackedRun]:
        """The open runs that record this training: one for each output directory of its writers.

        A plain loop has none until it writes, saves or fails.
        """
        return self._runs.of_loop(self.loop)

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation that is under way, if it is going to be recorded."""
        return self._evaluations.current

    @property
    def is_failing(self) -> bool:
        """Whether an error or a signal is ending the job.

        Read no tensor then. After a CUDA error that raises, and behind a stuck collective it blocks.
        """
        return self._runs.is_failing

    def record(self, *records: Record) -> None:
        """Append records to the training's runs, or else to the first that opens. Any thread may do so."""
        self._for_each_run(lambda run: run.record(*records))

    def report(self, finding: Finding) -> None:
        """Record a finding, as `record` does. Log its text too, with `extra=capture.log.AS_FINDING`."""
        self._for_each_run(finding.record)

    def report_picture(self, name: str, iteration: int, picture: Image.Image) -> None:
        """Record a picture that belongs to a finding, as `report` does."""
        size = 3 * picture.width * picture.height
        self._for_each_run(lambda run: run.segment.add_image(name, iteration, lambda: Picture(picture), size))

    def name_cause(self, error: BaseException, headline: str) -> None:
        """Explain an error. If it ends the run, the reason for the run's status begins with `headline`."""
        self._runs.causes.name(error, headline)

    def stop(self, reason: str, after: int | None = None) -> None:
        """Leave the loop as if it had run to its end. Every rank must call this in the same step.

        It takes effect after the handlers of the present or next `StepStarted` or `StepEnded`.

        Args:
            reason: is kept with the run, which counts as completed.
            after: the last iteration that was trained. By default that of the last step.
        """
        for run in self.runs:
            run.early_stop_reason = reason
        self.loop.ends_after = self.loop.completed if after is None else after

    def record_evaluations(self) -> None:
        """Record this iteration's evaluations now, not at the next write. Each gives `ResultsRecorded`."""
        self._evaluations.settle(self.loop.storage)

    def emit(self, event: Event) -> None:
        """Hand an event that the feature has defined to its subscribers."""
        dispatcher.emit(event)

    def add(
        self, kind: Callable[Concatenate["Training", P], F], *args: P.args, **kwargs: P.kwargs
    ) -> F | None:
        """Start a feature, in place of any other of its class. If it fails to start, warn and return None."""
        self.remove(kind)
        with log_errors("start a feature"):
            feature = kind(self, *args, **kwargs)
            self._features[kind] = feature
            feature.undo.enter_context(dispatcher.including(feature))
            return feature
        return None

    def remove(self, kind: object) -> None:
        """End the feature of this class, if there is one."""
        feature = self._features.pop(kind, None)
        if feature:
            feature.undo.close()

    def close(self) -> None:
        """End all features, the latest first, and unsubscribe from events."""
        for kind in reversed(list(self._features)):
            self.remove(kind)
        dispatcher.remove(self)

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        self.forwards.find_models()

    @on(StepEnded)
    def _step_ended(self, event: StepEnded) -> None:
        if self.loop.steps == 1 and not self.forwards.has_seen_a_call:
            self.forwards.find_models()  # A plain loop's checkpointer has shown its model by now.

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        self._flush()

    def _for_each_run(self, record: Callable[[TrackedRun], None]) -> None:
        """Call `record` with each of the training's runs, as soon as it has any."""
        with self._waiting_lock:
            self._waiting.append(record)
        self._flush()

    def _flush(self) -> None:
        runs = self.runs
        with self._waiting_lock:
            while runs and self._waiting:
                record = self._waiting.popleft()
                for run in runs:
                    record(run)


def report_path(directory: str | None, name: str) -> Path:
    """Return a path in the output directory, or in the working directory if that is remote or unknown."""
    path = Path("." if not directory or "://" in str(directory) else directory, name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def append_report(directory: str | None, name: str, text: str) -> None:
    """Append a text to a report file in the output directory, with the time and without secrets."""
    with report_path(directory, name).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {redact(text)}\n\n")
