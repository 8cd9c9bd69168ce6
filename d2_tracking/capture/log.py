"""Collects the training log from the loggers that detectron2's `setup_logger` has set up."""

import logging
from collections import deque
from weakref import WeakSet

from ..util import without_colours
from . import limits

_DATE_FORMAT = "%m/%d %H:%M:%S"  # That of `setup_logger`'s handlers, by which they are recognised.
_IS_NOT_RECORDED = "_d2_tracking_is_not_recorded"
# Pass it as `extra` to keep a message out of the log that runs record. A tracker would show a finding a
# second time there, and one run's result would land in the next run.
NOT_RECORDED = {_IS_NOT_RECORDED: True}

_attached: "WeakSet[LogBuffer]" = WeakSet()  # The buffers between their `attach` and their `detach`.


class LogBuffer(logging.Handler):
    """A logging handler that buffers the training log until a run takes it.

    It listens to the loggers `detectron2` and `fvcore`, and to any other that `setup_logger` has set up.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", _DATE_FORMAT)
        )
        self.overflow = 0  # The number of lines that were dropped because the buffer was full.
        self._lines: deque[str] = deque()
        self._size = 0
        self._loggers: set[logging.Logger] = set()

    def attach(self) -> None:
        """Start listening. Call it again to include the loggers that have been set up since."""
        _attached.add(self)
        self._loggers.update(map(logging.getLogger, ("detectron2", "fvcore")))
        for entry in list(logging.root.manager.loggerDict.values()):
            if isinstance(entry, logging.Logger) and _is_set_up(entry):
                self._loggers.add(entry)
        for logger in self._loggers:
            if self not in logger.handlers:
                # This handler goes first, since detectron2's coloured formatter changes a record's name.
                logger.handlers = [self, *logger.handlers]

    def detach(self) -> None:
        _attached.discard(self)
        while self._loggers:
            self._loggers.pop().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # Python prints the warnings of a logger that has no handler. Adding ours must not silence them.
        if logging.lastResort and record.levelno >= logging.lastResort.level and self._must_show(record):
            logging.lastResort.handle(record)
        if hasattr(record, _IS_NOT_RECORDED):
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
        """Empty the buffer, and return its lines as one text without colours."""
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        self._size = 0
        return without_colours("\n".join(lines))

    def _must_show(self, record: logging.LogRecord) -> bool:
        """Return whether this buffer must print a record: it is the first handler, and all are buffers."""
        handlers = _handlers_of(record)
        return handlers[:1] == [self] and all(isinstance(handler, LogBuffer) for handler in handlers)


def attach_to_new_loggers() -> None:
    """Have every attached buffer also collect from the loggers that have been set up since it attached."""
    for buffer in list(_attached):
        buffer.attach()


def _is_set_up(logger: logging.Logger) -> bool:
    """Return whether `setup_logger` has given a logger one of its handlers."""
    formatters = (each.formatter for each in logger.handlers if not isinstance(each, LogBuffer))
    return any(getattr(formatter, "datefmt", None) == _DATE_FORMAT for formatter in formatters)


def _handlers_of(record: logging.LogRecord) -> list[logging.Handler]:
    """Return the handlers that get a record, in the order in which `logging` calls them."""
    logger = logging.getLogger(record.name)
    handlers = list(logger.handlers)
    while logger.propagate and logger.parent:
        logger = logger.parent
        handlers += logger.handlers
    return handlers
