"""One open segment, with the threads and uploaders that live as long as it does."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from detectron2.utils import comm

from ..backends import TRACKERS
from ..capture import limits
from ..capture.log import LogBuffer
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

_TICK = 0.25
_LOG_SECONDS = 1
_PULSE_SECONDS = 15
_MACHINE_SECONDS = 10
ENCODING_SECONDS = 60  # The longest wait at a segment's end for images that are not on disk yet.
_REPORT_SECONDS = 300  # Likewise for reports. Other ranks may be waiting, and NCCL gives up after 600.
_QUIET_SECONDS = 10  # A wait is explained in the log after so long.


class SegmentWriter:
    """Appends records to one segment of a run, and supervises the uploaders that deliver it.

    Its threads record the log and machine statistics, encode images (`work`), finish evaluation reports
    (`reports`) and read data sets (`datasets`). It ends with `close`, `await_delivery` and `end_delivery`,
    or else with `hand_over`.
    """

    def __init__(
        self,
        folder: RunFolder,
        start: Start,
        drain_seconds: float | None,
        log_buffer: LogBuffer,
        on_abort: Callable[[str], None],
        gpus: list[str],
    ) -> None:
        """Write `start`, and start the threads and one uploader for each of its trackers.

        Args:
            drain_seconds: the option of that name.
            log_buffer: collects the lines that are recorded as the run's log.
            on_abort: is called with the reason if a user aborts the run in a tracker.
            gpus: the job's GPUs, for machine statistics.
        """
        self.role = start.role
        self.iteration: int | None = None  # The latest iteration that has a scalar.
        self.work = WorkQueue("encoder")
        self.reports = WorkQueue("reporter")  # Its own thread, since one report may take a minute.
        self.datasets = WorkQueue("data sets")  # Likewise, since a large one is read over minutes.
        self.is_ending = threading.Event()  # Is set once the script waits for these threads.
        self.log_buffer = log_buffer
        self._start = start
        self._appender = Appender(folder, start)
        self._images = ImageStore(self._appender, self.drop)
        self._drain_seconds = drain_seconds
        self._on_abort = on_abort
        self._offline = set(filter(adoption.is_offline, start.trackers))
        self._supervisors: list[Supervisor] = []
        self._has_started_uploaders = False
        self._supervising = threading.Lock()
        self._disk_failing = False
        self._warned: set[str] = set()  # The kinds of dropped things that the log has named.
        self._gpus = gpus
        self._machine: MachineStatistics | None = None
        self._sampled_iteration: int | None = None
        # These are monotonic times.
        self._sampled_at: float = -_MACHINE_SECONDS
        self._logged_at = 0.0
        self._pulsed_at = 0.0
        self._deadline = 0.0
        self._supervise()  # Not left to the thread: the process may be killed right after its first write.
        self._tickers = [Ticker("supervise delivery", _TICK, self._tick)]
        if start.role == "training":
            self._tickers.append(Ticker("read machine statistics", 2 * _TICK, self._sample_machine))

    @property
    def number(self) -> int | None:
        """The segment's number in its run, or None while the disk has not taken its first line."""
        return int(self._appender.path.stem) if self._appender.path else None

    def append(self, *records: Record) -> None:
        """Append records to the journal, from any thread."""
        self._appender.append(*records)

    def append_later(self, doing: str, make: Callable[[], Iterable[Record]]) -> None:
        """Call `make` on the encoder thread, and append its records. `doing` is as for `log_errors`."""
        self.work.submit(doing, lambda: self.append(*make()))

    def admits_image(self, size: int) -> bool:
        """Return whether an image of so many bytes can wait to be encoded. If not, count it as dropped."""
        if self.work.has_room(size):
            return True
        self.drop("images that came faster than they can be encoded", 1)
        return False

    def add_image(self, name: str, iteration: int, draw: Callable[[], Picture], size: int) -> None:
        """Draw and record an image on the encoder thread. Until then, `draw` holds `size` bytes."""
        if not self.admits_image(size):
            return
        now = time.time()

        def encode() -> None:
            with self.dropping("images that cannot be drawn"):
                self._images.add(name, iteration, now, draw())

        self.work.submit("encode an image", encode, size)

    def drop(self, what: str, count: int, example: str = "") -> None:
        """Count things that are left out of the journal, for `status`, and warn once for each `what`."""
        if not count:
            return
        self._appender.count_dropped(what, count)
        if what not in self._warned:
            self._warned.add(what)
            logger.warning(
                "Tracking leaves out %s%s. `d2-tracking status` counts them. Training goes on.", what, example
            )

    def dropping(self, what: str) -> log_errors:
        """Return a context manager that swallows an error, and counts one of `what` as dropped for it."""
        return log_errors(what, lambda error: self.drop(what, 1, f" ({type(error).__name__}: {error})"))

    def await_reports(self, is_hurried: Callable[[], bool]) -> None:
        """Wait for the evaluation reports that are under way, until `is_hurried` or the time limit."""
        began = time.monotonic()
        has_logged = False
        while not self.reports.wait(0.05):
            if is_hurried() or time.monotonic() >= began + _REPORT_SECONDS:
                return
            if not has_logged and time.monotonic() > began + _QUIET_SECONDS:
                has_logged = True
                logger.info("Finishing the evaluation report, for at most %d s.", _REPORT_SECONDS)

    def close(self, end: End, drain_seconds: float, hurry: bool) -> None:
        """Stop the threads and write the `End`. The uploaders go on.

        Args:
            drain_seconds: how long `await_delivery` may wait, counted from this call.
            hurry: give images that are not on disk yet only half of that time.
        """
        self._deadline = time.monotonic() + drain_seconds
        encoding_seconds = drain_seconds / 2 if hurry else ENCODING_SECONDS
        self._stop_threads(encoding_seconds)
        self._close_file(end)

    def await_delivery(self) -> None:
        """Wait until every uploader has finished, or the time that `close` was given is up."""
        self.log_buffer.detach()
        self._await_uploaders(lambda: time.monotonic() < self._deadline)

    @property
    def is_moving(self) -> bool:
        """Whether some tracker has yet to receive something, and its delivery is making progress."""
        return any(supervisor.is_moving for supervisor in self._supervisors)

    def finish_delivery(self) -> None:
        """Wait for the uploaders for as long as one of them makes progress."""
        self._await_uploaders(lambda: self.is_moving)

    def end_delivery(self) -> bool:
        """End the uploaders, and return whether every tracker has all of the run."""
        self._end_uploaders(report=True)
        self._announce_offline()
        return all(supervisor.has_delivered for supervisor in self._supervisors)

    def hand_over(self, end: End | None) -> None:
        """Close without waiting for delivery. The uploaders of the run's next segment deliver the rest."""
        self._stop_threads(ENCODING_SECONDS)
        self._end_uploaders(report=False)  # They would take the end of this segment for the run's.
        self._close_file(end)

    def _await_uploaders(self, may_wait: Callable[[], bool]) -> None:
        """Wait until the uploaders have finished or `may_wait` returns False, and log their progress."""
        logged_at = time.monotonic()
        while not self._supervise() and may_wait():
            time.sleep(0.02)
            if time.monotonic() - logged_at > _QUIET_SECONDS:
                logged_at = time.monotonic()
                for supervisor in self._supervisors:
                    supervisor.log_progress()

    def _stop_threads(self, encoding_seconds: float) -> None:
        """Let the queued work finish within this time, stop the tickers, and record the last log."""
        self.is_ending.set()
        deadline = time.monotonic() + encoding_seconds
        unfinished = self.reports.finish(encoding_seconds / 2)
        self.drop("the charts and pictures of evaluations that were unfinished at the end", unfinished)
        unencoded = self.work.finish(deadline - time.monotonic())
        self.drop("images that were still waiting to be encoded at the end", unencoded)
        unread = self.datasets.finish(deadline - time.monotonic())
        self.drop("data sets that were still being read at the end", unread)
        for ticker in self._tickers:
            ticker.stop(1)
        if self._machine and self._sampled_iteration is None:  # A short training gets one sample too.
            with log_errors("read machine statistics"):
                self._sample_machine()
        self._record_log()

    def _close_file(self, end: End | None) -> None:
        lost = self._appender.close(end)
        if lost:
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
            for supervisor in self._supervisors:
                supervisor.end(report)

    def _tick(self) -> None:
        """Retry failed writes, write the pulse, check the uploaders and record the log, each when due."""
        now = time.monotonic()
        self._flush_journal()
        if now - self._pulsed_at > _PULSE_SECONDS:
            self._pulsed_at = now
            self._appender.pulse()
        self._supervise()
        if now - self._logged_at > _LOG_SECONDS:
            self._logged_at = now
            self._record_log()

    def _flush_journal(self) -> None:
        """Write the records that wait for the disk, and log when the disk begins or ceases to fail."""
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

    def _supervise(self) -> bool:
        """Start the uploaders once the segment is on disk, check them, and return whether all are done."""
        with self._supervising:
            if not self._has_started_uploaders and self.number is not None:
                self._announce_offline()
                online = [tracker for tracker in self._start.trackers if tracker not in self._offline]
                self._supervisors = [self._supervisor(tracker, self.number) for tracker in online]
                self._has_started_uploaders = True
            for supervisor in self._supervisors:
                with log_errors("run an uploader"):
                    supervisor.check()
            return all(supervisor.finished for supervisor in self._supervisors)

    def _supervisor(self, tracker: str, number: int) -> Supervisor:
        # The user's own W&B run can be reached only from inside this process.
        in_process = tracker == "wandb" and bool(self._start.trackers[tracker].get("adopted"))
        folder = self._appender.folder
        return Supervisor(folder, tracker, number, self._drain_seconds, in_process, self._on_abort)

    def _announce_offline(self) -> None:
        for tracker in self._offline:
            command = sync_command(self._appender.folder)
            logger.warning(
                "%s is in offline mode. Deliver this run with: %s", TRACKERS[tracker].label, command
            )

    def _record_log(self) -> None:
        """Record the log's new lines, cut at line breaks into pieces of at most `LOG_LENGTH`."""
        text = self.log_buffer.take()
        if text:
            text = redact(text)  # Before cutting, which could split a secret.
        iteration = self._start.iteration if self.iteration is None else self.iteration
        while text:
            cut = len(text)
            if cut > LOG_LENGTH:
                line_end = text.rfind("\n", 1, LOG_LENGTH)
                cut = line_end if line_end > 0 else LOG_LENGTH
            self.append(Log(iteration=iteration, text=text[:cut]))
            text = text[cut:].removeprefix("\n")
        overflow = self.log_buffer.overflow
        if overflow:
            self.log_buffer.overflow = 0
            self.drop("log lines that came too fast", overflow)

    def _sample_machine(self) -> None:
        """Record machine statistics at the latest written iteration. The first call only sets them up.

        An iteration gets at most one sample, so that no chart falls back to time as its axis.
        """
        if self._machine is None:
            self._machine = MachineStatistics(self._appender.folder.path, self._gpus)
            return
        now = time.monotonic()
        iteration = self.iteration
        if iteration is None or iteration == self._sampled_iteration:
            return
        if now - self._sampled_at >= _MACHINE_SECONDS:
            self._sampled_at = now
            self._sampled_iteration = iteration
            self.append(Scalars(iteration=iteration, values=self._machine.sample()))


class LateUploads:
    """The closed segments whose uploads are still making progress after the first wait for delivery.

    A job of one process waits for such an upload at once. On several ranks the wait is left to the process's
    exit, since the other ranks may be at their next collective, where NCCL gives up after ten minutes.
    """

    def __init__(self) -> None:
        self._segments: list[SegmentWriter] = []

    def wait_or_defer(self, segment: SegmentWriter, may_wait: bool) -> bool:
        """Let a closed segment's delivery go on while it makes progress, here or in the background.

        Returns False if delivery was given up before every tracker had all of the run.
        """
        if may_wait and comm.get_world_size() == 1:
            segment.finish_delivery()
        if not segment.is_moving:
            return segment.end_delivery()
        logger.info("The upload goes on in the background. Until it has ended, keep the output directory.")
        self._segments.append(segment)
        return True

    def finish(self) -> None:
        """Wait for the uploads in the background. Without this call, their uploaders finish by themselves."""
        while self._segments:
            segment = self._segments.pop(0)
            segment.finish_delivery()
            segment.end_delivery()


class WorkQueue:
    """Makes calls in order on one thread, which lives only while calls wait. Their errors are logged.

    To bound the memory that waiting calls hold, ask `has_room` before `submit`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._items: deque[tuple[str, Callable[[], None], int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def has_room(self, size: int) -> bool:
        """Return whether a call that holds so many bytes would stay within the limit."""
        return self._bytes + size <= limits.QUEUED_BYTES

    def submit(self, doing: str, work: Callable[[], None], size: int = 0) -> None:
        """Queue a call that holds `size` bytes. `doing` completes "Tracking could not ..." if it raises."""
        with self._changed:
            self._items.append((doing, work, size))
            self._bytes += size
            if self._thread is None:
                self._thread = _start_thread(f"d2_tracking {self._name}", self._run)
            has_thread = self._thread is not None  # Read under the lock, since the thread may end at once.
        if not has_thread:
            self._run()

    def wait(self, seconds: float) -> bool:
        """Wait at most this long for the queued calls, and return whether all have been made."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._items, seconds)

    def finish(self, seconds: float) -> int:
        """Wait at most this long for the queued calls. Give up the rest, and return how many those are."""
        with self._changed:
            self.wait(seconds)
            left = len(self._items)
            self._items.clear()
            return left

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._items:
                    self._thread = None
                    self._changed.notify_all()
                    return
                doing, work, size = self._items[0]  # It stays queued while it runs, so that `wait` counts it.
            with log_errors(doing):
                work()
            with self._changed:
                self._bytes -= size
                if self._items:  # `finish` may have emptied the queue.
                    self._items.popleft()


class Ticker:
    """Calls a function on a thread of its own: at once, and then every so many seconds. Errors are logged."""

    def __init__(self, doing: str, seconds: float, tick: Callable[[], None]) -> None:
        self._stop = threading.Event()

        def run() -> None:
            while not self._stop.is_set():
                with log_errors(doing):
                    tick()
                self._stop.wait(seconds)

        self._thread = _start_thread(f"d2_tracking: {doing}", run)

    def stop(self, seconds: float) -> None:
        """Make no more calls, and wait at most this long for one that is under way."""
        self._stop.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(seconds)


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread and return it, or None if Python refuses to."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
        thread.start()
        return thread
    return None
