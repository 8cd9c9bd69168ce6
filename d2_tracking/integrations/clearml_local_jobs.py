"""Lets ClearML's local optimizer and pipelines start a task whose script path has arguments.

An agent splits that path into words. The SDK's local runner gives Python all of it as one file name, but
it runs a diff that is no patch as a script. So it gets, in memory, a script that starts the real command.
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
    script = job.task.data.script
    if " " not in (script.entry_point or "").strip() or os.path.isfile(script.entry_point):
        return original(job, *args, **kwargs)
    arguments, before = shlex.split(script.entry_point), (script.diff, script.working_dir)
    folder, _, name = (script.working_dir or ".").partition(":")
    if script.repository:
        script.working_dir = os.path.join(_checkout(), folder)
        script.diff = _STARTER.format(arguments=arguments, name="", text="")
    else:
        name = name or arguments[0]
        name = name if script.diff and name in arguments else ""
        script.working_dir = "."
        script.diff = _STARTER.format(arguments=arguments, name=name, text=script.diff)
    try:
        return original(job, *args, **kwargs)
    finally:
        script.diff, script.working_dir = before


def _checkout() -> str:
    """Return the root of the checkout that this process runs in, or else its working directory."""
    try:
        root = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return os.getcwd()
    return os.fsdecode(root.rstrip(b"\n"))
