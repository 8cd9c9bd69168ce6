"""Naming a process, so that others can tell whether it has died."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from .records import ProcessId


def identify(pid: int) -> ProcessId:
    return {"host": socket.gethostname(), "boot": _boot(), "pid": pid, "started": _started(pid) or ""}


def is_alive(process: ProcessId) -> bool | None:
    """None if that cannot be known from here."""
    if (process["host"], process["boot"]) != (socket.gethostname(), _boot()):
        return None
    try:
        os.kill(process["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return None
    return _started(process["pid"]) == process["started"]


@cache
def _boot() -> str:
    """A pid means something only within one boot and one container."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _started(pid: int) -> str | None:
    """Tells a process from a later one with the same pid. None for a zombie; empty without /proc."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return None if state == b"Z" else fields[18].decode()
