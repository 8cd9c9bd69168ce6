import os
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, settings

from tests.support import jobs, tiny

_TRACKERS = sorted(path.stem for path in (Path(__file__).parent / "support/trackers").glob("[a-z]*.py"))
_TRACKERS.remove("base")
pytest_plugins = [f"tests.support.trackers.{name}" for name in _TRACKERS]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _isolate():
    """No test may read the developer's own accounts, and no SDK may call home."""
    real_servers = [
        urlsplit(value).hostname for name, value in os.environ.items() if name.startswith("TEST_CLEARML_")
    ]
    for name in list(os.environ):
        if (
            name.startswith(("CLEARML_", "TRAINS_", "MLFLOW_", "WANDB_", "D2_TRACKING_", "SLURM_"))
            or name == "RANK"
        ):
            del os.environ[name]
    nowhere = "http://127.0.0.1:9"
    direct = ",".join(["127.0.0.1", "localhost", *filter(None, real_servers)])
    for name, value in {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": direct}.items():
        os.environ[name] = os.environ[name.upper()] = value  # ClearML's update check has no switch.
    os.environ.update(
        DO_NOT_TRACK="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=nowhere,
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere,
        CLEARML_API_HOST=nowhere,
        CLEARML_WEB_HOST=nowhere,
        CLEARML_FILES_HOST=nowhere,
        CLEARML_AGENT_HOST_IP="127.0.0.1",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(jobs.ROOT)])),
    )


def _let_jobs_hear_signals():
    """A suite started with `&` or under nohup would pass SIGINT or SIGHUP on to its jobs as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)


_isolate()
_let_jobs_hear_signals()


@pytest.fixture(params=_TRACKERS)
def tracker(request):
    return request.getfixturevalue(f"{request.param}_tracker")


@pytest.fixture(params=[name for name in _TRACKERS if name != "tensorboard"])
def remote_tracker(request):
    """Each tracker that has a server."""
    return request.getfixturevalue(f"{request.param}_tracker")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with a generated COCO-format data set and tiny configs for it."""
    return tiny.generate(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def start(tmp_path):
    """Starts jobs, and ends whatever is left of them."""
    with jobs.Starter(tmp_path) as starter:
        yield starter
