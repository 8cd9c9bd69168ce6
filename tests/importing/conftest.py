import pytest

from d2_tracking.importing import command


@pytest.fixture(autouse=True)
def undelivered(monkeypatch, tmp_path):
    """Imports run in an empty working directory, and start no uploaders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "sync", lambda *arguments: True)
