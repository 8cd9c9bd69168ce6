"""Writes a job's config and environment variables to a task's hyperparameters, and finds a user's edits.

A parameter's name is its dotted key, and its value is a `str` as it is, or else a `repr`. Its description
holds the value as it was recorded, and survives both cloning and editing. So a parameter has been edited if
its value no longer matches its description.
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
    WORLD_SIZE,
    "SOLVER.IMS_PER_BATCH",
    "SOLVER.BASE_LR",
    "SOLVER.MAX_ITER",
    "SOLVER.WARMUP_ITERS",
    "SOLVER.STEPS",
    "SOLVER.CHECKPOINT_PERIOD",
    "TEST.EVAL_PERIOD",
}


def set_config(task: TaskClient, config: Config) -> None:
    """Write the config to the task, as parameters and as a file. A clone keeps its edited parameters."""
    parameters = {key: _parameter(key, value) for key, value in config.parameters.items() if key.strip()}
    description = _file_description(config.text)
    file = {"name": CONFIG_FILE, "type": "yaml", "value": config.text, "description": description}
    state = task.state("hyperparams", "configuration")
    if task.settings.is_clone:
        parameters |= Parameters(state.get("hyperparams", {})).to_keep()
        stored = state.get("configuration", {}).get(CONFIG_FILE, {})
        if stored.get("description") not in (None, "", _file_description(stored.get("value", ""))):
            task.notify(
                f"edits to {CONFIG_FILE} were not applied. Edit values under Hyperparameters, {SECTION}"
            )
    _write(task, state, SECTION, parameters, {CONFIG_FILE: file})


def set_variables(task: TaskClient) -> None:
    """Record the variables that the user has asked for. This process must have the job's environment."""
    parameters = {
        name: _parameter(name, redactor.value(name, value), _VARIABLES)
        for name, value in task.settings.logged_variables().items()
    }
    if parameters:
        _write(task, task.state("hyperparams", "configuration"), _VARIABLES, parameters, {})


def _write(task: TaskClient, state: Json, section: str, parameters: Json, files: Json) -> None:
    """Replace one section of the task's hyperparameters, and add or replace configuration objects."""
    if state["status"] in ("created", "queued", "in_progress"):
        if parameters:
            items = list(parameters.values())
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


def _file_description(text: str) -> str:
    return f"For reading: edit a clone's values under Hyperparameters, {SECTION}. {_as_recorded(text)}"


def _parameter(key: str, value: Any, section: str = SECTION) -> Json:
    text = to_text(value)
    return {
        "section": section,
        "name": key,
        "value": text,
        "type": type(value).__name__,
        "description": _as_recorded(text),
    }


def _as_recorded(text: str) -> str:
    """Return the description of an unedited value: the value if it is short and plain, or its checksum."""
    text = text.strip()
    if len(text) <= 80 and text.isascii() and text.isprintable():
        return f"Recorded as {text}".strip()
    return f"Recorded with checksum {digest(text)}"


class Parameters:
    """A task's parameters and the user's edits to them, read from the task's `hyperparams`.

    `items` has the config's parameters as the server stores them. `edits` and `edited_variables` have the
    text of each edited value, by name. `opts` is the text of detectron2's trailing arguments, or "".
    """

    def __init__(self, sections: Mapping[str, Mapping[str, Json]]) -> None:
        self.items = {item["name"]: item for item in sections.get(SECTION, {}).values()}
        self.edits = _edited(sections.get(SECTION, {}))
        self.edited_variables = _edited(sections.get(_VARIABLES, {}))
        # Where the SDK's own `Task.init` keeps detectron2's trailing arguments. It never replays them.
        self.opts = _text_of(sections.get("Args", {}).get("opts", {})).strip()
        if self.opts in ("[]", "None"):
            self.opts = ""

    def to_keep(self) -> dict[str, Json]:
        """Return the parameters that must not be overwritten, so that a clone of this task repeats the run.

        These are the edited ones, and all of `SCALED` if one of those is edited.
        """
        keys = set(self.edits)
        if keys & SCALED:
            keys |= SCALED
        return {key: item for key, item in self.items.items() if key in keys}

    def not_in(self, config: Mapping[str, Any], applied: bool) -> list[str]:
        """Return the keys of the edits that a config lacks.

        If the edits were `applied`, values that `DefaultTrainer` has since scaled do not count as lacking.
        """
        is_rescaled = applied and to_text(config.get(WORLD_SIZE)) != _text_of(self.items.get(WORLD_SIZE, {}))
        lacking = []
        for key, text in self.edits.items():
            if is_rescaled and key in SCALED:
                continue
            if key not in config or not means(text, config[key]):
                lacking.append(key)
        return sorted(lacking)


def _text_of(item: Json) -> str:
    return str(item.get("value", ""))


def _edited(section: Mapping[str, Json]) -> dict[str, str]:
    """Return the text of each parameter in a section that no longer has its recorded value."""
    edited = [item for item in section.values() if item.get("description") != _as_recorded(_text_of(item))]
    return {item["name"]: _text_of(item) for item in edited}


def means(text: str, value: Any) -> bool:
    """Return whether a parameter's text stands for this value of a config."""
    with suppress(ValueError):
        if text == to_text(value):
            return True
        parsed = from_text(text, value, strict=False)
        return bool(_tuples_as_lists(parsed) == _tuples_as_lists(value))
    return False


def _tuples_as_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_tuples_as_lists(item) for item in value]
    return value
