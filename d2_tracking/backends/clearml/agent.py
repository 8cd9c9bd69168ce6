"""Living with `clearml-agent daemon`, which kills an aborted job and wipes the folder that it ran in."""

import time
from pathlib import Path

from ...journal.records import Origin
from .task import Task

# With these runtime properties the daemon gives an aborted job their sum, in seconds, to exit by itself.
TIMEOUT_PROPERTY = "_abort_callback_timeout"
PATIENCE = {TIMEOUT_PROPERTY: 300, "_abort_poll_freq": 5}

_KNOWS = "Task abort callback timeout set"  # The daemon's console line once it has seen an Abort.
_NOTICE_SECONDS = 12  # It looks every 5 s. `clearml-agent execute` never does.


def wait_until_it_knows_of_the_abort(task: Task, since: float) -> None:
    """Hold back the end of the job. If that exits before the daemon's next look, the task ends as failed."""
    deadline = time.monotonic() + _NOTICE_SECONDS
    while time.monotonic() < deadline:
        lines = task.call("events.get_task_log", batch_size=100)["events"]
        if any(_KNOWS in line.get("msg", "") and line["timestamp"] >= since * 1000 for line in lines):
            break
        task.target.answered()
        time.sleep(0.5)


def is_wiped(directory: str, cwd: str) -> bool:
    """Return whether an agent that runs a job in `cwd` deletes this directory before its next task."""
    # It checks a repository out below the first of these names, and saves a lone script in the second.
    is_beside_script = Path(cwd).name == "code" and Path(directory).is_relative_to(cwd)
    return "task_repository" in Path(directory).parts or is_beside_script


def warn_of_wiped_output(task: Task, origin: Origin, output_dir: str) -> None:
    if is_wiped(output_dir, origin.cwd):
        task.notify(
            f"the agent deletes {output_dir} before its next task. The run is kept elsewhere. To keep the "
            "checkpoints that are not uploaded, give the output directory as an absolute path"
        )
