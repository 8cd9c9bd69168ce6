"""A real `mlflow server` on loopback, and reading runs back from it with MLflow's own client."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from io import BytesIO
from pathlib import Path

import PIL.Image
import pytest

from d2_tracking import backends
from d2_tracking.backends.base import Target
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import Entry, Start
from tests.support.proxy import FaultyProxy
from tests.support.trackers.base import TrackerUnderTest
from tests.support.waiting import wait_for

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
STATUSES = {"RUNNING": "running", "FINISHED": "completed", "FAILED": "failed", "KILLED": "stopped"}
IMAGE = re.compile(r"images/([^+]+)\+step\+(\d+)\+timestamp\+\d+\+[^+]+\.png")
_offsets = itertools.count(1)


class MLflowServer:
    """Keeps its port and its data from one `start` to the next."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.artifacts = self.directory / "artifacts"
        self._process = None
        # Never listens. It keeps the system from handing the port to anyone else while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        """Does nothing if it runs already."""
        if self._process is not None:
            return self.thaw()
        self.directory.mkdir(parents=True, exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
        log = self.directory / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [
                    *(sys.executable, "-m", "mlflow", "server", "--workers", "1"),
                    *("--host", "127.0.0.1", "--port", str(self.port)),
                    *("--backend-store-uri", f"sqlite:///{self.directory / 'server.db'}"),
                    *("--artifacts-destination", str(self.artifacts)),
                ],
                cwd=self.directory,
                env=environment | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        wait_for(lambda: self._listens() or self._process.poll() is not None, "the MLflow server", 240)
        assert self._process.poll() is None, log.read_text()

    def kill(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            wait_for(lambda: not self._listens(), "the MLflow server's port to close")

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def close(self):
        self.kill()
        self._reservation.close()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class MLflowUnderTest(TrackerUnderTest):
    name = "mlflow"
    writer = "MLflowWriter"
    abandoned_points = "kept"

    def __init__(self, uri, proxy=None):
        os.environ.update(QUIET)
        from mlflow import MlflowClient

        self.client = MlflowClient(uri)
        self.project = f"test-{uuid.uuid4().hex[:12]}"
        self.proxy = proxy
        self.env = QUIET | {"MLFLOW_TRACKING_URI": proxy.url if proxy else uri}
        self._uri = uri

    def runs(self, project=None):
        experiment = self.client.get_experiment_by_name(project or self.project)
        found = self.client.search_runs([experiment.experiment_id]) if experiment else []
        return [run.info.run_id for run in sorted(found, key=lambda run: run.info.start_time)]

    def scalars(self, run):
        def points(key):
            history = sorted(self.client.get_metric_history(run, key), key=lambda m: (m.step, m.timestamp))
            return [(metric.step, metric.value) for metric in history]

        return {key: points(key) for key in self.client.get_run(run).data.metrics}

    def images(self, run):
        found = {}
        for path, content in self.files(run, "images/.*png").items():
            key, step = IMAGE.fullmatch(path).groups()
            found.setdefault(key.replace("~", "/"), []).append((int(step), PIL.Image.open(BytesIO(content))))
        return {key: sorted(images, key=lambda image: image[0]) for key, images in found.items()}

    def tables(self, run):
        found = {}
        for path, content in self.files(run, "tables/.*").items():
            name, _, file = path.removeprefix("tables/").rpartition("/")
            table = json.loads(content)
            rows = [["" if cell is None else str(cell) for cell in row] for row in table["data"]]
            found.setdefault(name, []).append((int(Path(file).stem), [table["columns"], *rows]))
        return found

    def shown_text(self, run):
        return b"\n".join(self.files(run, r"reports/.*\.txt").values()).decode()

    def artifacts(self, run):
        found = {}
        for path, content in self.files(run, "files/.*").items():
            name, at, file_name = path.removeprefix("files/").rsplit("/", 2)
            found[name, int(at)] = file_name, content
        return found

    def parameters(self, run):
        return self.client.get_run(run).data.params

    def config_text(self, run):
        return [b"", *self.files(run, r"(.*/)?attempt-\d+/config\.yaml").values()][-1].decode()

    def log(self, run):
        return b"".join(self.files(run, r"(.*/)?attempt-\d+/log-\d+\.txt").values()).decode()

    def status(self, run):
        found = self.client.get_run(run)
        return STATUSES[found.info.status], found.data.tags.get("d2_tracking.reason", "")

    def everything(self, run):
        described = json.dumps(self.client.get_run(run).to_dictionary(), default=str, ensure_ascii=False)
        return b"\n".join([described.encode(), *(k.encode() + v for k, v in self.files(run).items())])

    def models(self, run):
        files = self.files(run, "checkpoints/.*")
        return {
            path.split("/")[1]: files[path.replace("metadata.json", json.loads(content)["file"])]
            for path, content in files.items()
            if path.endswith("/metadata.json")
        }

    def delete(self, run):
        self.client.delete_run(run)

    def carries_scalars(self, path, body):
        return path.endswith("/runs/log-batch") and b'"metrics"' in body

    def files(self, run, pattern=".*"):
        """{path: content} of the matching artifacts, sorted by path."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        # The client caches a repository a run for the whole process, which may be one behind the proxy.
        store = get_artifact_repository(self.client.get_run(run).info.artifact_uri, tracking_uri=self._uri)

        def walk(folder):
            for item in store.list_artifacts(folder):
                yield from walk(item.path) if item.is_dir else [item.path]

        with tempfile.TemporaryDirectory() as scratch:
            paths = sorted(path for path in walk(None) if re.fullmatch(pattern, path))
            return {path: Path(store.download_artifacts(path, scratch)).read_bytes() for path in paths}


class Rig:
    """Drives the backend directly, with no uploader."""

    def __init__(self, tracker, directory):
        self.tracker = tracker
        self.target = Target("run", directory / "run", tracker.project, "cells", ["a (b)"], key="run")
        self.target.extra["cwd"] = str(directory)
        self._journal = None

    def open(self):
        """Each call stands for a new uploader, which replaces the last."""
        self.target.memory = json.loads(json.dumps(self.target.memory))
        backend = backends.load("mlflow")(self.target)
        backend.open()
        return backend

    def written(self, *records):
        """Append records to the run's journal, where the backend reads the log, and return their entries."""
        folder = RunFolder(self.target.directory)
        self._journal = self._journal or Appender(folder, Start())
        (segment,) = folder.segments()
        before = segment.size()
        self._journal.append(*records)
        return [entry for _, line in segment.read(before) for entry in line]

    def close(self):
        if self._journal:
            self._journal.close(None)


def deliver(backend, batch):
    """Hand entries to a backend as the queues of points and of documents do."""
    backend.send(batch)
    for entry in batch:
        backend.upload_document(entry)


def entries(*records, segment=1):
    return [Entry(segment, next(_offsets), record) for record in records]


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """A test may kill or freeze it: `mlflow_tracker` brings it back for the next."""
    with contextlib.closing(MLflowServer(tmp_path_factory.mktemp("mlflow"))) as server:
        yield server


@pytest.fixture
def mlflow_tracker(mlflow_server):
    mlflow_server.start()
    with contextlib.closing(FaultyProxy(mlflow_server.url)) as proxy:
        yield MLflowUnderTest(mlflow_server.url, proxy)


@pytest.fixture
def mlflow_rig(mlflow_tracker, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_tracker.proxy.url)
    with contextlib.closing(Rig(mlflow_tracker, tmp_path)) as rig:
        yield rig
