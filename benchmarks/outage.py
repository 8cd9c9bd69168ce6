"""`write()` and memory while the servers are frozen or down."""

import time
from collections import defaultdict
from statistics import median

from . import contenders, machine, report, turns
from .jobs import Job
from .lab import Lab
from .turns import Turn
from .writers import LABELS, SERVED

GROWTH = 1.05  # The most that counts as flat.
_BURST = 450


def measure(lab: Lab) -> list[str]:
    sites = {
        state: [lab.site(name, faulty=True) for name in SERVED] for state in ("healthy", "frozen", "down")
    }
    jobs = {state: lab.job(turns.serve, "ours", SERVED, at=at) for state, at in sites.items()}
    for job in jobs.values():
        job.hear()
    contenders.wait_for_runs(site for at in sites.values() for site in at)
    contenders.settle(*jobs.values())
    for frozen, down in zip(sites["frozen"], sites["down"], strict=True):
        frozen.proxy.freeze()
        down.proxy.down()

    # At the same time, so that both meet the same competition for the cores.
    walls = _together([jobs["healthy"], jobs["frozen"]], Turn(lab.size(2000), pause=0.008))
    jobs.pop("healthy").end()
    healthy, frozen = (1000 * report.percentile(wall, 99) for wall in walls)
    rows = [report.compared("Wall p99 of `write()`, servers frozen", frozen, "healthy", healthy, "ms", 1.5)]

    before, after = (_peaks(jobs, lab.size(writes)) for writes in (4500, 9000))
    medians = [report.number(1000 * median(wall), "ms") for wall in walls]
    return [
        report.targets(
            *rows,
            *(
                report.compared(
                    f"Peak memory of {who}, servers {state}",
                    after[state][who],
                    "earlier in the outage",
                    megabytes,
                    "MB",
                    GROWTH,
                )
                for state in jobs
                for who, megabytes in before[state].items()
            ),
        ),
        f"The median `write()` takes {medians[1]} with frozen servers, and {medians[0]} with healthy ones.",
    ]


def _together(jobs: list[Job], turn: Turn) -> list[list[float]]:
    for job in jobs:
        job.tell(turn)
    return [[write.wall for write in job.hear().writes] for job in jobs]


def _peaks(jobs: dict[str, Job], writes: int) -> dict[str, dict[str, float]]:
    """Peaks, since wandb-core comes and goes while W&B cannot be reached."""
    peaks: dict[str, dict[str, float]] = {state: defaultdict(float) for state in jobs}
    uploaders = {state: job.uploaders() for state, job in jobs.items()}
    for _ in range(writes // _BURST):
        _together(list(jobs.values()), Turn(_BURST, scalars=30))
        time.sleep(0.3)
        for state, job in jobs.items():
            groups = {f"the {LABELS[n]} uploader": machine.family(uploaders[state][n]) for n in SERVED}
            for who, group in ({"the trainer": [job.process]} | groups).items():
                peaks[state][who] = max(peaks[state][who], machine.resident_mb(group))
    return peaks
