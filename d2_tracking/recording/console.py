"""Collecting the training log."""

import logging
import re
from collections import deque

from . import limits

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ALWAYS = ("detectron2", "fvcore")


class Console(logging.Handler):
    """Keeps the lines of detectron2's loggers, and of those that `setup_logger` made for the same file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %H:%M:%S")
        )
        self.overflow = 0
        self._lines: deque[str] = deque()
        self._size = 0
        self._loggers: set[logging.Logger] = set()

    def attach(self) -> None:
        streams = _files(logging.getLogger("detectron2"))
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if isinstance(logger, logging.Logger) and not logger.propagate and _files(logger) & streams:
                self._loggers.add(logging.getLogger(name))
        self._loggers.update(map(logging.getLogger, _ALWAYS))
        for logger in self._loggers:
            logger.addHandler(self)

    def detach(self) -> None:
        while self._loggers:
            self._loggers.pop().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record)
        except (TypeError, ValueError, KeyError):
            return  # The logger's other handlers report a malformed message.
        if self._size + len(line) > limits.LOG_BYTES:
            self.overflow += 1
        else:
            self._size += len(line)
            self._lines.append(line)
        # Any handler, ours too, keeps Python from showing the warnings of a logger that was never set up.
        if record.levelno >= logging.WARNING and logging.lastResort and not _is_shown(record):
            logging.lastResort.handle(record)

    def take(self) -> str:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        self._size = 0
        return _COLOUR.sub("", "\n".join(lines))


def _files(logger: logging.Logger) -> set[int]:
    streams = (getattr(handler, "stream", None) for handler in logger.handlers)
    return {id(stream) for stream in streams if str(getattr(stream, "name", "")).endswith((".txt", ".log"))}


def _is_shown(record: logging.LogRecord) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        if any(not isinstance(handler, Console) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
