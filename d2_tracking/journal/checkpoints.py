"""Checkpoint files: fingerprinting them, choosing which to upload, and finding those that a run saved.

A checkpoint is "offered" when it gets a `Checkpoint` record, which makes the uploaders send it.
"""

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
    """Return a text that identifies a checkpoint's content, without reading the whole file.

    It covers the size, a few samples and the tail. torch saves a zip, whose tail lists each member's CRC.
    """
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
    """Return a file's `fingerprint`, reading the file again only if it has changed. Use this for polling."""
    stat = path.stat()
    return _fingerprint_of_version(path, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=1024)
def _fingerprint_of_version(path: Path, size: int, changed: int) -> str:
    """Return a file's `fingerprint`. `size` and `changed` only serve as the cache's key."""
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
    """Return the checkpoint with the highest score, to be uploaded besides those that `is_offered` accepts.

    Return None if a file is named as the best, if the final checkpoint scores highest, or if no file has
    a score, which `scores` shows as 0. A tie goes to the final checkpoint, and otherwise to the first.
    """
    if any(is_named_best(file) for file in scores):
        return None
    scored = filter(scores.get, scores)
    best = max(scored, key=lambda file: (scores[file], is_final(file)), default=None)
    if best is None or is_final(best):
        return None
    return best


def best_to_offer(folder: RunFolder) -> dict[str, Any] | None:
    """Return the run's best checkpoint on disk by its headline metric, as an item of `existing_checkpoints`.

    Return None if `extra_best` chooses none, or if that checkpoint has been offered already.
    """
    run = Overview(folder)
    headline = next(iter(run.headlines), "")
    existing = {Path(each["path"]): each for each in existing_checkpoints(run)}
    best = extra_best({file: each["metrics"].get(headline, 0) for file, each in existing.items()})
    if best is None or fingerprint(best) in {each.fingerprint for each in run.records(Checkpoint)}:
        return None
    return existing[best]


def save_name(file: Path, is_in_output_dir: bool) -> str:
    """Return the name of a checkpoint's `Save`: the file's, or FOLDER%NAME if it is in another folder."""
    return file.name if is_in_output_dir else f"{file.parent.name}%{file.name}"


def existing_checkpoints(run: Overview) -> list[dict[str, Any]]:
    """Return the checkpoints that a run saved and that are still on disk unchanged, the earliest first.

    Each has `name`, `path`, `iteration` and `metrics`.
    """
    found = []
    records = run.records(Checkpoint)
    directory = directory_of(run.folder)
    for save in sorted(run.folder.saves(), key=lambda save: (save.iteration, save.time)):
        record = _record_of(save, records)
        path = _find_file(run.folder, directory, save, record)
        if path is None:
            continue
        recorded = record.metrics if record else {}
        metrics = recorded or _evaluated_metrics(run, save, path)
        found.append({"name": path.stem, "path": str(path), "iteration": save.iteration, "metrics": metrics})
    return found


def _record_of(save: Save, records: list[Checkpoint]) -> Checkpoint | None:
    """Return the latest record that offered a save, or None if it was never offered."""
    name = Path(save.name.rpartition("%")[2]).stem
    for record in reversed(records):
        has_same_content = save.fingerprint in ("", record.fingerprint)
        if record.name == name and record.iteration == save.iteration and has_same_content:
            return record
    return None


def _find_file(run: RunFolder, directory: Path, save: Save, record: Checkpoint | None) -> Path | None:
    """Return the file that holds a save, or None if it is gone. Without a fingerprint, any content counts."""
    expected = record.fingerprint if record else save.fingerprint
    for place in _possible_places(run, directory, save, record):
        for path in (place, set_aside_path(place, run.id)):
            with suppress(OSError):
                if path.exists() and (not expected or expected == cached_fingerprint(path)):
                    return path
    return None


def _possible_places(
    run: RunFolder, directory: Path, save: Save, record: Checkpoint | None
) -> Iterator[Path]:
    """Yield the paths at which a save's file may be, going by its `save_name` and its record."""
    yield directory / save.name
    if record:
        yield Path(os.path.normpath(run.path / record.path))
    folder, is_outside, name = save.name.rpartition("%")
    if is_outside:
        yield directory / folder / name
        yield directory.parent / folder / name
        yield from directory.glob(f"*/{glob.escape(folder)}/{glob.escape(name)}")


def _evaluated_metrics(run: Overview, save: Save, path: Path) -> dict[str, float]:
    """Return the results at a checkpoint's iteration, or none if a later resume has retrained that step."""
    starts = (segment.start for segment in run.folder.trainings() if segment.start.time > save.time)
    if any(start.rewind is not None and start.rewind <= save.iteration for start in starts):
        return {}
    is_last = is_final(path) or save.iteration + 1 == run.max_iteration
    values = run.values_at(*iterations_of_weights(save.iteration, is_last))
    tasks = {series.rpartition("/")[0] for series in run.headlines}
    return checkpoint_metrics({name: values[name] for name in values if name.rpartition("/")[0] in tasks})
