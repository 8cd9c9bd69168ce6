"""`Feature`, and the `Training` that it is handed."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from PIL import Image
from torch.nn import Module
from torch.utils.data import DataLoader

from ..capture.media import Picture
from ..delivery.faults import log_errors
from ..journal.folder import RunFolder
from ..journal.records import Record
from ..journal.redaction import redact
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import Event, Loop, StepEnded, TrainingStarted
from ..upstream.steps import Forwards
from .clients import Setup, normal_form
from .dispatcher import Order, Subscriber, dispatcher, on
from .evaluations import Evaluations
from .events import Evaluation, RunUsed
from .findings import Finding, Mistake, mistake_behind
from .options import Options
from .placement import Load
from .runs import Runs
from .tracked_run import TrackedRun

F = TypeVar("F", bound="Feature")
P = ParamSpec("P")

_MOST_WAITING = 10_000  # Calls of `record` and `report` that wait for a run. Most ranks never get one.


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
    class replaces it. docs/internals/architecture.md says how to add a feature.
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
        self.mistakes: list[Mistake] = []  # What the checks have found or suspect, on the main rank.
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
    def options(self) -> Options:
        """Those of the `track` block, and of the writers that this rank has in the output directory."""
        directory = self.output_dir
        return self._setup.clients.options(normal_form(directory) if directory else None)

    @property
    def model(self) -> Module | None:
        """The model that is trained. In a plain loop it is None until a checkpointer has shown the model.

        `loop.models()` gives all the models in such a loop's variables.
        """
        return self._setup.model_of(self.loop)

    @property
    def loader(self) -> DataLoader | None:
        """The trainer's data loader, or else the training loader that was built last, on the main rank."""
        return self._setup.loader_of(self.loop)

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

    def load_of(self, model: Module) -> Load | None:
        """Return the checkpoint that a model was seen to load, if the model has not changed since."""
        return self._runs.known.placement.load_of(model)

    def last_saver(self, directory: str) -> RunFolder | None:
        """Return the run that saved a directory's last checkpoint, or None if that is not known."""
        folder, save = self._runs.known.placement.last_saver(self._setup.clients.output_dir(directory))
        return folder if save else None

    def record(self, *records: Record) -> None:
        """Append records to the training's runs, or else to the first that opens. Any thread may do so."""
        self._for_each_run(lambda run: run.record(*records))

    def report(self, finding: Finding) -> None:
        """Record a finding, as `record` does. Log its text too, with `extra=capture.log.NOT_RECORDED`."""
        self._for_each_run(finding.record)

    def report_mistake(self, mistake: Mistake) -> None:
        """Log and record a mistake in the set-up, and add it to `mistakes`. Any thread may do so.

        It takes the place of a suspicion on the same subject. A subject is reported only once.
        """
        with self._waiting_lock:
            earlier = [each for each in self.mistakes if each.subject == mistake.subject]
            if any(each.is_certain for each in earlier):
                return
            self.mistakes = [*(each for each in self.mistakes if each not in earlier), mistake]
        if mistake.is_certain:
            mistake.log()
            self._for_each_run(lambda run: mistake.record(run, max(0, self.loop.start)))

    def mistake_behind(self, error: str) -> Mistake | None:
        """Return the mistake that has led to an error with this message. A suspected one is now reported."""
        mistake = mistake_behind(error, self.mistakes)
        if mistake:
            self.report_mistake(replace(mistake, is_certain=True))
        return mistake

    def record_picture(self, name: str, iteration: int, draw: Callable[[], Image.Image]) -> None:
        """Record a picture, as `record` does. `draw` is called on the encoder thread."""
        self._for_each_run(lambda run: run.segment.add_image(name, iteration, lambda: Picture(draw()), 0))

    def name_cause(self, error: BaseException, headline: str) -> None:
        """Explain an error. If it ends the run, the reason for the run's status begins with `headline`."""
        self._runs.causes.name(error, headline)

    def has_cause(self, error: BaseException) -> bool:
        """Return whether some feature has explained an error."""
        return self._runs.causes.has(error)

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
