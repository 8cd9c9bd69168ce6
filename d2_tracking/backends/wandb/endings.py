"""The state in which W&B is to show a run that has ended."""

import re

from ...journal.records import Status

# The exit code that gives a run each of these states, and whether pre-emption is announced first.
ENDINGS = {"finished": (0, False), "failed": (1, False), "preempted": (1, True), "killed": (255, False)}
_SIGNAL = re.compile(r"\b(SIG[A-Z0-9]+|signal \d+)\b")
_FROM_A_TERMINAL = ("SIGINT", "SIGHUP", "SIGQUIT")


def state_for(status: Status, reason: str, in_sweep: bool, stop_requested: bool) -> str:
    """A sweep queues a pre-empted run again, so only a scheduler's signal may lead to that state."""
    if status != "stopped":
        return "finished" if status == "completed" else "failed"
    signal = found[1] if (found := _SIGNAL.search(reason)) else None
    # `wandb agent` ends a trial early with SIGTERM, which the trial cannot tell from a scheduler's.
    is_agents = signal == "SIGTERM" and in_sweep
    return "killed" if signal in (None, *_FROM_A_TERMINAL) or is_agents or stop_requested else "preempted"
