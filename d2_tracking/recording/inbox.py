"""Finding the run and the iteration for what a script adds. `docs/adding.md` has the rules."""

import sys
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..compat import storages
from ..observe.loop import Loop
from ..plumbing.messages import warn_once
from . import limits
from .addition import Addition, Holdings, LeftOut
from .clients import Client
from .outcome import Outcome
from .placement import Provenance
from .segment_writer import ENCODING_SECONDS, SegmentWriter
from .tracked_run import RunState, TrackedRun

if TYPE_CHECKING:
    from .job import Job


@dataclass(frozen=True)
class Put:
    """One call of `put_table`, `put_text`, `put_figure` or `put_file`."""

    name: str
    iteration: int | None  # None stands for that of the work which it goes with.
    content: Addition | LeftOut


class Inbox:
    """Gives each put to the work that is under way, else to the last, or keeps it for the next.

    Its methods are called under the job's lock.
    """

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._waiting: list[Put] = []
        self._overflow: Counter[str] = Counter()
        self._latest: TrackedRun | None = None  # The run of the last training or evaluation,
        self._evaluated_at: int | None = None  # and the iteration, if it was an evaluation.
        self._has_turned = False  # Whether the script has begun to set up other work since.
        self._holdings: WeakKeyDictionary[SegmentWriter, Holdings] = WeakKeyDictionary()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def folder_for_copies(self) -> Path | None:
        """Return where a put made now can keep a file. If no run will take it, warn and return None."""
        if runs := self._present_runs():
            return runs[0].folder.path
        job = self._job
        is_expected = job.clients.block or job.clients.waiting_writers() or job.evaluations.current
        if is_expected or job.runs.open or self._last_run():
            return Path(tempfile.gettempdir())
        _warn_of_no_run()
        return None

    def take(self, put: Put) -> None:
        job, loop = self._job, self._job.observer.loops.training
        if put.iteration is None and loop and (loop.has_started or job.trainings.runs_of(loop)):
            put = Put(put.name, int(loop.storage.iter), put.content)
        if runs := self._present_runs():
            self._record([put], runs, self._last_iteration(runs[0]))
            self._rest(runs[0])
        elif _fits([*self._waiting, put]):
            self._waiting.append(put)
            job.watch_exit()
        else:
            self._overflow["tables, texts, figures and files that were too many to wait for their run"] += 1
            _discard(put)

    def turn_to(self, run: TrackedRun, iteration: int) -> None:
        """Take note that a training or an evaluation goes into an open run, and give it what waits."""
        self._latest, self._has_turned = run, False
        self._evaluated_at = None if run.is_training else iteration
        self._empty_into(run, iteration)

    def await_next_run(self) -> None:
        self._has_turned = not (self._latest and self._latest.is_training)  # A hook may make a writer.

    def start_afresh(self) -> None:
        self._latest = None

    def storage_ends(self, loop: Loop, written_to: list[str]) -> None:
        """Place what was put in a storage that has begun no run, although it may have been written."""
        if not self._has_turned or written_to:
            self._settle(written_to, int(loop.storage.iter) if written_to else None)

    def client_leaves(self, client: Client) -> None:
        if not client.is_spent and client.directory == self._job.directory and not self._job.clients.block:
            self._settle([str(client.directory)])

    def work_ends(self, outcome: Outcome | None, but_for: Collection[str | None]) -> None:
        """Place what still waits as a block or the process ends, unless a writer outlives the block."""
        if self._job.directory in but_for:
            return
        writers = [] if outcome else self._job.clients.waiting_writers()
        self._settle([str(writer.directory) for writer in writers if writer.directory not in but_for])
        if self._waiting and self._job.is_main:
            _warn_of_no_run()
        self._overflow.clear()
        while self._waiting:
            _discard(self._waiting.pop())

    def _present_runs(self) -> list[TrackedRun]:
        """Return the runs of a put made now. There are none while work is under way that has no run yet."""
        job = self._job
        if runs := job.trainings.runs_of(job.observer.loops.training):
            return runs
        last = None if self._has_turned or job.evaluations.current else self._last_run()
        is_busy = storages.entered() and not (last and job.trainings.has_open(last))
        return [last] if last and not is_busy else []

    def _last_run(self) -> TrackedRun | None:
        run = self._latest
        if run is None or (self._has_turned and run.directory != self._job.directory):
            return None
        return run if run.state is not RunState.CLOSED or run.folder.path.exists() else None

    def _last_iteration(self, run: TrackedRun) -> int:
        is_evaluated = run is self._latest and self._evaluated_at is not None
        return (self._evaluated_at if is_evaluated else run.iteration) or 0

    def _settle(self, directories: list[str], iteration: int | None = None) -> None:
        """Give what waits to the run at hand, or else to one in the first of these directories."""
        job = self._job
        if not self._waiting or job.evaluations.current:
            return
        prepared = (run for run in job.runs.open if run.state is RunState.PREPARED)
        if run := next(prepared, None) or self._last_run():
            self._empty_into(run, iteration or self._last_iteration(run))
            self._rest(run)
        elif directory := next(filter(job.records, directories), None):
            # As for scalars, a storage at a later iteration stands for the directory's run at that point.
            of = job.runs.likeliest(directory) if iteration else Provenance("unknown")
            job.end_results(job.begin_results(of, directory, iteration or 0, None))

    def _empty_into(self, run: TrackedRun, iteration: int) -> None:
        if self._waiting or self._overflow:
            puts, self._waiting = self._waiting, []
            self._record(puts, [run], iteration)
            while self._overflow:
                run.segment.drop(*self._overflow.popitem())

    def _record(self, puts: list[Put], runs: list[TrackedRun], iteration: int) -> None:
        try:
            for run in runs:
                if run.state is RunState.CLOSED:
                    self._job.reopen(run, iteration)
                for put in puts:
                    with run.segment.dropping("tables, texts, figures and files that cannot be recorded"):
                        self._record_one(put, run, iteration if put.iteration is None else put.iteration)
        finally:
            for put in puts:
                _discard(put)

    def _record_one(self, put: Put, run: TrackedRun, iteration: int) -> None:
        segment = run.segment
        try:
            if isinstance(put.content, LeftOut):
                raise put.content
            if segment not in self._holdings:
                self._holdings[segment] = Holdings(run.folder)
            holdings = self._holdings[segment]
            put.content.record(run, holdings.claim(put.content, put.name, iteration), iteration, holdings)
        except LeftOut as loss:
            example = ": ".join(filter(None, [repr(put.name[:100]), loss.detail]))
            segment.drop(loss.what, 1, f" ({example})")

    def _rest(self, run: TrackedRun) -> None:
        """Leave a reopened run open for more, except at a prompt, where no block or exit would close it."""
        if run.state is RunState.ADDING:
            run.segment.work.wait(ENCODING_SECONDS)
            if hasattr(sys, "ps1") and not self._job.clients.block:
                self._job.end_adding()


def _fits(puts: list[Put]) -> bool:
    memory = sum(put.content.memory() for put in puts if isinstance(put.content, Addition))
    return len(puts) <= limits.EARLY_ADDITIONS and memory <= limits.QUEUED_BYTES


def _discard(put: Put) -> None:
    if isinstance(put.content, Addition):
        put.content.discard()


def _warn_of_no_run() -> None:
    warn_once(
        "What was given to put_table, put_text, put_figure or put_file is not recorded, since there is no "
        "run. Call them in the process that trains or evaluates, inside d2_tracking.track or after making "
        "one of its writers."
    )
