"""Lets ClearML's local optimizer and pipelines start a task whose script path has arguments.

An agent splits that path into words, but the SDK's local runner gives it to Python as one file name. However,
if a task's diff is not a patch, the runner runs the diff as a script. So while the task is launched, its diff
is replaced, in memory only, with a script that starts the real command.
"""

import os
import shlex
import subprocess
import sys
from functools import partialmethod
from typing import Any

from ..upstream.imports import when_imported
from ..upstream.patches import Original

_MODULE = "clearml.automation.job"
_STARTER = """\
import os, sys
arguments, name, text = {arguments!a}, {name!a}, {text!a}
if name:  # The task holds the script's text. It takes the place of this file, which the SDK removes.
    with open(__file__, "w", encoding="utf-8") as file:
        file.write(text)
    arguments[arguments.index(name)] = __file__
os.execv(sys.executable, [sys.executable, *arguments])
"""


def install() -> None:
    """Wrap the SDK's local runner once it is imported. This imports nothing of the SDK."""
    when_imported(_MODULE, _wrap)


def _wrap() -> None:
    runner: Any = getattr(sys.modules[_MODULE], "LocalClearmlJob", None)
    if hasattr(runner, "launch"):
        runner.launch = partialmethod(_launch, runner.launch)


def _launch(job: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Call `LocalClearmlJob.launch`, with the starter script in place if the script path has arguments."""
    script = job.task.data.script
    if " " not in (script.entry_point or "").strip() or os.path.isfile(script.entry_point):
        return original(job, *args, **kwargs)
    before = script.diff, script.working_dir
    _insert_starter(script)
    try:
        return original(job, *args, **kwargs)
    finally:
        script.diff, script.working_dir = before


def _insert_starter(script: Any) -> None:
    """Replace the diff in a task's `script` section with the starter, and set where the starter runs."""
    arguments = shlex.split(script.entry_point)
    folder, _, name = (script.working_dir or ".").partition(":")
    if script.repository:
        script.working_dir = os.path.join(_checkout(), folder)
        script.diff = _STARTER.format(arguments=arguments, name="", text="")
    else:
        # Without a repository, the diff holds the text of the script that has this name.
        name = name or arguments[0]
        if not script.diff or name not in arguments:
            name = ""
        script.working_dir = "."
        script.diff = _STARTER.format(arguments=arguments, name=name, text=script.diff)


def _checkout() -> str:
    """Return the root of the checkout that this process runs in, or else its working directory."""
    try:
        root = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return os.getcwd()
    return os.fsdecode(root.rstrip(b"\n"))
