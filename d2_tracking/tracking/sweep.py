"""Under `wandb agent`: the trial's values, applied to the config. Each rank reads them for itself."""

import os
import sys
from pathlib import Path
from typing import Any

import yaml

from ..analysis.redacted_config import flatten
from ..backends import SWEEP_VALUES
from ..compat import config_edits
from ..compat.configs import Config
from ..observe.events import ConfigChosen, TrainingStarted
from ..plumbing.literals import to_text
from ..plumbing.messages import logger, warn_once
from ..recording import edits
from ..recording.job import job
from ..recording.notices import RunUsed
from ..recording.subscribers import Order, Subscriber, on


class ApplySweep(Subscriber):
    """Writes a W&B sweep's values into each config that the script sets up.

    `is_unchanged` says that the script runs under `d2-tracking run`. A script that imports wandb may read
    `wandb.config` itself. So the keys that its config lacks are left to it, and all keys if it has also
    entered `track` itself.
    """

    order, purpose = Order.EDITS, "apply the sweep's values"

    def __init__(self, is_unchanged: bool) -> None:
        self._is_unchanged = is_unchanged
        self._edited: list[Config] = []
        self._has_applied = False

    @on(ConfigChosen, may_raise=True)
    def _config_chosen(self, event: ConfigChosen) -> None:
        # A trainer's config may be a copy of one that was set up, and then changed by the script.
        is_done = any(event.cfg is each for each in self._edited) if event.by_setup else self._edited
        if not is_done and (self._is_unchanged or "wandb" not in sys.modules):
            _apply(event.cfg, _values(os.environ[SWEEP_VALUES]))
            self._edited += [event.cfg] if event.by_setup else []
            self._has_applied = True

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        if job.is_main and not self._has_applied and "wandb" not in sys.modules:
            warn_once(
                "The sweep's values were not applied, since the script has given no config to default_setup "
                "or DefaultTrainer."
            )

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        trials = {each.start.trackers.get("wandb", {}).get("id") for each in event.folder.trainings()}
        if others := trials - {None, os.environ.get("WANDB_RUN_ID")}:
            warn_once(
                f"This trial has resumed the W&B run {min(map(str, others))}, whose scores the sweep will "
                "take for this trial's. Give each trial its own output directory, or leave out --resume."
            )


def _apply(cfg: Config, values: dict[str, Any]) -> None:
    known, flags = dict(config_edits.leaves(cfg)), {word.partition("=")[0] for word in sys.argv[1:]}
    texts = {
        key: to_text(value)
        for key, value in values.items()
        if key in known or not ("wandb" in sys.modules or f"--{key}" in flags)
    }
    applied = edits.apply(cfg, texts, "W&B's sweep has {}, but {}.")
    if applied and job.is_main:
        # As a warning, because the log may not be set up yet.
        logger.warning("From W&B's sweep: %s", applied)


def _values(file: str) -> dict[str, Any]:
    """Return them by dotted key. A sweep may also nest its parameters."""
    try:
        found = yaml.safe_load(Path(file).read_bytes())
        return dict(flatten({key: each["value"] for key, each in found.items() if key != "wandb_version"}))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{SWEEP_VALUES} names {file}, but a sweep's values cannot be read from that ({error!r}). "
            "Every machine of the job must see the file that `wandb agent` writes."
        ) from None
