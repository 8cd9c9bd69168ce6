"""How a job ends when it fails or is stopped: its `Outcome`, and each rank's `Shutdown`."""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NoReturn, Protocol

from ..backends import SWEEP_VALUES
from ..capture import limits
from ..journal.records import Status
from ..journal.redaction import redact
from ..upstream import processes
from ..upstream.checkpoints import discard_drafts
from ..upstream.frames import chain_of, identity_of, is_interactive
from ..util import call_within, logger
from .signals import drop_dead_terminal

GRACE_SECONDS = 25.0
FAILURE_SECONDS = 20.0  # The time to end the run after a failure. torchrun and torch's spawn kill after 30.
HANGUP_ADVICE = (
    "The terminal was closed. To keep a job running without one, start it with "
    "`setsid nohup python ... &`, or with sbatch; torchrun needs the `setsid`."
)
_UNWIND_SECONDS = 2.0  # The time for a main thread that is not stuck to start unwinding by itself.


class Stopped(SystemExit):
    """Unwinds a rank without a traceback."""


class TrialPruned(Exception):
    """Stands in for Optuna's exception of that name, in a process that has not imported Optuna."""


@dataclass(frozen=True)
class Outcome:
    """Why work has failed or was stopped.

    Ranks and launchers pass outcomes to each other. The first one counts, since later ones are its effects.
    """

    status: Status
    reason: str
    code: int  # The exit code. See also `exit_code`.
    rank: int = 0  # The rank on which the trouble began.
    raised: bool = False  # Whether `launch` raises an error for it, as for a traceback or a killed rank.
    in_training: bool = False  # Whether it is an error that left that rank's training.
    pruned_by: str = ""  # "module:class" of a `TrialPruned`. It ends a trial, and the script's sweep goes on.
    is_agreed: bool = False  # Whether every rank raises it by itself, so that no rank needs to be told.

    @classmethod
    def by_signal(cls, number: int) -> "Outcome":
        """Return the outcome of a job that a signal has stopped."""
        return cls("stopped", signal_name(number), 128 + number)

    @classmethod
    def by_error(cls, error: BaseException | None, rank: int = 0) -> "Outcome | None":
        """Return the outcome that an exception stands for, or None for a clean exit or no exception."""
        attached = getattr(error, "outcome", None)
        if isinstance(attached, Outcome):
            return attached
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", "SIGINT (KeyboardInterrupt)", 128 + signal.SIGINT, rank)
        if error is None or isinstance(error, GeneratorExit):
            return None
        kind = type(error)
        if any(base.__name__ == TrialPruned.__name__ for base in kind.__mro__):
            reason = shortened(f"pruned: {error}".removesuffix(": "))
            return cls("stopped", reason, 1, rank, pruned_by=f"{kind.__module__}:{kind.__name__}")
        prefix = f"rank {rank}: " if rank else ""
        if isinstance(error, SystemExit):
            if error.code in (None, 0):
                return None
            code = error.code if isinstance(error.code, int) else 1
            cause = cls.by_error(error.__context__, rank)  # torch's spawn turns errors into exit codes.
            if cause:
                return cls(cause.status, cause.reason, code, rank)
            return cls("failed", f"{prefix}exited with {error.code!r}", code, rank)
        summary = redact(f"{kind.__name__}: {error}").splitlines()[0][:500]
        trace = "".join(traceback.format_exception(error))
        return cls("failed", shortened(f"{prefix}{summary}\n\n{trace}"), 1, rank, raised=True)

    @classmethod
    def decode(cls, text: str) -> "Outcome":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @property
    def stops_process(self) -> bool:
        """Whether the whole process was told to stop, as by a signal, and not just one trial."""
        return self.status == "stopped" and not self.pruned_by

    @property
    def exit_code(self) -> int:
        """The code with which the process exits: `code`, but 0 after SIGTERM in a W&B sweep.

        `wandb agent` ends a trial with SIGTERM, and yet gives up after three exit codes above 0.
        """
        is_terminated = self.code == 128 + signal.SIGTERM and self.stops_process
        if is_terminated and os.environ.get(SWEEP_VALUES):
            return 0
        return self.code

    def exception(self, interrupt: bool = False) -> BaseException:
        """Return the exception that ends the job with this outcome. `by_error` gives the outcome back.

        That is `TrialPruned` for a pruned trial, `KeyboardInterrupt` in a notebook or with `interrupt`, and
        otherwise `Stopped`.
        """
        if self.pruned_by:
            module, _, name = self.pruned_by.partition(":")
            kind = getattr(sys.modules.get(module), name, TrialPruned)
            return self.attach(kind(self.reason.partition(": ")[2]))
        if interrupt or is_interactive():
            return self.attach(KeyboardInterrupt(self.reason))
        return self.attach(Stopped(self.exit_code))

    def attach(self, error: BaseException) -> BaseException:
        """Mark an error so that `by_error` gives this outcome for it, and return the error."""
        vars(error)["outcome"] = self
        return error


def signal_name(number: int) -> str:
    """Return a name such as "SIGTERM", or "signal 42" if Python has no name for the number."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def shortened(reason: str) -> str:
    """Redact a reason, and cut out its middle if it is too long. A traceback's last lines matter most."""
    reason = redact(reason)
    if len(reason) <= limits.REASON_LENGTH:
        return reason
    return f"{reason[:1000]}\n...\n{reason[1005 - limits.REASON_LENGTH :]}"


class Causes:
    """Remembers the cause that diagnosis has found for the latest error, to head that error's outcome.

    The error itself is neither changed nor kept, since its traceback holds GPU memory.
    """

    def __init__(self) -> None:
        self._diagnosis: tuple[object, str] | None = None  # The error's identity, and the headline.

    def name(self, error: BaseException, headline: str) -> None:
        """Remember a one-line cause for an error."""
        self._diagnosis = identity_of(error), headline

    def has(self, error: BaseException) -> bool:
        return self._diagnosis is not None and self._diagnosis[0] == identity_of(error)

    def forget(self) -> None:
        self._diagnosis = None

    def outcome_of(self, error: BaseException | None, rank: int = 0) -> Outcome | None:
        """Return the outcome of an error, as `Outcome.by_error` does.

        If the error is the diagnosed one, or follows from it, the reason starts with the headline.
        """
        outcome = Outcome.by_error(error, rank)
        diagnosis = self._diagnosis
        if not outcome or not diagnosis or outcome.status != "failed":
            return outcome
        identity, headline = diagnosis
        if outcome.reason.startswith(headline):
            return outcome
        if not any(identity_of(cause) == identity for cause in chain_of(error)):
            return outcome
        reason = outcome.reason.removeprefix(f"rank {rank}: ")
        return replace(outcome, reason=shortened(f"{headline}\n\n{reason}"))


class MonitoredJob(Protocol):
    """The part of `Job` that the monitor uses. See `Job` for details."""

    @property
    def rank(self) -> int: ...

    @property
    def is_busy(self) -> bool: ...

    @property
    def is_waiting(self) -> bool: ...

    def conclude(self, outcome: Outcome, deadline: float | None) -> None: ...

    def end_for_good(self, outcome: Outcome) -> None: ...


class Shutdown:
    """Holds why the job ends, and the deadlines by which this rank must save, deliver and exit."""

    def __init__(self, outcome: Outcome, grace_seconds: float, job: MonitoredJob) -> None:
        self._job = job
        self.outcome = outcome
        self.seconds = grace_seconds if outcome.status == "stopped" else FAILURE_SECONDS
        self.unwinding = False  # Whether an exception is unwinding the main thread already.
        self.saving = False  # Whether the last checkpoint is being saved.
        self.released = outcome.status == "failed"  # Whether this rank no longer waits for a checkpoint.
        self._began = time.monotonic()
        self._excused_at = self._began  # When the main thread last had a reason to take its time.
        self.conclude()

    @property
    def deadline(self) -> float:
        """The monotonic time at which the wait for delivery ends. It leaves the process time to exit."""
        return self._began + max(0.8 * self.seconds, self.seconds - 3)

    def conclude(self) -> None:
        """Give the job the outcome and the deadline."""
        self._job.conclude(self.outcome, self.deadline)

    def explain(self, rank: int, will_save: bool) -> None:
        """Log on rank 0 why the job ends. After SIGHUP, every rank first lets go of the dead terminal."""
        outcome = self.outcome
        advice = ""
        if outcome.code == 128 + signal.SIGHUP:
            drop_dead_terminal()
            advice = f" {HANGUP_ADVICE}"
        if rank != 0:
            return
        if outcome.status == "stopped":
            plan = "stopping"
            if will_save:
                plan = f"saving a checkpoint and stopping within {self.seconds:g} s"
            logger.warning("%s: %s.%s", outcome.reason, plan, advice)
        elif outcome.rank != 0 and outcome.raised:  # That rank or its launcher shows the error.
            logger.error("Ending the job, since rank %d has raised an error.", outcome.rank)
        elif outcome.rank != 0:
            logger.error("Ending the job. %s", outcome.reason)

    def hurry(self) -> None:
        """Stop waiting for a checkpoint and leave within two seconds, as after a second Ctrl-C."""
        self.released = True
        self.seconds = 2.0
        self._began = time.monotonic()
        self._excused_at = self._began - _UNWIND_SECONDS
        self.conclude()

    def is_overdue(self, awaits_step: bool, saving: bool) -> bool:
        """Return whether the main thread has run out of time, so that the monitor must end the process.

        A thread that is unwinding or saving gets most of the grace period. A step that is awaited gets less,
        which leaves time to end the run. Otherwise the thread gets only a moment.
        """
        now = time.monotonic()
        if self.unwinding or self.saving or saving:
            self._excused_at = now
            return now > self._began + max(0.9 * self.seconds, self.seconds - 2)
        if awaits_step:
            self._excused_at = now
            return now > self._began + max(0.6 * self.seconds, self.seconds - 7)
        return now > self._excused_at + min(_UNWIND_SECONDS, self.seconds / 2)

    def end_process(self, close_channel: Callable[[], None]) -> NoReturn:
        """End the runs by the deadline, clean up, and exit without unwinding any thread."""
        self.conclude()
        # The main thread may be stuck while it holds any lock, so every call gets a time limit.
        seconds_left = max(self.deadline - time.monotonic(), 0)
        call_within(seconds_left + 2, lambda: self._job.end_for_good(self.outcome))
        call_within(3, close_channel)
        call_within(1, _flush)
        call_within(1, discard_drafts)
        call_within(1, processes.release_resources)
        for child in multiprocessing.active_children():
            with suppress(OSError):
                child.kill()
        os._exit(self.outcome.exit_code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
