"""Reading the values that a ClearML clone or a W&B sweep gives this job, and refusing to train with others.

The tracker shows those values beside the job's scores, and an optimizer ranks the values by the scores.
"""

import ast
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..analysis.redacted_config import flatten
from ..backends import SWEEP_VALUES
from ..backends.base import Unavailable
from ..backends.clearml.api import Api
from ..backends.clearml.description import SCALED, WORLD_SIZE, Parameters, means
from ..upstream import clearml_sdk, configs
from ..upstream.events import CheckpointLoaded, TrainingStarted
from ..util import to_text
from .clients import Setup, normal_form
from .dispatcher import Order, Subscriber, on
from .placement import Placement

_PATIENCE_SECONDS = 20
_OPTIMIZER_TAG = "optimization"  # ClearML's optimizer gives it to each of its trials.


@dataclass(frozen=True)
class Clone:
    """The ClearML task that an agent or a local optimizer runs."""

    parameters: Parameters
    is_trial: bool  # Whether ClearML's optimizer has made it.


class TrialChecks(Subscriber):
    """Fails a ClearML clone or a W&B sweep's trial before its first step, if its scores would mislead.

    They would if it trained with other values than the tracker shows, or resumed another job's checkpoint.
    """

    order = Order.EDITS
    purpose = "check the trial"

    def __init__(self, setup: Setup, placement: Placement) -> None:
        self._setup = setup
        self._placement = placement
        self._has_passed = False  # A trial's later trainings, as in a second stage, may differ.

    @on(CheckpointLoaded, may_raise=True)
    def _loaded(self, event: CheckpointLoaded) -> None:
        if not event.resumes:
            return
        # A clone that is no optimizer's trial may be meant to train a task for longer.
        task = self._cloned_task()
        if task and clearml_clone(task).is_trial:
            self._check_resume(event.file, "clearml", task)
        if os.environ.get(SWEEP_VALUES) and self._reports_to("wandb"):
            self._check_resume(event.file, "wandb", os.environ.get("WANDB_RUN_ID"))

    @on(TrainingStarted, may_raise=True)
    def _started(self, event: TrainingStarted) -> None:
        task = self._cloned_task()
        is_in_sweep = os.environ.get(SWEEP_VALUES) and (
            self._setup.clients.block or self._reports_to("wandb")
        )
        if self._has_passed or not (task or is_in_sweep):
            return
        cfg = self._setup.config_of(self._setup.directory_in_use(), event.loop)
        config = dict(flatten(configs.plain(cfg or {})))
        if task:
            _check_clone(task, config, is_applied=task in self._setup.adoption.edited_tasks)
        if is_in_sweep:
            _check_sweep(config)
        self._has_passed = True

    def _cloned_task(self) -> str | None:
        """Return the id of the ClearML task that this job was started for, if the job reports to ClearML."""
        return os.environ.get("CLEARML_TASK_ID") if self._reports_to("clearml") else None

    def _reports_to(self, tracker: str) -> bool:
        return self._setup.records() and any(tracker in client.trackers for client in self._setup.clients)

    def _check_resume(self, checkpoint: Path, tracker: str, trial: str | None) -> None:
        """Raise ValueError unless the checkpoint is the trial's own, as after the trial was queued again."""
        output_dir = self._setup.clients.output_dir(normal_form(checkpoint.parent))
        run, _ = self._placement.last_saver(output_dir)
        trainings = run.trainings() if run else []
        trained_by = {segment.start.trackers.get(tracker, {}).get("id") for segment in trainings}
        if trained_by != {trial}:
            raise ValueError(
                f"This trial would resume {checkpoint}, and report another job's scores as its own. "
                "Give each trial its own output directory, or leave out --resume."
            )


@cache
def clearml_clone(task: str) -> Clone:
    """Fetch a task's parameters and tags from ClearML. Raises ConnectionError if the server stays down."""
    api = Api()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with clearml_sdk.side_effects_undone():
                api.connect()
            tasks = api.call("tasks.get_all", id=[task], only_fields=["hyperparams", "tags"])["tasks"]
            found = tasks[0] if tasks else {}
            return Clone(Parameters(found.get("hyperparams", {})), _OPTIMIZER_TAG in found.get("tags", ()))
        except Unavailable as error:
            if time.monotonic() > deadline:
                # Hours of training with other values than those asked for would be worse.
                raise ConnectionError(f"Cannot read the edits of ClearML task {task}: {error}.") from None
            time.sleep(1)


def sweep_values() -> dict[str, Any]:
    """Return the values of a W&B sweep's trial by dotted key. A sweep may also nest its parameters."""
    file = os.environ[SWEEP_VALUES]
    try:
        found = yaml.safe_load(Path(file).read_bytes())
        return dict(flatten({key: each["value"] for key, each in found.items() if key != "wandb_version"}))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{SWEEP_VALUES} names {file}, but a sweep's values cannot be read from that ({error!r}). "
            "Every machine of the job must see the file that `wandb agent` writes."
        ) from None


def _check_clone(task: str, config: dict[str, Any], is_applied: bool) -> None:
    """Raise ValueError if the task has edits that the flattened config or the environment lacks.

    `is_applied` says that we have applied the edits to a config.
    """
    edits = clearml_clone(task).parameters
    lost = edits.not_in(config, is_applied)
    lost += [name for name, text in edits.edited_variables.items() if os.environ.get(name) != text]
    if edits.opts and not is_applied and not _is_on_command_line(edits.opts):
        lost.append("Args/opts")
    if not lost:
        return
    if is_applied:
        cure = (
            "The script sets them afterwards, or they hold a redacted secret. Change that, or undo the edits"
        )
    else:
        cure = (
            "A writer comes too late to apply them. Start the script with `d2-tracking run --to clearml`, "
            "or call d2_tracking.init_clearml(cfg) before the model is built"
        )
    raise ValueError(f"ClearML task {task} has edits that training would not use: {', '.join(lost)}. {cure}.")


def _is_on_command_line(opts: str) -> bool:
    """Return whether the command line ends with these config overrides, given as the text of a list."""
    with suppress(ValueError, SyntaxError, TypeError):
        words = [str(word) for word in ast.literal_eval(opts)]
        return sys.argv[-len(words) :] == words
    return False


def _check_sweep(config: dict[str, Any]) -> None:
    """Raise ValueError if the sweep has values that neither the flattened config nor the command line has."""
    if "wandb" in sys.modules:
        return  # What the script makes of `wandb.config` is its own affair.
    command = " ".join(sys.argv[1:])
    lost = []
    for key, value in sweep_values().items():
        if config.get(WORLD_SIZE) and key in SCALED:
            continue  # `DefaultTrainer` scales this value to the number of ranks.
        is_used = means(to_text(value), config[key]) if key in config else key in command
        if not is_used:
            lost.append(key)
    if lost:
        raise ValueError(
            f"W&B's sweep has values that training would not use: {', '.join(lost)}. Start the script with "
            "`d2-tracking run --to wandb`, let it call default_setup, and have it set none of them."
        )
