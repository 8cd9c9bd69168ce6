"""`Ranks`: which rank this process is, and its channel to the other ranks."""

import os

from detectron2.utils import comm

from .channel import RankChannel
from .monitor import Monitor


class Ranks:
    """Knows this process's rank, also before the process group is made and after it is destroyed."""

    def __init__(self) -> None:
        self.hosts: list[str] = []  # The job's machines, if our `launch` has brought the ranks together.
        self.is_apart = False  # Whether this process is an srun task that has proved to be a job of its own.
        self.monitor: Monitor | None = None  # Set under `launch`, `track` or a guard's hook.
        self._rank: int | None = None

    def take(self, rank: int, hosts: list[str]) -> None:
        """Set this process's rank, and the job's machines."""
        self._rank = rank
        self.hosts = list(dict.fromkeys(hosts))

    def stand_apart(self) -> None:
        """Make this srun task a job of its own, instead of a rank."""
        self._rank = None
        self.hosts = []
        self.is_apart = True

    @property
    def channel(self) -> RankChannel | None:
        """The channel to the other ranks. None in a job of one process, and without a monitor."""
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
        """Whether this process is rank 0, or a job of its own.

        Until the rank is known, only torchrun's `RANK` counts. An srun task may never join the other tasks,
        whereas torchrun starts only ranks.
        """
        rank = self._known_rank()
        if rank is None:
            return os.environ.get("RANK", "0") in ("0", "-1", "")
        return rank == 0

    @property
    def stays_main(self) -> bool:
        """Whether this is the main process, and will still be if it later joins srun's other tasks."""
        is_settled = self._known_rank() is not None or self.is_apart or "RANK" in os.environ
        is_first_task = os.environ.get("SLURM_PROCID", "0") in ("0", "")
        return self.is_main and (is_settled or is_first_task)

    def are_ending(self) -> bool:
        """Return whether the job is known to end, by a signal or by some rank's failure."""
        monitor = self.monitor
        return monitor is not None and monitor.shutdown is not None

    def _known_rank(self) -> int | None:
        """Return this process's rank, or None if neither `take` nor a process group has given it one."""
        if comm.get_world_size() > 1:
            self._rank = int(comm.get_rank())
        return self._rank
