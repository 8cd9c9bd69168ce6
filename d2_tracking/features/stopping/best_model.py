"""A training's scores so far, and `model_best.pth` with the weights that earned the best of them.

The scores are in a file beside the checkpoints, not inside them, since `DefaultTrainer` saves a checkpoint
before it evaluates it.
"""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.utils.file_io import PathManager

from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.checkpoints import fingerprint, set_aside_path
from ...journal.folder import RunFolder
from ...journal.output_dir import OutputDir
from ...upstream import checkpoints, models
from ...upstream.checkpoints import AtomicPaths
from ...upstream.models import Model, Weights
from ...util import logger, warn_once

HISTORY_FILE = "early_stopping.json"

BEST_MODEL_FILE = "model_best.pth"


class Score(NamedTuple):
    iteration: int
    value: float


class Stop(NamedTuple):
    iteration: int
    patience: int
    reason: str


@dataclass
class ScoreHistory:
    """The monitored series' scores, and what has been decided by them, across resumes."""

    monitor: str | None = None
    mode: str = "max"
    scores: list[Score] = field(default_factory=list)
    evaluated: int = -1  # No evaluation up to this iteration was missed.
    stop: Stop | None = None
    kept: Score | None = None  # That of `model_best.pth`.
    is_stop_saved: bool = True  # False from the decision to stop until the final checkpoint is on disk.

    @classmethod
    def resumed(cls, directory: str, start: int) -> "ScoreHistory":
        """Return what a training had seen before this iteration. Its best model may be of a later one."""
        file = os.path.join(directory, HISTORY_FILE)

        def complain(error: Exception) -> None:
            logger.warning("%s cannot be read (%s), so early stopping begins to count anew.", file, error)

        with log_errors("read the scores", complain):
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
        return cls(evaluated=start - 1)

    def save(self, directory: str) -> None:
        file = os.path.join(directory, HISTORY_FILE)
        # As text, since JSON has no NaN.
        scores = [(at, value if math.isfinite(value) else str(value)) for at, value in self.scores]

        def complain(error: Exception) -> None:
            warn_once(f"{file} cannot be written ({error}), so a resume will not know these scores.", file)

        with log_errors("keep the scores", complain), AtomicPaths(PathManager).open(file, "w") as stream:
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


class WeightsCopy:
    """A model's present weights, copied to the host."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.digest = Weights(model).digest
        self.state: dict[str, Any] = model.state_dict()
        for key, value in self.state.items():  # In place, since the dict also carries the layers' versions.
            if isinstance(value, torch.Tensor):
                self.state[key] = value.detach().to("cpu", copy=True)

    @classmethod
    def of(cls, model: Model | None, checkpointed: torch.nn.Module | None) -> "WeightsCopy | None":
        """Copy an evaluated model's weights, under the names that they have in the training's checkpoints."""
        if (module := models.module_of(model)) is None:
            return None
        if kind := checkpoints.sharded_model([module]):
            warn_once(f"{BEST_MODEL_FILE} is not kept, since the model is sharded over the ranks ({kind}).")
            return None
        return cls(_as_checkpointed(module, checkpointed))

    def save(self, directory: str, series: str, score: Score, step: int, runs: list[TrackedRun]) -> None:
        """Replace the file, and offer it to the runs. A `Checkpointer` would redirect `last_checkpoint`.

        `step` is the iteration that the weights were trained to. A final evaluation is stamped one later.
        """
        file = os.path.join(directory, BEST_MODEL_FILE)
        content = {"model": self.state, "iteration": step, "monitor": series, "score": score.value}
        with AtomicPaths(PathManager).open(file, "wb") as stream:
            torch.save(content, stream)
        logger.info(
            "Saved %s, with %s %.4g at iteration %d.", BEST_MODEL_FILE, series, score.value, score.iteration
        )
        for run in runs:
            run.checkpoints.evaluated(score.iteration, {series: score.value})
            run.note_saved(Path(os.path.abspath(file)), score.iteration, self.digest, [])


def _as_checkpointed(evaluated: torch.nn.Module, checkpointed: torch.nn.Module | None) -> torch.nn.Module:
    """Return the module whose state holds the evaluated weights, and loads as the checkpoints do.

    What is evaluated may wrap the checkpointed model, be a member of it, or be a copy such as an EMA model.
    """
    if checkpointed is None:
        return models.unwrapped(evaluated)
    if models.is_part_of(evaluated, checkpointed) or models.is_part_of(checkpointed, evaluated):
        return checkpointed
    names = checkpointed.state_dict().keys()
    alike = (part for part in evaluated.modules() if part.state_dict().keys() == names)
    return next(alike, models.unwrapped(evaluated))


def set_best_model_aside(directory: str, runs: list[TrackedRun]) -> None:
    """Rename a best model that another training has left in the directory, so that it is kept."""
    file = Path(directory, BEST_MODEL_FILE).absolute()
    if not file.is_file():
        return
    content = fingerprint(file)
    known = [
        *(run.folder for run in runs),
        *(run for place in OutputDir.around(file) for run in place.readable_runs()),
    ]
    owner = next((run for run in known if any(save.fingerprint == content for save in run.saves())), None)
    if owner is None or owner.id not in {run.folder.id for run in runs}:
        moved = file.rename(set_aside_path(file, (owner or RunFolder.new(file.parent)).id))
        logger.info("An earlier training's %s is now %s.", BEST_MODEL_FILE, moved.name)


def best_model_exists(directory: str) -> bool:
    return bool(PathManager.exists(os.path.join(directory, BEST_MODEL_FILE)))


def best_model_size(directory: str) -> int | None:
    """Return a local file's size, which shows that someone else has written it. On NFS, its time does not."""
    try:
        return os.path.getsize(os.path.join(directory, BEST_MODEL_FILE))
    except OSError:
        return None
