"""How the library speaks to its user."""

import logging
from collections.abc import Hashable

# A child of detectron2's logger, so that our messages land in the training log.
logger = logging.getLogger("detectron2.tracking")

_said: set[Hashable] = set()


def is_first_time(key: Hashable) -> bool:
    """Return True once in this process for each key."""
    is_new = key not in _said
    _said.add(key)
    return is_new


def warn_once(message: str, key: Hashable = None) -> None:
    """Log a warning, unless one with the same key, or else the same text, has been logged before."""
    if is_first_time(key or message):
        logger.warning("%s", message)
