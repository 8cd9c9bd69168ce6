"""Real processes for tests.

`start.script(...)` runs a Python command line. `start.warm(...)` does so with torch imported already, in
the ranks and their fork servers too, which saves five seconds in each. `start.function(f)` runs `f(gate)`
in a process forked from one that has imported detectron2; `gate(label)` blocks it until the test has
called `job.reach(label)` and then `job.go()`.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import uuid
from pathlib import Path

import cloudpickle
import psutil

from . import warm
from .isolation import seed
from .waiting import wait_for

ROOT = Path(__file__).resolve().parents[2]
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([f"{__package__}.preloaded"])


class Job:
    def __init__(self, directory):
        self.mark = uuid.uuid4().hex
        self.stdout_path, self.stderr_path = (directory / f"{self.mark}.{end}" for end in ("out", "err"))
        self.stdout_path.touch()
        self.stderr_path.touch()
        self.pid = self.poll = self._pipe = None

    @property
    def stdout(self):
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self):
        return self.stderr_path.read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait(self, code=0, seconds=240):
        """Wait for the exit, and check its code unless that is None. Returns the job."""
        wait_for(lambda: self.poll() is not None, "the job to end", seconds)
        assert code in (None, self.poll()), (
            f"exit code {self.poll()}\n{self.stdout[-4000:]}\n{self.stderr[-6000:]}"
        )
        return self

    def wait_for_output(self, text):
        wait_for(lambda: self.poll() is not None or text in self.output, repr(text))
        assert text in self.output, self.output[-6000:]

    def reach(self, label):
        wait_for(lambda: self._pipe.poll() or self.poll() is not None, f"gate {label!r}")
        with contextlib.suppress(EOFError):
            assert self._pipe.recv() == label
            return
        raise AssertionError(f"the job ended before gate {label!r}\n{self.output[-6000:]}")

    def go(self):
        self._pipe.send(None)

    def processes(self):
        """All that live of those that this job started, detached ones too."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and process.environ().get(warm.MARK) == self.mark:
                    found.append(process)
        return found

    def uploaders(self, tracker=""):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                command = process.cmdline()
                if "d2_tracking.delivery" in command and f'"tracker": "{tracker}' in command[-1]:
                    found.append(process)
        return found

    def wait_until_gone(self):
        wait_for(lambda: not self.processes(), "the job's processes to end")


class Starter(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self.directory = directory
        self._jobs = []

    def script(self, *arguments, env=None, cwd=None, prefix=(), python=sys.executable):
        """In a session of its own, so that `os.killpg(job.pid, ...)` reaches its group alone."""
        job = self._new()
        with job.stdout_path.open("ab") as stdout, job.stderr_path.open("ab") as stderr:
            process = subprocess.Popen(
                [*prefix, python, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=self._environment(job, env),
                cwd=cwd or self.directory,
                start_new_session=True,
            )
        job.pid, job.poll = process.pid, process.poll
        return job

    def warm(self, *arguments, env=None, cwd=None):
        """`env` comes too late for what Python and torch read as they start, such as PYTHONPATH."""
        job = self._new()
        where = (self._environment(job, env), cwd or self.directory, job.stdout_path, job.stderr_path)
        job.pid, job.poll = warm.start([*map(str, arguments)], *where)
        return job

    def function(self, function, env=None, warm_ranks=0):
        """The first `warm_ranks` ranks that the function launches start warm too."""
        job = self._new()
        job._pipe, pipe = _forks.Pipe()
        where = (self._environment(job, env), self.directory, job.stdout_path, job.stderr_path)
        process = _forks.Process(target=_run, args=(cloudpickle.dumps(function), pipe, warm_ranks, *where))
        process.start()
        pipe.close()
        job.pid, job.poll = process.pid, lambda: process.exitcode
        return job

    def cli(self, *arguments, env=None, code=0):
        """Runs `d2-tracking` to its end."""
        return self.script("-m", "d2_tracking", *arguments, env=env).wait(code)

    def status(self, directory):
        return json.loads(self.cli("status", directory, "--json").stdout)

    def __exit__(self, *exception):
        for job in self._jobs:
            with contextlib.suppress(psutil.Error):
                if job.poll and job.poll() is None:
                    psutil.Process(job.pid).kill()
            for process in job.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _new(self):
        self._jobs.append(Job(self.directory))
        return self._jobs[-1]

    @staticmethod
    def _environment(job, env):
        return {
            **os.environ,
            **{name: str(value) for name, value in (env or {}).items()},
            warm.MARK: job.mark,
        }


def _run(function, pipe, warm_ranks, *where):
    warm.enter(*where)
    warm.keep_spares(warm_ranks)
    sys.argv = ["job"]
    seed(0)

    def gate(label):
        pipe.send(label)
        pipe.recv()

    cloudpickle.loads(function)(gate)


def stock_metrics(output_dir):
    """`metrics.json` in the shape of `Run.metrics()`. After a resume, the later value stands."""
    series = {}
    for line in Path(output_dir, "metrics.json").read_text().splitlines():
        row = json.loads(line)
        iteration = row.pop("iteration")
        for name, value in row.items():
            series.setdefault(name, {})[iteration] = value
    return {name: sorted(points.items()) for name, points in series.items()}
