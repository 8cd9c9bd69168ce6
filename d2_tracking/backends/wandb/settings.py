"""W&B's settings: where a run lives, how the SDK opens it, and what the user keeps from the server.

The SDK applies its privacy settings only to what it captures itself, so `Privacy` applies them to records.

The SDK keeps a run's files in one folder for each connection. A folder's content counts as delivered once the
SDK has finished it. Until then its name is under "run_folder" in the target's memory, so that the next
connection can send that content again.
"""

import json
import os
import posixpath
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import wandb

from ...journal.folder import RunFolder
from ...journal.progress import Progress, progress_path
from ...journal.records import Origin, Record, Scalars, Start
from ...util import replace_file
from ..base import DEFAULT_PROJECT, Target
from . import names
from .history import POINTS, Marker, advance, marker_key

_FIXED = {
    "resume": "allow",
    "reinit": "create_new",
    "console_multipart": True,  # Or each resume would replace the log's file.
    "allow_media_symlink": True,  # With the next, images are hard links and take no room.
    "symlink": False,
    "x_file_transfer_retry_max": 10**6,  # After its last try, wandb-core drops a file in silence.
    "x_file_stream_retry_wait_max_seconds": 15,  # So that points follow soon after an outage.
    # All of these would describe the uploader, or plot against the clock.
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "sync_tensorboard": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def entity_and_project(target: Target, settings: Any) -> dict[str, Any]:
    """Return the run's entity and project. The entity is None if it is to be the account's default."""
    # `extra` has "entity" and "project" for a run that exists already, and the job's `WANDB_` variables.
    known = target.memory["place"] | {key: value for key, value in target.extra.items() if value}
    project = target.project or known.get("WANDB_PROJECT") or settings.project or DEFAULT_PROJECT
    return {
        "entity": known.get("entity") or known.get("WANDB_ENTITY") or settings.entity,
        "project": known.get("project") or names.project(project),
    }


def is_in_sweep(target: Target, settings: Any) -> bool:
    """Return whether the run is a sweep's trial, by this process's settings or by the job's."""
    return bool(settings.sweep_id or target.extra.get("WANDB_SWEEP_ID"))


def prepare_init(target: Target, settings: Any, is_new: bool) -> None:
    """Change the SDK's global `settings` to describe the run.

    Arguments of `wandb.init` would not do: it takes None for "not given", and in a sweep it ignores the
    entity and the project.
    """
    settings.update_from_dict(_FIXED | target.memory["place"] | {"run_id": target.id})
    settings.program = None
    settings.fork_from = None
    settings.resume_from = None
    settings.root_dir = str(_folder_root(target))
    # A trial's values are loaded as an ordinary config file. As a sweep's, they would lock whole sections.
    if settings.sweep_param_path:
        settings.config_paths = [*(settings.config_paths or ()), settings.sweep_param_path]
        settings.sweep_param_path = None
    if is_new:
        _name_run(target, settings)
    else:  # The user may have edited these since the run was created.
        settings.run_name = None
        settings.run_tags = None
        settings.run_notes = None


def _name_run(target: Target, settings: Any) -> None:
    """Set a new run's name, tags and so on. The job's variables take precedence over this process's."""
    trained_with = settings_from(target.extra)
    for name in ("run_name", "run_tags", "run_group", "run_job_type", "run_notes"):
        setattr(settings, name, getattr(trained_with, name) or getattr(settings, name))
    # `target.name` is never empty, so only the journal tells whether the user chose it.
    chosen_name = RunFolder(target.directory).trackers().get("wandb", {}).get("name")
    # A sweep names its trials, which often share the output directory that our default name comes from.
    has_other_name = settings.run_name or is_in_sweep(target, settings)
    if chosen_name or not has_other_name:
        settings.run_name = target.name
    settings.run_tags = names.tags(target.tags) or settings.run_tags


def _folder_root(target: Target) -> Path:
    """Return the directory in which the SDK makes its folder `wandb`."""
    return Path(os.environ.get("WANDB_DIR") or target.directory)


def take_over_folder(target: Target, files: Path) -> None:
    """Remember a new connection's folder as unfinished. `files` is the SDK's `run.dir`, within that folder.

    If the previous folder is unfinished, its media move to the new one, to be uploaded again. The rest is
    removed.
    """
    if target.memory["run_folder"]:
        unfinished = files.parents[1] / target.memory["run_folder"]
        with suppress(FileNotFoundError):
            (unfinished / "files/media").rename(files / "media")
        shutil.rmtree(unfinished, ignore_errors=True)
    target.memory["run_folder"] = files.parent.name
    target.save()


def offline_marker(target: Target) -> Marker:
    """Return the marker of what the finished offline folders hold.

    If a folder is unfinished, this sets `target.emptied`, so that delivery sends the entries again.
    """
    memory = target.memory
    journal = RunFolder(target.directory)
    target.save()
    progress = Progress.load(journal, "wandb")
    target.emptied = str(memory["run_folder"]).startswith("offline")
    if memory["offline_marker"] is None and memory.get("offline") and not progress.settled:
        # Only earlier releases set "offline", and they did not note which folder is unfinished.
        for folder in _folder_root(target).glob(f"wandb/offline-run-*-{target.id}"):
            shutil.rmtree(folder)
        target.emptied = True
    marker = dict(memory["offline_marker"] or {})
    # The cursor also covers what earlier releases wrote, and what is in the script's own offline folder.
    if not target.emptied:
        for number, offset in progress.cursors["points"].items():
            advance(marker, {marker_key(POINTS, target.directory, int(number)): offset})
    memory["offline_marker"] = marker
    return marker


def lasting_path(file: Path, fingerprint: str, links: Path) -> Path:
    """Return a path by which `wandb sync` finds this save of a checkpoint, and never a later one.

    A copy would take room that training may need. So it is a link, which the next save of that name removes.
    """
    link = links / file.name / fingerprint[-16:]
    with suppress(OSError):  # Not every file system has links.
        shutil.rmtree(link.parent, ignore_errors=True)
        link.parent.mkdir(parents=True)
        link.symlink_to(file.resolve())
        return link
    return file.resolve()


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
