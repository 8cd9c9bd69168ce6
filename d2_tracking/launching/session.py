"""The life of a `track` block in one process."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..capture import registry, taps
from ..capture.follower import Follower
from ..capture.options import Options, merge_options
from ..capture.ranks import is_main_process
from ..detection.automatic import validation_losses
from ..guards.automatic import guarded
from ..journal.folder import DEFAULT_JOURNAL, RunFolder
from ..journal.records import TrackerSettings
from ..journal.run import Run
from .launch import rank_contexts
from .request import Request
from .seams import Seams


class Session:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.options = Options.resolve(request.options)
        self.cfg: Any = None
        self.follower: Follower | None = None
        self.folder: RunFolder | None = None
        self.has_ranks = False
        self._held: dict[str, Follower] = {}
        self._extras = ExitStack()

    def hold(self, directory: str | None) -> Follower:
        """The follower of a directory; with None the current one, or that of the likeliest directory."""
        if directory is None:
            return self.follower or self.use(self.hold(_likeliest_directory()))
        if directory not in self._held:
            self._hold(registry.obtain(directory, self.request.options))
        return self._held[directory]

    def use(self, follower: Follower) -> Follower:
        """Make it the one that gets whatever happens next."""
        if follower is not self.follower:
            if self.follower:
                self.follower.recorder.finish()
                self.follower.recorder.console.detach()
            self._hold(follower)
            self.follower = follower
            self._configure(follower)
            registry.make_current(follower)
        return follower

    def widen(self, request: Request) -> None:
        """For a block inside a block, as when `main()` has one and is launched from another."""
        trackers = dict(self.request.trackers)
        for tracker, naming in request.trackers.items():
            trackers[tracker] = naming | trackers.get(tracker, TrackerSettings())
        options = merge_options(self.request.options, request.options)
        self.request = replace(self.request, trackers=trackers, options=options)
        before, self.options = self.options, Options.resolve(options)
        if self.follower:
            self._configure(self.follower)
        if self.options != before:
            self._start_extras()

    def finish(self, error: BaseException | None) -> None:
        for follower in self._held.values():
            follower.recorder.finish(error if follower is self.follower else None)

    def has_missed_the_job(self) -> bool:
        """Whether a run was to be expected of this process, and there is none."""
        return is_main_process() and not (self.has_ranks or self.options.disabled or self.locate())

    def locate(self) -> RunFolder | None:
        with suppress(OSError):
            path = os.fsdecode(Path(self.request.mailbox).read_bytes()) if self.request.mailbox else ""
            if path and not (self.folder and str(self.folder.path) == path):
                self.folder = RunFolder(Path(path))
        return self.folder

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.request.mailbox is None:
                with suppress(OSError):
                    mailbox = undo.enter_context(tempfile.NamedTemporaryFile(prefix="d2_tracking-"))
                    self.request = replace(self.request, mailbox=mailbox.name)
                    undo.callback(self._close_mailbox)
            rank_contexts.append(for_ranks := _ForRanks(self))
            undo.callback(rank_contexts.remove, for_ranks)
            registry.holder = self.hold
            undo.callback(self._release)
            undo.enter_context(Seams(self).installed())
            undo.push(self._extras)  # The guards tell other ranks of an error.
            self._start_extras()
            yield

    def _start_extras(self) -> None:
        self._extras.close()
        self._extras.enter_context(guarded(self.options))
        if self.options.validation_loss and not self.options.disabled:
            self._extras.enter_context(validation_losses(lambda: self.cfg))

    def _hold(self, follower: Follower) -> None:
        follower.recorder.add_options(self.request.options)
        follower.held = True
        self._held[follower.recorder.place.output_dir] = follower

    def _configure(self, follower: Follower) -> None:
        recorder = follower.recorder
        recorder.add_options(self.request.options)
        recorder.description.wrapper = self.request.wrapper
        recorder.on_open = self._announce
        for tracker, naming in self.request.trackers.items():
            recorder.add_tracker(tracker, naming)
        follower.listen()

    def _announce(self, folder: RunFolder) -> None:
        self.folder = folder
        if self.request.mailbox:
            with suppress(OSError), open(self.request.mailbox, "r+b") as file:
                file.truncate(file.write(os.fsencode(folder.path)))

    def _close_mailbox(self) -> None:
        self.locate()
        self.request = replace(self.request, mailbox=None)

    def _release(self) -> None:
        registry.holder = None
        self.cfg = self.follower = None
        while self._held:
            _, follower = self._held.popitem()
            follower.held = False
            follower.finish()


class _ForRanks:
    """Pickles as "enter the same block", with whatever inner blocks have added by then."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self) -> Any:
        return tracking(self._session.request)

    def __reduce__(self) -> tuple[Any, ...]:
        self._session.has_ranks = True
        return partial, (tracking, self._session.request)


_session: Session | None = None


def current() -> Session | None:
    return _session


@contextmanager
def tracking(request: Request) -> Iterator[Run]:
    global _session
    outer = _session
    session = outer or Session(request)
    with ExitStack() as undo:
        if outer:
            outer.widen(request)
        else:
            undo.enter_context(session.installed())
        undo.push(lambda kind, error, trace: session.finish(error))
        _session = session
        try:
            yield Run(session.locate)
        finally:
            _session = outer


def _likeliest_directory() -> str:
    """For an evaluation with no config in sight: that of its checkpoint, if a run lives there."""
    file = taps.weights.file
    return registry.normal_form(
        file.parent if file and (file.parent / DEFAULT_JOURNAL).is_dir() else "output"
    )
