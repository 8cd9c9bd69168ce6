"""Which of its job's ranks this process is."""

import os

from detectron2.utils import comm


class Membership:
    """Knows the rank also before the process group is made, and after it is destroyed."""

    def __init__(self) -> None:
        self.hosts: list[str] = []  # Those of all ranks, if our `launch` has brought them together.
        self.is_apart = False  # Whether it is one of srun's tasks, and has proved to be a job of its own.
        self._rank: int | None = None

    def take(self, rank: int, hosts: list[str]) -> None:
        self._rank, self.hosts = rank, list(dict.fromkeys(hosts))

    def stand_apart(self) -> None:
        self._rank, self.hosts, self.is_apart = None, [], True

    @property
    def rank(self) -> int | None:
        """None if this process has not been made a rank."""
        if comm.get_world_size() > 1:
            self._rank = int(comm.get_rank())
        return self._rank

    @property
    def is_main(self) -> bool:
        """A task of srun that joins no others is a job of its own, whereas torchrun starts only ranks."""
        rank = self.rank
        return os.environ.get("RANK", "0") in ("0", "-1", "") if rank is None else rank == 0

    @property
    def stays_main(self) -> bool:
        """Whether it is the main process, and will be even if it is yet to join srun's other tasks."""
        is_settled = self.rank is not None or self.is_apart or "RANK" in os.environ
        return self.is_main and (is_settled or os.environ.get("SLURM_PROCID", "0") in ("0", ""))
