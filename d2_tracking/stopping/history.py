"""The scores of a training so far, kept in a file beside its checkpoints.

They are not kept inside those, since `DefaultTrainer` saves a checkpoint before it evaluates it.
"""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from detectron2.utils.file_io import PathManager

from ..compat.atomic import AtomicPaths
from ..delivery.boundary import contain
from ..plumbing.messages import logger, warn_once

FILE = "early_stopping.json"


class Score(NamedTuple):
    iteration: int
    value: float


class Stop(NamedTuple):
    iteration: int
    patience: int
    reason: str


@dataclass
class History:
    """The monitored series' scores, and what has been decided by them, across resumes."""

    monitor: str | None = None
    mode: str = "max"
    scores: list[Score] = field(default_factory=list)
    evaluated: int | None = None  # No evaluation up to this iteration was missed. None if that is not known.
    stop: Stop | None = None
    kept: Score | None = None  # That of `model_best.pth`.
    is_stop_saved: bool = True  # False from the decision to stop until the final checkpoint is on disk.

    @classmethod
    def resumed(cls, directory: str, start: int) -> "History":
        """Return what a training had seen before this iteration. Its best model may be of a later one."""
        file = os.path.join(directory, FILE)

        def complain(error: Exception) -> None:
            logger.warning("%s cannot be read (%s), so early stopping begins to count anew.", file, error)

        with contain("read the scores", complain):
            if PathManager.exists(file):
                with PathManager.open(file, "rb") as stream:
                    found = json.load(stream)
                scores = [Score(int(at), float(value)) for at, value in found["scores"] if at < start]
                stop, is_saved = found["stop"] and Stop(*found["stop"]), found.get("is_stop_saved", True)
                # A resume from before a saved stop tries again. An unsaved stop is still to be reached.
                if not stop or stop.iteration < start - 1 or (stop.iteration >= start and is_saved):
                    stop, is_saved = None, True
                kept = Score(*found["kept"]) if found["kept"] else None
                evaluated = min(found["evaluated"], start - 1)
                return cls(found["monitor"], found["mode"], scores, evaluated, stop, kept, is_saved)
        return cls()

    def save(self, directory: str) -> None:
        file = os.path.join(directory, FILE)
        # As text, since JSON has no NaN.
        scores = [(at, value if math.isfinite(value) else str(value)) for at, value in self.scores]

        def complain(error: Exception) -> None:
            warn_once(f"{file} cannot be written ({error}), so a resume will not know these scores.", file)

        with contain("keep the scores", complain), AtomicPaths(PathManager).open(file, "w") as stream:
            stream.write(json.dumps(asdict(self) | {"scores": scores}))

    def gain(self, value: float, over: Score | None) -> float:
        """Return how much better a value is. One that is not finite is worse than anything."""
        if not math.isfinite(value):
            return -math.inf
        if over is None:
            return math.inf
        return value - over.value if self.mode == "max" else over.value - value

    def standing(self, min_delta: float) -> tuple[Score | None, int]:
        """Return the last score that was a gain, and how many have come since."""
        last_gain, since = None, 0
        for score in self.scores:
            is_gain = self.gain(score.value, last_gain) > min_delta
            last_gain, since = (score, 0) if is_gain else (last_gain, since + 1)
        return last_gain, since
