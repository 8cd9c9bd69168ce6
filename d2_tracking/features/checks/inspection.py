"""Running the checks of one training, or of one evaluation outside training, on the main process."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, ParamSpec

from detectron2.data import DatasetMapper
from torch.nn import Module

from ...capture.datasets import OTHER_FORMAT, registered_records
from ...capture.facts import ConfigSnapshot, class_names
from ...capture.samples import Sample, quotable
from ...core.datasets import paced
from ...core.events import Evaluation
from ...core.feature import Training
from ...core.findings import CHECKING, EVERY_TEST_SET, Mistake
from ...core.segment_writer import WorkQueue
from ...delivery.faults import log_errors
from ...journal.records import SET_UP, Cell, Table
from ...upstream import configs, evaluators, loaders, models, schedules, trainers
from ...upstream.events import EvaluationStarted
from ...upstream.side_effects import alone
from ...util import logger
from . import classes, facts, labels, schedule, weights
from .labels import Labels

_FIRST_RECORDS = 500  # The labels are judged once after so many records, so that most mistakes show at once.
_POLL_SECONDS = 0.05
_LABEL_FILES = 8  # Of semantic labels, so many are read.
# Loading a test set runs the script's code, which must not happen beside training. With more training images
# than these it would take too long before the first step, and so the test set waits for its first evaluation.
_MOST_IMAGES_TO_LOAD_TEST_SETS = 10_000

P = ParamSpec("P")
Found = Mistake | list[Mistake | None] | None


def _found_by(check: Callable[P, Found], *args: P.args, **kwargs: P.kwargs) -> list[Mistake]:
    """Call a check, and return what it finds. A fault in it is only a warning, so that the others run."""
    with log_errors(CHECKING):
        found = check(*args, **kwargs)
        if not isinstance(found, list):
            found = [found]
        return list(filter(None, found))
    return []


class Inspection:
    """The checks of one training, which report to it. They are used in this order:

        inspection.start(is_thorough=False)  # Before the first step: the quick checks. A thread reads labels.
        inspection.wait(0.5)  # Training may now start beside that thread.
        inspection.tell_facts()
        inspection.add_batch(samples)  # For each of the first batches.
        inspection.check_evaluation(event)  # At each evaluation.
        inspection.finish(30)

    The thread reads no tensor, and runs no code of the script's.
    """

    def __init__(self, training: Training, model: Module | None, holders: list[object]) -> None:
        """`holders` are the objects in which to look for the optimizer and the scheduler."""
        self._training = training
        self._loop = training.loop
        self._holders = holders
        self._start = max(0, training.loop.true_start)
        self._config = ConfigSnapshot(training.config or {})
        self._test_sets = self._config.datasets("test")
        training_sets = self._config.datasets("train")
        self._dataset = next(iter(training_sets), "the data")  # Whose class names count.
        self.class_names = class_names(training_sets)

        self.model = _bare(model)
        self._load = training.load_of(self.model)
        self._heads = classes.heads_of(self.model)
        self._is_stock = classes.is_stock(self.model)
        # Only a new head is sure to know no class but the training set's.
        object_heads = [head for head in self._heads if head.classifies == "objects" and head.count > 1]
        self._learns_all_anew = any(map(weights.is_new, object_heads))

        self._records = loaders.records_of(training.loader)
        _, mapper = loaders.mapped(training.loader) or (None, None)
        self._trained = Labels("+".join(training_sets) or self._dataset, type(mapper) is DatasetMapper)
        # Whether no code of the script's changes the labels on their way from the records to the heads.
        self._keeps_labels = self._is_stock and self._trained.has_stock_mapper
        self._takes_all = self._records is not None and loaders.samples_all(training.loader, self._records)
        self._batches = Labels(self._trained.name)

        self._queue = WorkQueue("checks")
        self._is_awaited = threading.Event()
        self._is_over = threading.Event()
        self._is_training_set_counted = False
        self._tested: dict[str, Labels] = {}  # The test sets that have been counted.
        self._test_images: dict[str, int] = {}  # For each test set that is read, or waits to be.
        self._checked_files: set[str] = set()  # The conversions that have been held against their data sets.
        self._settled_facts: dict[str, str] = {}
        self._recorded_rows: list[list[Cell]] | None = None
        self._recording = threading.Lock()

    def start(self, is_thorough: bool) -> None:
        """Make the quick checks, and begin the others. `is_thorough` loads test sets of any size."""
        loop = self._loop
        limit = loop.max_iteration or configs.max_iteration(self._training.config)
        if limit and loop.first_step is None:
            # A job that was cut off in its final evaluation is rightly resumed to finish that.
            if not any(run.segment.role == "training" for run in self._training.runs):
                self._report(schedule.no_step_mistake, loop.start, limit, self._config)
            return
        self._is_awaited.set()
        if self._records is None:
            self._report(self._label_mistakes, None)
        else:
            self._queue.submit(CHECKING, self._read_training_set)
        rates = []
        course = None
        with log_errors(CHECKING):
            rates = schedules.base_rates(self._holders)
            course = schedules.schedule_in(self._holders, limit or 0)
        self._report(weights.training_mistake, self.model, self._load, self._config)
        if self._load:
            self._report(classes.checkpoint_order_mistake, self.model, self._load, self._dataset)
            self._report(schedule.rate_mistake, self._load, rates, self._config)
        if course:
            self._report(schedule.warmup_mistake, course, self._config)
        if self._start == 0:
            self._report(schedule.overwrite_mistake, self._training, self._load, self._config)
        is_small = self._records is not None and len(self._records) <= _MOST_IMAGES_TO_LOAD_TEST_SETS
        for name in self._test_sets:
            records = None
            if is_small or is_thorough:
                records = _load_quietly(name)  # That also sets the class names.
            if trainers.builds_own_test_loader(loop.trainer):
                records = None  # That may take only some of them, which its evaluation will show.
            self._check_test_set(name, records, None)
        with log_errors("describe the set-up"):
            self._settled_facts = self._read_facts(course, rates, limit)

    def wait(self, seconds: float) -> None:
        """Let the thread work without pauses, and wait at most this long for it, or until the job ends."""
        deadline = time.monotonic() + seconds
        self._is_awaited.set()
        while time.monotonic() < deadline and not self._training.ranks.are_ending():
            if self._queue.wait(_POLL_SECONDS):
                break
        self._is_awaited.clear()

    def finish(self, seconds: float) -> None:
        """Wait at most this long for the thread, and give up what it has left."""
        try:
            self.wait(seconds)
        finally:
            self._is_over.set()
            self._is_awaited.set()
            self._queue.finish(0)

    def tell_facts(self) -> None:
        """Log what is known of the training, and record it as a table."""
        if self._settled_facts:
            lines = [f"  {about}: {text}" for about, text in self._rows()]
            logger.info("About to train:\n%s", "\n".join(lines))
            self._recorded_rows = []
            self._record_facts()

    def add_batch(self, samples: Sequence[Sample]) -> None:
        """Check the labels of a batch, which are what the script's own mapper has made of the records."""
        if self._is_stock:
            for sample in samples:
                self._batches.add_sample(sample)
            self._report(self._label_mistakes, self._batches)

    def check_evaluation(self, event: EvaluationStarted) -> None:
        """Check an evaluation within the training."""
        if event.dataset:
            records = loaders.records_of(event.loader)
            if event.dataset in self._test_images or not loaders.samples_all(event.loader, records or ()):
                records = None
            self._check_test_set(event.dataset, records, event.evaluator)
        has_wrong_head = any(each.misnumbers == EVERY_TEST_SET for each in self._training.mistakes)
        is_plain = self._is_stock and _bare(event.model) is self.model
        heads = self._heads if is_plain and not has_wrong_head else []
        self._report(_evaluator_mistakes, event, heads, self._config, self._checked_files)

    def _report(self, check: Callable[P, Found], *args: P.args, **kwargs: P.kwargs) -> None:
        for mistake in _found_by(check, *args, **kwargs):
            if not self._is_over.is_set():
                self._training.report_mistake(mistake)

    def _label_mistakes(self, seen: Labels | None) -> Found:
        """Return the mistakes in the heads. `seen` are labels that are known to reach them."""
        heads = self._heads
        if not self._keeps_labels:  # The script may have a use for one more class, such as "unknown".
            heads = [head for head in heads if head.count - 1 not in head.fitting_counts(self._dataset)]
        found = [classes.count_mistake(head, self._dataset, seen, self._config) for head in heads]
        if seen:
            found += labels.missing_labels(self.model, seen, self._config)
        return found

    def _check_test_set(self, name: str, records: Sequence[Any] | None, evaluator: Any) -> None:
        """Check a test set's class names, and have the thread read its records if they are given."""
        self._report(classes.order_mistake, self.model, self.class_names, name, evaluator)
        if records:
            self._test_images[name] = len(records)
            self._queue.submit(CHECKING, partial(self._read_test_set, name, records))

    # The work of the thread.

    def _read_training_set(self) -> None:
        records = self._records or []
        seen = self._trained if self._keeps_labels and self._takes_all else None
        rest = paced(records, self._is_awaited)
        is_readable = self._count(islice(rest, _FIRST_RECORDS), self._trained)
        if is_readable and any(head.classifies == "pixels" for head in self._heads):
            for index in range(0, len(records), max(1, len(records) // _LABEL_FILES)):
                self._trained.add_label_file(records[index])
        self._report(self._label_mistakes, seen)
        if is_readable and self._count(rest, self._trained):
            self._is_training_set_counted = True
            self._report(self._label_mistakes, seen)
            self._record_facts()

    def _read_test_set(self, name: str, records: Sequence[Any]) -> None:
        tested = Labels(name)
        if not self._count(paced(records, self._is_awaited), tested):
            return
        self._tested[name] = tested
        self._record_facts()
        if not self._is_training_set_counted:
            return
        if self._learns_all_anew and self._keeps_labels:
            self._report(classes.untaught_mistake, self._trained, tested, self.class_names)
        if not self._takes_all:
            return
        is_only = {*self._test_sets, *self._test_images} <= {name}
        key = "dataloader.test.dataset.names" if self._config.is_lazy else "DATASETS.TEST"
        self._report(labels.overlap_mistake, self._trained, tested, is_only, self._is_over.is_set, key)

    def _count(self, records: Iterable[Any], into: Labels) -> bool:
        """Count the records' labels, and return whether all of them could be."""
        with suppress(*OTHER_FORMAT):
            for record in records:
                if self._is_over.is_set():
                    return False
                into.add_record(record)
            return True
        return False

    # The facts.

    def _read_facts(
        self, course: schedules.Schedule | None, rates: list[float], limit: int | None
    ) -> dict[str, str]:
        """Return the facts that need no labels. Those that are not known are empty."""
        loop = self._loop
        found = {}
        if limit:
            images = len(self._records) if self._records and self._takes_all else None
            found["length"] = facts.of_length(self._start, limit, self._config.images_per_step, images)
        if course and rates:
            configured = self._config.parameters.get(self._config.rate_key)
            found["learning rate"] = facts.of_rate(course, configured if configured in rates else max(rates))
        found["weights"] = facts.of_weights(self.model, self._load)
        period = configs.evaluation_period(self._training.config)
        found["evaluations"] = facts.of_evaluations(loop, limit, self._test_sets, period)
        found["checkpoints"] = facts.of_checkpoints(loop, limit)
        return found

    def _rows(self) -> list[list[Cell]]:
        tested = dict(self._tested)  # The thread may add to it.
        trained = self._trained if self._is_training_set_counted else None
        rows = []
        if self._records:
            text = facts.of_dataset(self._trained.name, len(self._records), trained, self.class_names)
            rows.append(("training set", text))
        for name, images in list(self._test_images.items()):
            rows.append(("test set", facts.of_dataset(name, images, tested.get(name))))
        rows += self._settled_facts.items()
        counted = [each for each in (trained, *tested.values()) if each and each.objects]
        rows.append(("detection limit", facts.of_detection_limit(self.model, counted)))
        return [[about, quotable(text)] for about, text in rows if text]

    def _record_facts(self) -> None:
        """Record the table if it has changed. Before `tell_facts`, do nothing."""
        with self._recording:
            if self._recorded_rows is None or self._is_over.is_set():
                return
            rows = self._rows()
            if rows != self._recorded_rows:
                self._recorded_rows = rows
                self._training.record(
                    Table(iteration=self._start, name=SET_UP, columns=["about", "fact"], rows=rows)
                )


def mistakes_in(evaluation: Evaluation, event: EvaluationStarted) -> list[Mistake]:
    """Return the mistakes of an evaluation outside training."""
    config = ConfigSnapshot(evaluation.cfg or {})
    model = _bare(event.model)
    learnt = evaluation.learnt_classes
    found = _found_by(weights.evaluation_mistake, model, evaluation.load, config)
    heads = []
    if not found and event.dataset:  # Otherwise the model is not the one that has learnt the classes.
        found += _found_by(classes.order_mistake, model, learnt, event.dataset, event.evaluator)
        if isinstance(event.model, Module) and classes.is_stock(model):  # Other code may drop classes.
            # A head that did not suit its training set was that training's mistake.
            heads = [head for head in classes.heads_of(model) if len(learnt) in (0, head.count)]
    return found + _found_by(_evaluator_mistakes, event, heads, config, set())


def _bare(model: models.Model | None) -> Module:
    """Return a model without its wrappers. For a plain function or None, it is an empty module."""
    module = models.module_of(model)
    return Module() if module is None else models.unwrapped(module)


def _evaluator_mistakes(
    event: EvaluationStarted, heads: list[classes.Head], config: ConfigSnapshot, checked_files: set[str]
) -> Found:
    """Return the mistakes in an evaluation's COCO evaluators. Converted files join `checked_files`."""
    found = []
    for evaluator in evaluators.members(event.evaluator):
        if evaluators.is_stock_coco(evaluator):
            found.append(classes.evaluator_mistake(heads, evaluator, config))
        file = labels.converted_file(evaluator)
        if file is None or file in checked_files:
            continue
        checked_files.add(file)
        records = loaders.records_of(event.loader)
        if records and not labels.changed_images(evaluator, records):
            continue
        # The loader may hold only a part of the data set, so the registered records decide.
        name = str(evaluators.dataset_name(evaluator))
        records = _load_quietly(name)
        changed = labels.changed_images(evaluator, records) if records else []
        if changed:
            found.append(labels.stale_file_mistake(name, file, changed))
    return found


def _load_quietly(name: str) -> list[Any] | None:
    """Return a registered data set's records, or None. If they cannot be loaded, its evaluation says so."""
    with log_errors("load a test set", lambda error: None), alone():
        records = registered_records(name)
        return records if isinstance(records, list) else None
    return None
