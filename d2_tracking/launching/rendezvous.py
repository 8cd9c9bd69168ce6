"""Where the ranks meet. The first machine's launcher hosts the store, so it outlives any rank."""

import errno
import socket
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from ..delivery.boundary import contain
from ..plumbing.messages import logger
from ..ranks import channel
from ..recording.outcome import Outcome

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 for any that is free.

    @classmethod
    def parse(cls, url: str | None) -> "Address | None":
        """Return None for a scheme that is left to torch, such as file://."""
        if url in (None, "auto"):
            return cls(LOOPBACK, 0)
        parts = urlsplit(str(url))
        try:
            if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        if parts.scheme == "tcp" or "://" not in str(url):
            raise ValueError(f'dist_url (--dist-url) must be "auto" or like tcp://HOST:PORT, not {url!r}.')
        return None

    @property
    def is_loopback(self) -> bool:
        return self.host in (LOOPBACK, "localhost", "::1")

    def connect(self, timeout: timedelta) -> Any:
        return dist.TCPStore(self.host, self.port, timeout=timeout)


def host(address: Address, timeout: timedelta, may_move: bool) -> tuple[Any, Address]:
    """Return the store, which serves for as long as it is referred to, and where it is."""
    store = _serve(address, timeout)
    if store is None and not may_move:
        raise OSError(
            errno.EADDRINUSE,
            f"Port {address.port} is already in use on this machine. End the job that holds it, or give "
            "every machine another port with --dist-url tcp://HOST:PORT (under srun, also MASTER_PORT).",
        )
    if store is None:
        store = _serve(replace(address, port=0), timeout)
        logger.warning("Port %d is taken, so this job uses port %d.", address.port, store.port)
    return store, replace(address, port=store.port)


def announce(address: Address, outcome: Outcome, store: Any) -> Outcome:
    """Tell the other machines of a rank that died without a word. Return the outcome that stands."""
    with contain("tell the other machines", lambda error: None):
        if store is None:
            socket.create_connection((address.host, address.port), 2).close()  # torch would retry, noisily.
            store = address.connect(timedelta(seconds=5))
        return Outcome.decode(channel.announce(channel.board(store, "launch"), "ending", outcome.encode()))
    return outcome


def _serve(address: Address, timeout: timedelta) -> Any:
    try:
        # First by hand, since torch logs a C++ error for each address that it cannot have.
        socket.create_server(("", address.port)).close()
        return dist.TCPStore(address.host, address.port, None, True, timeout, wait_for_workers=False)
    except (OSError, RuntimeError) as error:
        if address.port and "already in use" in str(error).lower():
            return None
        raise
