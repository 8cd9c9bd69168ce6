"""Applying the values of a cloned ClearML task, or of a W&B sweep's trial, to the config.

The values come as text, and take the types of those that they replace. Each rank reads them for itself,
with no collective, since a script may set up a config on one rank alone.
"""

import ast
import os
import re
import sys
from collections.abc import Mapping, Sequence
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

_PLACEHOLDER = re.compile(r"<[A-Za-z_][\w.]*>")  # What `configs.plain` puts in place of an object.


class ApplyEdits(Subscriber):
    """Applies a cloned task's edits to the configs used inside a `track` block that reports to ClearML."""

    order = Order.EDITS
    purpose = "apply the edits"

    def __init__(self, block: Client) -> None:
        self._block = block

    @on(ConfigChosen, may_raise=True)
    def _config_chosen(self, event: ConfigChosen) -> None:
        if "clearml" in self._block.trackers:
            apply_clone(event.cfg, event.by_setup)


def _is_unedited(cfg: Config, by_setup: bool, edited: Sequence[object]) -> bool:
    """Return whether a config has yet to be edited, given the configs that were `edited` at their set-up.

    Each is edited only once, so that values which the script then computes from the edits are kept. A
    trainer's config, which is not `by_setup`, may be a copy of any of them.
    """
    if by_setup:
        return not any(cfg is other for other in edited)
    return not edited


def apply_clone(cfg: Config, by_setup: bool) -> None:
    """Under clearml-agent, apply the task's edits: its variables, `Args/opts`, then its config values."""
    task = os.environ.get("CLEARML_TASK_ID")
    if not task or not _is_unedited(cfg, by_setup, job.adoption.edited_configs):
        return
    parameters = trials.clearml_clone(task).parameters
    os.environ.update(_without_redacted(parameters.edited_variables))
    if parameters.opts:
        _merge_opts(cfg, parameters.opts)
    texts = _without_redacted(parameters.edits)
    leaves = dict(configs.leaves(cfg))
    if SCALED & texts.keys() and WORLD_SIZE in leaves:
        _scale_as_recorded(cfg, leaves, parameters)
    complaint = f"ClearML task {task} has {{}} under Hyperparameters, {SECTION}, but {{}}."
    _apply_values(cfg, texts, "Edited in ClearML", complaint)
    job.adoption.edited_tasks.add(task)
    if by_setup:
        job.adoption.edited_configs.append(cfg)


def _without_redacted(texts: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in texts.items() if REDACTED not in text}


def _scale_as_recorded(cfg: Config, leaves: dict[str, configs.Leaf], parameters: Parameters) -> None:
    """Auto-scale the config for the number of GPUs that the original task has recorded.

    A task shows the values after `DefaultTrainer`'s scaling, so its edits are scaled already. Without this,
    the trainer would scale them a second time.
    """
    description = parameters.items.get(WORLD_SIZE, {}).get("description", "")
    recorded = description.rpartition(" ")[2]  # A parameter's description ends with its recorded value.
    if recorded.isdigit() and int(recorded):
        scaled = dict(configs.leaves(DefaultTrainer.auto_scale_workers(cfg, int(recorded))))
        for key in SCALED:
            leaves[key].set(scaled[key].example())


def _merge_opts(cfg: Config, text: str) -> None:
    """Merge the `Args/opts` of a task from `Task.init` into the config. Raises ValueError if that fails."""

    def refuse(error: Exception) -> None:
        raise ValueError(
            "Args/opts of this ClearML task must be a list such as ['SOLVER.BASE_LR', '0.01'], or "
            f"['train.max_iter=90'] for a LazyConfig ({redact(str(error))})."
        ) from None

    with log_errors("apply Args/opts", refuse):
        configs.merge_opts(cfg, [str(word) for word in ast.literal_eval(text)])


class ApplySweep(Subscriber):
    """Writes a W&B sweep's values into each config that the script sets up.

    A script that imports wandb may read `wandb.config` itself. So the keys that its config lacks are left to
    the script. If it has also entered `track` itself, all keys are.

    Args:
        is_unchanged: whether the script runs under `d2-tracking run`.
    """

    order = Order.EDITS
    purpose = "apply the sweep's values"

    def __init__(self, is_unchanged: bool) -> None:
        self._is_unchanged = is_unchanged
        self._edited: list[Config] = []

    @on(ConfigChosen, may_raise=True)
    def _config_chosen(self, event: ConfigChosen) -> None:
        if "wandb" in sys.modules and not self._is_unchanged:
            return
        if _is_unedited(event.cfg, event.by_setup, self._edited):
            _apply_trial(event.cfg, trials.sweep_values())
            if event.by_setup:
                self._edited.append(event.cfg)


def _apply_trial(cfg: Config, values: dict[str, Any]) -> None:
    """Apply a trial's values to the config. An unknown key is an error, unless the script may read it."""
    leaves = dict(configs.leaves(cfg))
    flags = {word.partition("=")[0] for word in sys.argv[1:]}
    texts = {}
    for key, value in values.items():
        script_may_read = "wandb" in sys.modules or f"--{key}" in flags
        if key in leaves or not script_may_read:
            texts[key] = to_text(value)
    _apply_values(cfg, texts, "From W&B's sweep", "W&B's sweep has {}, but {}.")


def _apply_values(cfg: Config, texts: Mapping[str, str], heading: str, complaint: str) -> None:
    """Set the values of these dotted keys, and log the changes under a heading.

    Raises ValueError with `complaint`, whose two fields take the edit and what is wrong with it.
    """
    leaves = dict(configs.leaves(cfg))
    current = dict(flatten(configs.plain(cfg)))
    applied = []
    for key, text in texts.items():
        if key in current and text == to_text(current[key]):
            continue
        applied.append(f"{key} = {redactor.value(key, text)}")
        try:
            _set(leaves, key, text, current.get(key))
        except ValueError as error:
            raise ValueError(complaint.format(applied[-1], error)) from None
    if applied and job.ranks.is_main:
        # As a warning, because the log may not be set up yet.
        logger.warning("%s: %s", heading, "; ".join(applied))


def _set(leaves: dict[str, configs.Leaf], key: str, text: str, current: Any) -> None:
    """Set one key of the config from a text. Raises ValueError with a clause that says what is wrong."""
    if key not in leaves:
        closest = get_close_matches(key, leaves, 1)
        hint = f" (the closest is {closest[0]})" if closest else ""
        raise ValueError(f"the config has no such key{hint}")
    placeholders = _PLACEHOLDER.findall(to_text(current))
    if any(placeholder in text for placeholder in placeholders) and not isinstance(current, str):
        raise ValueError("it holds objects that only the config file can make")
    leaf = leaves[key]
    is_interpolation = not leaf.strict and "${" in text and not text.lstrip().startswith(("[", "{"))
    if is_interpolation:
        leaf.set(text)
    else:
        leaf.set(from_text(text, leaf.example(), leaf.strict))
