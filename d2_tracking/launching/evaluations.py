"""Recording the evaluations that reach no `EventStorage`."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ..capture.config import flatten
from ..capture.follower import Follower
from ..compat import events

Values = dict[str, float]


@dataclass(frozen=True, eq=False)
class _Results:
    follower: Follower
    storage: Any
    iteration: int
    prefix: str  # The data set, with its slash; or empty.
    numbers: Values  # By the evaluator's own names, such as "bbox/AP".

    def values(self, suffix: str = "") -> Values:
        """`suffix` marks the task."""
        parts = ((name.partition("/"), value) for name, value in self.numbers.items())
        return {f"{self.prefix}{task}{suffix}{slash}{rest}": value for (task, slash, rest), value in parts}


class Evaluations:
    """During training, results wait until it is clear whether the caller has put them into the storage."""

    def __init__(self) -> None:
        self._waiting: list[_Results] = []
        # For each storage: the iteration at which a name last stood for some evaluation's result.
        self._claimed: WeakKeyDictionary[Any, dict[str, int]] = WeakKeyDictionary()

    def add(self, follower: Follower, results: Mapping[str, Any], dataset: str | None, tta: bool) -> None:
        with follower.evaluation() as (recording, iteration):
            # As `DefaultTrainer.test` and `train_net.py` would name them for `EvalHook`.
            prefix, mark = "", "_TTA" if tta else ""
            if dataset is not None and not follower.recorder.is_only_test_set(dataset):
                prefix, mark = f"{dataset}{mark}/", ""
            numbers = _numbers({f"{task}{mark}": value for task, value in results.items()})
            storage = events.current_storage()
            found = _Results(follower, storage, iteration, prefix, numbers)
            if storage is not None and follower.follows(storage):
                self._waiting.append(found)
            else:
                follower.record_results(recording, iteration, found.values())

    def settle(self, storage: Any, only_earlier: bool = False) -> None:
        due = [
            results
            for results in self._waiting
            if results.storage is storage and not (only_earlier and results.iteration == storage.iter)
        ]
        self._waiting = [results for results in self._waiting if results not in due]
        # Early in training all scores are 0, so those that were put under their own names choose first.
        for exactly in (True, False):
            due = [results for results in due if not self._claim(results, exactly)]
        for results in due:
            self._record(results)

    def _claim(self, results: _Results, exactly: bool) -> bool:
        """Whether the storage has them all. Under another prefix, the name's end and the value tell."""
        claimed = self._claimed.setdefault(results.storage, {})
        free = {
            _key(name, value, exactly): name
            for name, value in _put_since(results).items()
            if claimed.get(name) != results.iteration
        }
        keys = [_key(name, value, exactly) for name, value in results.values().items()]
        if has_all := all(key in free for key in keys):
            claimed |= {free[key]: results.iteration for key in keys}
        return has_all

    def _record(self, results: _Results) -> None:
        """Never over another evaluation of the same iteration, as of a model's moving average."""
        claimed, put = self._claimed[results.storage], _put_since(results)
        for suffix in itertools.chain([""], map("_{}".format, itertools.count(2))):
            values = results.values(suffix)
            if not any(
                claimed.get(name) == results.iteration
                or _key(name, put.get(name, value)) != _key(name, value)
                for name, value in values.items()
            ):
                break
        claimed |= dict.fromkeys(values, results.iteration)
        missing = {name: value for name, value in values.items() if name not in put}
        results.follower.record_results(results.follower.recorder.reopen(), results.iteration, missing)


def _numbers(results: Mapping[str, Any]) -> Values:
    numbers = {}
    for name, value in flatten(results, separator="/"):
        with suppress(TypeError, ValueError, RuntimeError):  # Evaluators also return arrays and text.
            numbers[name] = float(value)
    return numbers


def _put_since(results: _Results) -> Values:
    latest = list(results.storage.latest().items())
    return {name: value for name, (value, at) in latest if at >= results.iteration}


def _key(name: str, value: float, exactly: bool = True) -> tuple[str, float | None]:
    return name if exactly else name.rpartition("/")[2], None if math.isnan(value) else value
