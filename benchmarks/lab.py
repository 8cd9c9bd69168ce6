"""What every section gets: jobs and servers, which end with the section."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tests.support.trackers.mlflow import MLflowServer

from . import jobs, sites


class Lab(ExitStack):
    def __init__(self, quick: bool) -> None:
        super().__init__()
        self.quick = quick
        self._lock = threading.Lock()
        self._section = ExitStack()
        self.directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="d2-bench-", ignore_cleanup_errors=True))
        )
        script = self.directory / "job.py"
        script.write_text(jobs.SCRIPT)
        self._forker = self.enter_context(
            subprocess.Popen(
                [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
            )
        )
        self._mlflow = self.enter_context(closing(MLflowServer(self.directory / "mlflow")))

    @contextmanager
    def section(self) -> Iterator[None]:
        with self._section:
            yield

    def size(self, full: int) -> int:
        return max(1, full // 5) if self.quick else full

    def job(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        at: list[sites.Site] | None = None,
        fresh: bool = False,
    ) -> jobs.Job:
        """`fresh` starts a new interpreter, which has imported nothing."""
        env = {name: value for site in at or () for name, value in site.env.items()}
        job = jobs.Job(self._start, self.directory, function, arguments, env, fresh)
        self._section.callback(job.end)
        return job

    def site(self, tracker: str, faulty: bool = False) -> sites.Site:
        """An empty project. With `faulty`, jobs reach it through a proxy."""
        site: sites.Site
        if tracker == "mlflow":
            with self._lock:
                self._mlflow.start()
            site = sites.MLflow(self._mlflow.url, faulty)
        else:
            kind = {"clearml": sites.ClearML, "wandb": sites.Wandb}[tracker]
            site = kind(Path(tempfile.mkdtemp(dir=self.directory)), faulty)
        self._section.callback(site.close)
        return site

    def _start(self, directory: Path) -> None:
        with self._lock:
            print(directory, file=self._forker.stdin, flush=True)
