"""`init_clearml`: gives the script ClearML's `Task` for the task that our uploader creates and ends."""

import logging
import os
import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..backends import check_installed
from ..backends.base import DEFAULT_PROJECT
from ..backends.clearml.api import MissingName
from ..backends.clearml.names import project_name, task_name
from ..core import adoption
from ..core.clients import Client, resolve_source
from ..core.job import job
from ..core.options import check_naming
from ..core.tracked_run import TrackedRun
from ..delivery.upload_queue import bytes_short, goal_now, status_mark
from ..journal.progress import Progress
from ..journal.records import Role, TrackerSettings
from ..upstream import clearml_sdk, clearml_weights, configs
from ..upstream.configs import Config
from ..util import logger
from . import edits
from .clearml_task import NativeTask, listen_for_exit_request

if TYPE_CHECKING:
    from clearml import Task

_CREATION_SECONDS = 60  # The uploader reports a server that is down or silent much sooner.


def init_clearml(
    cfg: Config,
    *,
    project: str | None = None,
    name: str | None = None,
    tags: Iterable[str] | None = None,
    resume: bool = False,
) -> "Task | None":
    """Open the job's ClearML task, for those who want the native `Task` and `Logger`.

    Call it on every rank, after `launch()` and before `default_setup`. Writers and `track` then report to
    this task. It ends with the process, the enclosing `track` block or `task.close()`. Under clearml-agent,
    values edited in the UI are written into `cfg`.

    Args:
        cfg: a yacs config or a LazyConfig.
        project, name, tags: as for the writers.
        resume: continue the task that saved the output directory's last checkpoint, if there is one.

    Returns:
        The `Task` on the main process. None on other ranks, when tracking is disabled, and when the server
        cannot be reached; `Logger.current_logger()` then discards what it is given.
    """
    naming = check_naming(project, name, tags)
    if not configs.is_config(cfg):
        raise TypeError(f"cfg must be a yacs config or a LazyConfig, not {type(cfg).__name__}.")
    disabled = job.clients.options(None).disabled
    if not disabled:
        check_installed("clearml")
    with clearml_sdk.side_effects_undone():
        spec = find_spec("clearml")
        if spec and spec.origin:  # A mere folder of that name has no origin.
            clearml_sdk.give_silent_logger()
        if disabled:
            return None
        edits.apply_clone(cfg, by_setup=True)
    directory, _ = resolve_source(cfg)
    clearml_weights.allow_weights_of(cfg)
    if not job.ranks.stays_main:
        listen_for_exit_request()
        return None
    if NativeTask.current:
        NativeTask.current.close()
    users_task = clearml_sdk.open_task()
    if users_task:
        return users_task
    return _open_task(cfg, directory, naming, bool(resume))


def _open_task(cfg: Config, directory: str, naming: TrackerSettings, resume: bool) -> "Task | None":
    """Open the job's run, and return the SDK's `Task` for it. Warn and return None if that fails."""
    discovered = job.adoption.discover("clearml")
    client = Client({"clearml": naming}, {}, directory, cfg, keeps_run_open=True)
    job.acquire(client)
    job.use(directory, cfg)
    # That flag is `default_argument_parser`'s. An evaluation leaves a training's status alone.
    role: Role = "evaluation" if "--eval-only" in sys.argv else "training"
    run = job.prepare(directory, resume, role)
    native = NativeTask(client)
    try:
        clearml_sdk.check_can_open()
    except MissingName as error:
        logger.warning("init_clearml returns None: %s. What is given to ClearML's Logger is lost.", error)
        return None
    if adoption.is_offline("clearml"):
        settings = run.folder.trackers().get("clearml", naming)
        return native.open_offline(
            project_name=project_name(settings.get("project", DEFAULT_PROJECT)),
            task_name=task_name(settings.get("name") or os.path.basename(directory)),
            tags=settings.get("tags"),
        )
    progress = _wait_for_task(run)
    if progress and progress.id and discovered.get("id") in (None, progress.id):
        job.adoption.handed_over["clearml"] = discovered | TrackerSettings(id=progress.id)
        if not logger.isEnabledFor(logging.INFO):  # The log is not set up yet, so the URL went unseen.
            print(f"ClearML: {progress.url}", file=sys.stderr)
        task = native.attach(progress.id)
        if task:
            return task
    logger.warning(
        "init_clearml returns None, since it could not open the task. Training goes on, and the writers' "
        "points reach the task later; what is given to ClearML's Logger is lost."
    )
    return None


def _wait_for_task(run: TrackedRun) -> Progress | None:
    """Wait until the uploader has started the task and sent its parameters, and return its progress.

    The script's `Task.connect` would race with those parameters. Returns None if the uploader reports a new
    problem with its points, or has not started the task in time.
    """
    folder = run.folder
    deadline = time.monotonic() + _CREATION_SECONDS
    if not folder.segments():
        return None  # The journal cannot be written.
    # Until the new uploader has started, the recorded problems are an earlier job's.
    stale_problems = Progress.load(folder, "clearml").problems
    run.segment.work.finish(_CREATION_SECONDS)
    goal = goal_now(folder)
    started = None
    while time.monotonic() < deadline:
        progress = Progress.load(folder, "clearml")
        run_status = folder.run_status()
        if progress.problems != stale_problems:
            stale_problems = {}
            if "points" in progress.problems:
                return None
        must_start = run_status.status == "running" and progress.status != status_mark(run_status)
        if progress.url and not must_start:
            started = progress
        if started and not bytes_short(progress.cursors["points"], goal):
            break
        time.sleep(0.05)
    return started
