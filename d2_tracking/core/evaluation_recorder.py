"""Recording one evaluation in its run: under a name that has its meaning, and without replacing anything.

`docs/internals/results.md` states the rules. An evaluation's *plain* name is the one that `EvalHook` would
give it, such as `bbox/AP`. Its *given* name is the one under which the script has put its results into the
storage.
"""

import shlex
from collections.abc import Hashable
from dataclasses import dataclass

from detectron2.engine import EvalHook

from ..capture.facts import ConfigSnapshot
from ..journal.meanings import SECOND_MODEL, Definition, EvaluationNames, Meaning, settings_in
from ..journal.records import Evaluated, Table, per_class_table
from ..journal.redaction import redact
from ..journal.rules import Values, contradicts, evaluation_suffixes, iteration_for
from ..upstream import models, trainers
from ..upstream.events import Loop
from .datasets import record_test_set
from .events import Evaluation, ResultsRecorded
from .naming import Name, merged
from .placement import Provenance
from .tracked_run import TrackedRun


@dataclass(eq=False)
class PendingEvaluation:
    """An evaluation that has started, and has not been recorded yet."""

    evaluation: Evaluation
    digest: str  # Of the evaluated weights. Empty if they could not be sampled.
    directory: str
    loop: Loop | None  # None outside any storage.
    provenance: Provenance
    run: TrackedRun | None = None  # The training's run. Outside training, a run is chosen only at the end.
    is_frozen: bool = False  # Whether it is of a loaded model that the training leaves alone, as a teacher.
    follows_a_step: bool = False  # Whether its training has just made the weights, so that they are new.


class EvaluationRecorder:
    """Gives one evaluation its name, and records its results, losses and reports under that name."""

    def __init__(
        self, pending: PendingEvaluation, run: TrackedRun, iteration: int, plain: Name, given: Name | None
    ) -> None:
        self._pending = pending
        self._evaluation = pending.evaluation
        self._run = run
        self._iteration = iteration
        self._plain = plain
        self._given = given
        self._usual = given or plain  # The name that it has unless it needs a number.
        self._model = _model_key(pending)
        # What the run has for these weights, by iteration.
        if pending.follows_a_step:
            self._earlier = {iteration: run.results.at(iteration)}
        else:
            self._earlier = run.results.of_weights(iteration, pending.digest)

    def record(self, occupied: Values) -> ResultsRecorded:
        """Record the evaluation, and return the event that says so.

        If it only repeats an earlier evaluation of the same weights, it adds just what that one lacks.
        `occupied` holds values that the run has yet to read from the storage, and that must not be replaced.
        """
        run = self._run
        evaluation = self._evaluation
        name, definition = self._choose_name(occupied | merged(self._earlier))
        label = name.without(evaluation.dataset)
        run.results.reserve(self._model, self._iteration, evaluation.dataset, label)

        values = self._series(name)
        iteration = iteration_for(evaluation.result_series(name), self._iteration, self._earlier)
        repeated = {series: value for series, value in self._earlier[iteration].items() if series in values}
        new = {series: value for series, value in values.items() if series not in repeated}
        values |= repeated
        run.checkpoints.evaluated(iteration, values, self._pending.digest, definition.is_plain)
        if evaluation.records_results or self._given:
            self._record_values(name, iteration, new)
        run.define(iteration, definition)
        record_test_set(run, iteration, evaluation.test_set)
        if not (repeated and _has_report(run, iteration, evaluation, label)):
            for attachment in evaluation.attachments:
                attachment.record(run, iteration, label)

        usual_series = {}
        if self._given or not (definition.meaning.model or self._differs_from_config(definition)):
            usual_series = dict(zip(values, self._series(self._usual), strict=True))
        return ResultsRecorded(run, iteration, values, evaluation, self._pending.digest, usual_series)

    def _choose_name(self, recorded: Values) -> tuple[Name, Definition]:
        """Claim the usual name, or else its first numbered form that replaces nothing and means the same."""
        run = self._run
        pending = self._pending
        dataset = self._evaluation.dataset
        meaning = _meaning_of(pending, run)
        own = run.own_meaning(models.is_tta(self._evaluation.model))
        is_scripts_choice = bool(self._given and pending.run)
        run.evaluation_names.update()
        for number in evaluation_suffixes():
            name = self._usual.numbered(number)
            if contradicts(self._series(name), recorded):
                continue
            if not run.results.is_free_for(self._model, self._iteration, dataset, name.without(dataset)):
                continue
            definition = run.evaluation_names.relate(self._definition(name, number, meaning), own)
            is_guarded = definition.is_plain and not is_scripts_choice
            if is_guarded and not _may_be_plain(pending, definition, run.evaluation_names):
                continue
            # Within one training, the script knows best which of its models a name is for. An EMA, for one,
            # cannot be told from the trained model until it has begun to differ.
            is_known_to_script = is_scripts_choice and name in run.given_names
            if run.evaluation_names.claim(definition, of_any_model=is_known_to_script):
                break
        if is_scripts_choice:
            run.given_names.add(name)
        return name, definition

    def _definition(self, name: Name, number: str, meaning: Meaning) -> Definition:
        provenance = self._pending.provenance
        weights = provenance.description
        if provenance.part:
            weights = f"{provenance.part} of {weights}"
        return Definition(
            names=[name.series(task) for task in self._evaluation.tasks],
            meaning=meaning,
            number=number,
            weights=redact(weights),
            command=shlex.join(self._run.description.origin.command),
            is_plain=name == self._plain,
        )

    def _differs_from_config(self, definition: Definition) -> bool:
        return bool(definition.meaning.changed_keys(self._run.own_meaning()))

    def _losses(self, name: Name) -> Values:
        return self._evaluation.loss_series(name, with_dataset=bool(self._plain.before))

    def _series(self, name: Name) -> Values:
        """Return the results and the validation losses by their series, if the evaluation had this name."""
        return self._evaluation.result_series(name) | self._losses(name)

    def _record_values(self, name: Name, iteration: int, new: Values) -> None:
        """Record the values that the run lacks, and hand a training's storage the validation losses."""
        run = self._run
        pending = self._pending
        run.results.account_for(self._iteration, self._evaluation.result_series(self._usual))
        run.record_results(iteration, new)
        if new and pending.digest:
            run.record(Evaluated(iteration=iteration, weights=pending.digest))
        if pending.run and pending.loop:
            losses = self._losses(name)
            run.results.account_for(self._iteration, losses)
            pending.loop.storage.put_scalars(**losses, smoothing_hint=False)


def _has_report(run: TrackedRun, iteration: int, evaluation: Evaluation, label: Name) -> bool:
    """Return whether the run has a report on an evaluation of this name at this iteration."""
    titles = {per_class_table(str(evaluation.dataset), label.series(task)) for task in evaluation.tasks}
    return any(each.iteration == iteration and each.name in titles for each in run.folder.events(Table))


def _may_be_plain(pending: PendingEvaluation, definition: Definition, run_names: EvaluationNames) -> bool:
    """Return whether an evaluation may be called `bbox/AP`, without a number.

    If the name is in use, its meaning decides. If not, it is kept for the run's own test settings, and no
    frozen model may have it. An EMA model may only if the trained model is never evaluated.
    """
    if run_names.uses_of(definition.names[0]):
        return True
    if definition.differences or pending.is_frozen:
        return False
    if not pending.provenance.is_other:
        return True
    trainer = pending.loop.trainer if pending.loop else None
    return not (trainers.has_hook(trainer, EvalHook) or run_names.has_own_model())


def _meaning_of(pending: PendingEvaluation, run: TrackedRun) -> Meaning:
    """Return what an evaluation has measured. If its config is not known, the run's stands in."""
    evaluation = pending.evaluation
    provenance = pending.provenance
    if pending.is_frozen:
        model = redact(provenance.description)  # A checkpoint may have come from a signed URL.
    elif provenance.is_other:
        model = SECOND_MODEL
    else:
        model = provenance.part
    parameters = run.parameters() if evaluation.cfg is None else ConfigSnapshot(evaluation.cfg).parameters
    labels = evaluation.test_set.digest if evaluation.test_set else ""
    return Meaning(
        evaluation.dataset, labels, settings_in(parameters, models.is_tta(evaluation.model)), model
    )


def _model_key(pending: PendingEvaluation) -> Hashable:
    """Return a value that is equal for evaluations of the same model at one iteration."""
    if pending.digest:
        return pending.digest
    if pending.evaluation.results or not pending.loop:
        return None
    return object()  # With neither weights nor results to go by, two evaluations are of two models.
