"""Identifying a process, so that other processes can later tell whether it has died."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from .records import ProcessId


def identify(pid: int) -> ProcessId:
    """Return the id of a process on this machine, to be stored and given to `is_alive`."""
    return {"host": socket.gethostname(), "boot": _boot(), "pid": pid, "started": _start_time(pid) or ""}


def is_alive(process: ProcessId) -> bool | None:
    """Return whether a process still runs, or None if that cannot be known here, as on another machine."""
    if (process["host"], process["boot"]) != (socket.gethostname(), _boot()):
        return None
    try:
        os.kill(process["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return None
    return _start_time(process["pid"]) == process["started"]


@cache
def _boot() -> str:
    """Return an id of this boot and PID namespace, within which alone a pid has meaning. It needs /proc."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _start_time(pid: int) -> str | None:
    """Return when a process started, which tells it from a later process with the same pid.

    Return None for a zombie, and "" if /proc has no entry for the pid.
    """
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return None if state == b"Z" else fields[18].decode()
