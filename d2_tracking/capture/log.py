"""Collecting the training log: the lines of the loggers that detectron2's `setup_logger` has set up."""

import logging
from collections import deque
from weakref import WeakSet

from ..util import without_colours
from . import limits

_DATE_FORMAT = "%m/%d %H:%M:%S"  # As `setup_logger` gives its handlers.
_IS_FINDING = "_d2_tracking_is_finding"
# The `extra` of a line that is recorded as a finding. In the run's log too, a tracker would show it twice.
AS_FINDING = {_IS_FINDING: True}

_attached: "WeakSet[Console]" = WeakSet()


class Console(logging.Handler):
    """Keeps the lines of the loggers `detectron2` and `fvcore`, and of any other that `setup_logger` made."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", _DATE_FORMAT)
        )
        self.overflow = 0
        self._lines: deque[str] = deque()
        self._size = 0
        self._loggers: set[logging.Logger] = set()

    def attach(self) -> None:
        """Listen to the loggers that are set up by now. It may be called again."""
        _attached.add(self)
        self._loggers.update(map(logging.getLogger, ("detectron2", "fvcore")))
        for known in list(logging.root.manager.loggerDict.values()):
            if isinstance(known, logging.Logger) and _is_set_up(known):
                self._loggers.add(known)
        for logger in self._loggers:
            if self not in logger.handlers:
                # First, since detectron2's coloured formatter renames the records that it formats.
                logger.handlers = [self, *logger.handlers]

    def detach(self) -> None:
        _attached.discard(self)
        while self._loggers:
            self._loggers.pop().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # Any handler, ours too, keeps Python from showing the warnings of a logger that was never set up.
        if logging.lastResort and record.levelno >= logging.lastResort.level and self._must_show(record):
            logging.lastResort.handle(record)
        if hasattr(record, _IS_FINDING):
            return
        try:
            line = self.format(record)
        except (TypeError, ValueError, KeyError):
            return  # The logger's other handlers report a malformed message.
        if self._size + len(line) > limits.LOG_BYTES:
            self.overflow += 1
        else:
            self._size += len(line)
            self._lines.append(line)

    def take(self) -> str:
        """Return the lines that have come since the last call."""
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        self._size = 0
        return without_colours("\n".join(lines))

    def _must_show(self, record: logging.LogRecord) -> bool:
        """Return whether consoles are the only handlers that a record passes, and this is the first."""
        handlers = _handlers_of(record)
        return handlers[:1] == [self] and all(isinstance(handler, Console) for handler in handlers)


def _is_set_up(logger: logging.Logger) -> bool:
    """Return whether a logger has a handler of `setup_logger`'s."""
    formatters = (each.formatter for each in logger.handlers if not isinstance(each, Console))
    return any(getattr(formatter, "datefmt", None) == _DATE_FORMAT for formatter in formatters)


def _handlers_of(record: logging.LogRecord) -> list[logging.Handler]:
    """Return the handlers that a record passes, in their order."""
    logger = logging.getLogger(record.name)
    handlers = list(logger.handlers)
    while logger.propagate and logger.parent:
        logger = logger.parent
        handlers += logger.handlers
    return handlers
