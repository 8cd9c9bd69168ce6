"""Where a run lives, and how the SDK is set up to reach it."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

import wandb
from wandb.errors import AuthenticationError

from ...journal.folder import RunFolder
from .. import WANDB_OFFLINE_MODES
from ..base import DEFAULT_PROJECT, Gone, Target, Unavailable
from . import internals, names
from .ledger import Seen
from .offline import Folders
from .server import Server
from .sessions import OwnSession, Session, UsersSession, end_leftover

# All of these would describe the uploader, or plot against the clock.
_NOT_ABOUT_US = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Link:
    """Made anew for each `open`, so that a login made meanwhile is found."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._users: UsersSession | None = None
        self.mark = names.mark(target.key)
        if target.in_process:
            run = _users_run(target)
            self._users = UsersSession(self.read, run)
            self._users.check()
            settings = run.settings
        else:
            settings = _own_settings(target)
        self.offline = settings.mode in WANDB_OFFLINE_MODES
        self._id = target.id or settings.run_id or names.run_id(target.key)
        known = target.memory["place"] | {key: value for key, value in target.extra.items() if value}
        self._entity = known.get("entity") or known.get("WANDB_ENTITY") or settings.entity
        self._project = known.get("project") or names.project(
            target.project or known.get("WANDB_PROJECT") or settings.project or DEFAULT_PROJECT
        )
        self._root = str(settings.root_dir if "WANDB_DIR" in os.environ else target.directory)
        if self._users:
            target.memory["folders"] = [str(Path(run.dir).parents[1])]
        self._app_url = settings.app_url
        self.store: Server | Folders
        if self.offline:
            folders = [Path(self._root, "wandb"), *map(Path, target.memory["folders"])]
            self.store = Folders(folders, self._id, self.mark)
        else:
            self.store = Server(settings, self._entity, self._project, self._id, self.mark)
            self._entity = self.store.entity

    def read(self, files: Collection[str] = ()) -> Seen:
        seen = self.store.read(files)
        if seen.state is None and self._target.memory["created"] and not self.offline:
            raise Gone(f"run {self._id} was deleted, or this login cannot see it")
        return seen

    def note_run(self, on_server: bool) -> None:
        target = self._target
        target.id = self._id
        target.memory["place"] = {"entity": self._entity, "project": self._project}
        if on_server and not self.offline:
            target.memory["created"] = True
            target.url = f"{self._app_url}/{quote(f'{self._entity}/{self._project}/runs/{self._id}')}"

    def connect(self, seen: Seen) -> Session:
        if self._users:
            return self._users
        if self._target.memory["core"]:
            end_leftover(*self._target.memory["core"])
        earlier = self.store.sdk_config() if seen.state else {}
        session = OwnSession(self.read)
        try:
            session.start(**self._run_settings(seen))
            assert session.core
            self._target.memory["core"] = [session.core.pid, session.core.create_time()]
            session.call(lambda: internals.restore(session.run, earlier))
        except BaseException as error:
            session.drop()
            if "previously created and deleted" in str(error):
                raise Gone(f"run {self._id} was deleted") from error
            raise
        return session

    def _run_settings(self, seen: Seen) -> dict[str, Any]:
        target = self._target
        # In a sweep `wandb.init` ignores the run's place, and it never takes None for an answer.
        shared = internals.settings()
        shared.entity, shared.project, shared.run_id = self._entity, self._project, self._id
        shared.program = shared.program_abspath = shared.program_relpath = None
        if seen.state or target.adopted:
            shared.run_name = shared.run_tags = shared.run_notes = None  # They may have been edited since.
        else:
            # `target.name` is never empty, so only the journal tells whether the user chose it.
            chosen = RunFolder(target.directory).trackers().get("wandb", {}).get("name")
            shared.run_name = chosen or target.extra.get("WANDB_NAME") or shared.run_name or target.name
            tags = target.tags or [tag for tag in target.extra.get("WANDB_TAGS", "").split(",") if tag]
            shared.run_tags = names.tags(tags) or shared.run_tags
        return _NOT_ABOUT_US | {
            "root_dir": self._root,
            "resume": "allow",
            "reinit": "create_new",
            "silent": True,
            "symlink": False,
            "use_dot_wandb": False,
            "console_multipart": True,  # Or each resume would replace the log's file.
            "init_timeout": 10,
            "x_update_finish_state": not target.adopted or target.memory["state"] in ENDINGS,
            "x_skip_transaction_log": not self.offline,
            "x_file_transfer_retry_max": 2,
            "x_file_transfer_retry_wait_min_seconds": 0.5,
        }


# The exit code that gives a run each of these states, and whether pre-emption is announced first.
ENDINGS = {"finished": (0, False), "failed": (1, False), "preempted": (1, True), "killed": (255, False)}


def _users_run(target: Target) -> Any:
    """None if the script has finished it."""
    if wandb.run and wandb.run.id == target.id:
        return wandb.run
    if "launcher_dir" in target.extra:
        return internals.attach(target.id, target.extra["launcher_dir"], target.extra["launcher_server"])
    return None


def _own_settings(target: Target) -> Any:
    if "WANDB_DIR" not in os.environ:
        for variable, folder in (("WANDB_DATA_DIR", "data"), ("WANDB_CACHE_DIR", "cache")):
            os.environ.setdefault(variable, str(target.directory / "wandb" / folder))
    internals.forget_core()
    settings = internals.settings()
    if settings.mode == "disabled":
        raise Unavailable("it is switched off. Unset WANDB_MODE=disabled, or run `wandb enabled`")
    try:
        if settings.mode not in WANDB_OFFLINE_MODES and not internals.find_login(settings.base_url):
            raise Unavailable("not logged in. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
    except AuthenticationError as error:
        raise Unavailable(f"the credentials are not valid ({error}). Correct WANDB_API_KEY") from error
    return settings
