"""Starting a program from a thread, while the training thread may be forking its loader workers."""

import os
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

# A fork inside `Popen` would inherit the pipes that it waits to see closed, and keep them for hours.
_starting = threading.RLock()


def _renew() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(
    before=lambda: _starting.acquire(), after_in_parent=lambda: _starting.release(), after_in_child=_renew
)


def spawn(
    command: Sequence[str], stdout: int = subprocess.DEVNULL, **options: Any
) -> subprocess.Popen[bytes]:
    """The program holds none of this process's standard streams."""
    with _starting:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL, **options
        )
