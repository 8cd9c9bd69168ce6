"""One open segment, with the threads and uploaders that live as long as it does."""

import threading
import time
from collections.abc import Callable, Iterable

from detectron2.utils import comm

from ..backends import TRACKERS
from ..capture.log import Console
from ..capture.machine import MachineStatistics
from ..capture.media import ImageStore, Picture
from ..delivery.faults import log_errors
from ..delivery.supervisor import Supervisor, sync_command
from ..journal.appender import Appender
from ..journal.folder import RunFolder
from ..journal.records import LOG_LENGTH, End, Log, Record, Scalars, Start
from ..journal.redaction import redact
from ..util import logger
from . import adoption
from .background import Ticker, WorkQueue

_TICK = 0.25
_LOG_SECONDS = 1
_PULSE_SECONDS = 15
_MACHINE_SECONDS = 10
ENCODING_SECONDS = 60  # The longest wait for images at the end. They are not on disk yet.
_REPORT_SECONDS = 300  # Likewise for reports. Other ranks may be waiting, and NCCL gives up after 600.
_QUIET_SECONDS = 10  # A wait is explained in the log after so long.


class SegmentWriter:
    """`announced` holds what the log has been told already, such as URLs, and is added to."""

    def __init__(
        self,
        folder: RunFolder,
        start: Start,
        drain_seconds: float | None,
        console: Console,
        on_abort: Callable[[str], None],
        announced: set[str],
        gpus: list[str],
    ) -> None:
        self.role = start.role
        self.iteration: int | None = None  # The latest that a scalar has.
        self.work = WorkQueue("encoder")
        self.reports = WorkQueue("reporter")  # Its own thread, since one report may take a minute.
        self._start = start
        self._appender = Appender(folder, start)
        self._images = ImageStore(self._appender, self.drop)
        self.console = console
        self._drain_seconds = drain_seconds
        self._on_abort = on_abort
        self._announced = announced
        self._offline = set(filter(adoption.is_offline, start.trackers))
        self._supervisors: list[Supervisor] | None = None
        self._supervising = threading.Lock()
        self._disk_failing = False
        self._warned: set[str] = set()
        self._logged = self._pulsed = self._deadline = 0.0
        self._gpus = gpus
        self._machine: MachineStatistics | None = None
        self._sampled: tuple[float, int | None] = (-_MACHINE_SECONDS, None)
        self._supervise()  # Not left to the thread: the process may be killed right after its first write.
        self._tickers = [Ticker("supervise delivery", _TICK, self._tick)]
        if start.role == "training":
            self._tickers.append(Ticker("read machine statistics", 2 * _TICK, self._sample_machine))

    @property
    def number(self) -> int | None:
        """None while the disk has not taken the first line."""
        return int(self._appender.path.stem) if self._appender.path else None

    def append_later(self, doing: str, make: Callable[[], Iterable[Record]]) -> None:
        """Make slow records on another thread."""
        self.work.submit(doing, lambda: self.append(*make()))

    def append(self, *records: Record) -> None:
        self._appender.append(*records)

    def admits_image(self, size: int) -> bool:
        """Return whether an image of so many bytes can wait to be encoded. If not, count it as dropped."""
        if not (has_room := self.work.has_room(size)):
            self.drop("images that came faster than they can be encoded", 1)
        return has_room

    def add_image(self, name: str, iteration: int, draw: Callable[[], Picture], size: int) -> None:
        """Have `draw` called later, on another thread. `size` is the memory that it holds until then."""
        if not self.admits_image(size):
            return
        now = time.time()

        def encode() -> None:
            with self.dropping("images that cannot be drawn"):
                self._images.add(name, iteration, now, draw())

        self.work.submit("encode an image", encode, size)

    def drop(self, what: str, count: int, example: str = "") -> None:
        self._appender.count_dropped(what, count)
        if what not in self._warned:
            self._warned.add(what)
            logger.warning(
                "Tracking leaves out %s%s. `d2-tracking status` counts them. Training goes on.", what, example
            )

    def dropping(self, what: str) -> log_errors:
        """Return a block whose error costs one of these things, and nothing else."""
        return log_errors(what, lambda error: self.drop(what, 1, f" ({type(error).__name__}: {error})"))

    def await_reports(self, is_hurried: Callable[[], bool]) -> None:
        """Wait for the evaluation reports that are under way, until there is a reason to hurry."""
        began, has_spoken = time.monotonic(), False
        while not (self.reports.wait(0.05) or is_hurried()) and time.monotonic() < began + _REPORT_SECONDS:
            if not has_spoken and time.monotonic() > began + _QUIET_SECONDS:
                has_spoken = True
                logger.info("Finishing the evaluation report, for at most %d s.", _REPORT_SECONDS)

    def close(self, end: End, drain_seconds: float, hurry: bool) -> None:
        """Write the end. Delivery gets this long, and with `hurry`, so do images that are not on disk yet."""
        self._deadline = time.monotonic() + drain_seconds
        self._stop_threads(drain_seconds / 2 if hurry else ENCODING_SECONDS)
        self._close_file(end)

    def await_delivery(self) -> None:
        """Wait until every uploader has finished, or the time that `close` was given is up."""
        self.console.detach()
        self._wait_while(lambda: time.monotonic() < self._deadline)

    @property
    def is_moving(self) -> bool:
        """Whether some tracker has yet to receive something, and its delivery is making progress."""
        return any(each.is_moving for each in self._supervisors or ())

    def finish_delivery(self) -> None:
        self._wait_while(lambda: self.is_moving)

    def end_delivery(self) -> bool:
        """End the uploaders, and return whether every tracker has all of the run."""
        self._end_uploaders(report=True)
        self._announce_offline()
        return all(supervisor.has_delivered for supervisor in self._supervisors or ())

    def hand_over(self, end: End | None) -> None:
        """Close without waiting, for a new segment of the same run whose uploaders deliver the rest."""
        self._stop_threads(ENCODING_SECONDS)
        self._end_uploaders(report=False)  # They would take the end of this segment for the run's.
        self._close_file(end)

    def _wait_while(self, is_worth_it: Callable[[], bool]) -> None:
        spoken_at = time.monotonic()
        while not self._supervise() and is_worth_it():
            time.sleep(0.02)
            if time.monotonic() - spoken_at > _QUIET_SECONDS:
                spoken_at = time.monotonic()
                for supervisor in self._supervisors or ():
                    supervisor.log_progress()

    def _stop_threads(self, encoding_seconds: float) -> None:
        deadline = time.monotonic() + encoding_seconds
        if unfinished := self.reports.finish(encoding_seconds / 2):
            self.drop("the charts and pictures of evaluations that were unfinished at the end", unfinished)
        if unencoded := self.work.finish(deadline - time.monotonic()):
            self.drop("images that were still waiting to be encoded at the end", unencoded)
        for ticker in self._tickers:
            ticker.stop(1)
        if self._machine and self._sampled[1] is None:
            with log_errors("read machine statistics"):
                self._sample_machine()
        self._record_log()

    def _close_file(self, end: End | None) -> None:
        if lost := self._appender.close(end):
            dropped = self._appender.dropped.total()
            logger.warning(
                "Lost: %d records that the disk never took (%s), and %d dropped before.",
                lost,
                self._appender.error,
                dropped,
            )
            self._deadline = min(self._deadline, time.monotonic() + 5)  # The uploaders may see no end.

    def _end_uploaders(self, report: bool) -> None:
        with self._supervising:
            for supervisor in self._supervisors or ():
                supervisor.end(report)

    def _tick(self) -> None:
        now = time.monotonic()
        self._appender.flush()
        error = self._appender.error
        if error and not self._disk_failing:
            logger.warning(
                "The journal cannot be written (%s). Training goes on; its points wait in memory.", error
            )
        elif self._disk_failing and not error:
            dropped = self._appender.dropped.total()
            logger.info("The journal can be written again, and has caught up. Dropped so far: %d.", dropped)
        self._disk_failing = error is not None
        if now - self._pulsed > _PULSE_SECONDS:
            self._pulsed = now
            self._appender.pulse()
        self._supervise()
        if now - self._logged > _LOG_SECONDS:
            self._logged = now
            self._record_log()

    def _supervise(self) -> bool:
        """Start and check the uploaders, and return whether all have finished."""
        with self._supervising:
            if self._supervisors is None and self.number is not None:
                self._announce_offline()
                self._supervisors = [
                    Supervisor(
                        self._appender.folder,
                        tracker,
                        self.number,
                        self._drain_seconds,
                        # The user's own W&B run can be reached only from inside this process.
                        tracker == "wandb" and bool(settings.get("adopted")),
                        self._on_abort,
                        self._announced,
                    )
                    for tracker, settings in self._start.trackers.items()
                    if tracker not in self._offline
                ]
            for supervisor in self._supervisors or ():
                with log_errors("run an uploader"):
                    supervisor.check()
            return all(supervisor.finished for supervisor in self._supervisors or ())

    def _announce_offline(self) -> None:
        for tracker in self._offline:
            command = sync_command(self._appender.folder)
            logger.warning(
                "%s is in offline mode. Deliver this run with: %s", TRACKERS[tracker].label, command
            )

    def _record_log(self) -> None:
        if text := self.console.take():
            text = redact(text)
        iteration = self._start.iteration if self.iteration is None else self.iteration
        while text:
            cut = len(text) if len(text) <= LOG_LENGTH else text.rfind("\n", 1, LOG_LENGTH)
            cut = cut if cut > 0 else LOG_LENGTH
            self.append(Log(iteration=iteration, text=text[:cut]))
            text = text[cut:].removeprefix("\n")
        if overflow := self.console.overflow:
            self.console.overflow = 0
            self.drop("log lines that came too fast", overflow)

    def _sample_machine(self) -> None:
        """Record statistics at the latest written iteration, once, so that no chart falls back to time."""
        if self._machine is None:
            self._machine = MachineStatistics(self._appender.folder.path, self._gpus)
            return
        now, iteration = time.monotonic(), self.iteration
        if (
            iteration is not None
            and iteration != self._sampled[1]
            and now - self._sampled[0] >= _MACHINE_SECONDS
        ):
            self._sampled = now, iteration
            self.append(Scalars(iteration=iteration, values=self._machine.sample()))


class LateUploads:
    """Waits for moving uploads at once in a job of one process, and otherwise when the process exits.

    Other ranks may be at their next collective, where NCCL gives up after ten minutes.
    """

    def __init__(self) -> None:
        self._segments: list[SegmentWriter] = []

    def wait_or_defer(self, segment: SegmentWriter, may_wait: bool) -> bool:
        """Let a closed segment's delivery go on while it moves. Return False if it has been given up."""
        if may_wait and comm.get_world_size() == 1:
            segment.finish_delivery()
        if not segment.is_moving:
            return segment.end_delivery()
        logger.info("The upload goes on in the background. Until it has ended, keep the output directory.")
        self._segments.append(segment)
        return True

    def finish(self) -> None:
        """Wait for those in the background. Without this call, their uploaders finish by themselves."""
        while self._segments:
            segment = self._segments.pop(0)
            segment.finish_delivery()
            segment.end_delivery()
