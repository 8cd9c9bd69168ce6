"""Where runs go: a real MLflow server, and the test suite's stand-ins for ClearML and W&B."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import clearml_server, wandb_server
from tests.support.proxy import FaultyProxy

from .writers import PROJECT


class Site(ExitStack, ABC):
    """Holds at most one run."""

    env: dict[str, str]
    proxy: FaultyProxy

    @abstractmethod
    def status(self) -> str | None:
        """In the tracker's own words. None while there is no run."""

    @abstractmethod
    def iterations(self, series: str) -> set[int]:
        """Those at which the server has a point."""

    def _address(self, url: str, faulty: bool) -> str:
        if faulty:
            self.proxy = self.enter_context(closing(FaultyProxy(url)))
        return self.proxy.url if faulty else url


class MLflow(Site):
    def __init__(self, url: str, faulty: bool) -> None:
        super().__init__()
        self.client = MlflowClient(url)
        project = uuid.uuid4().hex
        self._experiment = self.client.create_experiment(project)
        self._id: str | None = None
        self.env = {"MLFLOW_TRACKING_URI": self._address(url, faulty), PROJECT: project}

    def run(self) -> str | None:
        if self._id is None and (found := self.client.search_runs([self._experiment])):
            self._id = found[0].info.run_id
        return self._id

    def status(self) -> str | None:
        return self.client.get_run(run).info.status if (run := self.run()) else None

    def iterations(self, series: str) -> set[int]:
        return {m.step for m in self.client.get_metric_history(run, series)} if (run := self.run()) else set()

    def images(self) -> int:
        files = self.client.list_artifacts(self.run(), "images")
        return sum(file.path.endswith(".png") for file in files)


class ClearML(Site):
    def __init__(self, home: Path, faulty: bool) -> None:
        super().__init__()
        self._server = self.enter_context(closing(clearml_server.ClearMLServer()))
        (home / "clearml.conf").write_text("sdk {}\n")
        self.env = {
            "CLEARML_API_HOST": self._address(self._server.api_url, faulty),
            "CLEARML_FILES_HOST": self._server.files_url,
            "CLEARML_API_ACCESS_KEY": clearml_server.ACCESS_KEY,
            "CLEARML_API_SECRET_KEY": clearml_server.SECRET_KEY,
            "CLEARML_CONFIG_FILE": str(home / "clearml.conf"),
            "CLEARML_CACHE_DIR": str(home / "cache"),
        }

    def status(self) -> str | None:
        with self._server.lock:
            return next((task["status"] for task in self._server.store.tasks.values()), None)

    def iterations(self, series: str) -> set[int]:
        with self._server.lock:
            events = [event for task in self._server.store.events.values() for event in task.values()]
        return {event["iter"] for event in events if event["variant"] == series}


class Wandb(Site):
    def __init__(self, home: Path, faulty: bool) -> None:
        super().__init__()
        self._server = self.enter_context(closing(wandb_server.WandbServer()))
        self._server.upload_url = url = self._address(self._server.url, faulty)
        self.env = {"WANDB_BASE_URL": url, "WANDB_API_KEY": wandb_server.API_KEY} | {
            name: str(home / name.lower())
            for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        }

    def status(self) -> str | None:
        return run.state if (run := self._run()) else None

    def iterations(self, series: str) -> set[int]:
        rows = run.history() if (run := self._run()) else []
        return {row.get("iteration", row["_step"]) for row in rows if series in row}

    def _run(self) -> Any:
        return next(iter(list(self._server.store.runs.values())), None)


def event_reader(output_dir: Path) -> Callable[[], set[int]]:
    """The iterations of `total_loss` that TensorBoard's own loader finds."""
    events = EventAccumulator(str(next(output_dir.glob("tracking/*/tensorboard"))))
    return lambda: {event.step for event in events.Reload().Scalars("total_loss")}
