"""What diagnosis needs of whoever listens to the other ranks."""

from typing import Protocol

from ..ranks.channel import RankChannel


class Peers(Protocol):
    """The guards' monitor is one. It emits `QuestionHeard`."""

    @property
    def rank(self) -> int: ...

    @property
    def channel(self) -> RankChannel | None:
        """None in a job of one process."""

    @property
    def departure(self) -> object:
        """Something true once the job is known to end."""
