"""Giving each evaluation its run, its iteration and its name."""

import shlex
from dataclasses import dataclass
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
    """An evaluation that has not been recorded yet. Only those in training know their run from the start."""

    evaluation: Evaluation
    digest: str
    directory: str
    loop: Loop | None
    provenance: Provenance
    run: TrackedRun | None = None
    is_frozen: bool = False  # Whether it is of a loaded model that the training leaves alone, as a teacher.


class Evaluations:
    """Inside a storage, results wait until it is clear under which name the script puts them there."""

    def __init__(self, setup: Setup, runs: Runs, puts: PendingPuts) -> None:
        # The loops that have evaluated outside training, with the run of their last results.
        # If such a loop is written later, it holds results for that run.
        self.outside_training: WeakKeyDictionary[Loop, TrackedRun | None] = WeakKeyDictionary()
        self._setup = setup
        self._runs = runs
        self._puts = puts
        self._under_way: list[_Pending] = []
        self._waiting: list[_Pending] = []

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
        frozen = self._frozen_file(evaluation, loop) if run and loop and is_readable else None
        if frozen:
            provenance = Provenance(f"a second model ({frozen.name})", is_other=True)
        elif run and loop:
            provenance = Provenance(
                "the model in training", part=models.path_in(evaluation.model, loop.model)
            )
        else:
            if loop:
                self.settle(loop.storage)
                self.outside_training[loop] = None
            self._runs.expect_work()
            cfg = self._setup.cfg if evaluation.cfg is None else evaluation.cfg
            provenance = routing.provenance_of(
                self._runs.known, evaluation.model, directory, [cfg, *evaluation.visible_configs]
            )
            if evaluation.directory and provenance.directory not in (None, directory):
                provenance = Provenance(provenance.description, provenance.iteration)
            evaluation.cfg = self._config_in_use(evaluation, provenance)
        digest = Weights(evaluation.model).digest if is_readable else ""
        self._under_way.append(_Pending(evaluation, digest, directory, loop, provenance, run, bool(frozen)))

    def finish(self, evaluation: Evaluation, error: BaseException | None = None) -> None:
        """Record it, now or when its storage moves on. An error fails a run that only evaluates."""
        with self._runs.lock:
            pending = next((each for each in self._under_way if each.evaluation is evaluation), None)
            if pending is None:
                return
            self._under_way.remove(pending)
            if error is not None:
                if not pending.run and not pending.provenance.run_exists:
                    self._runs.end_results(self._open(pending, pending.provenance.iteration or 0), error)
            elif evaluation.results or evaluation.losses or evaluation.attachments:
                if pending.loop and evaluation.iteration is None:
                    self._waiting.append(pending)
                else:
                    self._record_all([pending], {})
            elif not pending.run and self._puts.is_waiting:  # Its evaluator may only put pictures.
                self._runs.end_results(self._open(pending, pending.provenance.iteration or 0))

    def settle(self, storage: EventStorage) -> None:
        """Record those that wait in a storage. It must still be at their iteration."""
        if not self._waiting:  # As before nearly every step.
            return
        with self._runs.lock:
            due = [each for each in self._waiting if each.loop and each.loop.storage is storage]
            self._waiting = [each for each in self._waiting if each not in due]
            for name in (name for each in due for name in each.evaluation.provisional):
                trainers.take_back(storage, name)
            with log_errors("record an evaluation"):
                self._record_all(due, trainers.put_now(storage))

    def _frozen_file(self, evaluation: Evaluation, loop: Loop) -> Path | None:
        """Return the checkpoint whose weights a model still has, although another one is being trained."""
        is_second = (
            bool(loop.steps) if loop.model is None else not models.is_part_of(evaluation.model, loop.model)
        )
        return self._runs.known.placement.file_of(evaluation.model) if is_second else None

    def _config_in_use(self, evaluation: Evaluation, provenance: Provenance) -> Config | None:
        """Return the config that says how the model is tested, unless it may be another training's."""
        if evaluation.cfg is not None:
            return evaluation.cfg
        visible = evaluation.visible_configs
        naming_the_file = (cfg for cfg in visible if provenance.is_in(Path(configs.weights(cfg))))
        of_the_run = (
            cfg for cfg in visible if self._setup.cfg is None and directory_of(cfg) == provenance.directory
        )
        if found := [*naming_the_file] or [*of_the_run]:
            return found[0] if len(found) == 1 else None
        trained = self._runs.trained_with_cfg.folder.path if self._runs.trained_with_cfg else None
        return (
            self._setup.cfg
            if not (trained and provenance.folder) or trained == provenance.folder.path
            else None
        )

    def _record_all(self, due: list[_Pending], stored: Values) -> None:
        if not self._runs.is_failing:
            _tell_models_apart(due)
        found = {each: names_in(stored, each.evaluation.results) for each in due}

        def turn(each: _Pending) -> tuple[bool, bool]:
            """Early in training all scores are 0. Names then go by order, or if too few, to the own model."""
            rivals = sum(found[other] == found[each] for other in due)
            return not found[each], each.provenance.is_other and len(found[each]) < rivals

        taken: list[Name] = []
        for pending in sorted(due, key=turn):
            evaluation, known = pending.evaluation, pending.provenance.iteration
            now = int(pending.loop.storage.iter) if pending.loop else 0
            iteration = next(at for at in (evaluation.iteration, known, now) if at is not None)
            run = pending.run or self._open(pending, iteration)
            with log_errors("record an evaluation"):
                plain = _plain_name(run, evaluation)
                # Equal scores on another data set have the first claim to that data set's plain name.
                others = {
                    n for each in due for n in found[each] if n == _plain_name(run, each.evaluation)
                } - {plain}
                given = next((name for name in found[pending] if name not in (*taken, *others)), None)
                taken += [given] if given else []
                # What a script has put under the plain name is another measurement, or it would be `given`.
                occupied = stored if iteration == now and not given else {}
                values = _record(pending, run, iteration, plain, given, occupied)
                dispatcher.emit(ResultsRecorded(run, iteration, values, evaluation, pending.digest))
            if not pending.run:
                if pending.loop:
                    self.outside_training[pending.loop] = run
                self._runs.end_results(run)

    def _open(self, pending: _Pending, iteration: int) -> TrackedRun:
        cfg = pending.evaluation.cfg
        return self._runs.begin_results(pending.provenance, pending.directory, iteration, cfg)


def _tell_models_apart(due: list[_Pending]) -> None:
    """Mark those evaluations in training that are of another model than the one that is trained."""
    for pending in due:
        loop, model = pending.loop, pending.evaluation.model
        if not (pending.run and loop and pending.digest) or loop.model is None or pending.is_frozen:
            continue
        if not models.is_part_of(model, loop.model):
            pending.provenance = Provenance(f"a second model ({type(model).__name__})", is_other=True)
        # A plain loop may also have updated its weights since it evaluated them.
        elif (now := Weights(model).digest) != pending.digest and (
            loop.trainer or now in [p.digest for p in due]
        ):
            pending.provenance = Provenance("other weights, swapped into the model", is_other=True)


def _plain_name(run: TrackedRun, evaluation: Evaluation) -> Name:
    """Return the name that `DefaultTrainer.test` and `train_net.py` would hand to `EvalHook`."""
    suffix = "_TTA" if models.is_tta(evaluation.model) else ""
    if evaluation.dataset is None or run.is_only_test_set(evaluation.dataset):
        return Name(after=suffix)
    return Name(f"{evaluation.dataset}{suffix}/")


def _may_be_plain(pending: _Pending, meaning: Meaning, run_names: EvaluationNames) -> bool:
    """Return whether it may try for the plain name. A second model may only if it is the only one."""
    if meaning.differences or pending.is_frozen:
        return False
    if not pending.provenance.is_other or run_names.knows(meaning):
        return True
    trainer = pending.loop.trainer if pending.loop else None
    return not (trainers.has_hook(trainer, EvalHook) or run_names.has_own_model())


def _record(
    pending: _Pending, run: TrackedRun, iteration: int, plain: Name, given: Name | None, occupied: Values
) -> Values:
    """Record it under the name that the script gave it, else the plain one, else the next free number."""
    evaluation, provenance, run_names = pending.evaluation, pending.provenance, run.evaluation_names
    dataset, recorded = evaluation.dataset, run.results.at(iteration)
    differences = run.differences_in_testing(evaluation.cfg, models.is_tta(evaluation.model))
    command = shlex.join(run.description.origin.command)
    # With neither weights nor results to go by, two evaluations of one iteration are of two models.
    model = pending.digest or (None if evaluation.results or not pending.loop else object())
    kind = (
        provenance.description if pending.is_frozen else "second" if provenance.is_other else provenance.part
    )
    weights = f"{provenance.part} of {provenance.description}" if provenance.part else provenance.description
    kind, weights = redact(kind), redact(weights)  # A checkpoint may have come from a signed URL.
    for name in (given or plain).and_numbered():
        names = [name.series(task) for task in evaluation.tasks]
        meaning = Meaning(names, dataset, weights, command, differences, kind, name == plain)
        losses = evaluation.loss_series(name, with_dataset=bool(plain.before))
        values = evaluation.result_series(name) | losses
        if contradicts(values, occupied | recorded):
            continue
        if not run.results.is_free_for(model, iteration, dataset, name.without(dataset)):
            continue
        if name == given and (pending.run or name != plain):
            break
        if (name != plain or _may_be_plain(pending, meaning, run_names)) and run_names.claim(meaning):
            break
    run.results.give(model, iteration, dataset, name.without(dataset))
    run.checkpoints.evaluated(iteration, values, pending.digest, name == plain)
    if evaluation.records_results:
        run.results.account_for(iteration, evaluation.result_series(given or plain))
        run.record_results(iteration, {key: value for key, value in values.items() if key not in recorded})
        if pending.run and pending.loop:
            pending.loop.storage.put_scalars(**losses, smoothing_hint=False)
    if run_names.add(meaning) and (table := run_names.table(iteration)):
        run.record(table)
        if name != plain or provenance.is_other:
            logger.info("At iteration %d, %s", iteration, meaning.sentence())
    for attachment in evaluation.attachments:
        attachment.record(run, iteration, name.without(dataset))
    return values
