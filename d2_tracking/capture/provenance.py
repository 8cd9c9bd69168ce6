"""Which checkpoint an evaluation outside training is of."""

import os
from pathlib import Path
from typing import Any

from ..compat import configs
from .identity import Place
from .taps import Weights
from .weights import mark_of

_FOREIGN = Path(os.devnull)  # Of no output directory.


def provenance(model: Any, seen: Weights, place: Place, cfg: Any) -> tuple[Path | None, int]:
    """The file and its iteration. No file stands for the weights that this process has trained."""
    mark = mark_of(model)
    saves = place.saves_of(mark)
    if seen.iteration is not None:
        file, iteration = _as_seen(seen, seen.iteration, place)
        # `load_state_dict`, and any load after the writers' run has ended, goes unseen.
        agree = (save.name == file.name if file else save.iteration == iteration for save in saves)
        if not saves or any(agree) or (file and not place.holds(file)):
            return file, iteration
    if saves:
        return Path(place.output_dir, saves[0].name), saves[0].iteration
    named = Path(name).absolute() if cfg is not None and (name := configs.weights(cfg)) else None
    if named and place.holds(named):
        return named, place.saved_at(named)
    if mark:
        return _FOREIGN, 0
    last = place.last_checkpoint()
    return last or named, place.saved_at(last) if last else 0


def _as_seen(seen: Weights, iteration: int, place: Place) -> tuple[Path | None, int]:
    if seen.file and place.holds(seen.file):
        return seen.file, iteration or place.saved_at(seen.file)
    return seen.file, 0 if seen.file and seen.initial else iteration
