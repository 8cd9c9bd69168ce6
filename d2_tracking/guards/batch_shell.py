"""Warning of a SLURM batch script whose shell would die of the signal that is meant for training."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from ..plumbing.messages import warn_once
from ..ranks import cluster

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


def warn_of_batch_shell() -> None:
    if (pid := cluster.batch_process()) and _dies_of_sigterm(pid):
        warn_once(
            "This job will get no checkpoint on scancel, pre-emption or the time limit: the batch script's "
            "shell dies of SIGTERM, and SLURM then kills the rest at once. Start the command with `exec` or "
            "`srun`."
        )


def _dies_of_sigterm(pid: int) -> bool:
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        masks = dict(re.findall(r"Sig(Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_text()))
        ignored, caught = (
            {n for n in range(1, 32) if int(masks[k], 16) >> n - 1 & 1} for k in ("Ign", "Cgt")
        )
        # For a trap on EXIT, bash catches every fatal signal, and still dies of it.
        is_trapped = signal.SIGTERM in caught and signal.SIGILL not in caught
        return program in _SHELLS and not is_trapped and signal.SIGTERM not in ignored
    return False
