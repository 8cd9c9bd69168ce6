"""The watchdog, which notices that no rank makes progress, reports why, and may end the job.

A job can also hang before and between trainings, so the watchdog follows a `with` block and is no `Feature`.
"""

import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Protocol

from ...capture.log import NOT_RECORDED
from ...core.dispatcher import Order, Subscriber, dispatcher, on
from ...core.feature import append_report
from ...core.findings import Finding
from ...core.options import Options
from ...delivery.faults import log_errors
from ...ranks.channel import RankChannel
from ...ranks.monitor import Absence, Monitor, MonitorTicked
from ...ranks.outcome import Outcome
from ...upstream import distributed
from ...upstream.events import Loop
from ...util import logger, name_ranks
from .report import culprit, headline, report
from .snapshots import LEFT, SLOW_PHASES, CollectiveProbe, Snapshot, SnapshotCollector, compared, is_hang

_PAUSE_SECONDS = 10  # A longer gap between two ticks means that the process was suspended, as by Ctrl-Z.
_STORE_SILENT = "it hosts the store, so no other rank can be asked"


class Outlet(Protocol):
    """Receives the hang report, and names the directory for its file. `Job` is one."""

    @property
    def directory(self) -> str | None: ...

    def report(self, finding: Finding) -> None: ...


@contextmanager
def watching(
    monitor: Monitor, options: Options, outlet: Outlet, directory: str | None = None
) -> Iterator[None]:
    """Watch the block for hangs, in place of any outer watchdog. `directory` overrides the outlet's."""
    with dispatcher.including(_Watchdog(monitor, options, outlet, directory)) as watchdog:
        yield
    if options.hang_seconds and not dispatcher.is_heard(MonitorTicked):  # No outer watchdog takes over.
        watchdog.sign_off()


class _Watchdog(Subscriber):
    """Publishes this rank's snapshots, and reports a hang when no rank gets any further.

    It runs on the monitor thread, and costs the training thread nothing: it only reads that thread's stack
    and the loop's fields.
    """

    order = Order.GUARDS
    purpose = "guard the job"

    def __init__(self, monitor: Monitor, options: Options, outlet: Outlet, directory: str | None) -> None:
        self._monitor = monitor
        self._hang_seconds = options.hang_seconds
        self._aborts = options.on_hang == "abort"
        self._outlet = outlet
        self._directory = directory
        self._probe = CollectiveProbe(self._hang_seconds / 2)
        self._collector: SnapshotCollector | None = None  # There is a new one for each stall.

        now = time.monotonic()
        self._ticked_at = now
        self._stepped_at = now  # When a step last ended, or the rank was last seen to be merely idle.
        self._progressed_at = now  # The same, but working in one of `SLOW_PHASES` also counts.
        self._step_count: tuple[int, int] | None = None  # The id of the loop, and its number of steps.

        self._publishing = threading.Lock()
        self._published_at = 0.0
        self._published_phase = ""
        self._has_left = False

        self._hang_began_at: float | None = None  # Set from a report until training moves on.
        self._deputy_report: object = None  # The last one that rank 0 has recorded.
        self._notice_after = self._hang_seconds  # When to log that a slow phase is still running.
        self._reported_absence: float | None = None  # Its `Absence.since`.

    def sign_off(self) -> None:
        """Tell the other ranks that this rank has left the watched block. The watched thread calls this."""
        monitor = self._monitor
        if monitor.channel and not (monitor.closing or monitor.shutdown):
            counts = distributed.collective_counts()
            self._publish(Snapshot(monitor.rank, "idle", silence=LEFT, counts=counts))

    @on(MonitorTicked)
    def _ticked(self, event: MonitorTicked) -> None:
        if not self._hang_seconds or self._monitor.closing:
            return
        now = time.monotonic()
        channel = self._monitor.channel
        absence = self._monitor.absence
        if absence:
            self._check_absence(absence, now)
            return
        own = self._take_snapshot(event.training_loop, now)
        period = min(self._hang_seconds / 20, 5)
        if now - self._published_at < period and own.phase == self._published_phase:
            return
        self._published_at = now
        self._published_phase = own.phase
        if channel:
            self._publish(own)
            if own.rank == 0:
                self._record_deputy_report(channel, own)
        if now - self._stepped_at < self._hang_seconds / 3 or self._hang_began_at is not None:
            return
        snapshots = compared(self._gather(own))
        if not snapshots:
            return
        if is_hang(snapshots, self._hang_seconds):
            self._hang_began_at = now - max(own.stalled, own.still)
            self._report(snapshots, own)
        elif own.rank == 0 and now - self._stepped_at > self._notice_after:
            self._log_slow_phase(snapshots, own, now - self._stepped_at)

    def _take_snapshot(self, loop: Loop | None, now: float) -> Snapshot:
        position = self._monitor.position()
        phase = _phase(position.phase, loop)
        step_count = None
        iteration = None
        if loop:
            step_count = (id(loop), loop.steps)
            iteration = loop.iteration
        own = Snapshot(
            self._monitor.rank,
            phase,
            position.waiting,
            position.place(),
            iteration,
            host=socket.gethostname(),
        )
        if now - self._ticked_at > _PAUSE_SECONDS:
            self._probe.reset()
        if self._monitor.channel:
            own = self._probe.complete(own, position, now)
        self._note_progress(own, step_count, now)
        self._ticked_at = now
        stalled = now - self._progressed_at
        stack = own.stack
        if not stack and stalled > self._hang_seconds / 2:
            stack = position.stack()
        return replace(own, stalled=stalled, stack=stack, taken_at=now)

    def _note_progress(self, own: Snapshot, step_count: tuple[int, int] | None, now: float) -> None:
        """Update the times of this rank's last progress, and log the end of a hang that was reported."""
        # The first backward pass may tune and compile for minutes.
        is_first_backward = own.phase == "start-up" and own.waiting == "backward"
        is_waiting = own.waiting and not is_first_backward
        # A rank that stands still outside a step may be waiting for a collective. Only the counts can tell.
        is_still = own.still > 0 and bool(own.counts)
        is_merely_idle = own.phase == "idle" and not is_waiting and not is_still
        has_stepped = step_count != self._step_count or is_merely_idle
        if has_stepped:
            self._step_count = step_count
            self._stepped_at = now
            self._collector = None
            self._notice_after = self._hang_seconds
        may_be_working = own.phase in (*SLOW_PHASES, "idle") and not is_waiting
        if has_stepped or may_be_working:
            self._progressed_at = now
            if self._hang_began_at is not None and (has_stepped or not is_still):
                self._warn(f"Training has moved on after {now - self._hang_began_at:.0f} s.")
                self._hang_began_at = None
        elif now - self._ticked_at > _PAUSE_SECONDS:  # The time of the suspension does not count.
            self._progressed_at = min(now, self._progressed_at + now - self._ticked_at)
            self._collector = None

    def _publish(self, own: Snapshot) -> None:
        """Post this rank's snapshot, unless the rank has signed off."""
        with self._publishing:
            if self._monitor.channel and not self._has_left:
                self._has_left = own.silence == LEFT
                self._monitor.channel.post("snapshot", asdict(own))

    def _gather(self, own: Snapshot) -> list[Snapshot]:
        """Return the snapshots to judge, or an empty list if this rank is not the one to judge now.

        Rank 0 judges, or a deputy if rank 0 is silent. If the store is silent, each rank judges alone.
        """
        channel = self._monitor.channel
        if channel is None:
            return [own]
        if channel.lost and not channel.broken:  # The store's host has left in good order.
            return []
        collector = self._collector or SnapshotCollector(channel, max(self._hang_seconds / 2, 4))
        self._collector = collector
        if own.rank != 0:
            main = collector.collect([0])
            if main is None and collector.is_cut_off:
                return [Snapshot(0, own.phase, silence=_STORE_SILENT), own]
            if main is None or not main[0].silence:
                return []
            # The first rank that offers becomes the deputy.
            deputy = channel.read("deputy") or channel.announce("deputy", channel.rank)
            if deputy != own.rank:
                return []
        snapshots = collector.collect(range(channel.size))
        if snapshots is not None:
            snapshots[own.rank] = own
            return snapshots
        if collector.is_cut_off and own.phase not in SLOW_PHASES:
            return [own]
        return []

    def _report(self, snapshots: list[Snapshot], own: Snapshot) -> None:
        """Log, write and record the hang report. With `on_hang="abort"`, also end the job."""
        channel = self._monitor.channel
        if len({snapshot.host for snapshot in snapshots if snapshot.host}) == 1:
            snapshots = [replace(snapshot, host="") for snapshot in snapshots]
        text = report(snapshots)
        if own.rank <= 1 or (channel and channel.answers):  # With no store, every rank gets here.
            self._warn(text, NOT_RECORDED)
            self._write_file(text)
        if own.rank == 0:
            self._record(text, culprit(snapshots), own)
        elif channel:
            channel.write("report", [text, culprit(snapshots)])
        if self._aborts:
            self._monitor.end(Outcome("failed", f"Training hangs: {headline(snapshots)}.", 1, own.rank))
            if self._collector:
                self._collector.kill_stopped(snapshots)

    def _record_deputy_report(self, channel: RankChannel, own: Snapshot) -> None:
        """On rank 0, record the report that a deputy wrote while this rank was silent."""
        written = channel.read("report")
        if written and written != self._deputy_report:
            self._deputy_report = written
            text, rank = written
            self._record(text, rank, own)

    def _log_slow_phase(self, snapshots: list[Snapshot], own: Snapshot, seconds: float) -> None:
        """Log what is still running when no step ends and yet nothing hangs, at doubling intervals."""
        present = [each for each in snapshots if each.silence != LEFT]
        working = [each for each in present if each.silence or not each.stalled]
        phases = [each.phase for each in working if each.phase in SLOW_PHASES]
        if len(present) < len(snapshots) and own.phase != "idle":
            phases.append("the job")
        if phases:
            self._notice_after *= 2
            what = phases[0].capitalize()
            logger.info("%s is still running after %.0f s: %s.", what, seconds, headline(present))

    def _check_absence(self, absence: Absence, now: float) -> None:
        """Report ranks that have not called `launch` in time. There is no channel yet to ask them on."""
        if now - absence.since < self._hang_seconds or self._reported_absence == absence.since:
            return
        self._reported_absence = absence.since
        ranks = name_ranks(absence.ranks)
        text = (
            f"Training hangs: {ranks} did not call launch within {self._hang_seconds:g} s. "
            "Such a process has died before that, or is still starting: see its output. "
            "If you start the machines by hand, also check --machine-rank and --dist-url."
        )
        if absence.is_spokesman:
            logger.warning("%s", text)
            self._write_file(text)
        if self._aborts:
            self._monitor.end(Outcome("failed", text, 1, self._monitor.rank))

    def _warn(self, text: str, extra: dict[str, bool] | None = None) -> None:
        logger.warning("%s", text, extra=extra)
        if self._monitor.rank != 0:  # detectron2 logs other ranks only to their files.
            print(text, file=sys.stderr, flush=True)

    def _write_file(self, text: str) -> None:
        with log_errors("write the hang report"):
            append_report(self._directory or self._outlet.directory, "hang_report.txt", text)

    def _record(self, text: str, rank: int | None, own: Snapshot) -> None:
        self._outlet.report(Finding("hang", rank, own.iteration or 0, text))


def _phase(phase_of_stack: str | None, loop: Loop | None) -> str:
    """Return the value of `Snapshot.phase`, from what the stack shows and from the state of the loop."""
    phase = phase_of_stack or "step"
    if phase in SLOW_PHASES:
        return phase
    if loop is None:
        return "idle"
    if getattr(loop.model, "training", True) is False:
        return "evaluation"
    if not loop.steps:
        return "start-up"
    return phase
