"""An SDK that is too old, or that lacks a name we use."""

import re
import sys

import pytest

from d2_tracking.backends import TRACKERS, check_installed
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from tests.support.jobs import ROOT


def install(folder, module, version, distribution=None):
    """An SDK that has nothing in it."""
    (folder / module).mkdir(parents=True)
    (folder / module / "__init__.py").touch()
    name = distribution or module
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return str(folder)


def test_the_bounds_are_those_that_pip_is_given():
    project = (ROOT / "pyproject.toml").read_text()
    for tracker in TRACKERS.values():
        assert re.findall(rf'"{tracker.sdk.module}>=([\d.]+)"', project) == [tracker.sdk.oldest]


@pytest.mark.parametrize(
    ("module", "version", "distribution", "is_too_old"),
    [
        ("clearml", "1.9.3", None, True),
        ("clearml", "1.18.0rc1", None, False),
        ("wandb", "0.23.1", None, True),
        ("wandb", "0.100.0", None, False),
        ("mlflow", "1.30.1", "mlflow-skinny", True),
        ("tensorboard", "1.15.0", None, True),
    ],
)
def test_an_old_sdk_is_an_error_that_gives_the_version_needed(
    tmp_path, monkeypatch, module, version, distribution, is_too_old
):
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.syspath_prepend(install(tmp_path, module, version, distribution))
    if is_too_old:
        needed = f"{distribution or module}>={TRACKERS[module].sdk.oldest}"
        with pytest.raises(ImportError, match=f"{version} is installed.*pip install '{needed}'"):
            check_installed(module)
    else:
        check_installed(module)
    assert module not in sys.modules


def test_only_a_name_that_the_sdk_lacks_is_blamed_on_it():
    run = type("Run", (), {"__module__": "wandb.sdk.wandb_run"})()
    for holder, is_the_sdks in ((run, True), (None, False), (re, False)):
        with pytest.raises(AttributeError) as raised:
            holder._publish_file  # noqa: B018
        said = TRACKERS["wandb"].sdk.explain(raised.value)
        assert re.search("lacks a name .*_publish_file", said) if is_the_sdks else said is None


@pytest.mark.parametrize(
    ("caller", "is_the_sdks"), [("d2_tracking.backends.wandb.link", True), ("other", False)]
)
def test_a_parameter_that_the_sdk_has_dropped_is_blamed_on_it(caller, is_the_sdks):
    with pytest.raises(TypeError) as raised:
        exec("login(prompt=False)", {"__name__": caller, "login": lambda: None})
    said = TRACKERS["wandb"].sdk.explain(raised.value)
    assert re.search("lacks a name .*'prompt'", said) if is_the_sdks else said is None


@pytest.mark.parametrize(
    ("version", "said"),
    [("0.1", "too old: wandb 0.1 is"), ("9.0", "wandb 9.0 lacks a name that d2_tracking")],
)
def test_sync_says_what_is_wrong_with_the_sdk(start, tmp_path, version, said):
    appender = Appender(RunFolder.new(tmp_path / "out/tracking"), r.Start(trackers={"wandb": {}}))
    appender.close(r.End(status="completed"))
    site = install(tmp_path / "site", "wandb", version)
    assert said in start.cli("sync", "out", env={"PYTHONPATH": f"{site}:{ROOT}"}, code=1).output
