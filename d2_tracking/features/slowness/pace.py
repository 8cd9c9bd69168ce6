"""Compares the ranks' timings to find what holds a training back, if anything clearly does.

On each rank, a `PaceWatch` sums up the timings into windows on a thread and publishes them. On rank 0 it also
compares all ranks' windows with `find_bottleneck`, and reports.

The checks take a `strictness` that scales their thresholds. It is 1 for a new finding, and `_TO_STAY` for one
that has been reported, so that a finding near its threshold does not come and go.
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
from ...capture.log import NOT_RECORDED
from ...core.feature import Training
from ...core.findings import Finding
from ...delivery.faults import log_errors
from ...journal.records import FindingKind, Scalars
from ...util import counted, logger, name_ranks
from .timing import Timing, Window, Windows

_LEAST_SECONDS = 0.003  # Lost per step. Less is within the noise of the operating system's scheduler.
_DATA_SHARE = 0.25  # The share of a step that a rank may wait for data.
# A slow rank exceeds the median of the other ranks by all of these.
_RANK_SHARE = 0.15  # Of a step.
_STANDARD_ERRORS = 4  # Images that vary in size make ranks differ by chance.
_RATIO = 1.5  # Over two windows together.
_RATIO_OF_ONE_WINDOW = 1.3
_TO_STAY = 0.6

_KEPT_WINDOWS = 5  # Each rank publishes this many, in case rank 0 reads late.
_PATIENCE_SECONDS = 3.0  # The wait for ranks that have not ended a window yet, or run without diagnosis.
_REST_PER_RANK = 0.025  # Seconds between two comparisons, so that large jobs spend little CPU time on them.
_CLOSING_SECONDS = 0.5


class RankHost(NamedTuple):
    """The machine that a rank runs on, and what the rank has there for loading data."""

    host: str
    cores: int  # How many the rank may use.
    first_core: int  # Ranks that agree in these three fields share their cores.
    workers: int | None  # The loader's, or None if no `DataLoader` was seen.


class RankPace(NamedTuple):
    """One rank's machine and its last two windows."""

    machine: RankHost
    earlier: Window
    later: Window

    @property
    def mean(self) -> Window:
        """The mean of the two windows."""
        step, data, work, _ = ((one + other) / 2 for one, other in zip(self.earlier, self.later, strict=True))
        return Window(step, data, work, math.hypot(self.earlier.error, self.later.error) / 2)


@dataclass(frozen=True)
class Bottleneck:
    """A cause of slowness, with the text that reports it."""

    kind: FindingKind
    rank: int | None  # None if several ranks wait for data.
    share: float  # The share of a step that it costs.
    text: str


Paces = Mapping[int, RankPace]  # By rank.
RankWindows = tuple[RankHost, dict[int, Window]]  # The windows are numbered from the training's start.


def pace_series(windows: Sequence[Window]) -> dict[str, float]:
    """Return the scalars for one window of each rank: the longest wait for data, and the ranks' spread."""
    values = {"diagnosis/data_wait_percent": 100 * max(each.data / each.step for each in windows)}
    if len(windows) > 1 and all(math.isfinite(each.error) for each in windows):
        own_times = [each.own for each in windows]
        step = max(each.step for each in windows)
        values["diagnosis/rank_spread_percent"] = 100 * (max(own_times) - min(own_times)) / step
    return values


def find_bottleneck(paces: Paces, ranks: int, reported: Bottleneck | None) -> Bottleneck | None:
    """Return the cause of slowness that costs most, or None if there is none.

    `reported` is the last result. That very object is returned while it holds and nothing costs far more.
    """
    was_slow_rank = reported is not None and reported.kind == "slow_rank"
    if was_slow_rank and any(math.isinf(each.mean.error) for each in paces.values()):
        return reported  # Too few steps have been timed to tell.
    busiest = max(paces, key=lambda rank: paces[rank].mean.work)
    candidates = filter(None, [_slow_rank(paces, busiest, strictness=1), _slow_data(paces, ranks)])
    worst = max(candidates, key=lambda each: each.share, default=None)
    if reported:
        share = _current_share(reported, paces, worst)
        if share and (worst is None or worst.share * _TO_STAY <= share):
            return reported
    return worst


def _current_share(reported: Bottleneck, paces: Paces, worst: Bottleneck | None) -> float:
    """Return the share of a step that a reported cause costs now, or 0 if it is gone or has moved."""
    if reported.rank is None:  # Several ranks were waiting for data.
        named = list(paces.values())
        has_moved = worst is not None and worst.kind == "slow_data" and worst.rank is not None
    elif reported.rank not in paces:
        return 0
    elif reported.kind == "slow_rank":
        current = _slow_rank(paces, reported.rank, _TO_STAY)
        return current.share if current else 0
    else:
        named = [paces[reported.rank]]
        has_moved = any(_is_starved([each], 1) for rank, each in paces.items() if rank != reported.rank)
    if has_moved or not _is_starved(named, _TO_STAY):
        return 0
    return max(each.mean.data / each.mean.step for each in named)


def _median(windows: Sequence[Window]) -> Window:
    """Return a window with the median of each field."""
    return Window(*map(statistics.median, zip(*windows, strict=True)))


def _slow_rank(paces: Paces, rank: int, strictness: float) -> Bottleneck | None:
    """Return the finding that this rank is slower than the others, or None if it is not."""
    others = {number: each for number, each in paces.items() if number != rank}
    if not others:
        return None
    usual = _median([each.mean for each in others.values()])
    usual_earlier = _median([each.earlier for each in others.values()])
    usual_later = _median([each.later for each in others.values()])
    ratio = 1 + (_RATIO - 1) * strictness
    ratio_of_one_window = 1 + (_RATIO_OF_ONE_WINDOW - 1) * strictness

    def is_slow(pace: RankPace) -> bool:
        mean = pace.mean
        noise = _STANDARD_ERRORS * math.hypot(mean.error, usual.error)
        least_gap = max(_LEAST_SECONDS, _RANK_SHARE * mean.step, noise)
        # The ratios include data: if ranks meet inside the model, one that waits for data seems to work less.
        return (
            mean.work - usual.work > least_gap * strictness
            and mean.own > ratio * usual.own
            and pace.earlier.own > ratio_of_one_window * usual_earlier.own
            and pace.later.own > ratio_of_one_window * usual_later.own
        )

    if not is_slow(paces[rank]):
        return None
    slow = paces[rank].mean
    text = (
        f"rank {rank} on {paces[rank].machine.host} holds the other ranks back: it takes {_time(slow.own)} "
        f"of a step of {_time(slow.step)}, and they take {_time(usual.own)} and then wait for it. "
    )
    also_slow = [number for number, each in others.items() if is_slow(each)]
    if also_slow:
        hosts = sorted({paces[number].machine.host for number in also_slow})
        text += f"Slow as well: {name_ranks(also_slow)}, on {', '.join(hosts[:4])}. "
    text += (
        "Look for a GPU that is hot, throttled or shared (nvidia-smi), other load on that host, "
        "or work that only this rank does, as in a hook."
    )
    return Bottleneck("slow_rank", rank, (slow.work - usual.work) / slow.step, text)


def _waits_for_data(window: Window, strictness: float) -> bool:
    return window.data > max(_LEAST_SECONDS, _DATA_SHARE * window.step) * strictness


def _is_starved(paces: Sequence[RankPace], strictness: float) -> bool:
    """Return whether in each of the two windows some rank waits too long for data.

    It need not be the same rank: while one waits, the others' workers get ahead, so slow loaders take turns.
    """
    in_earlier = any(_waits_for_data(each.earlier, strictness) for each in paces)
    return in_earlier and any(_waits_for_data(each.later, strictness) for each in paces)


def _slow_data(paces: Paces, ranks: int) -> Bottleneck | None:
    """Return the finding that ranks wait for data, or None if they do not."""
    starved = [rank for rank, each in paces.items() if _waits_for_data(each.mean, _TO_STAY)]
    if not starved or not _is_starved(list(paces.values()), 1):
        return None
    worst = max(starved, key=lambda rank: paces[rank].mean.data)
    mean = paces[worst].mean
    machine = paces[worst].machine
    if ranks == 1:
        opening = "Training waits for data:"
    elif len(starved) == 1:
        opening = f"rank {worst} on {machine.host} waits for data:"
    elif len(starved) == ranks:
        opening = "All ranks wait for data: up to"
    else:
        opening = f"{name_ranks(starved)} wait for data: up to"
    sharing = sum(each.machine[:3] == machine[:3] for each in paces.values())
    text = (
        f"{opening} {_time(mean.data)} of a step of {_time(mean.step)} "
        f"({100 * mean.data / mean.step:.0f} %). {_loader_advice(machine, sharing)}"
    )
    if 2 * len(starved) <= len(paces):
        text += " Since other ranks keep up, also check that host's load, and its way to the files."
    blamed = worst if len(starved) == 1 else None
    return Bottleneck("slow_data", blamed, mean.data / mean.step, text)


def _loader_advice(machine: RankHost, sharing: int) -> str:
    """Say how to load data faster on a machine whose cores are shared by `sharing` ranks."""
    workers = machine.workers
    cores = f"{machine.host} has {counted(machine.cores, 'core')} for {counted(sharing, 'rank')}"
    if workers is None:
        return f"NUM_WORKERS is not known, since no DataLoader was seen, and {cores}. Load in the background."
    facts = f"NUM_WORKERS is {workers}, and {cores}."
    suggested = min(machine.cores // sharing - 1, max(4, 2 * workers))
    if suggested > workers:
        return f"{facts} Raise DATALOADER.NUM_WORKERS to {suggested}."
    return (
        f"{facts} No core is left for another worker, so ask for more cores, or make the mapper cheaper, "
        "as with smaller image files. If the cores are idle, the files are slow to read: raise "
        "DATALOADER.NUM_WORKERS anyway, or copy them to a local disk."
    )


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


class PaceWatch:
    """Sums up one rank's timings and publishes them. On rank 0, it also compares the ranks and reports.

    The training thread only puts timings into a queue. All the work is done on a thread of this object.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._ranks = training.ranks
        self._queue: SimpleQueue[tuple[int, int, list[Timing], int | None] | None] = SimpleQueue()
        self.windows = Windows(self._ranks.channel is not None)
        self._own_windows: dict[int, Window] = {}  # By number.
        self._reported: Bottleneck | None = None
        self._rest_until = 0.0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="d2_tracking: pace", daemon=True)
        self._thread.start()

    def add(self, number: int, iteration: int, timings: list[Timing], workers: int | None) -> None:
        """Queue the timings of the window with this number, which ends at this iteration."""
        self._queue.put((number, iteration, timings, workers))

    def close(self, has_failed: bool) -> None:
        """Stop the thread. Unless the training has failed, wait a moment for the last window."""
        self._queue.put(None)
        if not has_failed:
            self._thread.join(_CLOSING_SECONDS)
        self._is_closed = True

    def _run(self) -> None:
        with log_errors("watch the pace"):
            self._publish(0, None)  # Replaces an earlier training's windows, which have the same numbers.
        machine = _machine()
        for number, iteration, timings, workers in iter(self._queue.get, None):
            if self._is_closed or self._ranks.are_ending():
                continue
            with log_errors("watch the pace"):
                self._process(number, iteration, timings, machine._replace(workers=workers))

    def _process(self, number: int, iteration: int, timings: list[Timing], machine: RankHost) -> None:
        """Sum up and publish one window. On rank 0, also compare the ranks if there is time."""
        window = None
        with log_errors("read the GPU's clock", lambda error: None):  # The script meets a broken GPU itself.
            window = self.windows.summarise(number, timings)
        own = {each: kept for each, kept in self._own_windows.items() if each > number - _KEPT_WINDOWS}
        if window:
            own[number] = window
        self._own_windows = own
        self._publish(number, [machine, list(own.items())])
        size = self._ranks.size
        if self._ranks.rank != 0 or not window:
            return
        if self._queue.qsize() > 2 or time.monotonic() < self._rest_until:
            return
        by_rank = {0: (machine, own), **self._gather(number)}
        if size > 8 and number > 1:
            self._rest_until = time.monotonic() + _REST_PER_RANK * size
        if not self._is_closed:
            self._compare(number, iteration, by_rank, size)

    def _compare(self, number: int, iteration: int, by_rank: dict[int, RankWindows], size: int) -> None:
        """Record the series for one window, and report if the bottleneck has changed."""
        latest = [windows[number] for _, windows in by_rank.values() if number in windows]
        self._training.record(Scalars(iteration=iteration, values=pace_series(latest)))
        paces = {
            rank: RankPace(machine, windows[number - 1], windows[number])
            for rank, (machine, windows) in by_rank.items()
            if number - 1 in windows and number in windows
        }
        if not paces:
            return
        bottleneck = find_bottleneck(paces, size, self._reported)
        if bottleneck is self._reported:
            return
        self._reported = bottleneck
        if bottleneck:
            logger.warning("%s", bottleneck.text, extra=NOT_RECORDED)
            self._training.report(Finding(bottleneck.kind, bottleneck.rank, iteration, bottleneck.text))
        else:
            logger.info("Nothing holds training back any more, as of iteration %d.", iteration)

    def _publish(self, number: int, content: object) -> None:
        channel = self._ranks.channel
        if channel and channel.rank != 0:
            channel.post("pace", [number, content])

    def _gather(self, number: int) -> dict[int, RankWindows]:
        """Return the windows of the other ranks that reach this window in time."""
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
        return {rank: _from_json(*content) for rank, (_, content) in posted.items()}


def _from_json(machine: list[Any], windows: list[Any]) -> RankWindows:
    return RankHost(*machine), {number: Window(*window) for number, window in windows}


def _machine() -> RankHost:
    cores = usable_cores()
    return RankHost(socket.gethostname(), len(cores), min(cores), None)
