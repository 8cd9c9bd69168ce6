"""Reads what the user has configured for ClearML's SDK.

clearml.conf is read where the run is delivered. Variables, and calls such as `Task.add_requirements`,
belong to the job, so the training process records them: see `core/adoption.py`.

The training process also records whether its own clearml.conf keeps the diff and the log off the server,
since a later `sync` may have another clearml.conf. That process does not import the SDK, which has the
parser. So `privacy_choices` searches the file's text, and counts an unclear setting as switched off.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..base import Target
from .api import Api

DIFF = "development.store_uncommitted_code_diff"
CONSOLE = "development.worker.log_stdout"

# Quoted strings are matched too, so that a `#` within one does not begin a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|(?:#|(?<!\S)//).*')
_INCLUDE = re.compile(r'\binclude\s+(?:\w+\s*\(\s*)*"([^"]+)"', re.IGNORECASE)


class Settings:
    """The settings for one run: this process's clearml.conf, and what the job has recorded."""

    def __init__(self, api: Api, target: Target) -> None:
        self._api = api
        self._target = target

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value of clearml.conf, by its key under `sdk`."""
        return self._api.session.config.get(f"sdk.{key}", default)

    def recorded(self, name: str) -> str | None:
        """Return a variable or a choice that the job has recorded, or None."""
        return self._target.extra.get(name)

    def recorded_under(self, prefix: str) -> dict[str, str]:
        """Return the recorded values whose names begin with a prefix, by the rest of their names."""
        extra = self._target.extra
        return {name.removeprefix(prefix): extra[name] for name in extra if name.startswith(prefix)}

    @property
    def is_clone(self) -> bool:
        """Whether an agent, or a local optimizer or pipeline, runs the job from its task."""
        return bool(self.recorded("agent"))

    @property
    def is_our_task(self) -> bool:
        """Whether the task is ours to manage: neither the user's own `Task.init` nor a clone."""
        return not (self._target.adopted or self.is_clone)

    @property
    def has_agent(self) -> bool:
        """Whether a real `clearml-agent` runs the job."""
        return self.is_clone and not self.recorded("local")

    @property
    def sends_console(self) -> bool:
        """Whether the log is ours to send. Beside an agent or the SDK's capture it would show twice."""
        return not self.is_console_captured and self.allows(CONSOLE)

    @property
    def is_console_captured(self) -> bool:
        """Whether an agent or the user's own `Task.init` sends the job's stdout to the task."""
        return bool(self.has_agent or self.recorded("console_captured"))

    def allows(self, key: str) -> bool:
        """Return whether neither the job's clearml.conf nor this process's has switched a setting off."""
        return self.recorded(key) != "off" and bool(self.get(key, True))

    def default_output_uri(self) -> str:
        """Return where models go by default, or "" for the file server, which `true` also stands for."""
        name = "CLEARML_DEFAULT_OUTPUT_URI"
        uri = self.recorded(name) or os.environ.get(name) or self.get("development.default_output_uri")
        if isinstance(uri, str) and uri.lower() not in ("true", "false"):
            return uri
        return ""

    def logged_variables(self) -> dict[str, str]:
        """Return those of this process's environment variables that the user wants in each task."""
        given = self.recorded("CLEARML_LOG_ENVIRONMENT") or self.get("development.log_os_environments") or []
        if isinstance(given, str):
            given = given.split(",")
        patterns = [pattern.strip("[] ") for pattern in given]

        def matches(name: str, pattern: str) -> bool:
            if pattern == "*":  # ClearML's own variables have to be named.
                return not name.startswith(("CLEARML_", "TRAINS_"))
            return fnmatchcase(name, pattern)

        return {name: value for name, value in os.environ.items() if any(matches(name, p) for p in patterns)}

    def privacy_notices(self) -> Iterator[str]:
        """Yield a notice for each thing that this process's clearml.conf allows and the job's does not."""
        for key, what in ((DIFF, "the diff"), (CONSOLE, "the training log")):
            would_be_sent = key == CONSOLE or self.is_our_task
            if would_be_sent and self.get(key, True) and not self.allows(key):
                yield f"{what} is not sent: the job's clearml.conf has switched off sdk.{key}"


def privacy_choices() -> dict[str, str]:
    """Return "on" or "off" for `DIFF` and `CONSOLE`, as this process's clearml.conf has them.

    The result is for `TrackerSettings.extra`. A key is left out if a file that could not be read may set it.
    """
    text, is_complete = _read_config(_config_files())
    choices = {}
    for key in (DIFF, CONSOLE):
        name = key.rpartition(".")[2]
        values = re.findall(rf'\b{name}"?\s*[:=]\s*([^\s,}}]*)', text)
        if any(value.lower() != "true" for value in values):
            choices[key] = "off"
        elif is_complete:
            choices[key] = "on"
    return choices


def _config_files() -> list[str]:
    """Return the clearml.conf files that the SDK would read."""
    file = os.environ.get("CLEARML_CONFIG_FILE") or os.environ.get("TRAINS_CONFIG_FILE")
    names = [file] if file else ["~/trains.conf", "~/clearml.conf"]
    files = [os.path.expanduser(name) for name in names]
    folder = os.environ.get("CLEARML_CONFIG_PATH") or os.environ.get("TRAINS_CONFIG_PATH")
    if folder:
        files += map(str, Path(os.path.expanduser(folder)).glob("*/*.conf"))
    return files


def _read_config(files: list[str]) -> tuple[str, bool]:
    """Return the text of files and of those they include, without comments, and whether all could be read."""
    texts: dict[str, str] = {}  # By real path, since includes may form a cycle.
    is_complete = True
    while files:
        file = files.pop()
        try:
            real_path = os.path.realpath(file)
            if real_path in texts or not os.path.isfile(file):
                continue
            texts[real_path] = _STRING_OR_COMMENT.sub(r"\1", Path(file).read_text("utf-8", "replace"))
        except (OSError, ValueError):
            is_complete = False
            continue
        for name in _INCLUDE.findall(texts[real_path]):
            files.append(os.path.join(os.path.dirname(file), name.removeprefix("file://")))
            if name.startswith(("http://", "https://")):
                is_complete = False
    return "\n".join(texts.values()), is_complete
