"""Many runs at once: `Run.find`, and `status` and `sync` on several directories or a parent."""

import json
import shlex
import shutil

import pytest
from tensorboard.backend.event_processing import data_ingester

from d2_tracking import Run
from d2_tracking.journal.folder import point_to
from tests.support.written import Written, command


@pytest.fixture
def runs(tmp_path):
    places = {"sweep/b": None, "sweep/deep/er/a": "lr: 0.1, warm", "other": None, "other/fold": None}
    return [Written(tmp_path / at, name).put("total_loss", {9: 1.0}).end() for at, name in places.items()]


def test_find_gives_every_run_once_and_the_oldest_first(runs, tmp_path, tmp_path_factory):
    outside = Written(tmp_path_factory.mktemp("scratch") / "linked").end()
    (tmp_path / "sweep/link").symlink_to(outside.directory.parent)
    (tmp_path / "sweep/up").symlink_to(tmp_path)
    (tmp_path / "sweep/circle").symlink_to("circle")
    point_to(runs[0].folder, tmp_path / "sweep/pointing")
    shutil.copytree(runs[0].directory, tmp_path / "sweep/.trash")
    assert [run.name for run in Run.find(tmp_path / "sweep")] == ["b", "lr: 0.1, warm", "linked"]
    found = Run.find(tmp_path / "other", str(tmp_path))
    assert [run.id for run in found] == [each.folder.id for each in [*runs, outside]]
    assert Run.find(tmp_path_factory.mktemp("empty")) == []
    with pytest.raises(FileNotFoundError, match="does not exist"):
        Run.find(tmp_path / "nowhere")


def test_a_run_from_a_later_version_costs_find_only_itself(runs, tmp_path):
    (runs[0].folder.path / "run.json").write_text('{"format": 99}')
    assert len(Run.find(tmp_path)) == 3


def test_status_takes_parents_and_several_directories(runs, tmp_path, capsys):
    def ids(*directories, code=0):
        said = command(capsys, "status", *(tmp_path / each for each in directories), "--json", code=code)
        return [run["id"] for run in json.loads(said.out)], said.err

    everything = [each.folder.id for each in runs]
    assert ids(".") == ids("other/fold", "other", "sweep") == (everything, "")
    assert ids("other") == (everything[2:], "")  # It has a run of its own, and one below it.
    found, complaint = ids("sweep", "nowhere", code=1)
    assert found == everything[:2] and "nowhere does not exist" in complaint


def test_a_parent_is_synced_and_opens_in_tensorboard_with_each_run_once(runs, tmp_path, start):
    (runs[0].directory / "events.out.tfevents.1.stock").touch()
    assert start.cli("sync", tmp_path / "sweep").stdout.count("up to date") == 2
    out = start.cli("status", tmp_path).stdout
    assert out.splitlines()[2].split()[:3] == [runs[0].folder.id, "b", "completed"]
    program, flag = shlex.split(out.splitlines()[-1])
    assert program == "tensorboard"
    assert data_ingester._parse_event_files_spec(flag.removeprefix("--logdir_spec=")) == {
        str(runs[0].folder.path / "tensorboard"): "b",
        str(runs[1].folder.path / "tensorboard"): "lr_ 0.1_ warm",
    }
