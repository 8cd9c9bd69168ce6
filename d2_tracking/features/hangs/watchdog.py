"""The watchdog, which explains a hang.

A job can also hang before and between trainings, so the watchdog follows a block and not one `Training`.
"""

import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Protocol

from ...capture.log import AS_FINDING
from ...core.dispatcher import Order, Subscriber, dispatcher, on
from ...core.feature import Finding, append_report
from ...core.options import Options
from ...delivery.faults import log_errors
from ...ranks.channel import RankChannel
from ...ranks.monitor import Absence, Monitor, MonitorTicked
from ...ranks.outcome import Outcome
from ...upstream import distributed
from ...upstream.events import Loop
from ...util import logger, name_ranks
from .report import culprit, headline, report
from .snapshots import LEFT, SLOW_PHASES, Snapshot, SnapshotCollector, Stillness, compared, is_hang

_PAUSE_SECONDS = 10  # A longer gap between two looks: the whole process was stopped, as by Ctrl-Z.
_STORE_SILENT = "it hosts the store, so no other rank can be asked"


class Outlet(Protocol):
    """Where a hang report goes."""

    @property
    def directory(self) -> str | None: ...

    def report(self, finding: Finding) -> None: ...


@contextmanager
def watching(
    monitor: Monitor, options: Options, outlet: Outlet, directory: str | None = None
) -> Iterator[None]:
    """Watch the block, in place of any watchdog that is there already. `directory` overrides the outlet's."""
    with dispatcher.including(_Watchdog(monitor, options, outlet, directory)) as watchdog:
        yield
    if options.hang_seconds and not dispatcher.is_heard(MonitorTicked):
        watchdog.sign_off()


class _Watchdog(Subscriber):
    """Publishes this rank's snapshots, and reports when no rank gets any further.

    It runs on the monitor thread. All it gets from training is a count of steps.
    """

    order = Order.GUARDS
    purpose = "guard the job"

    def __init__(self, monitor: Monitor, options: Options, outlet: Outlet, directory: str | None) -> None:
        self._monitor = monitor
        self._seconds = seconds = options.hang_seconds
        self._abort = options.on_hang == "abort"
        self._outlet = outlet
        self._directory = directory
        self._period = min(seconds / 20, 5)
        self._looked = self._stepped = self._moved = time.monotonic()
        self._published = (0.0, "")  # When, and in which phase.
        self._count: tuple[int, int] | None = None
        self._collector: SnapshotCollector | None = None
        self._reported_at: float | None = None
        self._recorded: object = None
        self._notice_after = seconds
        self._stillness = Stillness(seconds / 2)
        self._missed_since: float | None = None
        self._publishing, self._has_left = threading.Lock(), False

    def sign_off(self) -> None:
        """Tell the ranks that go on why this one falls silent. The watched thread calls it."""
        monitor = self._monitor
        if monitor.channel and not (monitor.closing or monitor.shutdown):
            self._publish(
                Snapshot(monitor.rank, "idle", silence=LEFT, counts=distributed.collective_counts())
            )

    @on(MonitorTicked)
    def _look(self, event: MonitorTicked) -> None:
        if not self._seconds or self._monitor.closing:
            return
        now, channel = time.monotonic(), self._monitor.channel
        if absence := self._monitor.absence:
            return self._miss(absence, now)
        own = self._observe(event.training_loop, now)
        if now - self._published[0] < self._period and own.phase == self._published[1]:
            return
        self._published = now, own.phase
        if channel:
            self._publish(own)
            if own.rank == 0:
                self._record_for_others(own)
        if now - self._stepped < self._seconds / 3 or self._reported_at is not None:
            return
        snapshots = compared(self._gather(own) or [])
        if snapshots and is_hang(snapshots, self._seconds):
            self._reported_at = now - max(own.stalled, own.still)
            self._report(snapshots, own)
        elif snapshots and now - self._stepped > self._notice_after:
            present = [s for s in snapshots if s.silence != LEFT]
            slow = [s.phase for s in present if s.phase in SLOW_PHASES and (s.silence or not s.stalled)]
            slow += ["the job"] if len(present) < len(snapshots) and own.phase != "idle" else []
            if slow and own.rank == 0:
                self._notice_after *= 2
                what, seconds = slow[0].capitalize(), now - self._stepped
                logger.info("%s is still running after %.0f s: %s.", what, seconds, headline(present))

    def _publish(self, own: Snapshot) -> None:
        with self._publishing:
            if self._monitor.channel and not self._has_left:
                self._has_left = own.silence == LEFT
                self._monitor.channel.post("snapshot", asdict(own))

    def _miss(self, absence: Absence, now: float) -> None:
        """Report ranks that keep the others waiting in `launch`, where there is no channel to ask them on."""
        if now - absence.since < self._seconds or self._missed_since == absence.since:
            return
        self._missed_since = absence.since
        text = (
            f"Training hangs: {name_ranks(absence.ranks)} did not call launch within {self._seconds:g} s. "
            "Such a process has died before that, or is still starting: see its output. "
            "If you start the machines by hand, also check --machine-rank and --dist-url."
        )
        if absence.is_spokesman:
            logger.warning("%s", text)
            self._write_file(text)
        if self._abort:
            self._monitor.end(Outcome("failed", text, 1, self._monitor.rank))

    def _observe(self, training: Loop | None, now: float) -> Snapshot:
        position = self._monitor.position()
        phase = position.phase or "step"
        if phase not in SLOW_PHASES:
            if training is None:
                phase = "idle"
            elif getattr(training.model, "training", True) is False:
                phase = "evaluation"
            elif not training.steps:
                phase = "start-up"
        # The first backward pass may tune and compile for minutes.
        waiting = None if (phase, position.waiting) == ("start-up", "backward") else position.waiting
        count = (id(training), training.steps) if training else None
        if now - self._looked > _PAUSE_SECONDS:
            self._stillness.forget()
        own = Snapshot(
            self._monitor.rank,
            phase,
            position.waiting,
            position.place(),
            training.iteration if training else None,
            host=socket.gethostname(),
        )
        own = self._stillness.added_to(own, position, now) if self._monitor.channel else own
        # A rank that stands still outside a step may be waiting for a collective. Only the counts can tell.
        is_still = own.still > 0 and bool(own.counts)
        if count != self._count or (phase == "idle" and not waiting and not is_still):
            self._count, self._stepped, self._collector, self._notice_after = count, now, None, self._seconds
        if self._stepped == now or (phase in (*SLOW_PHASES, "idle") and not waiting):
            self._moved = now
            if self._reported_at is not None and not (is_still and self._stepped != now):
                self._say(f"Training has moved on after {now - self._reported_at:.0f} s.")
                self._reported_at = None
        elif now - self._looked > _PAUSE_SECONDS:
            self._moved, self._collector = min(now, self._moved + now - self._looked), None
        self._looked, stalled = now, now - self._moved
        stack = own.stack or (position.stack() if stalled > self._seconds / 2 else "")
        return replace(own, stalled=stalled, stack=stack, taken_at=now)

    def _gather(self, own: Snapshot) -> list[Snapshot] | None:
        """Return every rank's snapshot, on the one rank that is to report: rank 0, if it can."""
        if (channel := self._monitor.channel) is None:
            return [own]
        if channel.lost and not channel.broken:
            return None
        collector = self._collector = self._collector or SnapshotCollector(channel, max(self._seconds / 2, 4))
        leader = collector.collect([0]) if own.rank else [own]
        if leader is None and collector.cut_off:
            return [Snapshot(0, own.phase, silence=_STORE_SILENT), own]
        if own.rank and not (leader and leader[0].silence and self._deputy(channel) == own.rank):
            return None
        everyone = collector.collect(range(channel.size))
        if everyone is None:
            return [own] if collector.cut_off and own.phase not in SLOW_PHASES else None
        return [own if snapshot.rank == own.rank else snapshot for snapshot in everyone]

    def _deputy(self, channel: RankChannel) -> object:
        """Return the rank that reports in place of a silent rank 0: the first that has offered to."""
        return channel.read("deputy") or channel.announce("deputy", channel.rank)

    def _report(self, snapshots: list[Snapshot], own: Snapshot) -> None:
        channel = self._monitor.channel
        if len({snapshot.host for snapshot in snapshots if snapshot.host}) == 1:
            snapshots = [replace(snapshot, host="") for snapshot in snapshots]
        text = report(snapshots)
        if own.rank <= 1 or (channel and channel.answers):  # With no store, every rank gets here.
            self._say(text, AS_FINDING)
            self._write_file(text)
        if own.rank == 0:
            self._record(text, culprit(snapshots), own)
        elif channel:
            channel.write("report", [text, culprit(snapshots)])
        if self._abort:
            self._monitor.end(Outcome("failed", f"Training hangs: {headline(snapshots)}.", 1, own.rank))
            if self._collector:
                self._collector.kill(snapshots)

    def _record_for_others(self, own: Snapshot) -> None:
        """Record the report that another rank has made about this one's silence, now that it is back."""
        written = self._monitor.channel and self._monitor.channel.read("report")
        if written and written != self._recorded:
            self._recorded = written
            text, rank = written
            self._record(text, rank, own)

    def _say(self, text: str, extra: dict[str, bool] | None = None) -> None:
        logger.warning("%s", text, extra=extra)
        if self._monitor.rank != 0:  # detectron2 logs other ranks to their files alone.
            print(text, file=sys.stderr, flush=True)

    def _write_file(self, text: str) -> None:
        with log_errors("write the hang report"):
            append_report(self._directory or self._outlet.directory, "hang_report.txt", text)

    def _record(self, text: str, rank: int | None, own: Snapshot) -> None:
        self._outlet.report(Finding("hang", rank, own.iteration or 0, text))
