"""The one place that catches broad exceptions, so that no fault of tracking reaches training."""

import logging
from collections.abc import Callable, Hashable
from types import TracebackType

# A child of detectron2's logger, so that our messages land in the training log.
logger = logging.getLogger("detectron2.tracking")

_said: set[Hashable] = set()


def warn_once(message: str, key: Hashable = None) -> None:
    if (key or message) not in _said:
        _said.add(key or message)
        logger.warning("%s", message)


class contain:
    """Swallow any `Exception` in the block, and log its cause once or hand it to `on_error`."""

    def __init__(self, doing: str, on_error: Callable[[Exception], None] | None = None) -> None:
        self._doing = doing
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._on_error:
            self._on_error(error)
        else:
            cause = f"{type(error).__name__}: {error}"
            warn_once(f"Tracking could not {self._doing} ({cause}). Training goes on.", (self._doing, kind))
        return True
