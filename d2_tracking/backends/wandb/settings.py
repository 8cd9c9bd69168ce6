"""Decides where a run lives, on the server and on disk, and the settings with which the SDK opens it.

The SDK keeps a run's files in one folder for each connection. A folder's content counts as delivered once the
SDK has finished it. Until then its name is under "run_folder" in the target's memory, so that the next
connection can send that content again.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...journal.folder import RunFolder
from ...journal.progress import Progress
from ..base import DEFAULT_PROJECT, Target
from . import names
from .history import POINTS, Marker, advance, marker_key
from .privacy import settings_from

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
