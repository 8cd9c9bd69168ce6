"""`model_best.pth`: the weights that have earned the best score."""

import os
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.file_io import PathManager

from ..compat import models, sharding
from ..compat.atomic import AtomicPaths
from ..compat.models import Model
from ..plumbing.messages import logger, warn_once
from ..recording.tracked_run import TrackedRun
from ..recording.weights import Weights
from .history import Score

FILE = "model_best.pth"


class WeightsCopy:
    """A model's present weights, copied to the host."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.mark = Weights(model).mark
        self.state: dict[str, Any] = models.unwrapped(model).state_dict()
        for key, value in self.state.items():  # In place, since the dict also carries the layers' versions.
            if isinstance(value, torch.Tensor):
                self.state[key] = value.detach().to("cpu", copy=True)

    @classmethod
    def of(cls, model: Model | None) -> "WeightsCopy | None":
        if (module := models.module_of(model)) is None:
            return None
        if kind := sharding.sharded_model([module]):
            warn_once(f"{FILE} is not kept, since the model is sharded over the ranks ({kind}).")
            return None
        return cls(module)

    def save(self, directory: str, series: str, score: Score, runs: list[TrackedRun]) -> None:
        """Replace the file, and offer it to the runs. A `Checkpointer` would redirect `last_checkpoint`."""
        file = os.path.join(directory, FILE)
        content = {"model": self.state, "iteration": score.iteration, "monitor": series, "score": score.value}
        with AtomicPaths(PathManager).open(file, "wb") as stream:
            torch.save(content, stream)
        logger.info("Saved %s, with %s %.4g at iteration %d.", FILE, series, score.value, score.iteration)
        for run in runs:
            run.checkpoints.evaluated(score.iteration, {series: score.value})
            run.note_saved(Path(os.path.abspath(file)), score.iteration, self.mark, [])


def exists(directory: str) -> bool:
    return bool(PathManager.exists(os.path.join(directory, FILE)))


def size(directory: str) -> int | None:
    """Return a local file's size, which shows that someone else has written it. On NFS, its time does not."""
    try:
        return os.path.getsize(os.path.join(directory, FILE))
    except OSError:
        return None
