"""What the user's own W&B settings keep from the server. The SDK applies them only to what it captures."""

import json
import posixpath
import socket
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import wandb

from ...journal.folder import RunFolder
from ...journal.progress import progress_path
from ...journal.records import Origin, Record, Scalars
from ...util import replace_file
from ..base import Target


@dataclass(frozen=True)
class Privacy:
    """What one set of W&B's settings keeps from the server."""

    withheld: list[str] = field(default_factory=list)  # Of "code", "git", "log", "metadata" and "statistics".
    globs: list[str] = field(default_factory=list)  # Of files that are not to be uploaded.
    host: str = ""  # To show in place of the machines' names.

    @classmethod
    def of(cls, settings: Any) -> "Privacy":
        is_off = {
            "code": settings.disable_code or settings.save_code is False,
            "git": settings.disable_git,
            "log": settings.console == "off",
            "metadata": settings.x_disable_meta or settings.x_disable_machine_info,
            "statistics": settings.x_disable_stats or settings.x_disable_machine_info,
        }
        host = "" if settings.host in (None, socket.gethostname()) else settings.host
        return cls([what for what, off in is_off.items() if off], list(settings.ignore_globs), host)

    def __or__(self, other: "Privacy") -> "Privacy":
        return Privacy(
            sorted({*self.withheld, *other.withheld}),
            sorted({*self.globs, *other.globs}),
            self.host or other.host,
        )

    def ignores(self, path: str, sdks_name: str) -> bool:
        """Return whether a file of ours stays here. A pattern may name the SDK's file of that kind."""
        names = path, posixpath.basename(path), sdks_name
        return any(fnmatchcase(name, glob) for name in names for glob in self.globs)

    def applied_to(self, record: Record) -> Record:
        """Return the record without the parts that are to stay here."""
        if isinstance(record, Scalars) and "statistics" in self.withheld:
            values = {name: v for name, v in record.values.items() if not name.startswith("machine/")}
            return replace(record, values=values)
        if not isinstance(record, Origin):
            return record
        if "git" in self.withheld:
            record = replace(record, root="", repository="", branch="", commit="", diff="")
        if "code" in self.withheld:
            record = replace(record, diff="")
        if "metadata" in self.withheld:
            record = replace(record, command=[], script="", python="", cwd="", root="", environment={})
        if self.host and "hosts" in record.environment:
            record = replace(record, environment=record.environment | {"hosts": self.host})
        return record


class PrivacyByAttempt:
    """What was withheld when an attempt ran stays withheld, also from a `sync` with other settings."""

    def __init__(self, target: Target, settings: Any) -> None:
        self._folder = RunFolder(target.directory)
        self._file = progress_path(self._folder, "wandb").with_name("privacy.json")
        self._now = Privacy.of(settings)
        self._known: dict[int, Privacy] = {}
        remembered = self._remembered()
        for latest in self._folder.segments()[-1:]:  # The journal has the variables, but no settings file.
            earlier = remembered.get(str(latest.number), Privacy())
            if earlier | self._now != earlier:
                remembered[str(latest.number)] = earlier | self._now
                with suppress(OSError):
                    replace_file(self._file, json.dumps(remembered, default=vars))

    def withhold(self, what: str) -> None:
        self._now |= Privacy([what])

    def of(self, segment: int) -> Privacy:
        if segment not in self._known:
            starts = [each.start for each in self._folder.segments() if each.number == segment]
            variables = starts[0].trackers.get("wandb", {}).get("extra", {}) if starts else {}
            recorded = Privacy.of(settings_from(variables))
            self._known[segment] = self._now | recorded | self._remembered().get(str(segment), Privacy())
        return self._known[segment]

    def globs(self) -> tuple[str, ...]:
        """Return every attempt's patterns for wandb-core, which applies them to images and tables."""
        return tuple(
            sorted({glob for each in self._folder.segments() for glob in self.of(each.number).globs})
        )

    def _remembered(self) -> dict[str, Privacy]:
        with suppress(OSError, ValueError, TypeError):
            return {
                number: Privacy(**fields) for number, fields in json.loads(self._file.read_bytes()).items()
            }
        return {}


def settings_from(variables: dict[str, str]) -> Any:
    """Return the SDK's settings as these environment variables alone would give them."""
    settings = wandb.Settings()
    settings.update_from_env_vars(variables)
    return settings
