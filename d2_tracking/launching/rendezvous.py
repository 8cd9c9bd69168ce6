"""Where the ranks meet. The first machine's launcher hosts the store, so it outlives any rank."""

import errno
import os
import socket
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from ..plumbing.messages import logger
from ..plumbing.time_limit import call_within
from ..ranks import channel
from ..ranks.cluster import Task

LOOPBACK = "127.0.0.1"
STORE_ERRORS = (RuntimeError, ConnectionError)
_JOB_PORTS = range(20000, 30000)  # Below those that Linux hands out for outgoing connections.
_CHOICES = 4
_ONE_FIRST_MACHINE = "Only one machine may have --machine-rank 0, which is the default."


@dataclass(frozen=True)
class Address:
    """The host and port of the store at which the ranks meet."""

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

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host in (LOOPBACK, "localhost", "::1")

    def connect(self, timeout: timedelta) -> Any:
        return dist.TCPStore(self.host, self.port, timeout=timeout)

    def is_listening(self) -> bool:
        """Ask this before `connect`, which would retry, noisily."""
        with suppress(OSError), socket.create_connection((self.host, self.port), 2):
            return True
        return False


def addresses_of(task: Task, given: Address) -> list[Address]:
    """Return where the tasks of another launcher may meet, the first choice first.

    The stock tools default to a loopback URL whose port is the same in all of a user's jobs.
    """
    if not given.is_loopback:
        return [given]
    host, users_default = task.host or given.host, 2**15 + 2**14 + os.getuid() % 2**14
    port = task.port if task.from_srun else None  # torchrun's is the agent's own.
    if port := port or (given.port if given.port != users_default else None):
        return [Address(host, port)]
    seeds = (f"{task.job} {task.port} {choice}".encode() for choice in range(_CHOICES))
    return [Address(host, _JOB_PORTS[zlib.crc32(seed) % len(_JOB_PORTS)]) for seed in seeds]


def host(addresses: Sequence[Address], timeout: timedelta, may_move: bool) -> tuple[Any, Address]:
    """Return the store, which serves for as long as it is referred to, and where it is."""
    for address in addresses:
        if (store := _serve(address, timeout)) is not None:
            _check_is_own(store, address, timeout)
            return store, replace(address, port=store.port)
    if not may_move:
        raise OSError(
            errno.EADDRINUSE,
            f"Port {address.port} is already in use on this machine. End the job that holds it, or give "
            "every machine another port with --dist-url tcp://HOST:PORT (under srun, also MASTER_PORT). "
            f"{_ONE_FIRST_MACHINE}",
        )
    store = _serve(replace(address, port=0), timeout)
    logger.warning("Port %d is taken, so this job uses port %d.", address.port, store.port)
    return store, replace(address, port=store.port)


class Caller:
    """Tries an address at which there may be nothing yet, a store, or a program that never answers."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_taken = False  # Whether anything listened at the last try.
        self._answer: Future[tuple[Any, str]] | None = None

    def ask(self, key: str) -> tuple[Any, str]:
        """Return the store and the key's text, which is empty until there is an answer."""

        def read() -> tuple[Any, str]:
            with suppress(*STORE_ERRORS, OSError):
                store = self.address.connect(timedelta(seconds=30))
                return store, channel.peek(store, key)
            return None, ""

        if self._answer is None:
            self.is_taken = self.address.is_listening()
            self._answer = call_within(1, read) if self.is_taken else None
        if not (self._answer and self._answer.done()):
            return None, ""
        answer, self._answer = self._answer, None
        return answer.result()


def _check_is_own(store: Any, address: Address, timeout: timedelta) -> None:
    """torch serves on this machine, but connects to the address, where another machine may be serving."""
    if address.port and not address.is_loopback:
        mark = f"d2_tracking/{os.urandom(8).hex()}"
        replace(address, host=LOOPBACK).connect(timeout).add(mark, 1)
        if not store.add(mark, 0):
            raise OSError(f"Another machine hosts a job at {address} already. {_ONE_FIRST_MACHINE}")


def _serve(address: Address, timeout: timedelta) -> Any:
    try:
        # First by hand, since torch logs a C++ error for each address that it cannot have.
        socket.create_server(("", address.port)).close()
        return dist.TCPStore(
            address.host, address.port, None, True, timeout, wait_for_workers=False, multi_tenant=True
        )
    except (OSError, RuntimeError) as error:
        if address.port and "already in use" in str(error).lower():
            return None
        raise
