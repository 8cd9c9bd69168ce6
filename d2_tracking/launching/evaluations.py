"""Recording the evaluations that reach no `EventStorage`, and naming each report after its scalars."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..capture.config import flatten
from ..capture.follower import Follower
from ..compat import events
from ..detection.report import Report, is_tta

Values = dict[str, float]


@dataclass(frozen=True)
class _Moment:
    """What has been named at one iteration of one run."""

    key: tuple[object, int]
    values: Values = field(default_factory=dict)
    reports: set[tuple[str, str]] = field(default_factory=set)  # Each one's `_Results.kind` and number.


@dataclass(frozen=True, eq=False)
class _Results:
    follower: Follower
    storage: Any  # None outside training.
    moment: _Moment
    prefix: str  # The data set, with its slash; or empty.
    kind: str  # The data set, and whether with test-time augmentation.
    numbers: Values  # By the evaluator's own names, such as "bbox/AP".
    report: Report | None

    @property
    def iteration(self) -> int:
        return self.moment.key[1]

    def values(self, number: str = "") -> Values:
        parts = ((name.partition("/"), value) for name, value in self.numbers.items())
        return {f"{self.prefix}{task}{number}{slash}{rest}": value for (task, slash, rest), value in parts}

    def in_storage(self) -> Values:
        latest = list(self.storage.latest().items()) if self.storage is not None else []
        return {name: value for name, (value, at) in latest if at >= self.iteration}

    def report_as(self, number: str) -> None:
        self.moment.reports.add((self.kind, number))
        if self.report:
            self.report.record_as(self.follower, self.iteration, number)


class Evaluations:
    """During training, results wait until it is clear whether the caller has put them into the storage."""

    def __init__(self) -> None:
        self._waiting: list[_Results] = []
        self._moment: _Moment | None = None

    def add(
        self,
        follower: Follower,
        found: Mapping[str, Any],
        dataset: str | None,
        model: Any,
        report: Report | None,
    ) -> None:
        with follower.evaluation(model) as (_, iteration):
            key = follower.recorder.folder and follower.recorder.folder.id, iteration
            if self._moment is None or self._moment.key != key:
                self._moment = _Moment(key)
            # As `DefaultTrainer.test` and `train_net.py` would name them for `EvalHook`.
            prefix, mark = "", "_TTA" if is_tta(model) else ""
            kind = f"{dataset}{mark}"
            if dataset is not None and not follower.recorder.is_only_test_set(dataset):
                prefix, mark = f"{kind}/", ""
            numbers = _numbers({f"{task}{mark}": value for task, value in found.items()})
            storage = events.current_storage()
            storage = storage if storage is not None and follower.follows(storage) else None
            results = _Results(follower, storage, self._moment, prefix, kind, numbers, report)
            if storage is None:
                _record(results)
            else:
                self._waiting.append(results)

    def settle(self, storage: Any, only_earlier: bool = False) -> None:
        if not self._waiting:  # As before nearly every step.
            return
        due = [
            results
            for results in self._waiting
            if results.storage is storage and not (only_earlier and results.iteration == storage.iter)
        ]
        self._waiting = [results for results in self._waiting if results not in due]
        # Early in training all scores are 0, so those that were put under their own names choose first.
        plain = [results for results in due if _claim(results, exactly=True)]
        renamed = [results for results in due if results not in plain and _claim(results, exactly=False)]
        for results in plain:
            results.report_as("")
        for results in due:
            if results not in (*plain, *renamed):
                _record(results)
        for results in renamed:
            results.report_as(
                next(n for n in _numbering() if (results.kind, n) not in results.moment.reports)
            )


def _claim(results: _Results, exactly: bool) -> bool:
    """Whether the storage has them all. Under another prefix, the name's end and the value tell."""
    put = results.in_storage()
    free = {_key(name, put[name], exactly): name for name in put.keys() - results.moment.values.keys()}
    keys = [_key(name, value, exactly) for name, value in results.values().items()]
    if has_all := all(key in free for key in keys):
        results.moment.values.update({free[key]: put[free[key]] for key in keys})
    return has_all


def _record(results: _Results) -> None:
    """Never over other values of the same iteration, as of a model's moving average."""
    taken = results.in_storage() | results.moment.values
    for number in _numbering():
        values = results.values(number)
        if all(_key(name, taken.get(name, value)) == _key(name, value) for name, value in values.items()):
            break
    results.moment.values.update(values)
    missing = {name: value for name, value in values.items() if name not in taken}
    results.follower.record_results(results.follower.recorder.reopen(), results.iteration, missing)
    results.report_as(number)


def _numbering() -> Iterator[str]:
    return itertools.chain([""], (f"_{number}" for number in itertools.count(2)))


def _numbers(results: Mapping[str, Any]) -> Values:
    numbers = {}
    for name, value in flatten(results, separator="/"):
        with suppress(TypeError, ValueError, RuntimeError):  # Evaluators also return arrays and text.
            numbers[name] = float(value)
    return numbers


def _key(name: str, value: float, exactly: bool = True) -> tuple[str, float | None]:
    return name if exactly else name.rpartition("/")[2], None if math.isnan(value) else value
