"""One process for each contender, so that no SDK patches or adopts another's."""

import os
import pickle
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from tests.support.waiting import wait_for

# Run from outside the checkout, which ClearML would otherwise search for requirements.
SCRIPT = "from benchmarks.line import main\n\nif __name__ == '__main__':\n    main()\n"
_MARK = "BENCHMARK_JOB"
_PATIENCE = 300


class Job:
    """Calls `function(line, *arguments)` in a session and a directory of its own."""

    def __init__(
        self,
        start: Callable[[Path], None],
        parent: Path,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        env: Mapping[str, str],
        fresh: bool,
    ) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=parent))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.directory / "line"))
        self._listener.listen()
        self._connection: Connection | None = None
        self._ended = False
        (self.directory / "call").write_bytes(pickle.dumps((function, arguments)))
        (self.directory / "setup").write_bytes(pickle.dumps(({**env, _MARK: str(self.directory)}, fresh)))
        start(self.directory)
        self.pid = int(wait_for(lambda: self._read("pid"), "a job to start"))

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.pid)

    @property
    def code(self) -> int | None:
        return int(text) if (text := self._read("code")) else None

    @property
    def output(self) -> str:
        return self._read("output")

    def hear(self, seconds: float = _PATIENCE) -> Any:
        """The next message. Raises `TimeoutError`, or `EOFError` if the job has ended."""
        deadline = time.monotonic() + seconds
        with suppress(EOFError, ConnectionError):
            while True:
                has_ended = self.code is not None  # A fork of the job may keep its connection open.
                if wait([self._connection or self._listener], 0.2):
                    if self._connection:
                        return self._connection.recv()
                    self._connection = Connection(self._listener.accept()[0].detach())
                elif has_ended:
                    break
                elif time.monotonic() > deadline:
                    raise TimeoutError(f"a job was silent for {seconds} s\n{self.output[-3000:]}")
        raise EOFError(f"a job ended early\n{self.output[-3000:]}")

    def tell(self, message: Any = None) -> None:
        assert self._connection
        self._connection.send(message)

    def ask(self, message: Any = None) -> Any:
        self.tell(message)
        return self.hear()

    def wait(self) -> int | None:
        wait_for(lambda: self.code is not None, "a job to end", _PATIENCE)
        return self.code

    def helpers(self) -> list[psutil.Process]:
        """The programs that it started and that still run, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != self.pid and process.environ().get(_MARK) == str(self.directory):
                    found.append(process)
        return found

    def uploaders(self) -> dict[str, psutil.Process]:
        found = {}
        for process in self.helpers():
            with suppress(psutil.Error):
                if "d2_tracking.delivery" in (command := process.cmdline()):
                    found[command[-1].partition('"tracker": "')[2].partition('"')[0]] = process
        return found

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in self.helpers():
            with suppress(psutil.Error):
                process.kill()
        self._listener.close()

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.directory / name).read_text(errors="replace")
        return ""
