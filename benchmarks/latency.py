"""How soon a point can be read from the tracker, and what an uploader with nothing to do costs."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

from . import contenders, machine, report, sites
from .lab import Lab
from .turns import Turn
from .writers import LABELS, SERVED

SECONDS = 2
WANDB_PERIOD = 15  # wandb-core's default time from one send to the next.
_PAUSE = 0.79  # Out of step with every sender's period.


def measure(lab: Lab) -> list[str]:
    wanted = {"ours": ("ours", tuple(LABELS))} | {name: ("direct", (name,)) for name in SERVED}
    started = contenders.start(lab, wanted)
    ours = started["ours"].job
    readers: dict[tuple[str, str], Callable[[], set[int]]] = {
        (who, name): partial(site.iterations, "total_loss")
        for who, contender in started.items()
        for name, site in contender.sites.items()
    }
    readers["ours", "tensorboard"] = sites.event_reader(ours.directory / "out")
    count = lab.size(20)
    for contender in started.values():
        contender.job.tell(Turn(count, pause=_PAUSE))
    seen = _watch(readers, count + 1)
    writes = {who: contender.job.hear().writes for who, contender in started.items()}
    delays = {
        (who, name): [max(0, times[write.iteration] - write.returned) for write in writes[who]]
        for (who, name), times in seen.items()
    }
    rows = [
        report.bounded(
            f"From `write()` to readable in {label}, worst of {count} "
            f"(median {report.number(median(delays['ours', name]), 's')})",
            max(delays["ours", name]),
            "s",
            SECONDS + WANDB_PERIOD * (name == "wandb"),
            f"{report.number(max(delays[name, name]), 's')} (direct)" if name in SERVED else "",
        )
        for name, label in LABELS.items()
    ]

    uploaders = ours.uploaders()
    groups = {("ours", name): machine.family(uploaders[name]) for name in LABELS}
    groups |= {(name, name): machine.family(started[name].job.process) for name in SERVED}
    groups["ours", "trainer"] = [ours.process]
    time.sleep(1)
    began, before = time.monotonic(), {key: machine.cpu_seconds(group) for key, group in groups.items()}
    time.sleep(lab.size(15))
    idle = {
        key: 100 * (machine.cpu_seconds(group) - before[key]) / (time.monotonic() - began)
        for key, group in groups.items()
    }
    rows += [
        report.bounded(
            f"An idle {label} uploader, of a core",
            idle["ours", name],
            "%",
            1,
            f"{report.number(idle[name, name], '%')} (direct)" if name in SERVED else "",
        )
        for name, label in LABELS.items()
    ]
    threads = report.number(idle["ours", "trainer"], "%")
    return [
        report.targets(*rows),
        f"The threads that watch the four uploaders from the training process take another {threads}.",
    ]


def _watch(
    readers: dict[tuple[str, str], Callable[[], set[int]]], points: int
) -> dict[tuple[str, str], dict[int, float]]:
    """When each reader first saw each iteration."""
    seen: dict[tuple[str, str], dict[int, float]] = {key: {} for key in readers}
    deadline = time.monotonic() + 120
    while waiting := [key for key in readers if len(seen[key]) < points]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Points never arrived: {waiting}")
        for key in waiting:
            seen[key] = dict.fromkeys(readers[key](), time.monotonic()) | seen[key]
        time.sleep(0.05)
    return seen
