"""Finding the `Follower` of an output directory, so that a process's writers share one run."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from detectron2.engine import TrainerBase

from ..compat import configs
from ..journal.records import TrackerSettings
from .follower import Follower
from .recorder import Recorder

# Set by `track`: given an output directory or None, the follower that it holds.
holder: Callable[[str | None], Follower] | None = None

_followers: weakref.WeakValueDictionary[str, Follower] = weakref.WeakValueDictionary()
_trainers: weakref.WeakKeyDictionary[Follower, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_latest: Follower | None = None


def normal_form(directory: str | os.PathLike[str]) -> str:
    """A "~" stays, as it does for detectron2, which makes a folder of that name."""
    return str(directory) if "://" in str(directory) else os.path.realpath(directory)


def examine(source: Any) -> tuple[str, Any, Any]:
    """The output directory of a trainer, config or path; then its config and trainer, or None."""
    if isinstance(source, str | os.PathLike):
        if not str(source):
            raise ValueError("source is an empty path. Give a trainer, a config or an output directory.")
        return normal_form(os.path.expanduser(source)), None, None
    trainer = source if isinstance(source, TrainerBase) else None
    cfg = source if configs.is_config(source) else getattr(source, "cfg", None)
    if configs.is_config(cfg) and (directory := configs.output_dir(cfg)):
        return normal_form(directory), cfg, trainer
    if configs.is_config(cfg):
        raise ValueError("The config names no output directory: set OUTPUT_DIR, or train.output_dir.")
    if trainer is not None:
        raise ValueError(
            f"This {type(source).__name__} has no `cfg`. Give its config or output directory instead."
        )
    raise TypeError(
        f"source must be a trainer, a config or an output directory, not {type(source).__name__}."
    )


def for_writer(
    writer: Any, source: Any, tracker: str, naming: TrackerSettings, options: Mapping[str, Any]
) -> Follower:
    directory, cfg, trainer = examine(source)
    follower = holder(directory) if holder else obtain(directory, options, trainer)
    follower.recorder.add_options(options)
    follower.recorder.add_tracker(tracker, naming)
    follower.writers.add(writer)
    if cfg is not None:
        follower.recorder.description.cfg = cfg
    if trainer is not None and follower.attend(trainer):
        _trainers[follower] = weakref.ref(trainer.register_hooks.__self__)  # Hooks hold proxies.
    follower.listen()
    return follower


def for_evaluator(source: Any) -> Follower | None:
    """With no source, the open run's follower; None if there is none."""
    if source is None:
        return holder(None) if holder else _latest
    directory, cfg, _ = examine(source)
    follower = holder(directory) if holder else _followers.get(directory) or obtain(directory, {})
    if follower.recorder.description.cfg is None:
        follower.recorder.description.cfg = cfg
    return follower


def current() -> Follower | None:
    """The follower of the open run, or else of the last one. Starts nothing."""
    return _latest


def make_current(follower: Follower) -> None:
    global _latest
    _latest = follower


def obtain(directory: str, options: Mapping[str, Any], trainer: Any = None) -> Follower:
    """The follower that waits for this training, or else a new one."""
    previous = _followers.get(directory)
    if previous and not _belongs_to_another(previous, trainer):
        return previous
    follower = _followers[directory] = Follower(Recorder(directory, options))
    if previous:
        previous.finish()
    make_current(follower)
    return follower


def _belongs_to_another(follower: Follower, trainer: Any) -> bool:
    """As when a notebook's cell runs again."""
    if follower.spent or not follower.writers:
        return True
    known = _trainers.get(follower)
    return trainer is not None and known is not None and known() is not trainer.register_hooks.__self__
