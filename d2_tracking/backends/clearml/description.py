"""What a task says about its job: parameters, the config file, and environment variables."""

from ...journal.records import Config
from ...journal.redaction import Redactor
from .api import Json
from .parameters import SECTION, VARIABLES, Parameters, as_recorded, parameter
from .task import Task

CONFIG_FILE = "config.yaml"


def set_config(task: Task, config: Config) -> None:
    parameters = {key: parameter(key, value) for key, value in config.parameters.items() if key.strip()}
    file = {"name": CONFIG_FILE, "type": "yaml", "value": config.text, "description": _about(config.text)}
    state = task.state("hyperparams", "configuration")
    if task.settings.is_clone:
        held = Parameters(state.get("hyperparams", {}))
        parameters |= held.to_keep()
        _report_lost_edits(task, held, state.get("configuration", {}).get(CONFIG_FILE), config)
    _write(task, state, SECTION, parameters, {CONFIG_FILE: file})


def set_variables(task: Task) -> None:
    """Record the variables that the user has asked for. This process must have the job's environment."""
    redactor = Redactor()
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


def _report_lost_edits(task: Task, held: Parameters, file: Json | None, config: Config) -> None:
    applied = bool(task.target.extra.get("edits_applied"))
    if lost := held.not_in(config.parameters, applied) + ["Args/opts"] * (bool(held.opts) and not applied):
        why = (
            "The script sets them afterwards, or they hold a redacted secret"
            if applied
            else "A writer comes too late for that. Before the model is built, call init_clearml(cfg), "
            "or default_setup inside track"
        )
        task.notify(f"these edits were not applied: {', '.join(lost)}. {why}")
    if file and file.get("description") and file["description"] != _about(file.get("value", "")):
        task.notify(f"edits to {CONFIG_FILE} were not applied. Edit values under Hyperparameters, {SECTION}")
