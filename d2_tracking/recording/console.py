"""Collecting the training log."""

import logging
import re
import sys
import sysconfig
from collections import deque
from typing import Any

from . import limits

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ALWAYS = ("detectron2", "fvcore")
_SEEN_BY = "_d2_tracking_consoles"
_IS_FINDING = "_d2_tracking_is_finding"
# The `extra` of a line that is recorded as a finding. In the run's log too, a tracker would show it twice.
AS_FINDING = {_IS_FINDING: True}
_DATE_FORMAT = "%m/%d %H:%M:%S"  # As detectron2's `setup_logger` gives its handlers.
_LIBRARY = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}/|.*/(site|dist)-packages/")


class Console(logging.Handler):
    """Keeps the lines of detectron2's loggers and of the user's project, but not those of other libraries."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", _DATE_FORMAT)
        )
        self.overflow = 0
        self._lines: deque[str] = deque()
        self._size = 0
        self._loggers: set[logging.Logger] = set()
        self._discovery: _Discovery | None = None

    def attach(self) -> None:
        for name in _ALWAYS:
            self.follow(logging.getLogger(name))
        self._discovery = self._discovery or _Discovery.installed()
        self._discovery.consoles |= {self}

    def follow(self, logger: logging.Logger) -> None:
        self._loggers.add(logger)
        if self not in logger.handlers:
            # First, since detectron2's coloured formatter renames the records that it formats.
            logger.handlers = [self, *logger.handlers]

    def detach(self) -> None:
        if discovery := self._discovery:
            self._discovery = None
            discovery.leave(self)
        while self._loggers:
            self._loggers.pop().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # A logger that we follow may have begun to propagate to another that we follow.
        seen = vars(record).setdefault(_SEEN_BY, [])
        if id(self) in seen:
            return
        seen.append(id(self))
        is_wanted = record.name.partition(".")[0] in _ALWAYS or _is_of_the_project(record)
        if is_wanted and not hasattr(record, _IS_FINDING):
            self._keep(record)
        # Any handler, ours too, keeps Python from showing the warnings of a logger that was never set up.
        if (
            record.levelno >= logging.WARNING
            and logging.lastResort
            and not _handlers(record)
            and not seen[1:]
        ):
            logging.lastResort.handle(record)

    def take(self) -> str:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        self._size = 0
        return _COLOUR.sub("", "\n".join(lines))

    def _keep(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except (TypeError, ValueError, KeyError):
            return  # The logger's other handlers report a malformed message.
        if self._size + len(line) > limits.LOG_BYTES:
            self.overflow += 1
        else:
            self._size += len(line)
            self._lines.append(line)


class _Discovery:
    """A record factory that has the consoles follow a project's logger just before its first line.

    Projects set their loggers up at any time. A handler on the root logger would miss those that do not
    propagate, and would turn the user's `logging.basicConfig` into a call that does nothing.
    """

    def __init__(self) -> None:
        self._inner = logging.getLogRecordFactory()
        self.consoles: frozenset[Console] = frozenset()

    @classmethod
    def installed(cls) -> "_Discovery":
        if not isinstance(factory := logging.getLogRecordFactory(), cls):
            logging.setLogRecordFactory(factory := cls())
        return factory

    def leave(self, console: Console) -> None:
        self.consoles -= {console}
        if not self.consoles and logging.getLogRecordFactory() is self:
            logging.setLogRecordFactory(self._inner)

    def __call__(self, *arguments: Any, **options: Any) -> logging.LogRecord:
        record = self._inner(*arguments, **options)
        # `logging.makeLogRecord` asks for a blank record, which has no level.
        if self.consoles and isinstance(record.levelno, int) and (chain := _named_loggers(record)):
            unaware = [console for console in self.consoles if console not in chain[-1].handlers]
            if unaware and _is_of_the_project(record):
                for console in unaware:
                    console.follow(chain[-1])
        return record


def _named_loggers(record: logging.LogRecord) -> list[logging.Logger]:
    """Return the loggers that a record passes, its own first, without the root."""
    chain: list[logging.Logger] = []
    logger = logging.root.manager.loggerDict.get(record.name)
    while isinstance(logger, logging.Logger) and logger is not logging.root:
        chain.append(logger)
        logger = logger.parent if logger.propagate else None
    return chain


def _handlers(record: logging.LogRecord) -> list[logging.Handler]:
    """Return the handlers on a record's way, but for ours."""
    chain = _named_loggers(record)
    chain += [logging.root] if not chain or chain[-1].propagate else []
    return [handler for logger in chain for handler in logger.handlers if not isinstance(handler, Console)]


def _is_of_the_project(record: logging.LogRecord) -> bool:
    """Return whether detectron2's handlers show a line, or the terminal shows one of the user's code."""
    handlers = _handlers(record)
    showing = [handler for handler in handlers if handler.level <= record.levelno]
    files = {
        id(stream)
        for stream in _streams(logging.getLogger("detectron2").handlers)
        if not _is_terminal(stream)
    }
    if any(getattr(handler.formatter, "datefmt", None) == _DATE_FORMAT for handler in showing):
        return True
    if not files.isdisjoint(map(id, _streams(showing))):
        return True
    is_shown = any(map(_is_terminal, _streams(showing))) if handlers else record.levelno >= logging.WARNING
    return is_shown and not _LIBRARY.match(record.pathname)


def _streams(handlers: list[logging.Handler]) -> list[object]:
    streams = (getattr(handler, "stream", None) for handler in handlers)
    return [stream for stream in streams if stream is not None]


def _is_terminal(stream: object) -> bool:
    return any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
