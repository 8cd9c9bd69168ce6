"""Noticing at once that a rank's process has died, also on another machine. NCCL would not report it."""

import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

MOST_RANKS = 256  # Each rank takes one of rank 0's file descriptors, and loader workers need many too.

# A connection starts with a greeting, which is one line of JSON. After that, only these bytes are sent.
_GOODBYE = b"\0"
_TRAINING = b"+"
_NOT_TRAINING = b"-"
_LONGEST_GREETING = 1000

# Parts of the error messages that a rank gets when the trouble is in another process.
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
    """The rank at the other end of a lifeline."""

    rank: int
    host: str
    is_training: bool = False  # A rank that vanishes outside training may just have called `os._exit`.


class Lifelines:
    """Idle TCP connections between rank 0 and each other rank. The kernel closes them when a process dies.

    A rank that leaves in good order sends a goodbye first. A rank that is busy or stopped goes unnoticed.
    """

    def __init__(self, rank: int, main_host: str) -> None:
        self.dead: Peer | None = None  # The first rank that was seen to die.
        self._rank = rank
        self._host = socket.gethostname()
        self._main_host = main_host
        self._token = ""  # Tells this job's ranks from anything else that connects.
        self._server: socket.socket | None = None
        # Until a peer's greeting is complete, its entry holds the bytes received so far.
        self._peers: dict[socket.socket, Peer | bytes] = {}
        self._told: dict[socket.socket, bool] = {}  # The last `is_training` sent over each connection.

    @property
    def sockets(self) -> list[socket.socket]:
        """The sockets to wait on before calling `check`."""
        server = [self._server] if self._server else []
        return [*self._peers, *server]

    def listen(self) -> tuple[int, str, str]:
        """Start listening on rank 0, and return the arguments with which the other ranks `attach`."""
        is_local = self._main_host in ("127.0.0.1", "localhost")
        interface = "127.0.0.1" if is_local else ""
        self._server = socket.create_server((interface, 0), backlog=MOST_RANKS)
        self._server.setblocking(False)
        self._token = os.urandom(16).hex()
        return self._server.getsockname()[1], self._token, self._host

    def attach(self, port: int, token: str, host: str) -> None:
        """Connect to rank 0. If that fails, as behind a firewall, this rank does without a lifeline."""
        with suppress(OSError):
            connection = socket.create_connection((self._main_host, port), 1)
            greeting = json.dumps([token, self._rank, self._host])
            connection.sendall(f"{greeting}\n".encode())
            connection.setblocking(False)
            self._peers[connection] = Peer(0, host)

    def tell(self, is_training: bool) -> None:
        """Tell each peer whether this rank is training, unless the peer knows already."""
        message = _TRAINING if is_training else _NOT_TRAINING
        for connection, peer in list(self._peers.items()):
            if isinstance(peer, Peer) and self._told.get(connection, False) != is_training:
                self._told[connection] = is_training
                with suppress(OSError):
                    connection.send(message)

    def check(self) -> None:
        """Accept new connections, read what peers have sent, and set `dead` if one left without a goodbye."""
        self._accept()
        for connection, peer in list(self._peers.items()):
            try:
                data = connection.recv(_LONGEST_GREETING)
            except BlockingIOError:
                continue
            except OSError:  # A reset may also come from the network, so it proves no death.
                data = _GOODBYE
            if not data and isinstance(peer, Peer):
                self.dead = self.dead or peer
            updated = self._updated_peer(peer, data)
            if updated:
                self._peers[connection] = updated
            else:
                del self._peers[connection]
                connection.close()

    def close(self, goodbye: bool = True) -> None:
        """Close all sockets.

        A forked child must close its copies, or they would outlive the rank. It passes `goodbye=False`.
        """
        sockets = self.sockets
        self._peers = {}
        self._server = None
        for connection in sockets:
            with connection, suppress(OSError):
                if goodbye:
                    connection.send(_GOODBYE)

    def _accept(self) -> None:
        """Accept waiting connections. Stop listening at `MOST_RANKS`, or when file descriptors run out."""
        while self._server:
            try:
                connection, _ = self._server.accept()
                connection.setblocking(False)
                is_full = len(self._peers) >= MOST_RANKS
                self._peers[connection] = b""
            except BlockingIOError:
                return
            except OSError:
                is_full = True
            if is_full:
                self._server.close()
                self._server = None

    def _updated_peer(self, peer: Peer | bytes, data: bytes) -> Peer | bytes | None:
        """Return a connection's entry in `_peers` after it has received `data`, or None to close it."""
        if not data or _GOODBYE in data:
            return None
        if isinstance(peer, Peer):
            peer.is_training = data.endswith(_TRAINING)
            return peer
        greeting, newline, rest = (peer + data).partition(b"\n")
        if not newline:
            return greeting if len(greeting) < _LONGEST_GREETING else None
        with suppress(ValueError, TypeError):
            token, rank, host = json.loads(greeting)
            if token == self._token:
                return Peer(rank, host, rest.endswith(_TRAINING))
        return None


def is_symptom(error: BaseException | None) -> bool:
    """Return whether an error might be just a consequence of another rank's or a loader worker's end."""
    if isinstance(error, ConnectionError | EOFError):
        return True
    if isinstance(error, FileNotFoundError):
        return error.filename is None  # The socket over which a worker hands over its tensors is gone.
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _SYMPTOMS)
