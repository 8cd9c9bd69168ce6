"""A stand-in for a ClearML 2.3.0 server, on loopback, for the real SDK to talk to.

To add an endpoint, decorate a function `(store, request) -> reply data` with `store.endpoint`.
"""

from .server import ACCESS_KEY, SECRET_KEY, ClearMLServer

__all__ = ["ACCESS_KEY", "SECRET_KEY", "ClearMLServer"]
