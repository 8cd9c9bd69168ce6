"""Recording evaluations: finding the run, the iteration and the name of each.

`docs/results.md` states the rules. An evaluation's *plain* name is the one that `EvalHook` would give it,
such as `bbox/AP`. Its *given* name is the one under which the script has put its results into the storage.
"""

import shlex
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from detectron2.engine import EvalHook
from detectron2.utils.events import EventStorage

from ..delivery.faults import log_errors
from ..journal.redaction import redact
from ..journal.rules import Values, contradicts
from ..upstream import configs, models, trainers
from ..upstream.configs import Config
from ..upstream.events import Loop
from ..upstream.models import Weights
from ..util import logger
from . import routing
from .clients import Setup, directory_of
from .dispatcher import dispatcher
from .events import Evaluation, ResultsRecorded
from .naming import EvaluationNames, Meaning, Name, names_in
from .pending_puts import PendingPuts
from .placement import Provenance
from .runs import Runs
from .tracked_run import TrackedRun


@dataclass(eq=False)
class _Pending:
    """An evaluation that has started, and has not been recorded yet."""

    evaluation: Evaluation
    digest: str  # Of the evaluated weights. Empty if they could not be sampled.
    directory: str
    loop: Loop | None  # None outside any storage.
    provenance: Provenance
    run: TrackedRun | None = None  # The training's run. Outside training, a run is chosen only at the end.
    is_frozen: bool = False  # Whether it is of a loaded model that the training leaves alone, as a teacher.


class Evaluations:
    """Follows each evaluation from its start until its results are in a run.

    Outside a storage, results are recorded when the evaluation ends. Inside one, they wait for `settle`,
    since the script may yet put them into the storage under a name of its own.
    """

    def __init__(self, setup: Setup, runs: Runs, puts: PendingPuts) -> None:
        # The loops that have evaluated outside training, with the run of their last results.
        # If such a loop is written later, it holds results for that run.
        self.outside_training: WeakKeyDictionary[Loop, TrackedRun | None] = WeakKeyDictionary()
        self._setup = setup
        self._runs = runs
        self._puts = puts
        self._under_way: list[_Pending] = []
        self._waiting: list[_Pending] = []  # The evaluations that have ended, and wait for `settle`.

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
        pending = _Pending(evaluation, digest, directory, loop, provenance, run, is_frozen=bool(frozen_file))
        self._under_way.append(pending)

    def finish(self, evaluation: Evaluation, error: BaseException | None = None) -> None:
        """Record an evaluation that has ended, or have it wait for `settle`.

        An error is recorded only if the weights have no run, so that it fails no training.
        """
        with self._runs.lock:
            pending = next((each for each in self._under_way if each.evaluation is evaluation), None)
            if pending is None:
                return
            self._under_way.remove(pending)
            iteration = pending.provenance.iteration or 0
            if error is not None:
                if not pending.run and not pending.provenance.run_exists:
                    self._runs.end_results(self._open_run(pending, iteration), error)
            elif evaluation.results or evaluation.losses or evaluation.attachments:
                if pending.loop and evaluation.iteration is None:
                    self._waiting.append(pending)
                else:
                    self._record_all([pending], {})
            elif not pending.run and self._puts.is_waiting:  # An evaluator may do nothing but put pictures.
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

    def _frozen_file(self, evaluation: Evaluation, loop: Loop) -> Path | None:
        """Return the checkpoint of an evaluated model that is not trained, and still has what it loaded."""
        if loop.model is None:
            is_second_model = bool(loop.steps)  # After a step, the trained model would have changed.
        else:
            is_second_model = not models.is_part_of(evaluation.model, loop.model)
        if not is_second_model:
            return None
        return self._runs.known.placement.file_of(evaluation.model)

    def _start_outside_training(
        self, evaluation: Evaluation, directory: str, loop: Loop | None
    ) -> Provenance:
        """Set the config of an evaluation outside training, and return the provenance of its weights."""
        if loop:
            self.settle(loop.storage)
            self.outside_training[loop] = None
        self._runs.expect_work()
        cfg = self._setup.cfg if evaluation.cfg is None else evaluation.cfg
        cfgs = [cfg, *evaluation.visible_configs]
        provenance = routing.provenance_of(self._runs.known, evaluation.model, directory, cfgs)
        if evaluation.directory and provenance.directory not in (None, directory):
            # The user has said where the results go, so the weights' run in another directory is ignored.
            provenance = Provenance(provenance.description, provenance.iteration)
        if evaluation.cfg is None:
            evaluation.cfg = self._config_in_use(evaluation.visible_configs, provenance)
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

    def _record_all(self, due: list[_Pending], stored: Values) -> None:
        """Record the evaluations of one iteration. `stored` is what the storage holds at that iteration."""
        if not self._runs.is_failing:
            _tell_models_apart(due)
        candidates = {pending: names_in(stored, pending.evaluation.results) for pending in due}
        taken: list[Name] = []
        for pending in sorted(due, key=lambda pending: _naming_order(pending, candidates)):
            now = int(pending.loop.storage.iter) if pending.loop else 0
            iterations = (pending.evaluation.iteration, pending.provenance.iteration, now)
            iteration = next(each for each in iterations if each is not None)
            run = pending.run or self._open_run(pending, iteration)
            with log_errors("record an evaluation"):
                plain = _plain_name(run, pending.evaluation)
                unavailable = [*taken, *_plain_names_of_others(run, plain, candidates)]
                given = next((name for name in candidates[pending] if name not in unavailable), None)
                if given:
                    taken.append(given)
                # What a script has put under the plain name is another measurement, or it would be `given`.
                occupied = stored if iteration == now and not given else {}
                values = _record(pending, run, iteration, plain, given, occupied)
                dispatcher.emit(ResultsRecorded(run, iteration, values, pending.evaluation, pending.digest))
            if not pending.run:
                if pending.loop:
                    self.outside_training[pending.loop] = run
                self._runs.end_results(run)

    def _open_run(self, pending: _Pending, iteration: int) -> TrackedRun:
        cfg = pending.evaluation.cfg
        return self._runs.begin_results(pending.provenance, pending.directory, iteration, cfg)


def _tell_models_apart(due: list[_Pending]) -> None:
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


def _naming_order(pending: _Pending, candidates: dict[_Pending, list[Name]]) -> tuple[bool, bool]:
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


def _plain_names_of_others(run: TrackedRun, plain: Name, candidates: dict[_Pending, list[Name]]) -> set[Name]:
    """Return the plain names, other than `plain`, under which the storage holds their own evaluations.

    Two data sets may have equal scores. Each evaluation then has the first claim to its own plain name.
    """
    found = set()
    for pending, names in candidates.items():
        found |= {name for name in names if name == _plain_name(run, pending.evaluation)}
    return found - {plain}


def _may_be_plain(pending: _Pending, meaning: Meaning, run_names: EvaluationNames) -> bool:
    """Return whether an evaluation may be called `bbox/AP`, without a number.

    It may not with other test settings, or if its model is frozen. An EMA model may only if the trained
    model is never evaluated. If the name has a meaning already, `EvaluationNames.claim` decides.
    """
    if meaning.differences or pending.is_frozen:
        return False
    if not pending.provenance.is_other or run_names.knows(meaning):
        return True
    trainer = pending.loop.trainer if pending.loop else None
    return not (trainers.has_hook(trainer, EvalHook) or run_names.has_own_model())


def _unnamed_meaning(pending: _Pending, run: TrackedRun) -> Meaning:
    """Return what an evaluation has measured. Its `names` and `is_plain` have yet to be filled in."""
    evaluation = pending.evaluation
    provenance = pending.provenance
    differences = run.differences_in_testing(evaluation.cfg, models.is_tta(evaluation.model))
    command = shlex.join(run.description.origin.command)
    if pending.is_frozen:
        model = provenance.description
    elif provenance.is_other:
        model = "second"
    else:
        model = provenance.part
    weights = provenance.description
    if provenance.part:
        weights = f"{provenance.part} of {weights}"
    # A checkpoint may have come from a signed URL.
    return Meaning([], evaluation.dataset, redact(weights), command, differences, redact(model), False)


def _model_key(pending: _Pending) -> Hashable:
    """Return a value that is equal for evaluations of the same model at one iteration."""
    if pending.digest:
        return pending.digest
    if pending.evaluation.results or not pending.loop:
        return None
    return object()  # With neither weights nor results to go by, two evaluations are of two models.


def _record(
    pending: _Pending, run: TrackedRun, iteration: int, plain: Name, given: Name | None, occupied: Values
) -> Values:
    """Record an evaluation under its given name, else its plain name, else the next free number.

    `occupied` holds values that the run has yet to read from the storage, and that must not be replaced.
    Returns the evaluation's values by their series.
    """
    evaluation = pending.evaluation
    dataset = evaluation.dataset
    run_names = run.evaluation_names
    recorded = run.results.at(iteration)
    meaning = _unnamed_meaning(pending, run)
    model = _model_key(pending)

    for name in (given or plain).and_numbered():
        is_plain = name == plain
        label = name.without(dataset)
        meaning = replace(meaning, names=[name.series(task) for task in evaluation.tasks], is_plain=is_plain)
        losses = evaluation.loss_series(name, with_dataset=bool(plain.before))
        values = evaluation.result_series(name) | losses
        if contradicts(values, occupied | recorded):
            continue
        if not run.results.is_free_for(model, iteration, dataset, label):
            continue
        # The script's name stands, whatever it meant before. Outside training, a plain one is still checked.
        if name == given and (pending.run or not is_plain):
            break
        if is_plain and not _may_be_plain(pending, meaning, run_names):
            continue
        if run_names.claim(meaning):
            break

    run.results.reserve(model, iteration, dataset, label)
    run.checkpoints.evaluated(iteration, values, pending.digest, is_plain)
    if evaluation.records_results:
        run.results.account_for(iteration, evaluation.result_series(given or plain))
        run.record_results(iteration, {key: value for key, value in values.items() if key not in recorded})
        if pending.run and pending.loop:
            pending.loop.storage.put_scalars(**losses, smoothing_hint=False)
    _record_meaning(run, iteration, meaning, pending.provenance.is_other)
    for attachment in evaluation.attachments:
        attachment.record(run, iteration, label)
    return values


def _record_meaning(run: TrackedRun, iteration: int, meaning: Meaning, is_second_model: bool) -> None:
    """Add a new meaning to the run's table `evaluations`, and log it unless it is the obvious one."""
    if not run.evaluation_names.add(meaning):
        return
    table = run.evaluation_names.table(iteration)
    if table:
        run.record(table)
        if not meaning.is_plain or is_second_model:
            logger.info("At iteration %d, %s", iteration, meaning.sentence())
