"""Which checkpoints matter, telling their saves apart, and finding a run's own on disk with their results."""

import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from .folder import RunFolder, Save
from .output_dir import directory_of
from .overview import Overview
from .records import Checkpoint
from .rules import checkpoint_metrics, iterations_of_weights

_PIECES = 16
_PIECE_BYTES = 1 << 12
_TAIL_BYTES = 1 << 18


def fingerprint(path: Path) -> str:
    """The size, the tail and a few samples. torch saves a zip, whose tail lists its members' checksums."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for piece in range(_PIECES):
            file.seek(size * piece // _PIECES)
            digest.update(file.read(_PIECE_BYTES))
        file.seek(max(0, size - _TAIL_BYTES))
        digest.update(file.read(_TAIL_BYTES))
    return f"{size}:{digest.hexdigest()}"


def cached_fingerprint(path: Path) -> str:
    """Return `fingerprint`, reading the file again only once it has changed. It is for callers that poll."""
    stat = path.stat()
    return _fingerprint_of_version(path, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=1024)
def _fingerprint_of_version(path: Path, size: int, changed: int) -> str:
    return fingerprint(path)


def is_final(file: PurePath) -> bool:
    return file.stem.endswith("_final")


def is_named_best(file: PurePath) -> bool:
    return "best" in file.stem


def is_offered(file: Path, policy: str) -> bool:
    """Return whether the option `checkpoints` asks for this file to be uploaded."""
    return policy == "all" or (policy == "best" and (is_named_best(file) or is_final(file)))


def set_aside_path(file: Path, run_id: str) -> Path:
    """Return where a run's best model goes when another run saves its own under the same name."""
    return file.with_stem(f"{file.stem}-{run_id}")


def extra_best(scores: Mapping[Path, float]) -> Path | None:
    """Return the checkpoint with the highest score, unless `is_offered` gives the trackers a best one anyway.

    `scores` has 0 for a file without one. A tie goes to the final checkpoint, and else to the first.
    """
    if any(is_named_best(file) for file in scores):
        return None
    best = max(filter(scores.get, scores), key=lambda file: (scores[file], is_final(file)), default=None)
    return None if best is None or is_final(best) else best


def best_to_offer(folder: RunFolder) -> dict[str, Any] | None:
    """Return the `extra_best` of a run's `existing_checkpoints` by its headline, if it has no record."""
    run = Overview(folder)
    headline = next(iter(run.headlines), "")
    existing = {Path(each["path"]): each for each in existing_checkpoints(run)}
    best = extra_best({file: each["metrics"].get(headline, 0) for file, each in existing.items()})
    if best is None or fingerprint(best) in {each.fingerprint for each in run.records(Checkpoint)}:
        return None
    return existing[best]


def save_name(file: Path, is_in_output_dir: bool) -> str:
    """Return the name under which a run notes a save. One in another folder is noted as FOLDER%NAME."""
    return file.name if is_in_output_dir else f"{file.parent.name}%{file.name}"


def existing_checkpoints(run: Overview) -> list[dict[str, Any]]:
    """Return the saves whose files are still there, and have not been replaced by another run's."""
    found, records, directory = [], run.records(Checkpoint), directory_of(run.folder)
    for save in sorted(run.folder.saves(), key=lambda save: (save.iteration, save.time)):
        name = Path(save.name.rpartition("%")[2]).stem
        offers = [each for each in records if (each.name, each.iteration) == (name, save.iteration)]
        offers = [each for each in offers if save.fingerprint in ("", each.fingerprint)][-1:]
        known = save.fingerprint or (offers[0].fingerprint if offers else "")
        places = _places(save, directory, [run.folder.path / each.path for each in offers])
        places = (each for place in places for each in (place, set_aside_path(place, run.folder.id)))
        if path := next((place for place in places if _holds(place, known)), None):
            metrics = (offers[0].metrics if offers else {}) or _results(run, save, path)
            found.append(
                {"name": path.stem, "path": str(path), "iteration": save.iteration, "metrics": metrics}
            )
    return found


def _places(save: Save, directory: Path, offered: list[Path]) -> Iterator[Path]:
    """Yield where the file may be, as far as its `save_name` and its records tell."""
    yield directory / save.name
    yield from (Path(os.path.normpath(path)) for path in offered)
    folder, is_outside, name = save.name.rpartition("%")
    if is_outside:
        yield from (directory / folder / name, directory.parent / folder / name)
        yield from directory.glob(f"*/{glob.escape(folder)}/{glob.escape(name)}")


def _holds(path: Path, known: str) -> bool:
    with suppress(OSError):
        if not known:
            return path.exists()
        return known == cached_fingerprint(path)
    return False


def _results(run: Overview, save: Save, path: Path) -> dict[str, float]:
    """Return the evaluations at a checkpoint's iteration, unless a resume has trained that one anew."""
    starts = (segment.start for segment in run.folder.trainings() if segment.start.time > save.time)
    if any(start.rewind is not None and start.rewind <= save.iteration for start in starts):
        return {}
    is_last = is_final(path) or save.iteration + 1 == run.max_iteration
    values = run.values_at(*iterations_of_weights(save.iteration, is_last))
    tasks = {series.rpartition("/")[0] for series in run.headlines}
    return checkpoint_metrics({name: values[name] for name in values if name.rpartition("/")[0] in tasks})
