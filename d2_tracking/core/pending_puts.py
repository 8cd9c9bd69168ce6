"""Choosing the run and the iteration for `put_table`, `put_text`, `put_figure` and `put_file`."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from ..capture import limits
from ..upstream.frames import is_interactive
from ..util import warn_once
from .additions import Addition, LeftOut, RunContents
from .clients import Setup
from .dispatcher import Order, Subscriber, dispatcher, on
from .events import RunUsed
from .placement import Provenance
from .runs import Runs
from .segment_writer import ENCODING_SECONDS, SegmentWriter
from .tracked_run import RunState, TrackedRun


@dataclass(frozen=True)
class Put:
    """One call of `put_table`, `put_text`, `put_figure` or `put_file`."""

    name: str
    iteration: int | None  # None stands for the iteration that its run has reached.
    content: Addition | LeftOut  # A `LeftOut` says why there is no content. The run counts it as dropped.

    def memory(self) -> int:
        return self.content.memory() if isinstance(self.content, Addition) else 0

    def discard(self) -> None:
        if isinstance(self.content, Addition):
            self.content.discard()


class PendingPuts(Subscriber):
    """Records each put in the open run, else in the last run, or else keeps it for the next.

    The last run stops taking puts when the script sets up or starts other work, whose run is not open yet.
    All methods are called under the job's lock.
    """

    order = Order.RECORDING
    purpose = "record tables, texts, figures and files"

    def __init__(self, setup: Setup, runs: Runs) -> None:
        self._setup = setup
        self._runs = runs
        self.forget()

    def forget(self) -> None:
        """Start with no puts and no last run, as a forked child must."""
        self._waiting: list[Put] = []
        self._overflow = 0  # How many puts found no room among those that wait.
        self._last: TrackedRun | None = None  # The run of the latest training or evaluation.
        self._evaluated_at: int | None = None  # The iteration of the last work, if that was an evaluation.
        self._awaits_next_run = False  # Whether the script is setting up other work.
        self._contents: WeakKeyDictionary[SegmentWriter, RunContents] = WeakKeyDictionary()

    @property
    def is_waiting(self) -> bool:
        """Whether any put waits for its run."""
        return bool(self._waiting)

    def folder_for_copies(self, is_evaluating: bool) -> Path | None:
        """Return where a put made now can keep a file. If nothing is tracked, warn and return None."""
        runs = self._current_runs(is_evaluating)
        if runs:
            return runs[0].folder.path
        if self._last or any(self._setup.clients) or is_evaluating:
            return Path(tempfile.gettempdir())
        _warn_of_no_run()
        return None

    def add(self, put: Put, is_evaluating: bool) -> None:
        """Record a put, or keep it until its run begins. Past the limits on waiting puts, only count it."""
        loop = dispatcher.loops.training
        if put.iteration is None and loop and (loop.has_started or loop.storage.iter):
            put = replace(put, iteration=int(loop.storage.iter))
        runs = self._current_runs(is_evaluating)
        if runs:
            self._record([put], runs)
        elif _has_room([*self._waiting, put]):
            self._waiting.append(put)
        else:
            self._overflow += 1
            put.discard()

    @on(RunUsed)
    def _run_used(self, event: RunUsed) -> None:
        """Give the waiting puts, and later ones, to the run of a training or evaluation that has begun."""
        self._last = event.run
        self._evaluated_at = None if event.run.is_training else event.iteration
        self._awaits_next_run = False
        self._record_waiting(event.run)

    def expect_next_run(self) -> None:
        """Keep further puts for the work that the script is setting up, unless a training is under way."""
        self._awaits_next_run = not (self._last and self._last.is_training)

    def forget_last_run(self) -> None:
        """Keep later puts out of the last run, as when a `track` block begins or ends."""
        self._last = None

    def flush(self, has_failed: bool = False) -> None:
        """Record the puts whose run never came: in the output directory's last run, or else in a new one.

        A job that `has_failed` gets no new run for them. Puts that find no run are dropped with a warning.
        """
        if not self._waiting:
            return
        last = next((run for run in self._runs.known.open if run.state is RunState.PREPARED), self._last)
        if last and last.directory == self._setup.directory:
            if _exists(last):
                self._record_waiting(last)
        elif self._setup.directory and not has_failed:
            # This emits `RunUsed`, whose handler above records the puts.
            run = self._runs.begin_results(Provenance("unknown"), self._setup.directory, 0, None)
            self._runs.end_results(run)
        self._overflow = 0
        while self._waiting:
            self._waiting.pop().discard()
            _warn_of_no_run()

    def _current_runs(self, is_evaluating: bool) -> list[TrackedRun]:
        """Return the runs that take a put made now. A training has one for each directory of its writers."""
        loop = dispatcher.loops.training
        runs = self._runs.of_loop(loop)
        if runs:
            return runs
        if self._awaits_next_run or is_evaluating or (loop and loop.has_started):
            return []
        if self._last and _exists(self._last):
            return [self._last]
        return []

    def _record_waiting(self, run: TrackedRun) -> None:
        if self._overflow:
            self._reopen(run)
            what = "tables, texts, figures and files that were too many to wait for their run"
            run.segment.drop(what, self._overflow)
            self._overflow = 0
        if self._waiting:
            puts = self._waiting
            self._waiting = []
            self._record(puts, [run])

    def _record(self, puts: list[Put], runs: list[TrackedRun]) -> None:
        """Record the puts in each run, reopening it if need be, and then delete their temporary files."""
        try:
            for run in runs:
                self._reopen(run)
                for put in puts:
                    with run.segment.dropping("tables, texts, figures and files that cannot be recorded"):
                        self._record_one(put, run)
        finally:
            for put in puts:
                put.discard()
        if runs[0].state is RunState.ADDING:
            runs[0].segment.work.wait(ENCODING_SECONDS)
            if is_interactive() and not self._setup.clients.block:  # No block or exit would close the run.
                self._runs.end_adding()

    def _record_one(self, put: Put, run: TrackedRun) -> None:
        iteration = self._iteration_of(run) if put.iteration is None else put.iteration
        try:
            if isinstance(put.content, LeftOut):
                raise put.content
            if run.segment not in self._contents:
                self._contents[run.segment] = RunContents(run.folder)
            contents = self._contents[run.segment]
            name = contents.claim(put.content, put.name, iteration)
            put.content.record(run, name, iteration, contents)
        except LeftOut as loss:
            example = repr(put.name[:100])
            if loss.detail:
                example += f": {loss.detail}"
            run.segment.drop(loss.what, 1, f" ({example})")

    def _reopen(self, run: TrackedRun) -> None:
        if run.state is RunState.CLOSED:
            self._runs.reopen(run, self._iteration_of(run), RunState.ADDING)

    def _iteration_of(self, run: TrackedRun) -> int:
        """Return the iteration for a put that names none: that of the run's latest evaluation or write."""
        if run is self._last and self._evaluated_at is not None:
            return self._evaluated_at
        return run.iteration or 0


def _exists(run: TrackedRun) -> bool:
    """Return False if the script has moved or deleted the run's directory, which a put must not make anew."""
    return run.state is not RunState.CLOSED or run.folder.path.exists()


def _has_room(puts: list[Put]) -> bool:
    return len(puts) <= limits.EARLY_ADDITIONS and sum(put.memory() for put in puts) <= limits.QUEUED_BYTES


def _warn_of_no_run() -> None:
    warn_once(
        "What was given to put_table, put_text, put_figure or put_file is not recorded, since there is no "
        "run. Call them in the process that trains or evaluates, inside d2_tracking.track or after making "
        "one of its writers."
    )
