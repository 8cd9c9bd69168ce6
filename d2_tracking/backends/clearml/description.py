"""What a task says about its job: parameters, the config file, and environment variables.

A parameter's name is its dotted key, and its value is a `str` as it is, or else a `repr`. Its description
holds the value as it was recorded, and survives both cloning and editing. That shows what a user has edited.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...journal.records import Config
from ...journal.redaction import redactor
from ...util import digest, from_text, to_text
from .api import Json
from .task import TaskClient

CONFIG_FILE = "config.yaml"

SECTION = "Config"
_VARIABLES = "Environment"  # The SDK's section for environment variables.
WORLD_SIZE = "SOLVER.REFERENCE_WORLD_SIZE"
# `DefaultTrainer` scales these to the number of ranks, so their values have a meaning only together.
SCALED = {
    *(WORLD_SIZE, "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS"),
    *("SOLVER.STEPS", "SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD"),
}


def set_config(task: TaskClient, config: Config) -> None:
    parameters = {key: _parameter(key, value) for key, value in config.parameters.items() if key.strip()}
    file = {"name": CONFIG_FILE, "type": "yaml", "value": config.text, "description": _about(config.text)}
    state = task.state("hyperparams", "configuration")
    if task.settings.is_clone:
        parameters |= Parameters(state.get("hyperparams", {})).to_keep()
        held = state.get("configuration", {}).get(CONFIG_FILE, {})
        if held.get("description") not in (None, "", _about(held.get("value", ""))):
            task.notify(
                f"edits to {CONFIG_FILE} were not applied. Edit values under Hyperparameters, {SECTION}"
            )
    _write(task, state, SECTION, parameters, {CONFIG_FILE: file})


def set_variables(task: TaskClient) -> None:
    """Record the variables that the user has asked for. This process must have the job's environment."""
    if parameters := {
        name: _parameter(name, redactor.value(name, value), _VARIABLES)
        for name, value in task.settings.logged_variables().items()
    }:
        _write(task, task.state("hyperparams", "configuration"), _VARIABLES, parameters, {})


def _write(task: TaskClient, state: Json, section: str, parameters: Json, files: Json) -> None:
    if state["status"] in ("created", "queued", "in_progress"):
        if items := list(parameters.values()):
            task.call("tasks.edit_hyper_params", hyperparams=items, replace_hyperparams="section", force=True)
        if files:
            task.call("tasks.edit_configuration", configuration=list(files.values()), force=True)
        return
    # An ended task accepts only the edit that replaces whole fields, which could undo a concurrent one.
    task.call(
        "tasks.edit",
        force=True,
        hyperparams=state.get("hyperparams", {}) | {section: parameters},
        configuration=state.get("configuration", {}) | files,
    )


def _about(text: str) -> str:
    return f"For reading: edit a clone's values under Hyperparameters, {SECTION}. {_as_recorded(text)}"


def _parameter(key: str, value: Any, section: str = SECTION) -> Json:
    text = to_text(value)
    about = {"type": type(value).__name__, "description": _as_recorded(text)}
    return {"section": section, "name": key, "value": text, **about}


def _as_recorded(text: str) -> str:
    text = text.strip()
    if len(text) <= 80 and text.isascii() and text.isprintable():
        return f"Recorded as {text}".strip()
    return f"Recorded with checksum {digest(text)}"


class Parameters:
    """A task's parameters, from its `hyperparams`."""

    def __init__(self, sections: Mapping[str, Mapping[str, Json]]) -> None:
        self.items = {item["name"]: item for item in sections.get(SECTION, {}).values()}
        self.texts = {key: str(item.get("value", "")) for key, item in self.items.items()}
        self.edits = _edited(sections.get(SECTION, {}))
        self.edited_variables = _edited(sections.get(_VARIABLES, {}))
        # Where the SDK's own `Task.init` keeps detectron2's trailing arguments. It never replays them.
        self.opts = str(sections.get("Args", {}).get("opts", {}).get("value", "")).strip()
        self.opts = "" if self.opts in ("[]", "None") else self.opts

    def to_keep(self) -> dict[str, Json]:
        """What must outlive this run for a clone of it to repeat it."""
        keys = self.edits.keys() | (SCALED if SCALED & self.edits.keys() else set())
        return {key: item for key, item in self.items.items() if key in keys}

    def not_in(self, config: Mapping[str, Any], applied: bool) -> list[str]:
        """The edits that a config lacks. Scaling explains a difference only if they were `applied`."""
        rescaled = applied and to_text(config.get(WORLD_SIZE)) != self.texts.get(WORLD_SIZE)
        return sorted(
            key
            for key, text in self.edits.items()
            if not (rescaled and key in SCALED) and not (key in config and means(text, config[key]))
        )


def _edited(section: Mapping[str, Json]) -> dict[str, str]:
    texts = [(item, str(item.get("value", ""))) for item in section.values()]
    return {item["name"]: text for item, text in texts if item.get("description") != _as_recorded(text)}


def means(text: str, value: Any) -> bool:
    """Return whether a parameter's text stands for this value of a config."""
    with suppress(ValueError):
        return text == to_text(value) or _listed(from_text(text, value, strict=False)) == _listed(value)
    return False


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
