"""What a task says about its job: parameters, the config file, and the script that an agent would run."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from ...journal.records import Config, Origin
from .api import Json
from .packages import requirements
from .task import Task

SECTION = "Config"  # A parameter's name is its dotted key. Its value is a `str` as it is, or else a `repr`.
CONFIG_FILE = "config.yaml"


def set_config(task: Task, config: Config) -> None:
    parameters = [_parameter(key, value) for key, value in config.parameters.items() if key.strip()]
    file = {"name": CONFIG_FILE, "type": "yaml", "value": config.text}
    if task.state()["status"] in ("created", "queued", "in_progress"):
        if parameters:
            task.call(
                "tasks.edit_hyper_params", hyperparams=parameters, replace_hyperparams="section", force=True
            )
        task.call("tasks.edit_configuration", configuration=[file], force=True)
        return
    # An ended task accepts only the edit that replaces whole fields, which could undo a concurrent one.
    state = task.state("hyperparams", "configuration")
    task.call(
        "tasks.edit",
        force=True,
        hyperparams=state.get("hyperparams", {}) | {SECTION: {item["name"]: item for item in parameters}},
        configuration=state.get("configuration", {}) | {CONFIG_FILE: file},
    )


def _parameter(key: str, value: Any) -> Json:
    text = value if isinstance(value, str) else repr(value)
    return {"section": SECTION, "name": key, "value": text, "type": type(value).__name__}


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
    section: Json = {
        # With no repository an agent would run the diff as if it were the script.
        "repository": origin.repository or origin.root,
        "branch": origin.branch,
        "version_num": origin.commit,
        "diff": origin.diff,
        "working_dir": os.path.relpath(directory, origin.root) if origin.root else ".",
        "entry_point": shlex.join([*origin.wrapper, *command]),
    }
    # `sync` may run on another machine, whose packages say nothing about the job's.
    if origin.python == sys.executable:
        section["binary"] = "python{}.{}".format(*sys.version_info)
        if os.path.isfile(origin.script):
            section["requirements"] = {"pip": requirements(Path(script), Path(cwd))}
    elif version := re.search(r"\d+\.\d+", os.path.basename(origin.python)):
        section["binary"] = f"python{version[0]}"
    return section
