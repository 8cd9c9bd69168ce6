"""`Outcome`: how a training, an evaluation or a whole job ends, if not well."""

import json
import signal
import traceback
from dataclasses import asdict, dataclass

from ..journal.records import Status
from ..observe.errors import is_interactive
from . import limits


class Stopped(SystemExit):
    """Unwinds a rank without a traceback."""


@dataclass(frozen=True)
class Outcome:
    """Ranks and launchers pass it to each other. Of several, the first stands: the others are its effects."""

    status: Status
    reason: str
    code: int  # For the process to exit with.
    rank: int = 0  # Where it began.
    raised: bool = False  # Whether `reason` holds a traceback.
    in_training: bool = False  # Whether it is an error that left that rank's training.

    @classmethod
    def by_signal(cls, number: int) -> "Outcome":
        return cls("stopped", signal_name(number), 128 + number)

    @classmethod
    def by_error(cls, error: BaseException | None, rank: int = 0) -> "Outcome | None":
        """Return what an exception means, or None if it is no sign of trouble."""
        if isinstance(known := getattr(error, "outcome", None), Outcome):
            return known
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", "SIGINT (KeyboardInterrupt)", 128 + signal.SIGINT, rank)
        if error is None or isinstance(error, GeneratorExit):
            return None
        where = f"rank {rank}: " if rank else ""
        if isinstance(error, SystemExit):
            if error.code in (None, 0):
                return None
            code = error.code if isinstance(error.code, int) else 1
            if cause := cls.by_error(error.__context__, rank):  # torch's spawn turns errors into exit codes.
                return cls(cause.status, cause.reason, code, rank)
            return cls("failed", f"{where}exited with {error.code!r}", code, rank)
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:500]
        reason = f"{where}{summary}\n\n{''.join(traceback.format_exception(error))}"
        return cls("failed", shortened(reason), 1, rank, raised=True)

    @classmethod
    def decode(cls, text: str) -> "Outcome":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def exception(self, interrupt: bool = False) -> BaseException:
        """Return an exception that ends the job, and for which `by_error` gives this outcome back."""
        error = KeyboardInterrupt(self.reason) if interrupt or is_interactive() else Stopped(self.code)
        vars(error)["outcome"] = self
        return error


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def shortened(reason: str) -> str:
    """Cut a long reason in its middle, since a traceback's last lines matter most."""
    if len(reason) <= limits.REASON_LENGTH:
        return reason
    return f"{reason[:1000]}\n...\n{reason[1005 - limits.REASON_LENGTH :]}"
