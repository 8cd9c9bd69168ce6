"""Where a run lives, and how the SDK is set up to reach it."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import wandb
from wandb.errors import AuthenticationError

from ...journal.folder import RunFolder
from .. import WANDB_OFFLINE_MODES
from ..base import DEFAULT_PROJECT, Busy, Gone, Target, Unavailable
from . import internals, names
from .endings import ENDINGS
from .ledger import Seen
from .offline import Folders
from .pace import Pace
from .preferences import Preferences, not_applied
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
_IDLE_SECONDS = 20  # Longer than the gap between two looks for receipts, which show the server's health too.


class Link:
    """Made anew for each `open`, so that a login made meanwhile is found."""

    def __init__(self, target: Target, pace: Pace) -> None:
        self.pace = pace
        self._target = target
        self._users: UsersSession | None = None
        self.mark = names.mark(target.key)
        if target.in_process:
            run = _users_run(target)
            self._users = UsersSession(self._watch, run)
            self._users.check()
            settings = run.settings
        else:
            settings = _own_settings(target)
        self.preferences = Preferences(target, settings)  # Before anything can fail: `sync` may need them.
        self.offline = settings.mode in WANDB_OFFLINE_MODES
        self.in_sweep = bool(settings.sweep_id or target.extra.get("WANDB_SWEEP_ID"))
        self.git = settings.git_commit, settings.git_remote_url  # None unless the user has set them.
        if not target.adopted and (unheeded := not_applied(settings)):
            target.memory["notices"] = [
                f"these settings do not apply to a run that d2_tracking opens: {', '.join(unheeded)}. "
                "To have them, call wandb.init yourself before training"
            ]
        if not target.in_process:
            _log_in(settings)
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
            self.store = Server(settings, pace, self._project, self._id, self.mark)
            self._consult_account(self.store)

    def read(self) -> Seen:
        return self._checked(self.store.read())

    def glance(self, files: Collection[str] = ()) -> Seen:
        return self._checked(self.store.glance(files))

    def _watch(self) -> None:
        """Raise `Unavailable` if the server has failed, as far as the pace allows finding that out."""
        if self.pace.is_due(_IDLE_SECONDS):
            with suppress(Busy):
                self.glance()

    def _consult_account(self, server: Server) -> None:
        if not (self._entity and self._target.adopted):
            default, may_save_code = server.account()
            self._entity = self._entity or default
            if not may_save_code:
                self.preferences.withhold("code")
        if not self._entity:
            raise Unavailable("the account has no default entity. Set WANDB_ENTITY")
        server.choose_entity(self._entity)

    def _checked(self, seen: Seen) -> Seen:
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
        if leftover := self._target.memory["run_folder"]:  # Of an uploader that was killed.
            shutil.rmtree(Path(self._root, "wandb", leftover), ignore_errors=True)
        earlier = self.store.sdk_config() if seen.state else {}
        session = OwnSession(self._watch)
        try:
            session.start(**self._run_settings(seen))
            assert session.core
            self._target.memory["core"] = [session.core.pid, session.core.create_time()]
            self._target.memory["run_folder"] = None if self.offline else Path(session.run.dir).parent.name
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
        shared.fork_from = shared.resume_from = shared.code_dir = None
        shared.sync_tensorboard = shared.capture_loggers = None
        # A sweep makes its runs before their trials start.
        if target.adopted or (seen.state and not (self.in_sweep and not any(seen.marks.values()))):
            shared.run_name = shared.run_tags = shared.run_notes = None  # They may have been edited since.
        else:
            # `target.name` is never empty, so only the journal tells whether the user chose it.
            chosen = RunFolder(target.directory).trackers().get("wandb", {}).get("name")
            default = None if self.in_sweep else target.name  # Trials often share their output directory.
            shared.run_name = chosen or target.extra.get("WANDB_NAME") or shared.run_name or default
            tags = target.tags or [tag for tag in target.extra.get("WANDB_TAGS", "").split(",") if tag]
            shared.run_tags = names.tags(tags) or shared.run_tags
            trained_with = internals.settings_from(target.extra)
            for name in ("run_group", "run_job_type", "run_notes"):
                setattr(shared, name, getattr(trained_with, name) or getattr(shared, name))
        return _NOT_ABOUT_US | {
            "root_dir": self._root,
            "ignore_globs": self.preferences.globs(),
            "resume": "allow",
            "reinit": "create_new",
            "silent": True,
            "mode": "offline" if self.offline else "online",
            "allow_media_symlink": True,  # With the next, images are hard links and take no room.
            "symlink": False,
            "use_dot_wandb": False,
            "console_multipart": True,  # Or each resume would replace the log's file.
            "init_timeout": _chosen(shared, "init_timeout", 10),
            "x_update_finish_state": not target.adopted or target.memory["state"] in ENDINGS,
            "x_skip_transaction_log": not self.offline,
            "x_file_transfer_retry_max": _chosen(shared, "x_file_transfer_retry_max", 2),
            "x_file_transfer_retry_wait_min_seconds": shared.x_file_transfer_retry_wait_min_seconds or 0.5,
        }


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
    return internals.settings()


def _chosen(settings: Any, name: str, ours: float) -> float:
    """Return the user's value of a setting, or ours if that is still the SDK's default."""
    value: float = getattr(settings, name)
    return ours if value == getattr(wandb.Settings(), name) else value


def _log_in(settings: Any) -> None:
    if settings.mode == "disabled":
        raise Unavailable("it is switched off. Unset WANDB_MODE=disabled, or run `wandb enabled`")
    try:
        if settings.mode not in WANDB_OFFLINE_MODES and not internals.find_login(settings.base_url):
            raise Unavailable("not logged in. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
    except AuthenticationError as error:
        raise Unavailable(f"the credentials are not valid ({error}). Correct WANDB_API_KEY") from error
