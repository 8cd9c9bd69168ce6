import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import jobs, tiny
from tests.support.isolation import isolate

_TRACKERS = sorted(path.stem for path in (Path(__file__).parent / "support/trackers").glob("[a-z]*.py"))
_TRACKERS.remove("base")
pytest_plugins = [f"tests.support.trackers.{name}" for name in _TRACKERS]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _let_jobs_hear_signals():
    """A suite started with `&` or under nohup would pass SIGINT or SIGHUP on to its jobs as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)


isolate()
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
