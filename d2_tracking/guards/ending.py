"""Why a job ends early, in a form that ranks and launchers pass to each other."""

import json
import signal
import sys
from dataclasses import asdict, dataclass

from ..capture.outcome import shortened, verdict_on
from ..journal.records import Status

GRACE_SECONDS = 25.0
FAILURE_SECONDS = 20.0  # To end the run after a failure. torchrun and torch's spawn kill after 30.

HANGUP_ADVICE = (
    "The terminal was closed. To keep a job running without one, start it with "
    "`setsid nohup python ... &`, or with sbatch; torchrun needs the `setsid`."
)

# What a rank sees when the trouble is in another process.
_SYMPTOMS = (
    "by peer",
    "connection closed",
    "connection reset",
    "broken pipe",
    "gloo/transport",
    "nccl",
    "dataloader worker (pid",
    "pin memory thread exited",
)


class Stopped(SystemExit):
    """Unwinds a rank without a traceback."""


@dataclass(frozen=True)
class Ending:
    status: Status
    reason: str
    code: int
    rank: int = 0  # Where it began.
    raised: bool = False  # Whether `reason` holds a traceback.

    @classmethod
    def by_signal(cls, number: int) -> "Ending":
        return cls("stopped", signal_name(number), 128 + number)

    @classmethod
    def by_error(cls, error: BaseException | None, rank: int) -> "Ending | None":
        if (verdict := verdict_on(error)) is None:
            return None
        status, reason = verdict
        if status == "stopped":
            return cls(status, reason, 128 + signal.SIGINT, rank)
        reason = shortened(f"rank {rank}: {reason}" if rank else reason)
        if isinstance(error, SystemExit):
            return cls(status, reason, error.code if isinstance(error.code, int) else 1, rank)
        return cls(status, reason, 1, rank, raised=True)

    @classmethod
    def decode(cls, text: str) -> "Ending":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def exception(self) -> BaseException:
        return KeyboardInterrupt(self.reason) if is_interactive() else Stopped(self.code)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def is_interactive() -> bool:
    """Whether this process is a notebook's kernel or a shell, which must outlive the job."""
    return hasattr(sys, "ps1")


def is_symptom(error: BaseException | None) -> bool:
    """Whether it may be the mere effect of the end of another rank or of a loader worker."""
    if isinstance(error, ConnectionError | EOFError):
        return True
    if isinstance(error, FileNotFoundError):  # The socket over which a worker hands over its tensors.
        return error.filename is None
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _SYMPTOMS)
