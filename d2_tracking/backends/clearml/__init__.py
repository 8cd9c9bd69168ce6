"""Delivery to ClearML.

It sends requests through the SDK's `Session`, since `Task` and `Logger` acknowledge nothing and can block for
hours. Start reading at `backend.py`.
"""

from .backend import ClearMLBackend

__all__ = ["ClearMLBackend"]
