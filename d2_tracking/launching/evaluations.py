"""Recording the evaluations that reach no `EventStorage`."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..capture.config import flatten
from ..capture.follower import Follower
from ..compat import events


@dataclass(frozen=True)
class _Results:
    follower: Follower
    storage: Any
    iteration: int
    values: dict[str, float]


class Evaluations:
    """During training, results wait until it is clear whether the caller has put them into the storage."""

    def __init__(self) -> None:
        self._waiting: list[_Results] = []
        self._first_dataset: str | None = None

    def add(self, follower: Follower, results: Mapping[str, Any], dataset: str | None, tta: bool) -> None:
        with follower.evaluation() as (recording, iteration):
            values = _numbers(self._named(follower, results, dataset, tta))
            storage = events.current_storage()
            if storage is not None and follower.follows(storage):
                self._waiting.append(_Results(follower, storage, iteration, values))
            else:
                follower.record_results(recording, iteration, values)

    def settle(self, storage: Any, only_earlier: bool = False) -> None:
        for results in list(self._waiting):
            if results.storage is storage and not (only_earlier and results.iteration == storage.iter):
                self._waiting.remove(results)
                if not _has_reached(storage, results):
                    follower = results.follower
                    follower.record_results(follower.recorder.reopen(), results.iteration, results.values)

    def _named(
        self, follower: Follower, results: Mapping[str, Any], dataset: str | None, tta: bool
    ) -> dict[str, Any]:
        """As `DefaultTrainer.test` and `train_net.py` would name them for `EvalHook`."""
        config = follower.recorder.description.config
        self._first_dataset = self._first_dataset or dataset
        configured = (config.datasets("test") if config else None) or [self._first_dataset or ""]
        if dataset is not None and configured != [dataset]:
            results = {dataset: results}
        return {f"{key}_TTA" if tta else key: value for key, value in results.items()}


def _numbers(results: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in flatten(results, separator="/"):
        with suppress(TypeError, ValueError, RuntimeError):  # Evaluators also return arrays and text.
            numbers[name] = float(value)
    return numbers


def _has_reached(storage: Any, results: _Results) -> bool:
    """The caller may have put them under any prefix, so the last part of the name and the value tell."""
    put = {
        _key(name, value) for name, (value, at) in list(storage.latest().items()) if at >= results.iteration
    }
    return any(_key(name, value) in put for name, value in results.values.items())


def _key(name: str, value: float) -> tuple[str, float | None]:
    return name.rpartition("/")[2], None if math.isnan(value) else value
