"""The two files of early stopping: a training's scores, and the weights that earned the best of them.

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
from ...util import logger, strict_json, warn_once

HISTORY_FILE = "early_stopping.json"
BEST_MODEL_FILE = "model_best.pth"


class Score(NamedTuple):
    """The monitored series' value in one evaluation."""

    iteration: int
    value: float


class Stop(NamedTuple):
    """A decision to stop early, with the patience that was set at the time."""

    iteration: int
    patience: int
    reason: str


@dataclass
class ScoreHistory:
    """The state of early stopping that survives a resume. Its fields are the keys of `HISTORY_FILE`."""

    monitor: str | None = None  # The monitored series, once an evaluation has given it.
    mode: str = "max"
    scores: list[Score] = field(default_factory=list)
    evaluated: int = -1  # No evaluation up to this iteration was missed.
    stop: Stop | None = None
    kept: Score | None = None  # The score of `model_best.pth`.
    is_stop_saved: bool = True  # False from the decision to stop until the final checkpoint is on disk.
    series_in_run: str | None = None  # What the run calls `monitor`, which tells the meaning of the scores.

    @classmethod
    def resumed(cls, directory: str, start: int) -> "ScoreHistory":
        """Load the history as it was before iteration `start`. The best model may still be of a later one.

        It is empty if `start` is 0, if there is no directory, or if the file is missing or unreadable.
        """
        file = os.path.join(directory, HISTORY_FILE)

        def warn(error: Exception) -> None:
            logger.warning("%s cannot be read (%s), so early stopping begins to count anew.", file, error)

        with log_errors("read the scores", warn):
            if directory and start and PathManager.exists(file):
                with PathManager.open(file, "rb") as stream:
                    return cls._from_json(json.load(stream), start)
        return cls(evaluated=start - 1)

    @classmethod
    def _from_json(cls, content: dict[str, Any], start: int) -> "ScoreHistory":
        scores = [Score(int(at), float(value)) for at, value in content["scores"] if at < start]
        history = cls(content["monitor"], content["mode"], scores, min(content["evaluated"], start - 1))
        history.series_in_run = content.get("series_in_run")
        if content["kept"]:
            history.kept = Score(*content["kept"])
        if content["stop"]:
            stop = Stop(*content["stop"])
            is_saved = content.get("is_stop_saved", True)
            # A resume from before a saved stop tries again. An unsaved stop is still to be reached.
            if stop.iteration == start - 1 or (stop.iteration >= start and not is_saved):
                history.stop = stop
                history.is_stop_saved = is_saved
        return history

    def save(self, directory: str) -> None:
        """Replace the file atomically. A failure is only a warning."""
        file = os.path.join(directory, HISTORY_FILE)
        scores = strict_json(self.scores, str)  # `float` reads "nan" and "inf" back.

        def warn(error: Exception) -> None:
            warn_once(f"{file} cannot be written ({error}), so a resume will not know these scores.", file)

        with log_errors("keep the scores", warn), AtomicPaths(PathManager).open(file, "w") as stream:
            stream.write(json.dumps(asdict(self) | {"scores": scores}))

    def gain(self, value: float, over: Score | None) -> float:
        """Return by how much a value beats a score. Any finite value beats None. NaN and infinities lose."""
        if not math.isfinite(value):
            return -math.inf
        if over is None:
            return math.inf
        if self.mode == "max":
            return value - over.value
        return over.value - value

    def last_gain(self, min_delta: float) -> tuple[Score | None, int]:
        """Return the last score that was a gain, or None, and the number of scores that have come since.

        A score is a gain if it beats the previous gain by more than `min_delta`.
        """
        last_gain = None
        count = 0
        for score in self.scores:
            if self.gain(score.value, last_gain) > min_delta:
                last_gain = score
                count = 0
            else:
                count += 1
        return last_gain, count


class WeightsCopy:
    """A copy of a model's state dict on the host, which can be saved as the best model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.digest = Weights(model).digest
        self.state: dict[str, Any] = model.state_dict()
        for key, value in self.state.items():  # In place, since the dict also carries the layers' versions.
            if isinstance(value, torch.Tensor):
                self.state[key] = value.detach().to("cpu", copy=True)

    @classmethod
    def of(cls, model: Model | None, checkpointed: torch.nn.Module | None) -> "WeightsCopy | None":
        """Copy an evaluated model's weights, under the names that they have in the training's checkpoints.

        Return None if the model has no module, or is sharded over the ranks.
        """
        module = models.module_of(model)
        if module is None:
            return None
        sharding = checkpoints.sharded_model([module])
        if sharding:
            warn_once(
                f"{BEST_MODEL_FILE} is not kept, since the model is sharded over the ranks ({sharding})."
            )
            return None
        return cls(_as_checkpointed(module, checkpointed))

    def save(self, directory: str, series: str, score: Score, step: int, runs: list[TrackedRun]) -> None:
        """Replace `model_best.pth` atomically, and record it in the runs.

        No `Checkpointer` is used, since it would point `last_checkpoint` at this file. `step` is the
        iteration that the weights were trained to. A final evaluation's score is stamped one later.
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
    """Return the module whose state dict has the evaluated weights and the same keys as the checkpoints.

    The evaluated model may wrap the checkpointed model, be a member of it, or be a copy such as an EMA model.
    """
    if checkpointed is None:
        return models.unwrapped(evaluated)
    if models.is_part_of(evaluated, checkpointed) or models.is_part_of(checkpointed, evaluated):
        return checkpointed
    keys = checkpointed.state_dict().keys()
    for module in evaluated.modules():
        if module.state_dict().keys() == keys:
            return module
    return models.unwrapped(evaluated)


def set_best_model_aside(directory: str, runs: list[TrackedRun]) -> None:
    """Rename a `model_best.pth` that none of these runs has saved, so that it is not overwritten.

    The new name has the id of the run that saved the file, or a new id if no run is known to have.
    """
    file = Path(directory, BEST_MODEL_FILE).absolute()
    if not file.is_file():
        return
    content = fingerprint(file)
    candidates = [run.folder for run in runs]
    for output_dir in OutputDir.around(file):
        candidates += output_dir.readable_runs()
    owner = next((folder for folder in candidates if _has_saved(folder, content)), None)
    if owner is None:
        owner = RunFolder.new(file.parent)
    elif owner.id in {run.folder.id for run in runs}:
        return
    moved = file.rename(set_aside_path(file, owner.id))
    logger.info("An earlier training's %s is now %s.", BEST_MODEL_FILE, moved.name)


def _has_saved(folder: RunFolder, file_fingerprint: object) -> bool:
    return any(save.fingerprint == file_fingerprint for save in folder.saves())


def best_model_exists(directory: str) -> bool:
    """Return whether there is a `model_best.pth`. The directory may be remote."""
    return bool(PathManager.exists(os.path.join(directory, BEST_MODEL_FILE)))


def best_model_size(directory: str) -> int | None:
    """Return the size of `model_best.pth`, or None if it is missing or remote.

    A change of size shows that someone else has written the file. On NFS, its modification time does not.
    """
    try:
        return os.path.getsize(os.path.join(directory, BEST_MODEL_FILE))
    except OSError:
        return None
