"""ClearML, through the SDK's `Session`. `Task` and `Logger` acknowledge nothing and can block for hours."""

from .backend import ClearMLBackend

__all__ = ["ClearMLBackend"]
