"""`Outcome`: how a training, an evaluation or a whole job ends if not well, and the reason given for it."""

import json
import os
import signal
import sys
import traceback
from dataclasses import asdict, dataclass, replace

from ..backends import SWEEP_VALUES
from ..capture import limits
from ..journal.records import Status
from ..journal.redaction import redact
from ..upstream.frames import chain_of, identity_of, is_interactive


class Stopped(SystemExit):
    """Unwinds a rank without a traceback."""


class TrialPruned(Exception):
    """Stands in for Optuna's exception of that name, in a process that has not imported it."""


@dataclass(frozen=True)
class Outcome:
    """Ranks and launchers pass it to each other. Of several, the first stands: the others are its effects."""

    status: Status
    reason: str
    code: int  # For the process to exit with.
    rank: int = 0  # Where it began.
    raised: bool = False  # Whether `reason` holds a traceback.
    in_training: bool = False  # Whether it is an error that left that rank's training.
    pruned_by: str = ""  # "module:class" of a `TrialPruned`. It ends a trial, and the script's sweep goes on.
    is_agreed: bool = False  # Whether every rank raises it by itself, and so needs no telling.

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
        if any(kind.__name__ == TrialPruned.__name__ for kind in type(error).__mro__):
            reason = shortened(f"pruned: {error}".removesuffix(": "))
            return cls(
                "stopped", reason, 1, rank, pruned_by=f"{type(error).__module__}:{type(error).__name__}"
            )
        where = f"rank {rank}: " if rank else ""
        if isinstance(error, SystemExit):
            if error.code in (None, 0):
                return None
            code = error.code if isinstance(error.code, int) else 1
            if cause := cls.by_error(error.__context__, rank):  # torch's spawn turns errors into exit codes.
                return cls(cause.status, cause.reason, code, rank)
            return cls("failed", f"{where}exited with {error.code!r}", code, rank)
        summary = redact(f"{type(error).__name__}: {error}").splitlines()[0][:500]
        reason = f"{where}{summary}\n\n{''.join(traceback.format_exception(error))}"
        return cls("failed", shortened(reason), 1, rank, raised=True)

    @classmethod
    def decode(cls, text: str) -> "Outcome":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @property
    def stops_process(self) -> bool:
        """Whether the whole process has been told to stop, as by a signal."""
        return self.status == "stopped" and not self.pruned_by

    @property
    def exit_code(self) -> int:
        """`wandb agent` ends a trial with SIGTERM, and yet gives up after three exit codes above 0."""
        is_agents = self.code == 128 + signal.SIGTERM and self.stops_process and os.environ.get(SWEEP_VALUES)
        return 0 if is_agents else self.code

    def exception(self, interrupt: bool = False) -> BaseException:
        """Return an exception that ends the job, and for which `by_error` gives this outcome back."""
        if self.pruned_by:
            module, _, name = self.pruned_by.partition(":")
            kind = getattr(sys.modules.get(module), name, TrialPruned)
            return self.attach(kind(self.reason.partition(": ")[2]))
        is_interrupt = interrupt or is_interactive()
        return self.attach(KeyboardInterrupt(self.reason) if is_interrupt else Stopped(self.exit_code))

    def attach(self, error: BaseException) -> BaseException:
        """Return the error, for which `by_error` gives this outcome from now on."""
        vars(error)["outcome"] = self
        return error


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def shortened(reason: str) -> str:
    """Cut a long reason in its middle, since a traceback's last lines matter most."""
    reason = redact(reason)
    if len(reason) <= limits.REASON_LENGTH:
        return reason
    return f"{reason[:1000]}\n...\n{reason[1005 - limits.REASON_LENGTH :]}"


class Causes:
    """Remembers the headline that diagnosis has given to the latest error.

    The error itself is neither changed nor kept: its traceback holds a GPU's memory.
    """

    def __init__(self) -> None:
        self._named: tuple[object, str] | None = None

    def name(self, error: BaseException, headline: str) -> None:
        self._named = identity_of(error), headline

    def forget(self) -> None:
        self._named = None

    def outcome_of(self, error: BaseException | None, rank: int = 0) -> Outcome | None:
        """Do as `Outcome.by_error` does. A named error, or one that it has led to, gets the headline."""
        outcome, named = Outcome.by_error(error, rank), self._named
        if not (outcome and named and outcome.status == "failed") or outcome.reason.startswith(named[1]):
            return outcome
        if not any(identity_of(each) == named[0] for each in chain_of(error)):
            return outcome
        reason = outcome.reason.removeprefix(f"rank {rank}: ")
        return replace(outcome, reason=shortened(f"{named[1]}\n\n{reason}"))
