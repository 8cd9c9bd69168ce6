"""Under clearml-agent: what was edited in the cloned task, applied to the config.

Each rank asks the server itself, so a script that sets up on one rank alone meets no collective.
"""

import ast
import os
import re
import time
from difflib import get_close_matches
from functools import cache
from typing import Any

from detectron2.engine import DefaultTrainer

from ..backends.base import Unavailable
from ..backends.clearml.api import Api
from ..backends.clearml.parameters import SCALED, SECTION, WORLD_SIZE, Parameters, from_text, to_text
from ..capture import adoption
from ..capture.config import flatten
from ..capture.ranks import is_main_process
from ..compat import config_edits, configs
from ..delivery.boundary import contain
from ..journal.redaction import REDACTED, Redactor
from ..plumbing.messages import logger

_PATIENCE_SECONDS = 20
_PLACEHOLDER = re.compile(r"<[A-Za-z_][\w.]*>")  # See `configs.plain`.

_done: list[Any] = []  # The configs that have been set up, edits included.


def apply_at_setup(cfg: Any) -> None:
    """Once for a config, so that what the script computes from the edits afterwards stands."""
    if (task := os.environ.get("CLEARML_TASK_ID")) and not any(cfg is other for other in _done):
        _apply(cfg, task)
        _done.append(cfg)


def apply_unless_set_up(cfg: Any) -> None:
    """A trainer's config may be a copy of the one that was set up."""
    if (task := os.environ.get("CLEARML_TASK_ID")) and not _done:
        _apply(cfg, task)


def _apply(cfg: Any, task: str) -> None:
    parameters = _fetch(task)
    if parameters.opts:
        _merge_opts(cfg, parameters.opts)
    edits = {key: text for key, text in parameters.edits.items() if REDACTED not in text}
    leaves = dict(config_edits.leaves(cfg))
    if SCALED & edits.keys() and WORLD_SIZE in leaves:
        _scale_as_recorded(cfg, leaves, parameters)
    now, redactor, applied = dict(flatten(configs.plain(cfg))), Redactor(), []
    for key, text in edits.items():
        if key in now and text == to_text(now[key]):
            continue
        applied.append(f"{key} = {redactor.value(key, text)}")
        try:
            _set(leaves, key, text, now.get(key))
        except ValueError as error:
            raise ValueError(
                f"ClearML task {task} has {applied[-1]} under Hyperparameters, {SECTION}, but {error}."
            ) from None
    adoption.edits_applied.add(task)
    if applied and is_main_process():
        # As a warning, because the log may not be set up yet.
        logger.warning("Edited in ClearML: %s", "; ".join(applied))


def _set(leaves: dict[str, config_edits.Leaf], key: str, text: str, now: Any) -> None:
    if key not in leaves:
        close = get_close_matches(key, leaves, 1)
        raise ValueError("the config has no such key" + (f" (the closest is {close[0]})" if close else ""))
    if any(mark in text for mark in _PLACEHOLDER.findall(to_text(now))) and not isinstance(now, str):
        raise ValueError("it holds objects that only the config file can make")
    leaf = leaves[key]
    is_interpolation = not leaf.strict and "${" in text and not text.lstrip().startswith(("[", "{"))
    leaf.set(text if is_interpolation else from_text(text, leaf.example(), leaf.strict))


def _scale_as_recorded(cfg: Any, leaves: dict[str, config_edits.Leaf], parameters: Parameters) -> None:
    """The user edited values that were scaled already. Bring the rest there too, or the trainer would
    scale the edits a second time."""
    recorded = parameters.items.get(WORLD_SIZE, {}).get("description", "").rpartition(" ")[2]
    if recorded.isdigit() and int(recorded):
        scaled = dict(config_edits.leaves(DefaultTrainer.auto_scale_workers(cfg, int(recorded))))
        for key in SCALED:
            leaves[key].set(scaled[key].example())


def _merge_opts(cfg: Any, text: str) -> None:
    def complain(error: Exception) -> None:
        raise ValueError(
            "Args/opts of this ClearML task must be a list such as ['SOLVER.BASE_LR', '0.01'], or "
            f"['train.max_iter=90'] for a LazyConfig ({Redactor().text(str(error))})."
        ) from None

    with contain("apply Args/opts", complain):
        config_edits.merge_opts(cfg, [str(word) for word in ast.literal_eval(text)])


@cache
def _fetch(task: str) -> Parameters:
    api, deadline = Api(), time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            api.connect()
            found = api.call("tasks.get_all", id=[task], only_fields=["hyperparams"])["tasks"]
            return Parameters(found[0].get("hyperparams", {}) if found else {})
        except Unavailable as error:
            if time.monotonic() > deadline:
                # Hours of training with other values than those asked for would be worse.
                raise ConnectionError(f"Cannot read the edits of ClearML task {task}: {error}.") from None
            time.sleep(1)
