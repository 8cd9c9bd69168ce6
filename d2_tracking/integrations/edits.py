"""Applying the values of a cloned ClearML task, or of a W&B sweep's trial, to the config.

They come as text, and get the types that the config has. Each rank reads them for itself, so a script that
sets up on one rank alone meets no collective.
"""

import ast
import os
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from detectron2.engine import DefaultTrainer

from ..analysis.redacted_config import flatten
from ..backends.clearml.description import SCALED, SECTION, WORLD_SIZE, Parameters
from ..core import trials
from ..core.clients import Client
from ..core.dispatcher import Order, Subscriber, on
from ..core.job import job
from ..delivery.faults import log_errors
from ..journal.redaction import REDACTED, redact, redactor
from ..upstream import configs
from ..upstream.configs import Config
from ..upstream.events import ConfigChosen
from ..util import from_text, logger, to_text

_PLACEHOLDER = re.compile(r"<[A-Za-z_][\w.]*>")  # See `configs.plain`.


class ApplyEdits(Subscriber):
    """Edits the configs that are used inside a `track` block, if that reports to ClearML."""

    order, purpose = Order.EDITS, "apply the edits"

    def __init__(self, block: Client) -> None:
        self._block = block

    @on(ConfigChosen, may_raise=True)
    def _config_chosen(self, event: ConfigChosen) -> None:
        if "clearml" not in self._block.trackers:
            return
        if event.by_setup:
            apply_at_setup(event.cfg)
        elif (task := os.environ.get("CLEARML_TASK_ID")) and not job.adoption.edited_configs:
            # A trainer's config may be a copy of one that was set up and edited.
            _apply_clone(event.cfg, task)


def apply_at_setup(cfg: Config) -> None:
    """Edit a config once, so that what the script computes from the edits afterwards stands."""
    done = job.adoption.edited_configs
    if (task := os.environ.get("CLEARML_TASK_ID")) and not any(cfg is other for other in done):
        _apply_clone(cfg, task)
        done.append(cfg)


def _apply_clone(cfg: Config, task: str) -> None:
    """Under clearml-agent, apply what was edited in the cloned task to the config."""
    parameters = trials.clearml_clone(task).parameters
    os.environ.update(
        {name: text for name, text in parameters.edited_variables.items() if REDACTED not in text}
    )
    if parameters.opts:
        _merge_opts(cfg, parameters.opts)
    texts = {key: text for key, text in parameters.edits.items() if REDACTED not in text}
    leaves = dict(configs.leaves(cfg))
    if SCALED & texts.keys() and WORLD_SIZE in leaves:
        _scale_as_recorded(cfg, leaves, parameters)
    complaint = f"ClearML task {task} has {{}} under Hyperparameters, {SECTION}, but {{}}."
    _apply_values(cfg, texts, "Edited in ClearML", complaint)
    job.adoption.edited_tasks.add(task)


def _scale_as_recorded(cfg: Config, leaves: dict[str, configs.Leaf], parameters: Parameters) -> None:
    """Scale the config for the recorded number of GPUs, or the trainer would scale the edits once more."""
    recorded = parameters.items.get(WORLD_SIZE, {}).get("description", "").rpartition(" ")[2]
    if recorded.isdigit() and int(recorded):
        scaled = dict(configs.leaves(DefaultTrainer.auto_scale_workers(cfg, int(recorded))))
        for key in SCALED:
            leaves[key].set(scaled[key].example())


def _merge_opts(cfg: Config, text: str) -> None:
    def complain(error: Exception) -> None:
        raise ValueError(
            "Args/opts of this ClearML task must be a list such as ['SOLVER.BASE_LR', '0.01'], or "
            f"['train.max_iter=90'] for a LazyConfig ({redact(str(error))})."
        ) from None

    with log_errors("apply Args/opts", complain):
        configs.merge_opts(cfg, [str(word) for word in ast.literal_eval(text)])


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
            _apply_trial(event.cfg, trials.sweep_values())
            self._edited += [event.cfg] if event.by_setup else []


def _apply_trial(cfg: Config, values: dict[str, Any]) -> None:
    """Under `wandb agent`, apply the trial's values to the config."""
    known, flags = dict(configs.leaves(cfg)), {word.partition("=")[0] for word in sys.argv[1:]}
    texts = {
        key: to_text(value)
        for key, value in values.items()
        if key in known or not ("wandb" in sys.modules or f"--{key}" in flags)
    }
    _apply_values(cfg, texts, "From W&B's sweep", "W&B's sweep has {}, but {}.")


def _apply_values(cfg: Config, texts: Mapping[str, str], heading: str, complaint: str) -> None:
    """Set the values of these dotted keys, and log the changes under a heading.

    Raises ValueError with `complaint`, whose two fields take the edit and what is wrong with it.
    """
    leaves, now = dict(configs.leaves(cfg)), dict(flatten(configs.plain(cfg)))
    applied = []
    for key, text in texts.items():
        if key in now and text == to_text(now[key]):
            continue
        applied.append(f"{key} = {redactor.value(key, text)}")
        try:
            _set(leaves, key, text, now.get(key))
        except ValueError as error:
            raise ValueError(complaint.format(applied[-1], error)) from None
    if applied and job.ranks.is_main:
        # As a warning, because the log may not be set up yet.
        logger.warning("%s: %s", heading, "; ".join(applied))


def _set(leaves: dict[str, configs.Leaf], key: str, text: str, now: Any) -> None:
    if key not in leaves:
        close = get_close_matches(key, leaves, 1)
        raise ValueError("the config has no such key" + (f" (the closest is {close[0]})" if close else ""))
    if any(mark in text for mark in _PLACEHOLDER.findall(to_text(now))) and not isinstance(now, str):
        raise ValueError("it holds objects that only the config file can make")
    leaf = leaves[key]
    is_interpolation = not leaf.strict and "${" in text and not text.lstrip().startswith(("[", "{"))
    leaf.set(text if is_interpolation else from_text(text, leaf.example(), leaf.strict))
