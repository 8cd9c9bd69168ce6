"""Knowing at once that a rank's process has died, also on another machine. NCCL would not tell."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

MOST_RANKS = 256  # Each takes one of rank 0's file descriptors, and loader workers need many too.
_GOODBYE = b"\0"
_LONGEST_GREETING = 1000


@dataclass(frozen=True)
class Peer:
    rank: int
    host: str


class Lifelines:
    """Idle connections between rank 0 and each other rank, which the kernel closes when a process dies.

    A rank that leaves in good order says goodbye first. A rank that is merely busy or stopped shows nothing.
    """

    def __init__(self, rank: int, first_host: str) -> None:
        self.dead: Peer | None = None  # The first that was seen to die.
        self._own, self._first_host = Peer(rank, socket.gethostname()), first_host
        self._token = ""  # Only this job's ranks know it.
        self._server: socket.socket | None = None
        self._peers: dict[socket.socket, Peer | bytes] = {}  # Or as much as it has sent of its greeting.

    @property
    def sockets(self) -> list[socket.socket]:
        """Those to wait on, before calling `check`."""
        return [*self._peers, *([self._server] if self._server else [])]

    def listen(self) -> str:
        """On rank 0, return the text with which the others `attach`."""
        is_local = self._first_host in ("127.0.0.1", "localhost")
        self._server = socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=MOST_RANKS)
        self._server.setblocking(False)
        self._token = os.urandom(16).hex()
        return json.dumps([self._server.getsockname()[1], self._token, self._own.host])

    def attach(self, invitation: str) -> None:
        """Where a firewall forbids the connection, the job does without."""
        port, token, host = json.loads(invitation)
        with suppress(OSError):
            line = socket.create_connection((self._first_host, port), 1)
            line.sendall(f"{json.dumps([token, self._own.rank, self._own.host])}\n".encode())
            line.setblocking(False)
            self._peers[line] = Peer(0, host)

    def check(self) -> None:
        with suppress(OSError):
            while self._server and len(self._peers) < MOST_RANKS:
                (line := self._server.accept()[0]).setblocking(False)
                self._peers[line] = b""
        for line, peer in list(self._peers.items()):
            try:
                heard = line.recv(_LONGEST_GREETING)
            except BlockingIOError:
                continue
            except OSError:  # A reset may also come from the network, so it proves nothing.
                heard = _GOODBYE
            if not heard and isinstance(peer, Peer):
                self.dead = self.dead or peer
            known = self._greeted(peer + heard) if heard and isinstance(peer, bytes) else None
            if known is None:
                del self._peers[line]
                line.close()
            else:
                self._peers[line] = known

    def close(self, goodbye: bool = True) -> None:
        """A forked child closes its copies without a goodbye, or they would outlive the rank."""
        lines, self._peers, self._server = self.sockets, {}, None
        for line in lines:
            with line, suppress(OSError):
                if goodbye:
                    line.send(_GOODBYE)

    def _greeted(self, text: bytes) -> Peer | bytes | None:
        """Return who has sent this, the text if more is to come, or None to hang up."""
        if _GOODBYE in text or len(text) >= _LONGEST_GREETING:
            return None
        if not text.endswith(b"\n"):
            return text
        with suppress(ValueError, TypeError):
            token, rank, host = json.loads(text)
            return Peer(rank, host) if token == self._token else None
        return None
