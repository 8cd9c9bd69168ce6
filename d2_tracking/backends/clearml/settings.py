"""What the user has configured for ClearML's SDK.

clearml.conf is read where the run is delivered. Variables, and calls such as `Task.add_requirements`,
belong to the job, so the training process records them: see `core/adoption.py`.

That process also records what its own clearml.conf keeps off the server, for a `sync` that has another. It
does not import the SDK, which has the parser. So `privacy_choices` searches the file's text, and where that
is unclear it takes a setting for switched off.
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

_TEXT_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|(?:#|(?<!\S)//).*')
_INCLUDE = re.compile(r'\binclude\s+(?:\w+\s*\(\s*)*"([^"]+)"', re.IGNORECASE)


class Settings:
    """Answers from this process's clearml.conf, and from what the job has recorded of its own."""

    def __init__(self, api: Api, target: Target) -> None:
        self._api, self._target = api, target

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value of clearml.conf, by its key under `sdk`."""
        return self._api.session.config.get(f"sdk.{key}", default)

    def recorded(self, name: str) -> str | None:
        return self._target.extra.get(name)

    def recorded_under(self, prefix: str) -> dict[str, str]:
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
        return self.is_clone and not self.recorded("local")

    @property
    def sends_console(self) -> bool:
        """Whether the log is ours to send. Beside an agent or the SDK's capture it would show twice."""
        return not self.is_console_captured and self.allows(CONSOLE)

    @property
    def is_console_captured(self) -> bool:
        return bool(self.has_agent or self.recorded("console_captured"))

    def allows(self, key: str) -> bool:
        """Return whether neither the job's clearml.conf nor this process's has switched a setting off."""
        return self.recorded(key) != "off" and bool(self.get(key, True))

    def default_output_uri(self) -> str:
        """Return "" for the file server, which `true` also stands for."""
        name = "CLEARML_DEFAULT_OUTPUT_URI"
        uri = self.recorded(name) or os.environ.get(name) or self.get("development.default_output_uri")
        return uri if isinstance(uri, str) and uri.lower() not in ("true", "false") else ""

    def logged_variables(self) -> dict[str, str]:
        """Return those of this process's environment variables that the user wants in each task."""
        given = self.recorded("CLEARML_LOG_ENVIRONMENT") or self.get("development.log_os_environments") or []
        patterns = [each.strip("[] ") for each in (given.split(",") if isinstance(given, str) else given)]

        def matches(name: str, pattern: str) -> bool:
            is_own = name.startswith(("CLEARML_", "TRAINS_"))
            return fnmatchcase(name, pattern) and not (is_own and pattern == "*")

        return {name: value for name, value in os.environ.items() if any(matches(name, p) for p in patterns)}

    def withheld(self) -> Iterator[str]:
        """Yield a sentence for each thing that this process's clearml.conf allows and the job's does not."""
        for key, what in ((DIFF, "the diff"), (CONSOLE, "the training log")):
            is_ours = key == CONSOLE or self.is_our_task
            if is_ours and self.get(key, True) and not self.allows(key):
                yield f"{what} is not sent: the job's clearml.conf has switched off sdk.{key}"


def privacy_choices() -> dict[str, str]:
    """Return "on" or "off" by key under `sdk`, for `TrackerSettings.extra`. An unknown one is left out."""
    text, is_whole = _read_config(_config_files())
    found = {}
    for key in (DIFF, CONSOLE):
        values = re.findall(rf'\b{key.rpartition(".")[2]}"?\s*[:=]\s*([^\s,}}]*)', text)
        if any(value.lower() != "true" for value in values):
            found[key] = "off"
        elif is_whole:
            found[key] = "on"
    return found


def _config_files() -> list[str]:
    """Return the clearml.conf files that the SDK would read."""
    file, folder = (
        os.environ.get(f"CLEARML_CONFIG_{name}") or os.environ.get(f"TRAINS_CONFIG_{name}")
        for name in ("FILE", "PATH")
    )
    files = [os.path.expanduser(each) for each in ([file] if file else ["~/trains.conf", "~/clearml.conf"])]
    return files + (
        [str(each) for each in Path(os.path.expanduser(folder)).glob("*/*.conf")] if folder else []
    )


def _read_config(files: list[str]) -> tuple[str, bool]:
    """Return the text of files and of those they include, without comments, and whether that is all."""
    texts: dict[str, str] = {}
    is_whole = True
    while files:
        file = files.pop()
        try:
            if (real := os.path.realpath(file)) in texts or not os.path.isfile(file):
                continue
            texts[real] = _TEXT_OR_COMMENT.sub(r"\1", Path(file).read_text("utf-8", "replace"))
        except (OSError, ValueError):
            is_whole = False
            continue
        for name in _INCLUDE.findall(texts[real]):
            files.append(os.path.join(os.path.dirname(file), name.removeprefix("file://")))
            is_whole &= not name.startswith(("http://", "https://"))
    return "\n".join(texts.values()), is_whole
