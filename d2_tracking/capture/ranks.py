"""Which process records."""

import os

from detectron2.utils import comm

_known_rank: int | None = None


def is_main_process() -> bool:
    """Also right before the process group is made, and after it is destroyed."""
    global _known_rank
    if comm.get_world_size() > 1:
        _known_rank = comm.get_rank()
    if _known_rank is not None:
        return _known_rank == 0
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) in ("0", "-1", "")
