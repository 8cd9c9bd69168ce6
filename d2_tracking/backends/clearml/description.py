"""What a task says about its job: parameters, the config file, and the script that an agent would run."""

import os
import re
import shlex
import sys
from pathlib import Path

from ...journal.records import Config, Origin
from ...journal.redaction import REDACTED
from .api import Json
from .packages import requirements
from .parameters import SECTION, Parameters, as_recorded, parameter
from .task import Task

CONFIG_FILE = "config.yaml"


def set_config(task: Task, config: Config) -> None:
    parameters = {key: parameter(key, value) for key, value in config.parameters.items() if key.strip()}
    file = {"name": CONFIG_FILE, "type": "yaml", "value": config.text, "description": _about(config.text)}
    state = task.state("hyperparams", "configuration")
    if task.target.extra.get("agent"):
        held = Parameters(state.get("hyperparams", {}))
        parameters |= held.to_keep()
        _report_lost_edits(task, held, state.get("configuration", {}).get(CONFIG_FILE), config)
    if state["status"] in ("created", "queued", "in_progress"):
        if items := list(parameters.values()):
            task.call("tasks.edit_hyper_params", hyperparams=items, replace_hyperparams="section", force=True)
        task.call("tasks.edit_configuration", configuration=[file], force=True)
        return
    # An ended task accepts only the edit that replaces whole fields, which could undo a concurrent one.
    task.call(
        "tasks.edit",
        force=True,
        hyperparams=state.get("hyperparams", {}) | {SECTION: parameters},
        configuration=state.get("configuration", {}) | {CONFIG_FILE: file},
    )


def _about(text: str) -> str:
    return f"For reading: edit a clone's values under Hyperparameters, {SECTION}. {as_recorded(text)}"


def _report_lost_edits(task: Task, held: Parameters, file: Json | None, config: Config) -> None:
    applied = bool(task.target.extra.get("edits_applied"))
    notices = []
    if lost := held.not_in(config.parameters, applied) + ["Args/opts"] * (bool(held.opts) and not applied):
        why = (
            "The script sets them afterwards, or they hold a redacted secret"
            if applied
            else "A writer comes too late for that. Before the model is built, call init_clearml(cfg), "
            "or default_setup inside track"
        )
        notices.append(f"these edits were not applied: {', '.join(lost)}. {why}")
    if file and file.get("description") and file["description"] != _about(file.get("value", "")):
        notices.append(
            f"edits to {CONFIG_FILE} were not applied. Edit values under Hyperparameters, {SECTION}"
        )
    if notices:
        task.target.memory["notices"] = notices


def set_script(task: Task, origin: Origin) -> None:
    section = script_section(origin)
    task.state()
    task.call("tasks.edit", force=True, script=section)


def script_section(origin: Origin) -> Json:
    # An agent has only the checkout. Without one it has only the script, whose text is then the diff.
    cwd, script = os.path.realpath(origin.cwd), os.path.realpath(origin.script)
    directory = origin.root or os.path.dirname(script)
    if origin.root and Path(cwd).is_relative_to(origin.root):
        directory = cwd
    command = [os.path.relpath(script, directory), *origin.command[1:]] if origin.script else origin.command
    working_dir = os.path.relpath(directory, origin.root) if origin.root else "."
    if origin.wrapper and origin.script and not origin.root:
        working_dir += f":{command[0]}"  # After `-m`, an agent would save the script as untitled.py.
    section: Json = {
        # With no repository an agent would run the diff as if it were the script.
        "repository": origin.repository or origin.root,
        "branch": origin.branch,
        "version_num": origin.commit,
        "diff": origin.diff,
        "working_dir": working_dir,
        "entry_point": shlex.join([*_replayable(origin.wrapper), *_replayable(command)]),
    }
    # `sync` may run on another machine, whose packages say nothing about the job's.
    if origin.python == sys.executable:
        section["binary"] = "python{}.{}".format(*sys.version_info)
        if os.path.isfile(origin.script):
            section["requirements"] = {"pip": requirements(Path(script), Path(cwd))}
    elif version := re.search(r"\d+\.\d+", os.path.basename(origin.python)):
        section["binary"] = f"python{version[0]}"
    return section


def _replayable(arguments: list[str]) -> list[str]:
    """Without secrets and the options that they belong to: an agent would pass the placeholder on."""
    kept: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if REDACTED not in argument:
            kept.append(argument)
            continue
        names_itself = re.match(r"[\w.+-]+=", argument)
        option = r"[A-Z]\w*\.[\w.]+" if names_itself else r"--?[\w.-]+|[A-Z][\w.]*|\w+\.[\w.]+"
        if re.fullmatch(option, previous) and not previous.endswith(".py") and not argument.startswith("--"):
            kept.pop()
    return kept
