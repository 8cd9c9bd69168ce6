"""Knowing at once that a rank's process has died, also on another machine. NCCL would not tell."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

MOST_RANKS = 256  # Each takes one of rank 0's file descriptors, and loader workers need many too.
_GOODBYE, _TRAINING, _RESTING = b"\0", b"+", b"-"
_LONGEST_GREETING = 1000

# What a rank sees when the trouble is in another process.
_SYMPTOMS = (
    "by peer",
    "connection closed",
    "connection reset",
    "broken pipe",
    "gloo/transport",
    "nccl",
    "dataloader worker (pid",
    "pin memory thread exited",
)


@dataclass
class Peer:
    rank: int
    host: str
    is_training: bool = False  # Otherwise it may just have ended its script with `os._exit`.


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
        self._told: dict[socket.socket, bool] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        """Those to wait on, before calling `check`."""
        return [*self._peers, *([self._server] if self._server else [])]

    def listen(self) -> tuple[int, str, str]:
        """On rank 0, return the arguments with which the others `attach`."""
        is_local = self._first_host in ("127.0.0.1", "localhost")
        self._server = socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=MOST_RANKS)
        self._server.setblocking(False)
        self._token = os.urandom(16).hex()
        return self._server.getsockname()[1], self._token, self._own.host

    def attach(self, port: int, token: str, host: str) -> None:
        """Where a firewall forbids the connection, the job does without."""
        with suppress(OSError):
            line = socket.create_connection((self._first_host, port), 1)
            line.sendall(f"{json.dumps([token, self._own.rank, self._own.host])}\n".encode())
            line.setblocking(False)
            self._peers[line] = Peer(0, host)

    def tell(self, is_training: bool) -> None:
        for line, peer in list(self._peers.items()):
            if isinstance(peer, Peer) and self._told.get(line, False) != is_training:
                self._told[line] = is_training
                with suppress(OSError):
                    line.send(_TRAINING if is_training else _RESTING)

    def check(self) -> None:
        self._accept()
        for line, peer in list(self._peers.items()):
            try:
                heard = line.recv(_LONGEST_GREETING)
            except BlockingIOError:
                continue
            except OSError:  # A reset may also come from the network, so it proves nothing.
                heard = _GOODBYE
            if not heard and isinstance(peer, Peer):
                self.dead = self.dead or peer
            if known := self._hear(peer, heard) if heard and _GOODBYE not in heard else None:
                self._peers[line] = known
            else:
                del self._peers[line]
                line.close()

    def close(self, goodbye: bool = True) -> None:
        """A forked child closes its copies without a goodbye, or they would outlive the rank."""
        lines, self._peers, self._server = self.sockets, {}, None
        for line in lines:
            with line, suppress(OSError):
                if goodbye:
                    line.send(_GOODBYE)

    def _accept(self) -> None:
        """Stop listening when there is no room for more, as by a lack of file descriptors."""
        while self._server:
            try:
                (line := self._server.accept()[0]).setblocking(False)
                self._peers[line], is_full = b"", len(self._peers) >= MOST_RANKS
            except BlockingIOError:
                return
            except OSError:
                is_full = True
            if is_full:
                self._server.close()
                self._server = None

    def _hear(self, peer: Peer | bytes, heard: bytes) -> Peer | bytes | None:
        """Return what is now known of the other end, or None to hang up."""
        if isinstance(peer, Peer):
            peer.is_training = heard.endswith(_TRAINING)
            return peer
        greeting, is_whole, rest = (peer + heard).partition(b"\n")
        if not is_whole:
            return greeting if len(greeting) < _LONGEST_GREETING else None
        with suppress(ValueError, TypeError):
            token, rank, host = json.loads(greeting)
            return Peer(rank, host, rest.endswith(_TRAINING)) if token == self._token else None
        return None


def is_symptom(error: BaseException | None) -> bool:
    """Return whether an error may be the mere effect of the end of another rank or of a loader worker."""
    if isinstance(error, ConnectionError | EOFError):
        return True
    if isinstance(error, FileNotFoundError):  # The socket over which a worker hands over its tensors.
        return error.filename is None
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _SYMPTOMS)
