"""Putting what is known of an error's cause ahead of the error, in the reason that a run is given."""

from dataclasses import replace

from ..observe.errors import chain_of, identity_of
from .outcome import Outcome, shortened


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
