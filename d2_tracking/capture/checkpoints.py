"""Which saved checkpoints are offered to the trackers, and with which metrics."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..journal.fingerprint import fingerprint
from ..journal.records import Checkpoint, is_headline
from .scalars import Points

_MOST_METRICS = 100


@dataclass(frozen=True)
class _Save:
    file: Path
    iteration: int
    fingerprint: str


class Checkpoints:
    """A checkpoint is saved before its evaluation, so it waits here for the results."""

    def __init__(self) -> None:
        self._waiting: dict[Path, _Save] = {}
        self._evaluations: Points = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def saved(self, file: Path, iteration: int, policy: str) -> None:
        if policy == "all" or (policy == "best" and ("best" in file.stem or _is_final(file))):
            self._waiting[file] = _Save(file, iteration, fingerprint(file))

    def forget_evaluations(self) -> None:
        self._evaluations.clear()

    def evaluated(self, points: Points) -> None:
        for iteration, values in points.items():
            # A hyphen marks a per-class result.
            results = {name: value for name, value in values.items() if "-" not in name.rpartition("/")[2]}
            results = {name: value for name, value in results.items() if math.isfinite(value)}
            results.pop("eta_seconds", None)
            if results:
                self._evaluations.setdefault(iteration, {}).update(results)
        for iteration in sorted(self._evaluations)[:-50]:
            del self._evaluations[iteration]

    def ready(self, ending: bool, folder: Path, config: str, classes: list[str]) -> Iterator[Checkpoint]:
        for save in list(self._waiting.values()):
            metrics = self._evaluations.get(save.iteration, {})
            if _is_final(save.file):  # The final evaluation is stamped one iteration later.
                metrics = metrics | self._evaluations.get(save.iteration + 1, {})
                if not ending and not any(map(is_headline, metrics)):
                    continue
            del self._waiting[save.file]
            yield Checkpoint(
                iteration=save.iteration,
                name=save.file.stem,
                path=os.path.relpath(save.file, folder),
                fingerprint=save.fingerprint,
                config=config,
                classes=classes,
                metrics=dict(list(metrics.items())[:_MOST_METRICS]),
            )


def _is_final(file: Path) -> bool:
    return file.stem.endswith("_final")
