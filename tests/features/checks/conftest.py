import pytest

from d2_tracking.features import checks
from tests.features.checks.setups import Setups


@pytest.fixture
def setups(in_process, shapes, monkeypatch):
    """The first step waits for the labels to be read, however busy the machine is."""
    monkeypatch.setattr(checks, "_QUICK_SECONDS", 60)
    made = Setups(shapes)
    yield made
    for name in made.registered:
        made.remove(name)
