"""Journals of every released format open whole, and damage costs only the line it hits."""

import json
import math
import shutil
import zlib
from pathlib import Path

import pytest
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st

from d2_tracking import Run, TensorBoardWriter, put_file, track
from d2_tracking.delivery.status import survey
from d2_tracking.journal import records, segment
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import FORMAT, RunFolder, find_runs
from d2_tracking.journal.progress import Progress
from d2_tracking.journal.records import End, Log, Scalars, Start
from d2_tracking.journal.segment import Damaged
from tests.support.scripts import aps, evaluate, events, iterations, plain_loop, runs

RELEASED = Path(__file__).parent / "format-1"
LATER_KINDS = {"artifact", "dataset", "evaluated", "loaded"}


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "out")


def test_a_format_1_journal_opens_whole(released):
    run = Run.open(released)
    metrics = run.metrics()
    assert (run.id, run.status, run.reason) == ("20261225-070000-00000001", "stopped", "SIGTERM")
    assert metrics["total_loss"] == [(19, 2.5), (39, 1.25)]
    assert metrics["bbox/AP"] == [(19, 11.5), (39, 30.0)]
    assert metrics["bbox/AP-café"] == [(19, 7.0)]
    assert math.isnan(metrics["bbox/APs"][0][1]) and metrics["loss_wild"] == [(19, -math.inf)]
    assert run.per_class("cells_val") == [{"class": "café", "instances": 4, "AP": 7.0, "AP50": None}]
    assert run.urls == {"clearml": "https://clearml.example/projects/1/tasks/2"}
    assert run.findings == []  # The resume has abandoned the hang.

    (folder,) = find_runs(released)
    found = [record for segment in folder.segments() for record in segment.records()]
    kinds = [cls for cls in vars(records).values() if isinstance(cls, type) and hasattr(cls, "kind")]
    assert {record.kind for record in found} == {cls.kind for cls in kinds} - LATER_KINDS
    assert run.datasets == {}
    old_lines = [line for path in folder.segment_paths() for line in path.read_bytes().splitlines()]
    for record, line in zip(found, old_lines, strict=True):  # Later releases only add fields, at the end.
        assert segment.encode_line(record).startswith(line.rpartition(b',"crc"')[0])


def test_a_released_hang_report_is_a_finding(released):
    for later in find_runs(released)[0].segment_paths()[1:]:
        later.unlink()
    hang = {"kind": "hang", "rank": None, "iteration": 54, "text": "rank 1 has waited 300 s"}
    assert Run.open(released).findings == [hang]


def test_a_format_1_journal_is_resumed_and_its_results_are_not_replaced(released, in_process):
    with track():
        model = plain_loop(start=42, stop=60, saves=False)
        evaluate(model, 40)
        with EventStorage(39) as storage:
            storage.put_scalar("bbox/AP", 35)
            TensorBoardWriter("out").write()
    (run,) = runs()
    assert (run.id, run.status, iterations(run)) == ("20261225-070000-00000001", "completed", [19, 39, 59])
    assert aps(run) == {"bbox/AP": [(19, 11.5), (39, 30), (59, 40)], "bbox_2/AP": [(39, 35)]}


def test_a_format_1_run_takes_the_kinds_of_later_formats(released, in_process):
    Path("split.json").write_text("{}")
    with track():
        plain_loop(start=42, stop=60, saves=False)
        put_file("split", "split.json")
    (run,) = runs()
    assert iterations(run) == [19, 39, 59]
    assert [each.name for each in events(records.Artifact)] == ["split"]


def test_a_format_2_line_reads_back():
    line = (
        b'{"kind":"artifact","time":1.5,"iteration":3,"name":"split","path":"files/0a/split.json",'
        b'"size":2,"sha256":"44136f"'
    )
    line += b',"crc":"%08x"}\n' % zlib.crc32(line)
    assert segment.decode_line(line) == records.Artifact(
        time=1.5, iteration=3, name="split", path="files/0a/split.json", size=2, sha256="44136f"
    )


def test_format_3_lines_read_back():
    lines = [
        b'{"kind":"dataset","time":1.5,"iteration":3,"name":"val","split":"test","images":2,"objects":5,'
        b'"classes":["cat"],"digest":"44136f"',
        b'{"kind":"evaluated","time":1.5,"iteration":3,"weights":"0a1b"',
        b'{"kind":"loaded","time":1.5,"url":"s3://cells/model_final.pth"',
    ]
    sizes = {"images": 2, "objects": 5, "classes": ["cat"]}
    assert [segment.decode_line(line + b',"crc":"%08x"}\n' % zlib.crc32(line)) for line in lines] == [
        records.Dataset(time=1.5, iteration=3, name="val", split="test", digest="44136f", **sizes),
        records.Evaluated(time=1.5, iteration=3, weights="0a1b"),
        records.Loaded(time=1.5, url="s3://cells/model_final.pth"),
    ]


@pytest.mark.slow
def test_records_that_no_tracker_shows_are_passed_over(tmp_path, start, tracker):
    folder = RunFolder.new(tmp_path / "out")
    appender = Appender(folder, Start(trackers={tracker.name: {"project": tracker.project}}))
    unshown = [
        records.Dataset(iteration=3, name="val", split="test", images=2, objects=5, classes=[], digest="44"),
        records.Evaluated(iteration=3, weights="0a1b"),
        records.Loaded(url="s3://cells/model_final.pth"),
    ]
    appender.append(*unshown, Scalars(iteration=3, values={"loss": 0.5}), *unshown)
    appender.close(End(status="completed"))
    start.cli("sync", tmp_path / "out", env=tracker.env)
    delivery = start.status(tmp_path / "out")[0]["trackers"][tracker.name]
    assert delivery["pending"] == 0
    assert list(tracker.scalars(delivery["id"]).values()) == [[(3, 0.5)]]
    assert not Progress.load(folder, tracker.name).refused
    assert not survey(folder)[1]


@pytest.mark.slow
def test_a_format_1_journal_is_delivered(released, start, tracker):
    start.cli("sync", released, "--to", tracker.name, "--new-run", env=tracker.env)
    run = start.status(released)[0]["trackers"][tracker.name]["id"]
    assert [(19, 2.5), (39, 1.25)] in tracker.scalars(run).values()
    assert [at for images in tracker.images(run).values() for at, _ in images][0] == 19
    assert tracker.status(run)[0] == "stopped"


def test_a_newer_format_is_refused_clearly(released, start):
    next(released.rglob("run.json")).write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ValueError, match=f"format {FORMAT + 1}.*Upgrade"):
        Run.open(released)
    for command in ("status", "sync"):
        assert "Upgrade d2_tracking" in start.cli(command, released, code=2).stderr


@given(st.dictionaries(st.text(), st.floats()), st.text())
def test_every_line_is_strict_json_and_reads_back(values, text):
    for record in (Scalars(iteration=3, values=values), Log(iteration=0, text=text)):
        line = segment.encode_line(record)
        assert line.count(b"\n") == 1
        json.loads(line, parse_constant=pytest.fail)
        assert repr(segment.decode_line(line)) == repr(record)


def ten_points(directory):
    folder = RunFolder.new(directory)
    appender = Appender(folder, Start(time=1))
    appender.append(*(Scalars(iteration=at, values={"loss": at / 7}) for at in range(10)))
    appender.close(End(status="completed"))
    return folder, appender.path


@settings(max_examples=300)
@given(st.integers(0, 11), st.floats(0, 1), st.binary(min_size=1, max_size=30))
def test_damage_costs_only_its_own_line_and_is_reported(tmp_path_factory, hit, where, noise):
    folder, path = ten_points(tmp_path_factory.mktemp("journal"))
    content = path.read_bytes().splitlines(keepends=True)
    line = content[hit]
    place = int(where * (len(line) - 1))
    content[hit] = (line[:place] + noise + line[place + len(noise) :])[: len(line)]
    path.write_bytes(b"".join(content))

    intact = content[hit] == line
    expected = [(at, at / 7) for at in range(10) if intact or at != hit - 1]
    assert Run.open(folder.path).metrics()["loss"] == expected
    found = RunFolder(folder.path)
    damaged = any(isinstance(record, Damaged) for record in found.segments()[0].records())
    assert damaged or intact or hit == 11
    assert bool(survey(found)[1]) != intact


def test_a_torn_last_line_is_left_out_and_reported(tmp_path, start):
    _, path = ten_points(tmp_path)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1])[:-9])
    run = Run.open(tmp_path)
    assert [at for at, _ in run.metrics()["loss"]] == list(range(9))
    assert run.status == "failed"
    assert "torn last line" in start.cli("sync", tmp_path, "--to", "tensorboard").stdout
    assert start.status(tmp_path)[0]["trackers"]["tensorboard"]["pending"] == 0
