"""An untracked job's output directory, read as far as the job has written it."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

from ...journal import process
from ...journal.records import ProcessId
from ...journal.segment import JOB_LOG, JOB_METRICS, SILENCE_SECONDS
from .attempts import Attempt, Message, Row, Setup
from .configs import Configs
from .dates import WIDEST_ZONE, Calendar, Stamp, following
from .log import LogReader
from .metrics import MetricsReader
from .pairing import Pairing
from .processes import appending_to

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d{10})\..*")
_LONGEST_SILENCE = 3600


class JobFiles:
    """It only reads. `note` is given whatever the user should know about the files."""

    def __init__(self, directory: Path, note: Callable[[str], None]) -> None:
        self.directory, self.note = directory, note
        self.log = LogReader(directory / JOB_LOG)
        self.metrics = MetricsReader(directory / JOB_METRICS)
        self.grew_at: float | None = None  # When a reading after the first last found more. It is monotonic.
        self._ranks: dict[str, LogReader] = {}
        self._pairing = Pairing()
        self._configs = Configs(directory, note)
        self._configured: set[Attempt] = set()
        self._calendar: Calendar | None = None
        self._size: int | None = None
        self._written = 0.0
        self._processes: dict[Attempt, list[ProcessId]] = {}  # Those that were seen to run it.
        self._exited: set[Attempt] = set()

    @property
    def attempts(self) -> list[Attempt]:
        return self._pairing.attempts

    def read(self) -> None:
        """Read what is new. Raise `ValueError` if `metrics.json` is not what detectron2 writes."""
        # In this order: a process that has exited has written all, and a row follows its lines in the log.
        self._exited = {
            a for a, seen in self._processes.items() if seen and not any(map(process.is_alive, seen))
        }
        lines = self.metrics.read()
        self.log.read()
        if self.metrics.first_damaged and not self.metrics.has_rows:
            raise ValueError(
                f"{self.metrics.file.path} is not as detectron2 writes it: "
                'on each line one JSON object with an "iteration", in UTF-8.'
            )
        if self.log.file.offset and self.log.last is None:
            self.note(f"{JOB_LOG} is left out: no line begins as detectron2's do, in UTF-8.")
        for path in self.directory.glob(f"{JOB_LOG}.rank*"):
            self._ranks.setdefault(path.name.rpartition("rank")[2], LogReader(path)).read()
        self._pairing.add(self.log.attempts, lines)
        self._find_calendar()
        self._find_configs()
        size = self.log.file.offset + self.metrics.file.offset
        self.grew_at = self.grew_at if self._size in (None, size) else time.monotonic()
        self._size, self._written = size, self._last_written()
        for attempt in self.attempts[-1:]:
            if attempt not in self._processes and self._quiet_seconds() < _LONGEST_SILENCE:
                self._processes[attempt] = appending_to(
                    (self.log if attempt.name else self.metrics).file.path
                )

    def were_replaced(self) -> bool:
        return self.log.file.was_replaced() or self.metrics.file.was_replaced()

    def later_training(self, attempt: Attempt) -> Attempt | None:
        return next((a for a in self.attempts[self.attempts.index(attempt) + 1 :] if a.trains), None)

    def is_silent(self, attempt: Attempt) -> bool:
        """Return whether an attempt will write no more, as far as that can be told from outside."""
        is_last = attempt is self.attempts[-1]
        if attempt in self._exited or (not is_last and (not attempt.trains or self.later_training(attempt))):
            return True
        limit = min(max(SILENCE_SECONDS, 3 * attempt.longest_pause), _LONGEST_SILENCE)
        if attempt.is_evaluating or self._processes.get(attempt):  # Scoring a large data set logs nothing.
            limit = _LONGEST_SILENCE
        return self._quiet_seconds() + self.logged_since(attempt) > limit

    def logged_since(self, attempt: Attempt) -> int:
        """Return for how many seconds the log goes on after an attempt's last line."""
        return (self.log.last or 0) - attempt.last if attempt.name else 0

    def errors(self, attempt: Attempt) -> list[tuple[str, Message]]:
        """Return the exceptions that have left a training, after the rank of each."""
        found = [("0", attempt.error)] if attempt.error else []
        later = self.later_training(attempt)
        for rank, log in sorted(self._ranks.items()) if attempt.trains and attempt.name else ():
            for error in filter(None, (each.error for each in log.attempts)):
                stamp = following(error.stamp, attempt.began)
                end = later.began if later and later.name else attempt.last + _LONGEST_SILENCE
                if attempt.began <= stamp <= end:
                    found.append((rank, Message(stamp, error.text, error.lines)))
        return found

    def time_of(self, stamp: Stamp) -> float:
        assert self._calendar
        return self._calendar.time_of(stamp)

    def began(self, attempt: Attempt) -> float:
        return self.time_of(attempt.began) if attempt.name else self.time_of_row(attempt, attempt.rows[0])

    def ended(self, attempt: Attempt) -> float:
        if attempt.name:
            return self.time_of(attempt.last)
        # Without a log, times are counted back from when the file was last written.
        later = self.attempts[self.attempts.index(attempt) + 1 :]
        logged = next((each for each in later if each.name and each.trains), None)
        end = self.began(logged) if logged else self.metrics.file.modified
        unlogged = [each for each in later[: later.index(logged) if logged else None] if each.rows]
        return end - ((unlogged or [attempt])[-1].rows[-1].elapsed - attempt.rows[-1].elapsed) - len(unlogged)

    def time_of_row(self, attempt: Attempt, row: Row) -> float:
        """Return when the log printed a row's iteration, or else an estimate from the time of a step."""
        if not attempt.name:
            return self.ended(attempt) - (attempt.rows[-1].elapsed - row.elapsed)
        if not attempt.prints:
            return self.time_of(attempt.started) + row.elapsed - attempt.rows[0].elapsed
        index = bisect_left(attempt.prints, (row.iteration,))
        return self.time_of(attempt.prints[index].stamp if index < len(attempt.prints) else attempt.last)

    def _find_calendar(self) -> None:
        if self._calendar is None and self.log.last is not None:
            names = map(_EVENT_FILE.fullmatch, (path.name for path in self.directory.glob("events.out.*")))
            opened = max((int(name[1]) for name in names if name), default=None)
            started = next((each.started for each in reversed(self.log.attempts) if each.trains), None)
            self._calendar = Calendar.find(self.log.last, self.log.file.modified, started, opened)
            if self._calendar.is_guessed:
                self.note(
                    f"{JOB_LOG} has lost its modification time, so its dates are taken to begin in "
                    f"{self._calendar.first_year} and to be in this machine's time zone."
                )

    def _find_configs(self) -> None:
        """Give its config to each attempt that has begun its work, since `config.yaml` is whole by then."""
        setups = [attempt.setup for attempt in self.attempts]
        savers = [each for each in setups if each.directory and not each.could_not_save]
        last = (savers or setups or [Setup()])[-1]
        for attempt in self.attempts:
            if attempt not in self._configured and (attempt.trains or attempt.has_evaluated):
                self._configured.add(attempt)
                attempt.config = self._configs.of(attempt.setup, last)
                limit = attempt.parameter("SOLVER.MAX_ITER", "train.max_iter")
                if attempt.trains and attempt.max_iteration is None and isinstance(limit, int):
                    attempt.max_iteration = limit

    def _quiet_seconds(self) -> float:
        return time.time() - self._written if self.grew_at is None else time.monotonic() - self.grew_at

    def _last_written(self) -> float:
        """Return when the job last wrote. A copy is newer than its last line, and that does not count."""
        if self._calendar and self.log.last is not None:
            logged = self.time_of(self.log.last)
            if self.log.file.modified - logged > (
                WIDEST_ZONE if self._calendar.is_guessed else SILENCE_SECONDS
            ):
                return logged
        return max(self.log.file.modified, self.metrics.file.modified)
