"""Finding from the ranks' timings what holds a training back, if anything clearly does.

On each rank a thread publishes the timings. On rank 0 it also compares them, and reports.
"""

import math
import socket
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...capture.cluster import usable_cores
from ...capture.log import AS_FINDING
from ...core.feature import Finding, Training
from ...delivery.faults import log_errors
from ...journal.records import FindingKind, Scalars
from ...util import logger, name_ranks
from .timing import Timing, Window, Windows

_LEAST_SECONDS = 0.003  # A step. Less is within what an operating system's scheduler does.
_DATA_SHARE = 0.25
_RANK_SHARE = 0.15
_RATIO, _RATIO_OF_ONE_WINDOW = 1.5, 1.3
_STANDARD_ERRORS = 4  # Images that vary in size make ranks differ by chance.
_TO_STAY = 0.6  # A finding stands until this share of its threshold is no longer reached.

_KEPT_WINDOWS = 5  # For a rank 0 that reads late.
_PATIENCE_SECONDS = 3.0  # For ranks that have not ended a window yet, or are not diagnosed.
_REST_PER_RANK = 0.025  # Between two comparisons, so that these take a small share of a core at any size.
_CLOSING_SECONDS = 0.5


class RankHost(NamedTuple):
    host: str
    cores: int  # That the rank may use.
    first_core: int  # Ranks that agree in it share their cores.
    workers: int | None


class RankPace(NamedTuple):
    """One rank's machine and its last two windows."""

    machine: RankHost
    earlier: Window
    later: Window

    @property
    def both(self) -> Window:
        step, data, work, _ = ((one + other) / 2 for one, other in zip(self.earlier, self.later, strict=True))
        return Window(step, data, work, math.hypot(self.earlier.error, self.later.error) / 2)


@dataclass(frozen=True)
class Bottleneck:
    kind: FindingKind
    rank: int | None
    share: float  # Of a step, which it costs.
    text: str


def pace_series(windows: Sequence[Window]) -> dict[str, float]:
    """Return the longest wait for data, and the gap between the slowest rank and the fastest."""
    values = {"diagnosis/data_wait_percent": 100 * max(each.data / each.step for each in windows)}
    if len(windows) > 1 and all(math.isfinite(each.error) for each in windows):
        owns, step = [each.own for each in windows], max(each.step for each in windows)
        values["diagnosis/rank_spread_percent"] = 100 * (max(owns) - min(owns)) / step
    return values


def find_bottleneck(
    reports: Mapping[int, RankPace], ranks: int, standing: Bottleneck | None
) -> Bottleneck | None:
    """Return what costs most. That is `standing` for as long as it holds and nothing costs far more."""
    if (
        standing
        and standing.kind == "slow_rank"
        and any(math.isinf(each.both.error) for each in reports.values())
    ):
        return standing
    found = filter(None, [_slow_rank(reports, 1), _slow_data(reports, ranks)])
    worst = max(found, key=lambda each: each.share, default=None)
    share = _share_by_now(standing, reports, worst) if standing else 0
    return standing if share and (worst is None or worst.share * _TO_STAY <= share) else worst


def _share_by_now(standing: Bottleneck, reports: Mapping[int, RankPace], worst: Bottleneck | None) -> float:
    """Return what an earlier finding's cause costs now, or 0 if it is gone or has moved to other ranks."""
    if standing.kind == "slow_rank":
        return still.share if (still := _slow_rank(reports, _TO_STAY, standing.rank)) else 0
    named = [each for rank, each in reports.items() if standing.rank in (None, rank)]
    if standing.rank is None:
        has_moved = worst is not None and worst.kind == "slow_data" and worst.rank is not None
    else:
        has_moved = any(_starves([each], 1) for rank, each in reports.items() if rank != standing.rank)
    holds = _starves(named, _TO_STAY) and not has_moved
    return max(each.both.data / each.both.step for each in named) if holds else 0


def _typical(windows: Sequence[Window]) -> Window:
    return Window(*map(statistics.median, zip(*windows, strict=True)))


def _slow_rank(
    reports: Mapping[int, RankPace], strictness: float, rank: int | None = None
) -> Bottleneck | None:
    rank = max(reports, key=lambda each: reports[each].both.work) if rank is None else rank
    if rank not in reports or not (others := [each for number, each in reports.items() if number != rank]):
        return None
    earlier, later = _typical([each.earlier for each in others]), _typical([each.later for each in others])
    usual = _typical([each.both for each in others])

    def lags(report: RankPace) -> bool:
        both, least = report.both, 1 + (_RATIO_OF_ONE_WINDOW - 1) * strictness
        floor = max(
            _LEAST_SECONDS, _RANK_SHARE * both.step, _STANDARD_ERRORS * math.hypot(both.error, usual.error)
        )
        # Data counts too: if ranks meet inside the model, one that waits for data seems to work less.
        return (
            both.work - usual.work > floor * strictness
            and both.own > (1 + (_RATIO - 1) * strictness) * usual.own
            and report.earlier.own > least * earlier.own
            and report.later.own > least * later.own
        )

    if not lags(reports[rank]):
        return None
    both, host = reports[rank].both, reports[rank].machine.host
    alike = [number for number, each in reports.items() if number != rank and lags(each)]
    hosts = sorted({reports[number].machine.host for number in alike})
    text = (
        f"rank {rank} on {host} holds the other ranks back: it takes {_time(both.own)} of a step of "
        f"{_time(both.step)}, and they take {_time(usual.own)} and then wait for it. "
        + (f"Slow as well: {name_ranks(alike)}, on {', '.join(hosts[:4])}. " if alike else "")
        + "Look for a GPU that is hot, throttled or shared (nvidia-smi), other load on that host, "
        "or work that only this rank does, as in a hook."
    )
    return Bottleneck("slow_rank", rank, (both.work - usual.work) / both.step, text)


def _waits(window: Window, strictness: float) -> bool:
    return window.data > max(_LEAST_SECONDS, _DATA_SHARE * window.step) * strictness


def _starves(reports: Sequence[RankPace], strictness: float) -> bool:
    """Any rank counts: while one waits, the others' workers get ahead, so slow loaders take turns."""
    return any(_waits(each.earlier, strictness) for each in reports) and any(
        _waits(each.later, strictness) for each in reports
    )


def _slow_data(reports: Mapping[int, RankPace], ranks: int) -> Bottleneck | None:
    starved = [number for number, each in reports.items() if _waits(each.both, _TO_STAY)]
    if not starved or not _starves(list(reports.values()), 1):
        return None
    worst = max(starved, key=lambda number: reports[number].both.data)
    both, machine = reports[worst].both, reports[worst].machine
    if ranks == 1:
        who = "Training waits"
    elif len(starved) == 1:
        who = f"rank {worst} on {machine.host} waits"
    else:
        who = f"{'All ranks' if len(starved) == ranks else name_ranks(starved)} wait"
    sharing = sum(each.machine[:3] == machine[:3] for each in reports.values())
    text = (
        f"{who} for data: {'up to ' * (len(starved) > 1)}{_time(both.data)} of a step of {_time(both.step)} "
        f"({100 * both.data / both.step:.0f} %). {_advice(machine, sharing)}"
    )
    if 2 * len(starved) <= len(reports):
        text += " Since other ranks keep up, also check that host's load, and its way to the files."
    return Bottleneck("slow_data", worst if len(starved) == 1 else None, both.data / both.step, text)


def _advice(machine: RankHost, sharing: int) -> str:
    cores, workers = machine.cores, machine.workers
    there = f"{machine.host} has {cores} core{'s' * (cores > 1)} for {sharing} rank{'s' * (sharing > 1)}"
    if workers is None:
        return f"NUM_WORKERS is not known, since no DataLoader was seen, and {there}. Load in the background."
    facts = f"NUM_WORKERS is {workers}, and {there}."
    if (room := min(cores // sharing - 1, max(4, 2 * workers))) > workers:
        return f"{facts} Raise DATALOADER.NUM_WORKERS to {room}."
    return (
        f"{facts} No core is left for another worker, so ask for more cores, or make the mapper cheaper, "
        "as with smaller image files. If the cores are idle, the files are slow to read: raise "
        "DATALOADER.NUM_WORKERS anyway, or copy them to a local disk."
    )


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


Said = tuple[RankHost, dict[int, Window]]  # By one rank. The windows are numbered from the training's start.


class PaceWatch:
    """Takes one training's timings from the training thread, and does all the work on a thread of its own."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._ranks = training.ranks
        self._queue: SimpleQueue[tuple[int, int, list[Timing], int | None] | None] = SimpleQueue()
        self.windows = Windows(self._ranks.channel is not None)
        self._own: dict[int, Window] = {}
        self._standing: Bottleneck | None = None
        self._rested_at = 0.0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="d2_tracking: pace", daemon=True)
        self._thread.start()

    def add(self, number: int, iteration: int, timings: list[Timing], workers: int | None) -> None:
        """Take the steps of a window that ends at this iteration. The training thread does no more."""
        self._queue.put((number, iteration, timings, workers))

    def close(self, has_failed: bool) -> None:
        """Stop. A training that has ended well first gives its last window a moment."""
        self._queue.put(None)
        self._thread.join(0 if has_failed else _CLOSING_SECONDS)
        self._is_closed = True

    def _run(self) -> None:
        with log_errors("watch the pace"):
            self._publish(0, None)  # An earlier training's windows have the same numbers.
        machine = _machine()
        for number, iteration, timings, workers in iter(self._queue.get, None):
            if self._is_closed or self._ranks.are_ending():
                continue
            with log_errors("watch the pace"):
                self._take(number, iteration, timings, machine._replace(workers=workers))

    def _take(self, number: int, iteration: int, timings: list[Timing], machine: RankHost) -> None:
        window = None
        # A broken GPU is for the script to meet.
        with log_errors("read the GPU's clock", lambda error: None):
            window = self.windows.summarise(number, timings)
        self._own = {each: kept for each, kept in self._own.items() if each > number - _KEPT_WINDOWS}
        self._own |= {number: window} if window else {}
        self._publish(number, [machine, list(self._own.items())])
        size = self._ranks.size
        if self._ranks.rank or not window or self._queue.qsize() > 2 or time.monotonic() < self._rested_at:
            return
        said = {0: (machine, self._own), **self._gather(number)}
        self._rested_at = time.monotonic() + _REST_PER_RANK * size if size > 8 and number > 1 else 0
        if not self._is_closed:
            self._compare(number, iteration, said, size)

    def _compare(self, number: int, iteration: int, said: dict[int, Said], size: int) -> None:
        latest = [windows[number] for _, windows in said.values() if number in windows]
        self._training.record(Scalars(iteration=iteration, values=pace_series(latest)))
        reports = {
            rank: RankPace(machine, windows[number - 1], windows[number])
            for rank, (machine, windows) in said.items()
            if {number - 1, number} <= windows.keys()
        }
        if not reports or (found := find_bottleneck(reports, size, self._standing)) is self._standing:
            return
        self._standing = found
        if found:
            logger.warning("%s", found.text, extra=AS_FINDING)
            self._training.report(Finding(found.kind, found.rank, iteration, found.text))
        else:
            logger.info("Nothing holds training back any more, as of iteration %d.", iteration)

    def _publish(self, number: int, said: object) -> None:
        channel = self._ranks.channel
        if channel and channel.rank:
            channel.post("pace", [number, said])

    def _gather(self, number: int) -> dict[int, Said]:
        """Read the other ranks' windows, once they have got as far as this one."""
        channel = self._ranks.channel
        if channel is None:
            return {}
        posted = channel.gather(
            "pace",
            channel.others,
            _PATIENCE_SECONDS,
            is_over=lambda: self._is_closed,
            is_current=lambda post: post[0] >= number,
        )
        return {rank: _decoded(*said) for rank, (_, said) in posted.items()}


def _decoded(machine: list[Any], windows: list[Any]) -> Said:
    return RankHost(*machine), {number: Window(*window) for number, window in windows}


def _machine() -> RankHost:
    cores = usable_cores()
    return RankHost(socket.gethostname(), len(cores), min(cores), None)
