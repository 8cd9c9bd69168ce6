"""Where the ranks meet, and the roll call which checks that all have come and are of one job and attempt.

A *member* of the roll call is a rank that another launcher has started, or our launcher of a machine's ranks.
Member 0 hosts the store, unless torchrun's agent does. So with our launcher, the store outlives any rank.

Member 0 opens a *session* in the store. The other members answer it, and wait until member 0 marks it
complete. Under torchrun the store outlives an attempt, so every key starts with the session's id.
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
_JOB_PORTS = range(20000, 30000)  # Below the ports that Linux hands out for outgoing connections.
_PORT_CHOICES = 4
_SESSION_SECONDS = 10  # Member 0 opens its session right after its store, so this is a long wait.
_ONE_FIRST_MACHINE = "Only one machine may have --machine-rank 0, which is the default."


@dataclass(frozen=True)
class Address:
    """The host and port of the store at which the ranks meet."""

    host: str
    port: int  # 0 for any free port.

    @classmethod
    def parse(cls, url: str | None) -> "Address | None":
        """Return the address in a `dist_url`, or None for a scheme that is left to torch, such as file://."""
        if url in (None, "auto"):
            return cls(LOOPBACK, 0)
        parts = urlsplit(str(url))
        with suppress(ValueError):  # `parts.port` raises it for an invalid port.
            if parts.scheme == "tcp" and parts.hostname and parts.port is not None:
                return cls(parts.hostname, parts.port)
        if parts.scheme == "tcp" or "://" not in str(url):
            raise ValueError(f'dist_url (--dist-url) must be "auto" or like tcp://HOST:PORT, not {url!r}.')
        return None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host in (LOOPBACK, "localhost", "::1")

    def connect(self, timeout: timedelta) -> Any:
        """Return a client of the store at this address."""
        return dist.TCPStore(self.host, self.port, timeout=timeout)

    def is_listening(self) -> bool:
        """Return whether anything accepts connections here. Ask before `connect`, which retries noisily."""
        with suppress(OSError), socket.create_connection((self.host, self.port), 2):
            return True
        return False


def addresses_of(task: ClusterTask, given: Address) -> list[Address]:
    """Return the addresses at which the tasks of another launcher may meet, best first. All have one host.

    detectron2's tools default to a loopback URL whose port is the same in all jobs of a user. The host is
    replaced with the first task's, and that port with several that follow from the job, step and attempt.
    """
    if not given.is_loopback:
        return [given]
    host = task.host or given.host
    if task.from_srun and task.port:  # Under torchrun, MASTER_PORT is the agent's own.
        return [Address(host, task.port)]
    detectron2_default = 2**15 + 2**14 + os.getuid() % 2**14
    if given.port and given.port != detectron2_default:
        return [Address(host, given.port)]
    seeds = (f"{task.job} {task.port} {choice}".encode() for choice in range(_PORT_CHOICES))
    return [Address(host, _JOB_PORTS[zlib.crc32(seed) % len(_JOB_PORTS)]) for seed in seeds]


def _host_store(addresses: Sequence[Address], timeout: timedelta, may_move: bool) -> Any:
    """Start a store at the first free address, and return it. It serves for as long as it is referred to.

    If all are taken, `may_move` allows any free port. Otherwise that is an OSError.
    """
    for address in addresses:
        store = _serve(address, timeout)
        if store is not None:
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


def _serve(address: Address, timeout: timedelta) -> Any:
    """Start a store on the address's port and return it, or return None if the port is taken."""
    try:
        # Try the port by hand first, since torch logs a C++ error for each address that it cannot bind.
        socket.create_server(("", address.port)).close()
        return dist.TCPStore(
            address.host, address.port, None, True, timeout, wait_for_workers=False, multi_tenant=True
        )
    except (OSError, RuntimeError) as error:
        if address.port and "already in use" in str(error).lower():
            return None
        raise


def _check_is_own(store: Any, address: Address, timeout: timedelta) -> None:
    """Raise OSError unless a new store is connected to the server that it has started.

    torch serves on this machine, but connects to the address's host, where another machine may be serving.
    """
    if address.port and not address.is_loopback:
        key = f"d2_tracking/{os.urandom(8).hex()}"
        replace(address, host=LOOPBACK).connect(timeout).add(key, 1)
        if not store.add(key, 0):
            raise OSError(f"Another machine hosts a job at {address} already. {_ONE_FIRST_MACHINE}")


class _Probe:
    """Looks for a session at an address. There may be nothing yet, a store, or a program that is silent."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_taken = False  # Whether anything listened at the last try.
        self._reading: Future[tuple[Any, str]] | None = None

    def poll(self) -> tuple[Any, str]:
        """Return the store and the text of its session. The text is empty until there is one.

        A read that takes over a second goes on in the background, and a later call returns its result.
        """
        if self._reading is None:
            self.is_taken = self.address.is_listening()
            if not self.is_taken:
                return None, ""
            self._reading = call_within(1, self._read)
        if not self._reading.done():
            return None, ""
        reading = self._reading
        self._reading = None
        return reading.result()

    def _read(self) -> tuple[Any, str]:
        with suppress(RuntimeError, OSError):
            store = self.address.connect(timedelta(seconds=30))
            return store, peek(store, SESSION)
        return None, ""


@dataclass(frozen=True)
class Member:
    """One of the processes that meet: a rank, or the launcher of a machine's ranks."""

    index: int
    count: int  # Of all members.
    ranks_each: int
    job: str  # A scheduler's name for the step and attempt, if that scheduler has started all members.
    own_output: str = ""  # The output directory on its command line, if it might be a job of its own.
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    @property
    def job_description(self) -> str:
        """The job's name and size, for messages. All members of a job have the same."""
        return f"{self.job or 'a job'} with {self.count} x {self.ranks_each} ranks"

    @property
    def first_rank(self) -> int:
        return self.index * self.ranks_each

    def ranks_of(self, indices: Sequence[int]) -> list[int]:
        """Return all ranks of the members that have these indices."""
        return [index * self.ranks_each + local for index in indices for local in range(self.ranks_each)]


@dataclass(frozen=True)
class Meeting:
    """The result of a roll call: the members' store, their session's id and their hosts."""

    store: Any  # If this member hosts it, it serves for as long as it is referred to.
    address: Address
    session: str
    hosts: list[str]
    is_apart: bool  # Whether every member has an output directory of its own, and so is a job of its own.

    def announce(self, outcome: Outcome) -> Outcome:
        """Tell the other machines of an outcome that no rank can announce, such as a rank's sudden death.

        Returns the job's first outcome, which may be another.
        """
        with log_errors("tell the other machines", lambda error: None):
            if self.address.is_listening():
                keys = exchange.prefixed_store(self.store, self.session, "launch")
                return Outcome.decode(exchange.announce(keys, "ending", outcome.encode()))
        return outcome


class RollCall:
    """One member's part in the roll call. Member 0 counts the others, and those answer.

    `is_borrowed` says that torchrun's agent hosts the store. Otherwise member 0 does.
    """

    def __init__(self, me: Member, timeout: timedelta, monitor: Monitor, is_borrowed: bool = False) -> None:
        self._me = me
        self._timeout = timeout
        self._monitor = monitor
        self._is_borrowed = is_borrowed
        self._began = time.monotonic()

    def meet(self, addresses: Sequence[Address]) -> Meeting:
        """Wait until all members have met, at the first address that is free on the machine of member 0."""
        try:
            if self._me.index:
                return self._join(addresses)
            return self._lead(addresses)
        except BaseException as error:
            # A notebook keeps a traceback's frames, whose store would keep the port.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._monitor.absence = None

    def _lead(self, addresses: Sequence[Address]) -> Meeting:
        """As member 0, open a session, wait for every answer, and mark the session complete."""
        me = self._me
        session = os.urandom(8).hex()
        if self._is_borrowed:
            store = addresses[0].connect(self._timeout)
        else:
            store = _host_store(addresses, self._timeout, may_move=me.count == 1)
        address = replace(addresses[0], port=store.port)
        put(store, SESSION, json.dumps([session, asdict(me)]))
        members = self._await_answers(store, session)
        hosts = [member.host for member in members]
        outputs = {member.own_output for member in members} - {""}
        is_apart = me.count > 1 and len(outputs) == me.count
        put(store, f"{session}/complete", json.dumps([hosts, is_apart]))
        if is_apart:  # Nothing else will keep the store until the others have read that.
            deadline = time.monotonic() + _SESSION_SECONDS
            while store.add(f"{session}/gone", 0) < me.count - 1 and time.monotonic() < deadline:
                time.sleep(0.02)
        return Meeting(store, address, session, hosts, is_apart)

    def _await_answers(self, store: Any, session: str) -> list[Member]:
        """As member 0, return all members in order, once each has answered."""
        members = {0: self._me}
        indices = range(self._me.count)
        while len(members) < self._me.count:
            missing = [index for index in indices if index not in members]
            if store.add(f"{session}/answers", 0) < len(members):  # There is no new answer.
                self._pause(missing)
                continue
            for index in missing:
                text = peek(store, f"{session}/member/{index}")
                if text:
                    members[index] = Member(**json.loads(text))
        return [members[index] for index in indices]

    def _join(self, addresses: Sequence[Address]) -> Meeting:
        """As any other member, look for this job's session at each address, and answer it."""
        probes = [_Probe(address) for address in addresses]
        taken_since = None  # Since when the address has had a listener and no session.
        while True:
            for probe in probes:
                store, text = probe.poll()
                leader = Member(**json.loads(text)[1]) if text else None
                if leader and self._is_same_job(leader):
                    store.set_timeout(self._timeout)
                    meeting = self._answer(store, probe.address)
                    if meeting:
                        return meeting
                elif len(probes) > 1:
                    continue  # If this port is another job's, member 0 goes on to the next port too.
                elif leader:
                    raise self._port_error(probe.address, f"belongs to {leader.job_description}")
                elif probe.is_taken and not self._is_borrowed:
                    taken_since = taken_since or time.monotonic()
                    if time.monotonic() - taken_since > _SESSION_SECONDS:
                        raise self._port_error(probe.address, "belongs to another job or program")
                else:
                    taken_since = None
            self._pause([0])

    def _is_same_job(self, leader: Member) -> bool:
        if self._is_borrowed:  # An elastic job may have had another size in its last attempt.
            return leader.job == self._me.job
        return leader.job_description == self._me.job_description

    def _answer(self, store: Any, address: Address) -> Meeting | None:
        """Answer the store's session and wait until it is complete. Return None if the session is an old one.

        Raises OSError if another process has answered with this member's index.
        """
        me = self._me
        own_answer = json.dumps(asdict(me))
        try:
            session_text = peek(store, SESSION)
            session = json.loads(session_text)[0]
            key = f"{session}/member/{me.index}"
            if peek(store, f"{session}/complete"):
                holder = Member(**json.loads(peek(store, key) or own_answer))
            else:
                holder = Member(**json.loads(exchange.announce(store, key, own_answer)))
                if holder == me:
                    return self._await_completion(store, address, session_text)
        except (RuntimeError, ConnectionError) as error:
            raise RuntimeError(f"Rank 0 left {address} before all ranks had met. See its output.") from error
        if self._is_borrowed or holder == me:
            return None  # The session is that of the previous attempt, or of this script's previous `launch`.
        raise self._port_error(
            address,
            f"has its rank {me.first_rank} already, in process {holder.pid} on {holder.host}",
            "Does another machine have the same --machine-rank? ",
        )

    def _await_completion(self, store: Any, address: Address, session_text: str) -> Meeting | None:
        """Wait until member 0 marks the session complete. Return None if a newer session replaces it."""
        session = json.loads(session_text)[0]
        store.add(f"{session}/answers", 1)
        while True:
            result = peek(store, f"{session}/complete")
            if result:
                store.add(f"{session}/gone", 1)
                return Meeting(store, address, session, *json.loads(result))
            if peek(store, SESSION) != session_text:
                return None
            self._pause([])

    def _pause(self, missing: list[int]) -> None:
        """Show the watchdog which members are missing, and sleep. Raise if the job ends or the time is up."""
        waited = time.monotonic() - self._began
        ranks = self._me.ranks_of(missing)
        is_spokesman = self._me.index <= 1
        self._monitor.absence = Absence(ranks, self._began, is_spokesman) if ranks else None
        shutdown = self._monitor.shutdown
        if shutdown:
            shutdown.unwinding = True
            raise shutdown.outcome.exception()
        if waited > self._timeout.total_seconds():
            who = name_ranks(ranks).capitalize() if ranks else "Some rank"
            raise TimeoutError(f"{who} did not call launch within {waited:.0f} s. See its output.")
        time.sleep(min(0.02 + waited / 20, 0.5))

    def _port_error(self, address: Address, problem: str, hint: str = "") -> OSError:
        return OSError(
            f"{address} {problem}, and this is rank {self._me.first_rank} of {self._me.job_description}. "
            f"{hint}Give this job a port of its own with --dist-url tcp://HOST:PORT or MASTER_PORT."
        )
