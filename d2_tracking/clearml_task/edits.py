"""Under clearml-agent: what was edited in the cloned task, applied to the config.

Each rank asks the server itself, so a script that sets up on one rank alone meets no collective.
"""

import ast
import os

from detectron2.engine import DefaultTrainer

from ..backends.clearml.parameters import SCALED, SECTION, WORLD_SIZE, Parameters
from ..compat import config_edits
from ..compat.configs import Config
from ..delivery.boundary import contain
from ..journal.redaction import REDACTED, redact
from ..observe.events import ConfigChosen
from ..plumbing.messages import logger
from ..recording import edits, trials
from ..recording.clients import Client
from ..recording.job import job
from ..recording.subscribers import Order, Subscriber, on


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
            _apply(event.cfg, task)  # A trainer's config may be a copy of one that was set up and edited.


def apply_at_setup(cfg: Config) -> None:
    """Edit a config once, so that what the script computes from the edits afterwards stands."""
    done = job.adoption.edited_configs
    if (task := os.environ.get("CLEARML_TASK_ID")) and not any(cfg is other for other in done):
        _apply(cfg, task)
        done.append(cfg)


def _apply(cfg: Config, task: str) -> None:
    parameters = trials.clearml_clone(task).parameters
    os.environ.update(
        {name: text for name, text in parameters.edited_variables.items() if REDACTED not in text}
    )
    if parameters.opts:
        _merge_opts(cfg, parameters.opts)
    texts = {key: text for key, text in parameters.edits.items() if REDACTED not in text}
    leaves = dict(config_edits.leaves(cfg))
    if SCALED & texts.keys() and WORLD_SIZE in leaves:
        _scale_as_recorded(cfg, leaves, parameters)
    applied = edits.apply(
        cfg, texts, f"ClearML task {task} has {{}} under Hyperparameters, {SECTION}, but {{}}."
    )
    job.adoption.edited_tasks.add(task)
    if applied and job.is_main:
        # As a warning, because the log may not be set up yet.
        logger.warning("Edited in ClearML: %s", applied)


def _scale_as_recorded(cfg: Config, leaves: dict[str, config_edits.Leaf], parameters: Parameters) -> None:
    """Scale the config for the recorded number of GPUs, or the trainer would scale the edits once more."""
    recorded = parameters.items.get(WORLD_SIZE, {}).get("description", "").rpartition(" ")[2]
    if recorded.isdigit() and int(recorded):
        scaled = dict(config_edits.leaves(DefaultTrainer.auto_scale_workers(cfg, int(recorded))))
        for key in SCALED:
            leaves[key].set(scaled[key].example())


def _merge_opts(cfg: Config, text: str) -> None:
    def complain(error: Exception) -> None:
        raise ValueError(
            "Args/opts of this ClearML task must be a list such as ['SOLVER.BASE_LR', '0.01'], or "
            f"['train.max_iter=90'] for a LazyConfig ({redact(str(error))})."
        ) from None

    with contain("apply Args/opts", complain):
        config_edits.merge_opts(cfg, [str(word) for word in ast.literal_eval(text)])
