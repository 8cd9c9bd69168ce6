"""Who meets whom, and where: the tasks of torchrun or srun, or machines that were started by hand."""

import re
import sys
from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise

from ..guards.monitored import monitored
from ..plumbing.messages import logger
from ..ranks.cluster import Task
from ..recording.job import job
from .rank import watched_start
from .rendezvous import Address, addresses_of
from .roll_call import Meeting, Member, RollCall

_OUTPUT_KEY = re.compile(r"(.*\.|--)?output[-_]dir", re.IGNORECASE)


def meet_tasks(
    task: Task, ranks_each: int, given: Address | None, timeout: timedelta, may_part: bool
) -> Meeting | None:
    """Return None for a URL that is left to torch. With `may_part`, tasks may prove to be separate jobs."""
    is_at_master = ranks_each == 1 and not task.from_srun
    job.membership.take(task.rank * ranks_each, [])
    if is_at_master and task.host and task.port:
        addresses = [Address(task.host, task.port)]
    elif given:
        addresses = addresses_of(task, given)
    else:
        return None
    output = named_output(sys.argv[1:]) if may_part and task.from_srun else ""
    me = Member(task.rank, task.size, ranks_each, task.job, output)
    meeting = _meet(me, addresses, timeout, is_borrowed=is_at_master and task.has_agents_store)
    if meeting.is_apart:
        job.membership.stand_apart()
        logger.warning("srun's tasks name different output directories, so each is a job of its own.")
    else:
        job.membership.take(task.rank * ranks_each, meeting.hosts)
    return meeting


def meet_machines(
    index: int, count: int, size: int, given: Address | None, timeout: timedelta
) -> Meeting | None:
    """Return None for a URL that is left to torch."""
    if given and not given.port and count > 1:
        raise ValueError("Several machines need the first one's address: give --dist-url tcp://HOST:PORT.")
    return _meet(Member(index, count, size, ""), [given], timeout) if given else None


def named_output(arguments: Sequence[str]) -> str:
    """Return the output directory on a command line in the style of yacs, LazyConfig or argparse."""
    pairs = (
        word.split("=", 1) if "=" in word else (word, after) for word, after in pairwise([*arguments, ""])
    )
    return ["", *(value for key, value in pairs if _OUTPUT_KEY.fullmatch(key))][-1]


def _meet(me: Member, addresses: Sequence[Address], timeout: timedelta, is_borrowed: bool = False) -> Meeting:
    with monitored() as monitor, watched_start(monitor):
        return RollCall(me, timeout, monitor, is_borrowed).meet(addresses)
