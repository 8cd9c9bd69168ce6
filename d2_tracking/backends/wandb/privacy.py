"""Applies the user's W&B privacy settings to our records. The SDK applies them only to what it captures."""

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
from ...journal.records import Origin, Record, Scalars, Start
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
        """Read the SDK's `Settings`."""
        is_off = {
            "code": settings.disable_code or settings.save_code is False,
            "git": settings.disable_git,
            "log": settings.console == "off",
            "metadata": settings.x_disable_meta or settings.x_disable_machine_info,
            "statistics": settings.x_disable_stats or settings.x_disable_machine_info,
        }
        withheld = [what for what, off in is_off.items() if off]
        host = settings.host
        if host in (None, socket.gethostname()):  # The user has not chosen one.
            host = ""
        return cls(withheld, list(settings.ignore_globs), host)

    def __or__(self, other: "Privacy") -> "Privacy":
        """Withhold what either withholds."""
        return Privacy(
            sorted({*self.withheld, *other.withheld}),
            sorted({*self.globs, *other.globs}),
            self.host or other.host,
        )

    def ignores(self, path: str, sdk_name: str) -> bool:
        """Return whether `ignore_globs` keeps a file of ours from the server.

        A pattern also counts if it matches `sdk_name`, which is what the SDK calls its own file of that kind.
        """
        names = path, posixpath.basename(path), sdk_name
        return any(fnmatchcase(name, glob) for name in names for glob in self.globs)

    def applied_to(self, record: Record) -> Record:
        """Return the record without the parts that are withheld."""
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
    """The `Privacy` of each attempt, which is a segment of the journal.

    What was withheld when an attempt ran stays withheld, also from a `sync` with other settings. The journal
    has an attempt's variables, but not its settings file. So the present settings are saved to privacy.json,
    as those of the latest attempt.
    """

    def __init__(self, target: Target, settings: Any) -> None:
        self._folder = RunFolder(target.directory)
        self._file = progress_path(self._folder, "wandb").with_name("privacy.json")
        self._present = Privacy.of(settings)
        self._by_segment: dict[int, Privacy] = {}
        self._save()

    def withhold(self, what: str) -> None:
        """Withhold one more of the things in `Privacy.withheld`. Call this before `of`, which caches."""
        self._present |= Privacy([what])

    def of(self, segment: int) -> Privacy:
        """Return what the present settings, or those of the segment's attempt, withhold."""
        if segment not in self._by_segment:
            starts = {each.number: each.start for each in self._folder.segments()}
            variables = starts.get(segment, Start()).trackers.get("wandb", {}).get("extra", {})
            recorded = Privacy.of(settings_from(variables))
            saved = self._load().get(str(segment), Privacy())
            self._by_segment[segment] = self._present | recorded | saved
        return self._by_segment[segment]

    def globs(self) -> tuple[str, ...]:
        """Return every attempt's patterns for wandb-core, which applies them to images and tables."""
        globs: set[str] = set()
        for segment in self._folder.segments():
            globs.update(self.of(segment.number).globs)
        return tuple(sorted(globs))

    def _save(self) -> None:
        """Add the present settings to what is saved for the latest attempt."""
        saved = self._load()
        segments = self._folder.segments()
        if not segments:
            return
        latest = str(segments[-1].number)
        earlier = saved.get(latest, Privacy())
        saved[latest] = earlier | self._present
        if saved[latest] != earlier:
            with suppress(OSError):
                replace_file(self._file, json.dumps(saved, default=vars))

    def _load(self) -> dict[str, Privacy]:
        with suppress(OSError, ValueError, TypeError):
            saved = json.loads(self._file.read_bytes())
            return {number: Privacy(**fields) for number, fields in saved.items()}
        return {}


def settings_from(variables: dict[str, str]) -> Any:
    """Return the SDK's settings as these environment variables alone would give them."""
    settings = wandb.Settings()
    settings.update_from_env_vars(variables)
    return settings
