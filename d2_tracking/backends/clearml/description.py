"""What a task says about its job: parameters, the config file, and environment variables."""

from ...journal.records import Config
from ...journal.redaction import redactor
from .api import Json
from .parameters import SECTION, VARIABLES, Parameters, as_recorded, parameter
from .task import Task

CONFIG_FILE = "config.yaml"


def set_config(task: Task, config: Config) -> None:
    parameters = {key: parameter(key, value) for key, value in config.parameters.items() if key.strip()}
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


def set_variables(task: Task) -> None:
    """Record the variables that the user has asked for. This process must have the job's environment."""
    if parameters := {
        name: parameter(name, redactor.value(name, value), VARIABLES)
        for name, value in task.settings.logged_variables().items()
    }:
        _write(task, task.state("hyperparams", "configuration"), VARIABLES, parameters, {})


def _write(task: Task, state: Json, section: str, parameters: Json, files: Json) -> None:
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
    return f"For reading: edit a clone's values under Hyperparameters, {SECTION}. {as_recorded(text)}"
