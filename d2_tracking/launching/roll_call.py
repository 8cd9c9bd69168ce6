"""Seeing to it that all who meet at a store belong to one job and attempt, and that nobody is missing.

The first member opens a session. The others answer it, and wait for its word that all are there. Under
torchrun the store outlives an attempt, so every key belongs to a session.
"""

import json
import os
import socket
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

from ..delivery.boundary import contain
from ..guards.monitor import Absence, Monitor
from ..ranks import channel
from ..ranks.channel import SESSION, peek, put
from ..ranks.naming import listed
from ..recording.outcome import Outcome
from . import rendezvous
from .rendezvous import Address

_SESSION_SECONDS = 10  # A host opens its session right after its store.
_CURE = "Give this job a port of its own with --dist-url tcp://HOST:PORT or MASTER_PORT"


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
        with contain("tell the other machines", lambda error: None):
            if self.address.is_listening():
                board = channel.board(self.store, self.session, "launch")
                return Outcome.decode(channel.announce(board, "ending", outcome.encode()))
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
            store, address = addresses[0].connect(self._timeout), addresses[0]
        else:
            store, address = rendezvous.host(addresses, self._timeout, may_move=me.count == 1)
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
        callers, unopened_since = [rendezvous.Caller(address) for address in addresses], None
        while True:
            for caller in callers:
                store, text = caller.ask(SESSION)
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
                rival = Member(**json.loads(channel.announce(store, f"{session}/member/{me.index}", own)))
                if rival == me:
                    return self._await_the_rest(store, address, opening)
        except rendezvous.STORE_ERRORS as error:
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
        if departure := self._monitor.departure:
            departure.unwinding = True
            raise departure.outcome.exception()
        if waited > self._timeout.total_seconds():
            who = listed(ranks).capitalize() if ranks else "Some rank"
            raise TimeoutError(f"{who} did not call launch within {waited:.0f} s. See its output.")
        time.sleep(min(0.02 + waited / 20, 0.5))

    def _stranger(self, address: Address, what: str, question: str = "") -> OSError:
        return OSError(
            f"{address} {what}, and this is rank {self._me.index * self._me.ranks_each} of {self._me.party}. "
            f"{question}{_CURE}."
        )
