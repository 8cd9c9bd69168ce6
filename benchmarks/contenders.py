"""Starting several jobs that write in turns."""

from collections.abc import Iterable
from dataclasses import dataclass

from tests.support.waiting import wait_for

from . import machine, writers
from .jobs import Job
from .lab import Lab
from .sites import Site
from .turns import serve


@dataclass
class Contender:
    job: Job
    sites: dict[str, Site]


def start(lab: Lab, wanted: dict[str, tuple[str, tuple[str, ...]]]) -> dict[str, Contender]:
    """From {label: (kind, names)}. Returns when each has written once and its helpers have settled."""

    def one(kind: str, names: tuple[str, ...]) -> Contender:
        sites = {name: lab.site(name) for name in names if name in writers.SERVED}
        return Contender(lab.job(serve, kind, names, at=list(sites.values())), sites)

    contenders = {label: one(*what) for label, what in wanted.items()}
    for label, what in wanted.items():
        for retries_left in (2, 1, 0):
            try:
                contenders[label].job.hear(60)
                break
            except TimeoutError:  # With its defaults, `Task.init` now and then deadlocks.
                if what != ("direct", ("clearml",)) or not retries_left:
                    raise
                contenders[label].job.end()
                contenders[label] = one(*what)
    wait_for_runs(site for contender in contenders.values() for site in contender.sites.values())
    settle(*(contender.job for contender in contenders.values()))
    return contenders


def wait_for_runs(sites: Iterable[Site]) -> None:
    for site in sites:
        wait_for(site.status, "a tracker to have the run")


def settle(*jobs: Job, seconds: float = 1, limit: float = 60) -> None:
    members = [member for job in jobs for member in machine.family(job.process)]
    machine.wait_until_quiet(members, seconds, limit)
