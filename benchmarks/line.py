"""The inside of a job.

Jobs are forked from a process that has imported detectron2, which saves five seconds each. Unlike
`multiprocessing`'s children they end as scripts do, through `sys.excepthook` and `atexit`, which is where
the SDKs learn how a run ended.
"""

import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Line:
    """A job's end of its conversation with the benchmark. Can be handed to a rank until it is used."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._connection: Connection | None = None

    def say(self, message: Any = None) -> None:
        if self._connection is None:
            client = socket.socket(socket.AF_UNIX)
            client.connect(self._address)
            self._connection = Connection(client.detach())
        self._connection.send(message)

    def ask(self, message: Any = None) -> Any:
        self.say(message)
        assert self._connection
        return self._connection.recv()


def main() -> None:
    directory = Path(sys.argv[1]) if sys.argv[1:] else _serve()
    del sys.argv[1:]
    function, arguments = pickle.loads((directory / "call").read_bytes())
    function(Line(str(directory / "line")), *arguments)


def _serve() -> Path:
    """Forks for each directory that is named on stdin. Returns only in a job."""
    import detectron2.engine  # noqa: F401
    import torch._dynamo  # The first optimizer imports it.
    import torch.utils.tensorboard  # noqa: F401

    gc.freeze()  # Or each job would copy most of these pages, if only when it exits.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for request in sys.stdin:
        if os.fork():
            continue
        directory = Path(request.strip())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(FileNotFoundError):  # The benchmark has ended, and removed its folder.
                (directory / "code").write_text(str(code))
            os._exit(0)
        os.setsid()
        os.chdir(directory)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Both are ignored under `nohup ... &`.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        env, fresh = pickle.loads(Path("setup").read_bytes())
        os.environ.update(env)
        Path("pid").write_text(str(os.getpid()))
        if fresh:
            os.execv(sys.executable, [sys.executable, sys.argv[0], str(directory)])
        return directory
    os._exit(0)
