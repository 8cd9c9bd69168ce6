"""The `d2-tracking` command."""

from .commands import main

__all__ = ["main"]
