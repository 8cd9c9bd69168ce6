"""`model_best.pth`: the weights that have earned the best score."""

import os
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.file_io import PathManager

from ..compat import models, sharding
from ..compat.atomic import AtomicPaths
from ..compat.models import Model
from ..journal.checkpoints import set_aside_path
from ..journal.fingerprint import fingerprint
from ..journal.folder import RunFolder
from ..journal.place import Place
from ..plumbing.messages import logger, warn_once
from ..recording.tracked_run import TrackedRun
from ..recording.weights import Weights
from .history import Score

FILE = "model_best.pth"


class WeightsCopy:
    """A model's present weights, copied to the host."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.mark = Weights(model).mark
        self.state: dict[str, Any] = model.state_dict()
        for key, value in self.state.items():  # In place, since the dict also carries the layers' versions.
            if isinstance(value, torch.Tensor):
                self.state[key] = value.detach().to("cpu", copy=True)

    @classmethod
    def of(cls, model: Model | None, checkpointed: torch.nn.Module | None) -> "WeightsCopy | None":
        """Copy an evaluated model's weights, under the names that they have in the training's checkpoints."""
        if (module := models.module_of(model)) is None:
            return None
        if kind := sharding.sharded_model([module]):
            warn_once(f"{FILE} is not kept, since the model is sharded over the ranks ({kind}).")
            return None
        return cls(_as_checkpointed(module, checkpointed))

    def save(self, directory: str, series: str, score: Score, step: int, runs: list[TrackedRun]) -> None:
        """Replace the file, and offer it to the runs. A `Checkpointer` would redirect `last_checkpoint`.

        `step` is the iteration that the weights were trained to. A final evaluation is stamped one later.
        """
        file = os.path.join(directory, FILE)
        content = {"model": self.state, "iteration": step, "monitor": series, "score": score.value}
        with AtomicPaths(PathManager).open(file, "wb") as stream:
            torch.save(content, stream)
        logger.info("Saved %s, with %s %.4g at iteration %d.", FILE, series, score.value, score.iteration)
        for run in runs:
            run.checkpoints.evaluated(score.iteration, {series: score.value})
            run.note_saved(Path(os.path.abspath(file)), score.iteration, self.mark, [])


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


def make_way(directory: str, runs: list[TrackedRun]) -> None:
    """Rename a best model that another training has left in the directory, so that it is kept."""
    file = Path(directory, FILE).absolute()
    if not file.is_file():
        return
    content = fingerprint(file)
    known = [
        *(run.folder for run in runs),
        *(run for place in Place.around(file) for run in place.readable_runs()),
    ]
    owner = next((run for run in known if any(save.fingerprint == content for save in run.saves())), None)
    if owner is None or owner.id not in {run.folder.id for run in runs}:
        moved = file.rename(set_aside_path(file, (owner or RunFolder.new(file.parent)).id))
        logger.info("An earlier training's %s is now %s.", FILE, moved.name)


def exists(directory: str) -> bool:
    return bool(PathManager.exists(os.path.join(directory, FILE)))


def size(directory: str) -> int | None:
    """Return a local file's size, which shows that someone else has written it. On NFS, its time does not."""
    try:
        return os.path.getsize(os.path.join(directory, FILE))
    except OSError:
        return None
