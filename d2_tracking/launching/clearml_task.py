"""`init_clearml`: the SDK's own `Task`, for the task that the uploader creates and ends."""

import logging
import os
import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..backends import check_installed
from ..backends.base import DEFAULT_PROJECT
from ..backends.clearml.names import project_name, task_name
from ..capture import adoption, registry
from ..capture.options import Options, check_naming
from ..capture.ranks import is_main_process
from ..capture.recorder import Recorder
from ..compat import clearml_sdk, configs
from ..delivery.pending import bytes_short, goal_now, status_mark
from ..journal.progress import Progress
from ..journal.records import TrackerSettings
from ..plumbing.messages import logger
from . import clearml_edits, session
from .clearml_link import Link
from .early_run import EarlyRun

if TYPE_CHECKING:
    from clearml import Task

_CREATION_SECONDS = 60  # The uploader reports a server that is down, or silent, well before.

_link: Link | None = None


def init_clearml(
    cfg: Any,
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
    global _link
    naming = check_naming(project, name, tags)
    if not configs.is_config(cfg):
        raise TypeError(f"cfg must be a yacs config or a LazyConfig, not {type(cfg).__name__}.")
    block = session.current()
    disabled = (block.options if block else Options.resolve({})).disabled
    if not disabled:
        check_installed("clearml")
    with clearml_sdk.side_effects_undone():
        if (spec := find_spec("clearml")) and spec.origin:
            clearml_sdk.give_silent_logger()
        if disabled:
            return None
        clearml_edits.apply_at_setup(cfg)
    directory = registry.examine(cfg)[0]
    if not is_main_process():
        return None
    if _link:
        _link.close()
    if users_own := clearml_sdk.open_task():
        return users_own

    found = adoption.discover("clearml")
    run = EarlyRun(cfg, "clearml", naming, bool(resume))
    _link = link = Link(run)
    if adoption.is_offline("clearml"):
        given = run.recorder.folder.trackers()["clearml"] if run.recorder.folder else naming
        return link.open_offline(
            project_name=project_name(given.get("project", DEFAULT_PROJECT)),
            task_name=task_name(given.get("name") or os.path.basename(directory)),
            tags=given.get("tags"),
        )
    progress = _wait_for_task(run.recorder)
    if progress and progress.id and found.get("id") in (None, progress.id):
        adoption.handed_over["clearml"] = found | TrackerSettings(id=progress.id)
        if not logger.isEnabledFor(logging.INFO):  # The log is not set up yet, so the URL went unseen.
            print(f"ClearML: {progress.url}", file=sys.stderr)
        if task := link.attach(progress.id):
            return task
    logger.warning(
        "init_clearml returns None, since it could not open the task. Training goes on, and the writers' "
        "points reach the task later; what is given to ClearML's Logger is lost."
    )
    return None


def _wait_for_task(recorder: Recorder) -> Progress | None:
    """Until it runs and is described: `Task.connect` rewrites all parameters, and would race with that."""
    folder, deadline = recorder.folder, time.monotonic() + _CREATION_SECONDS
    if folder is None or recorder.recording is None or not folder.segments():
        return None  # The journal cannot be written.
    earlier = Progress.load(folder, "clearml").problems  # Another job's, until the new uploader has started.
    recorder.recording.jobs.finish(_CREATION_SECONDS)
    goal, ready = goal_now(folder), None
    while time.monotonic() < deadline:
        progress, standing = Progress.load(folder, "clearml"), folder.standing()
        if progress.problems != earlier:
            earlier = {}
            if "points" in progress.problems:
                return None
        if progress.url and (standing.status != "running" or progress.status == status_mark(standing)):
            ready = progress
        if ready and not bytes_short(progress.cursors["points"], goal):
            break
        time.sleep(0.05)
    return ready
