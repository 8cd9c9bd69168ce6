import gc
import os
import re
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from d2_tracking import util
from d2_tracking.delivery.faults import fault_log
from d2_tracking.journal.redaction import redactor
from tests.support import jobs, tiny
from tests.support.isolation import isolate, seed

pytest.register_assert_rewrite("tests.support.checks")
_TRACKERS = sorted(path.stem for path in (Path(__file__).parent / "support/trackers").glob("[a-z]*.py"))
_TRACKERS.remove("base")
pytest_plugins = [f"tests.support.trackers.{name}" for name in _TRACKERS]
pytest_plugins += ["tests.support.in_process", "tests.support.slurm"]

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
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of processes would each compile the package.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all the tests that use MLflow, whose server needs ten seconds to start."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        trackers = [parameters.get(name) for name in ("tracker", "remote_tracker")]
        if "mlflow_server" in item.fixturenames or "mlflow" in trackers:
            item.add_marker(pytest.mark.xdist_group("mlflow"))


def pytest_collection_finish():
    """Spare each later garbage collection the objects of torch, the SDKs and the collected tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    seed(0)


@pytest.fixture(autouse=True)
def no_logged_faults(request, monkeypatch, tmp_path_factory):
    """Fails a test in any of whose processes `log_errors` swallowed an unexpected exception.

    A test that provokes one names it: `@pytest.mark.faults("record an image")`.
    """
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setattr(util, "_seen_keys", set())
    redactor.__init__()  # It would go on hiding an earlier test's secrets.
    log = fault_log()
    yield
    text = log.read_text() if log.exists() else ""
    expected = {doing for mark in request.node.iter_markers("faults") for doing in mark.args}
    assert set(re.findall(r"Tracking could not (.*?) \(", text)) == expected, text


@pytest.fixture(params=_TRACKERS)
def tracker(request):
    return request.getfixturevalue(f"{request.param}_tracker")


@pytest.fixture(params=[name for name in _TRACKERS if name != "tensorboard"])
def remote_tracker(request):
    """Each tracker that has a server."""
    return request.getfixturevalue(f"{request.param}_tracker")


@pytest.fixture(params=["gloo", "nccl"])
def backend(request):
    """For `start_ranks`. NCCL is an imitation."""
    return request.param


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with a generated COCO-format data set and tiny configs for it."""
    return tiny.generate(tmp_path_factory.mktemp("shapes"))


@pytest.fixture
def start(tmp_path):
    """Starts jobs, and ends whatever is left of them."""
    with jobs.Starter(tmp_path) as starter:
        yield starter
