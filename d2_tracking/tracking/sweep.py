"""Under `wandb agent`: the trial's values, applied to the config. Each rank reads them for itself."""

import sys
from typing import Any

from ..compat import config_edits
from ..compat.configs import Config
from ..observe.events import ConfigChosen
from ..plumbing.literals import to_text
from ..plumbing.messages import logger
from ..recording import edits, trials
from ..recording.job import job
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

    @on(ConfigChosen, may_raise=True)
    def _config_chosen(self, event: ConfigChosen) -> None:
        # A trainer's config may be a copy of one that was set up, and then changed by the script.
        is_done = any(event.cfg is each for each in self._edited) if event.by_setup else self._edited
        if not is_done and (self._is_unchanged or "wandb" not in sys.modules):
            _apply(event.cfg, trials.sweep_values())
            self._edited += [event.cfg] if event.by_setup else []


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
