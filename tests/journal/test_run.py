from xml.etree import ElementTree

import pytest

from d2_tracking import Run
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.records import End, Scalars, Start


@pytest.fixture
def failed(tmp_path):
    appender = Appender(RunFolder.new(tmp_path / "tracking"), Start(trackers={"tensorboard": {}}))
    for at in (19, 39):
        appender.append(Scalars(iteration=at, values={"loss <b>a|b</b>": 1 / at, "bbox/AP": at, "lr": 0.1}))
    appender.close(End(status="failed", reason="[red]<b>a|b</b> :smile:"))
    return tmp_path


def test_a_run_displays_curves_and_keeps_text_as_text(failed):
    page = ElementTree.fromstring(Run.open(failed)._repr_html_())
    assert len(page.findall(".//polyline")) == 2
    assert "loss <b>a|b</b>" in "".join(page.itertext())
    assert page.find("pre").text == "[red]<b>a|b</b> :smile:"


def test_the_status_table_keeps_text_as_text(failed, start):
    table = start.cli("status", failed).stdout
    assert "[red]<b>a|b</b> :smile:" in table
    assert table.splitlines()[2].split() == [
        Run.open(failed).id,
        "failed",
        "39",
        "0",
        "tensorboard",
        "5",
        "0",
    ]


def test_what_is_missing_is_named(failed, tmp_path_factory, start):
    foreign = tmp_path_factory.mktemp("foreign")
    for directory, message in ((failed / "nowhere", "does not exist"), (foreign, "holds no d2_tracking run")):
        with pytest.raises(FileNotFoundError, match=message):
            Run.open(directory)
        assert message in start.cli("status", directory, code=2).stderr
    assert Run.open(failed).id in start.cli("sync", failed, "--run", "7", code=2).stderr
    assert "clearml" in start.cli("sync", failed, "--to", "comet", code=2).stderr
    with pytest.raises(KeyError, match="TrackingEvaluator"):
        Run.open(failed).per_class("cells_val")


def test_reading_and_syncing_need_no_torch(failed, start, tmp_path_factory):
    absent = tmp_path_factory.mktemp("absent")
    for name in ("torch", "detectron2", "fvcore"):
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module {name}', name='{name}')")
    env = {"PYTHONPATH": absent}
    start.cli("sync", failed, env=env)
    assert '"pending": 0' in start.cli("status", failed, "--json", env=env).stdout
    code = f"import d2_tracking as d; print(d.Run.open('{failed}').status); d.ClearMLWriter"
    job = start.script("-c", code, env=env).wait(1)
    assert job.stdout == "failed\n"
    assert "conda install -c conda-forge detectron2" in job.stderr
