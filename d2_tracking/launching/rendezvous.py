"""Where the ranks meet, and the roll call which checks that all have come and are of one job and attempt.

The first machine's launcher hosts the store, so the store outlives any rank. The first member opens a
session. The others answer it, and wait for its word that all are there. Under torchrun the store outlives an
attempt, so every key belongs to a session.
"""

import errno
import json
import os
import socket
import time
import traceback
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from ..capture.cluster import ClusterTask
from ..delivery.faults import log_errors
from ..ranks import exchange
from ..ranks.exchange import SESSION, peek, put
from ..ranks.monitor import Absence, Monitor
from ..ranks.outcome import Outcome
from ..util import call_within, logger, name_ranks

LOOPBACK = "127.0.0.1"
_JOB_PORTS = range(20000, 30000)  # Below those that Linux hands out for outgoing connections.
_CHOICES = 4
_ONE_FIRST_MACHINE = "Only one machine may have --machine-rank 0, which is the default."

_SESSION_SECONDS = 10  # A host opens its session right after its store.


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


def addresses_of(task: ClusterTask, given: Address) -> list[Address]:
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


def _host(addresses: Sequence[Address], timeout: timedelta, may_move: bool) -> Any:
    """Return the store, which serves for as long as it is referred to."""
    for address in addresses:
        if (store := _serve(address, timeout)) is not None:
            _check_is_own(store, address, timeout)
            return store
    if not may_move:
        raise OSError(
            errno.EADDRINUSE,
            f"Port {address.port} is already in use on this machine. End the job that holds it, or give "
            "every machine another port with --dist-url tcp://HOST:PORT (under srun, also MASTER_PORT). "
            f"{_ONE_FIRST_MACHINE}",
        )
    store = _serve(replace(address, port=0), timeout)
    logger.warning("Port %d is taken, so this job uses port %d.", address.port, store.port)
    return store


class Caller:
    """Tries an address at which there may be nothing yet, a store, or a program that never answers."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_taken = False  # Whether anything listened at the last try.
        self._answer: Future[tuple[Any, str]] | None = None

    def ask(self) -> tuple[Any, str]:
        """Return the store and the session's text, which is empty until there is an answer."""

        def read() -> tuple[Any, str]:
            with suppress(RuntimeError, OSError):
                store = self.address.connect(timedelta(seconds=30))
                return store, peek(store, SESSION)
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


@dataclass(frozen=True)
class Member:
    """One of the processes that meet: a rank, or the launcher of a machine's ranks."""

    index: int
    count: int
    ranks_each: int
    job: str  # What a scheduler calls the step and attempt, if it has started all members.
    own_output: str = ""  # The output directory that it names, if it might be a job of its own.
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    @property
    def party(self) -> str:
        return f"{self.job or 'a job'} with {self.count} x {self.ranks_each} ranks"

    def ranks_of(self, indices: Sequence[int]) -> list[int]:
        return [index * self.ranks_each + each for index in indices for each in range(self.ranks_each)]


@dataclass(frozen=True)
class Meeting:
    """What a member knows once all have met: their store, their session and their hosts."""

    store: Any  # On the first member, it serves for as long as it is referred to.
    address: Address
    session: str
    hosts: list[str]
    is_apart: bool  # Whether every member has an output directory of its own, and so is a job of its own.

    def announce(self, outcome: Outcome) -> Outcome:
        """Tell the other machines of a rank that died without a word. Return the outcome that stands."""
        with log_errors("tell the other machines", lambda error: None):
            if self.address.is_listening():
                board = exchange.board(self.store, self.session, "launch")
                return Outcome.decode(exchange.announce(board, "ending", outcome.encode()))
        return outcome


class RollCall:
    """One member's part in the roll call: the first member counts the others, and those answer.

    `is_borrowed` says that torchrun's agent hosts the store. Otherwise the first member does.
    """

    def __init__(self, me: Member, timeout: timedelta, monitor: Monitor, is_borrowed: bool = False) -> None:
        self._me, self._timeout, self._monitor, self._is_borrowed = me, timeout, monitor, is_borrowed
        self._began = time.monotonic()

    def meet(self, addresses: Sequence[Address]) -> Meeting:
        """Return once all members are at one of the addresses: the first that is free on its machine."""
        try:
            return self._answer(addresses) if self._me.index else self._call(addresses)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # A notebook keeps them, and with them the port.
            raise
        finally:
            self._monitor.absence = None

    def _call(self, addresses: Sequence[Address]) -> Meeting:
        me, session = self._me, os.urandom(8).hex()
        if self._is_borrowed:
            store = addresses[0].connect(self._timeout)
        else:
            store = _host(addresses, self._timeout, may_move=me.count == 1)
        address = replace(addresses[0], port=store.port)
        put(store, SESSION, json.dumps([session, asdict(me)]))
        members = {0: me}
        while missing := [index for index in range(me.count) if index not in members]:
            if store.add(f"{session}/answers", 0) >= len(members):
                texts = {index: peek(store, f"{session}/member/{index}") for index in missing}
                members |= {index: Member(**json.loads(text)) for index, text in texts.items() if text}
            else:
                self._wait_for(missing)
        hosts = [members[index].host for index in range(me.count)]
        outputs = {member.own_output for member in members.values()} - {""}
        is_apart = len(outputs) == me.count > 1
        put(store, f"{session}/complete", json.dumps([hosts, is_apart]))
        deadline = time.monotonic() + _SESSION_SECONDS
        while is_apart and store.add(f"{session}/gone", 0) < me.count - 1 and time.monotonic() < deadline:
            time.sleep(0.02)  # Nothing else keeps the store.
        return Meeting(store, address, session, hosts, is_apart)

    def _answer(self, addresses: Sequence[Address]) -> Meeting:
        callers, unopened_since = [Caller(address) for address in addresses], None
        while True:
            for caller in callers:
                store, text = caller.ask()
                first = Member(**json.loads(text)[1]) if text else None
                if first and self._is_ours(first):
                    store.set_timeout(self._timeout)
                    if meeting := self._attend(store, caller.address):
                        return meeting
                elif len(callers) > 1:
                    continue  # The first member finds that port taken too, and goes on to the next.
                elif first:
                    raise self._stranger(caller.address, f"belongs to {first.party}")
                elif caller.is_taken and not self._is_borrowed:
                    unopened_since = unopened_since or time.monotonic()
                    if time.monotonic() - unopened_since > _SESSION_SECONDS:
                        raise self._stranger(caller.address, "belongs to another job or program")
                else:
                    unopened_since = None
            self._wait_for([0])

    def _is_ours(self, first: Member) -> bool:
        # An elastic job may have had another size in its last attempt.
        return first.job == self._me.job if self._is_borrowed else first.party == self._me.party

    def _attend(self, store: Any, address: Address) -> Meeting | None:
        """Answer the session and wait for the others. Return None if it turns out to be an old one."""
        me, own = self._me, json.dumps(asdict(self._me))
        try:
            opening = peek(store, SESSION)
            session = json.loads(opening)[0]
            if peek(store, f"{session}/complete"):
                rival = Member(**json.loads(peek(store, f"{session}/member/{me.index}") or own))
            else:
                rival = Member(**json.loads(exchange.announce(store, f"{session}/member/{me.index}", own)))
                if rival == me:
                    return self._await_the_rest(store, address, opening)
        except (RuntimeError, ConnectionError) as error:
            raise RuntimeError(f"Rank 0 left {address} before all ranks had met. See its output.") from error
        if self._is_borrowed or rival == me:  # It is the last attempt's, or this script's last launch's.
            return None
        raise self._stranger(
            address,
            f"has its rank {me.index * me.ranks_each} already, in process {rival.pid} on {rival.host}",
            "Does another machine have the same --machine-rank? ",
        )

    def _await_the_rest(self, store: Any, address: Address, opening: str) -> Meeting | None:
        session = json.loads(opening)[0]
        store.add(f"{session}/answers", 1)
        while not (text := peek(store, f"{session}/complete")):
            if peek(store, SESSION) != opening:
                return None
            self._wait_for([])
        store.add(f"{session}/gone", 1)
        return Meeting(store, address, session, *json.loads(text))

    def _wait_for(self, missing: list[int]) -> None:
        me, waited = self._me, time.monotonic() - self._began
        ranks = me.ranks_of(missing)
        self._monitor.absence = Absence(ranks, self._began, me.index <= 1) if ranks else None
        if shutdown := self._monitor.shutdown:
            shutdown.unwinding = True
            raise shutdown.outcome.exception()
        if waited > self._timeout.total_seconds():
            who = name_ranks(ranks).capitalize() if ranks else "Some rank"
            raise TimeoutError(f"{who} did not call launch within {waited:.0f} s. See its output.")
        time.sleep(min(0.02 + waited / 20, 0.5))

    def _stranger(self, address: Address, what: str, question: str = "") -> OSError:
        return OSError(
            f"{address} {what}, and this is rank {self._me.index * self._me.ranks_each} of {self._me.party}. "
            f"{question}Give this job a port of its own with --dist-url tcp://HOST:PORT or MASTER_PORT."
        )
