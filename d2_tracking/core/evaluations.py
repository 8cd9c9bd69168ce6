"""Following evaluations: finding the run, the iteration and the model of each, and the script's name for it.

`docs/internals/results.md` states the rules, and `evaluation_recorder.py` says what *plain* and *given*
names are.
"""

from pathlib import Path
from weakref import WeakKeyDictionary

from detectron2.utils.events import EventStorage

from ..analysis.result import show_command
from ..capture.datasets import describe_test_set
from ..delivery.faults import log_errors
from ..journal.rules import Values
from ..upstream import configs, models, trainers
from ..upstream.configs import Config
from ..upstream.events import EvaluationEnded, EvaluationStarted, Loop
from ..upstream.models import Weights
from ..util import logger
from . import routing
from .clients import Setup, directory_of
from .datasets import record_test_set
from .dispatcher import Order, Subscriber, dispatcher, on
from .evaluation_recorder import EvaluationRecorder, PendingEvaluation
from .events import Evaluation
from .findings import CHECKING, mistake_behind
from .naming import Name, names_in
from .placement import Provenance
from .puts import PendingPuts
from .runs import Runs
from .tracked_run import TrackedRun


class Evaluations(Subscriber):
    """Follows each evaluation from its start until its results are in a run.

    Outside a storage, results are recorded when the evaluation ends. Inside one, they wait for `settle`,
    since the script may yet put them into the storage under a name of its own.
    """

    order = Order.RECORDING
    purpose = "record an evaluation"

    def __init__(self, setup: Setup, runs: Runs, puts: PendingPuts) -> None:
        # The loops that have evaluated outside training, with the run of their last results.
        # If such a loop is written later, it holds results for that run.
        self.outside_training: WeakKeyDictionary[Loop, TrackedRun | None] = WeakKeyDictionary()
        self._setup = setup
        self._runs = runs
        self._puts = puts
        self._under_way: list[PendingEvaluation] = []
        self._waiting: list[PendingEvaluation] = []  # The evaluations that have ended, and wait for `settle`.

    @property
    def current(self) -> Evaluation | None:
        """The evaluation that is under way, to which features may add."""
        return self._under_way[-1].evaluation if self._under_way else None

    def start(
        self, evaluation: Evaluation, directory: str, loop: Loop | None, run: TrackedRun | None
    ) -> None:
        """Find out whose weights are evaluated. That is done first, since a failure may spoil the device.

        `loop` is the one in which the evaluation happens, and `run` is that loop's if it trains.
        """
        # `EvalHook` evaluates even after an error in the last step.
        is_readable = not (run and self._runs.is_failing)
        frozen_file = None
        if run and loop and is_readable:
            frozen_file = self._frozen_file(evaluation, loop)
        if frozen_file:
            provenance = Provenance(f"a second model ({frozen_file.name})", is_other=True)
        elif run and loop:
            part = models.path_in(evaluation.model, loop.model)
            provenance = Provenance("the model in training", part=part)
        else:
            provenance = self._start_outside_training(evaluation, directory, loop)
        digest = Weights(evaluation.model).digest if is_readable else ""
        pending = PendingEvaluation(
            evaluation, digest, directory, loop, provenance, run, is_frozen=bool(frozen_file)
        )
        pending.follows_a_step = bool(run and loop and not loop.is_before_first_step)
        self._under_way.append(pending)

    def finish(self, evaluation: Evaluation, error: BaseException | None = None) -> None:
        """Record an evaluation that has ended, or have it wait for `settle`.

        An error is recorded only if the weights have no run, so that it fails no training. Mistakes in the
        set-up are recorded in any case.
        """
        with self._runs.lock:
            pending = next((each for each in self._under_way if each.evaluation is evaluation), None)
            if pending is None:
                return
            self._under_way.remove(pending)
            iteration = pending.provenance.iteration or 0
            if error is not None:
                mistake = mistake_behind(str(error), evaluation.mistakes)
                if mistake:
                    self._runs.causes.name(error, mistake.text)
                if not pending.run and not pending.provenance.run_exists:
                    self._runs.end_results(self._open_run(pending, iteration), error)
                elif evaluation.mistakes:
                    self._runs.end_results(self._open_run(pending, iteration))
            elif evaluation.results or evaluation.losses or evaluation.attachments:
                if pending.loop and evaluation.iteration is None:
                    self._waiting.append(pending)
                else:
                    self._record_all([pending], {})
            elif not pending.run and (self._puts.is_waiting or evaluation.mistakes):
                # An evaluator may do nothing but put pictures.
                self._runs.end_results(self._open_run(pending, iteration))

    def settle(self, storage: EventStorage) -> None:
        """Record the evaluations that wait in a storage. The storage must still be at their iteration."""
        if not self._waiting:  # This is called before every step.
            return
        with self._runs.lock:
            due = [each for each in self._waiting if each.loop and each.loop.storage is storage]
            self._waiting = [each for each in self._waiting if each not in due]
            for pending in due:
                for series in pending.evaluation.provisional:
                    trainers.take_back(storage, series)
            with log_errors("record an evaluation"):
                self._record_all(due, trainers.put_now(storage))

    @on(EvaluationStarted)
    def _started(self, event: EvaluationStarted) -> None:
        """Follow an evaluation in a training that has only writers, so that its results have a meaning too.

        Under `track`, `EveryEvaluation` starts each evaluation, with its features.
        """
        loop = dispatcher.loops.training
        with self._runs.lock:
            runs = self._runs.of_loop(loop)
            if not runs or self._setup.clients.block:
                return
            evaluation = Evaluation(event.model, event.dataset, event.cfg, records_results=False, call=event)
            self.start(evaluation, runs[0].directory, loop, runs[0])
        evaluation.test_set = describe_test_set(event.dataset, event.evaluator, event.loader)

    @on(EvaluationEnded)
    def _ended(self, event: EvaluationEnded) -> None:
        evaluation = self.current
        if evaluation and evaluation.call is event.start:
            evaluation.call = None  # It would keep the loader and the evaluator's predictions alive.
            evaluation.take_results(event.results)
            self.finish(evaluation, event.error)

    def _frozen_file(self, evaluation: Evaluation, loop: Loop) -> Path | None:
        """Return the checkpoint of an evaluated model that is not trained, and still has what it loaded."""
        if loop.model is None:
            is_second_model = bool(loop.steps)  # After a step, the trained model would have changed.
        else:
            is_second_model = not models.is_part_of(evaluation.model, loop.model)
        if not is_second_model:
            return None
        return self._runs.known.placement.file_of(evaluation.model, loop.model)

    def _start_outside_training(
        self, evaluation: Evaluation, directory: str, loop: Loop | None
    ) -> Provenance:
        """Set the config of an evaluation outside training, and return the provenance of its weights."""
        if loop:
            self.settle(loop.storage)
            self.outside_training[loop] = None
        self._runs.expect_work()
        cfg = self._setup.cfg if evaluation.cfg is None else evaluation.cfg
        visible = evaluation.call.visible_configs if evaluation.call else []
        provenance = routing.provenance_of(self._runs.known, evaluation.model, directory, [cfg, *visible])
        with log_errors(CHECKING):
            evaluation.load = self._runs.known.placement.load_of(evaluation.model)
            evaluation.learnt_classes = provenance.classes
        if evaluation.directory and provenance.directory not in (None, directory):
            # The user has said where the results go, so the weights' run in another directory is ignored.
            provenance = Provenance(provenance.description, provenance.iteration)
        if evaluation.cfg is None:
            evaluation.cfg = self._config_in_use(visible, provenance)
        return provenance

    def _config_in_use(self, visible: list[Config], provenance: Provenance) -> Config | None:
        """Return the config of an evaluation whose caller has no `cfg`, or None if that is not certain.

        Of the caller's `visible` configs, it is the only one that names the checkpoint, or else the run's
        directory. If none does, it is the config that was set up last.
        """
        fitting = [cfg for cfg in visible if provenance.is_in(Path(configs.weights(cfg)))]
        if not fitting and self._setup.cfg is None:
            fitting = [cfg for cfg in visible if directory_of(cfg) == provenance.directory]
        if len(fitting) > 1:
            return None
        if fitting:
            return fitting[0]
        trained = self._runs.trained_with_cfg
        if trained and provenance.folder and trained.folder.path != provenance.folder.path:
            return None  # The config that was set up last is another training's.
        return self._setup.cfg

    def _record_all(self, due: list[PendingEvaluation], stored: Values) -> None:
        """Record the evaluations of one iteration. `stored` is what the storage holds at that iteration."""
        if not self._runs.is_failing:
            _tell_models_apart(due)
        candidates = {pending: names_in(stored, pending.evaluation.results) for pending in due}
        taken: list[Name] = []
        for pending in sorted(due, key=lambda pending: _naming_order(pending, candidates)):
            now = pending.loop.recorded_at(pending.loop.storage.iter) if pending.loop else 0
            iterations = (pending.evaluation.iteration, pending.provenance.iteration, now)
            iteration = next(each for each in iterations if each is not None)
            run = pending.run or self._open_run(pending, iteration)
            with log_errors("record an evaluation"):
                plain = _plain_name(run, pending.evaluation)
                unavailable = [*taken, *_plain_names_of_others(run, plain, candidates)]
                given = next((name for name in candidates[pending] if name not in unavailable), None)
                if given:
                    taken.append(given)
                    pending.evaluation.drop_unwanted_results(given, stored)
                elif not (pending.evaluation.records_results or pending.evaluation.attachments):
                    record_test_set(run, iteration, pending.evaluation.test_set)
                    continue
                # What a script has put under the plain name is another measurement, or it would be `given`.
                occupied = stored if iteration == now and not given else {}
                dispatcher.emit(EvaluationRecorder(pending, run, iteration, plain, given).record(occupied))
            if not pending.run:
                if pending.loop:
                    self.outside_training[pending.loop] = run
                self._runs.end_results(run)

    def _open_run(self, pending: PendingEvaluation, iteration: int) -> TrackedRun:
        """Open the run of an evaluation outside training, and record the mistakes in its set-up there."""
        evaluation = pending.evaluation
        run = self._runs.begin_results(pending.provenance, pending.directory, iteration, evaluation.cfg)
        if run.directory != pending.directory:
            logger.info("The evaluation is in the run of its weights: %s", show_command(run.folder))
        if evaluation.load:
            run.record_weights_url(evaluation.load.url)
        run.misnumbered.discard(str(evaluation.dataset))  # It may have been registered anew.
        with log_errors(CHECKING):
            for mistake in evaluation.mistakes:
                mistake.record(run, iteration)
        return run


def _tell_models_apart(due: list[PendingEvaluation]) -> None:
    """Mark the evaluations in training that are not of the trained weights, but of an EMA or the like."""
    for pending in due:
        loop = pending.loop
        if not (pending.run and loop and pending.digest) or loop.model is None or pending.is_frozen:
            continue
        model = pending.evaluation.model
        if not models.is_part_of(model, loop.model):
            pending.provenance = Provenance(f"a second model ({type(model).__name__})", is_other=True)
            continue
        digest_now = Weights(model).digest
        if digest_now == pending.digest:
            continue
        # A plain loop may simply have trained on. So there, the present weights must have been evaluated too.
        if loop.trainer or any(other.digest == digest_now for other in due):
            pending.provenance = Provenance("other weights, swapped into the model", is_other=True)


def _naming_order(
    pending: PendingEvaluation, candidates: dict[PendingEvaluation, list[Name]]
) -> tuple[bool, bool]:
    """Return the key that sorts evaluations into the order in which they take their names.

    Those whose results are in the storage come first. Early in training all scores are 0, so that several
    evaluations match the same names. They take them in order, but if there are too few, second models last.
    """
    names = candidates[pending]
    rivals = list(candidates.values()).count(names)
    return not names, pending.provenance.is_other and len(names) < rivals


def _plain_name(run: TrackedRun, evaluation: Evaluation) -> Name:
    """Return the name that `DefaultTrainer.test` and `train_net.py` would hand to `EvalHook`."""
    suffix = "_TTA" if models.is_tta(evaluation.model) else ""
    if evaluation.dataset is None or run.is_only_test_set(evaluation.dataset):
        return Name(after=suffix)
    return Name(f"{evaluation.dataset}{suffix}/")


def _plain_names_of_others(
    run: TrackedRun, plain: Name, candidates: dict[PendingEvaluation, list[Name]]
) -> set[Name]:
    """Return the plain names, other than `plain`, under which the storage holds their own evaluations.

    Two data sets may have equal scores. Each evaluation then has the first claim to its own plain name.
    """
    found = set()
    for pending, names in candidates.items():
        found |= {name for name in names if name == _plain_name(run, pending.evaluation)}
    return found - {plain}
