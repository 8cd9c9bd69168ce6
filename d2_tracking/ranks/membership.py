"""`Ranks`: which rank this process is, and its line to the others."""

import os

from detectron2.utils import comm

from .channel import RankChannel
from .monitor import Monitor


class Ranks:
    """This process's place in its job, also before the process group is made and after it is destroyed."""

    def __init__(self) -> None:
        self.hosts: list[str] = []  # Those of all ranks, if our `launch` has brought them together.
        self.is_apart = False  # Whether it is one of srun's tasks, and has proved to be a job of its own.
        self.monitor: Monitor | None = None  # There is one under `launch`, `track` or a guard's hook.
        self._rank: int | None = None

    def take(self, rank: int, hosts: list[str]) -> None:
        self._rank = rank
        self.hosts = list(dict.fromkeys(hosts))

    def stand_apart(self) -> None:
        self._rank = None
        self.hosts = []
        self.is_apart = True

    @property
    def channel(self) -> RankChannel | None:
        """The way to pass values to other ranks. None in a job of one process, and without a monitor."""
        monitor = self.monitor
        return monitor.channel if monitor else None

    @property
    def rank(self) -> int:
        channel = self.channel
        if channel:
            return channel.rank
        return self._known_rank() or 0

    @property
    def size(self) -> int:
        """How many ranks `channel` reaches, this one included."""
        channel = self.channel
        return channel.size if channel else 1

    @property
    def is_main(self) -> bool:
        """A task of srun that joins no others is a job of its own, whereas torchrun starts only ranks."""
        rank = self._known_rank()
        if rank is None:
            return os.environ.get("RANK", "0") in ("0", "-1", "")
        return rank == 0

    @property
    def stays_main(self) -> bool:
        """Whether it is the main process, and will be even if it is yet to join srun's other tasks."""
        is_settled = self._known_rank() is not None or self.is_apart or "RANK" in os.environ
        return self.is_main and (is_settled or os.environ.get("SLURM_PROCID", "0") in ("0", ""))

    def are_ending(self) -> bool:
        """Return whether the job is known to end, by a signal or by some rank's failure."""
        monitor = self.monitor
        return monitor is not None and monitor.shutdown is not None

    def _known_rank(self) -> int | None:
        """Return None if this process has not been made a rank."""
        if comm.get_world_size() > 1:
            self._rank = int(comm.get_rank())
        return self._rank
