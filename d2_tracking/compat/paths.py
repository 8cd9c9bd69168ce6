"""The private side of detectron2's `PathManager`."""

from detectron2.utils.file_io import PathHandler, PathManager


def handlers_of(path: str) -> list[PathHandler]:
    """Return the registered handlers whose prefixes match a path."""
    return [handler for prefix, handler in PathManager._path_handlers.items() if path.startswith(prefix)]
