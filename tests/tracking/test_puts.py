"""What becomes of the tables, texts, figures and files that a script puts."""

import datetime
import errno
import hashlib
import math
import os
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

from d2_tracking import put_figure, put_file, put_table, put_text, track
from d2_tracking.capture import limits
from d2_tracking.core.job import job
from d2_tracking.delivery.status import survey
from d2_tracking.journal import records
from d2_tracking.journal.folder import find_runs
from d2_tracking.tracking import puts
from tests.support.scripts import events, plain_loop


@pytest.fixture
def run(in_process):
    """A run that has trained, in a block that is still open."""
    with track() as run:
        plain_loop(stop=20, saves=False)
        yield run


def lost():
    job.end_all(None)
    return dict(survey(find_runs("out")[0])[1])


def stored(kind):
    return {each.name: find_runs("out")[0].path / each.path for each in events(kind)}


def pixels():
    return {name: np.array(PIL.Image.open(file)) for name, file in stored(records.Image).items()}


def test_cells_become_plain_values(run):
    cells = {
        "python": (0.123456789, 0.123456789),
        "float32": (np.float32(0.5), 0.5),
        "int64": (np.int64(3), 3),
        "bool": (np.bool_(True), True),
        "tensor": (torch.tensor(0.25, requires_grad=True), 0.25),
        "bfloat16": (torch.ones(1, dtype=torch.bfloat16), 1.0),
        "decimal": (Decimal("1.5"), 1.5),
        "huge": (1 << 70, str(1 << 70)),
        "nan": (math.nan, None),
        "tensor nan": (torch.tensor(math.nan), None),
        "infinite": (-math.inf, "-inf"),
        "none": (None, None),
        "date": (datetime.date(2026, 1, 2), "2026-01-02"),
        "datetime64": (np.datetime64("2026-01-02T03:04", "s"), "2026-01-02T03:04:00"),
        "path": (Path("a/b.png"), "a/b.png"),
        "str_": (np.str_("é"), "é"),
        "box": (torch.tensor([1, 2, 3, 4]), "[1, 2, 3, 4]"),
        "nested": ({"a": [np.int8(1), math.nan]}, '{"a": [1, null]}'),
    }
    put_table("t", [{name: given for name, (given, _) in cells.items()}])
    assert repr(run.table("t")) == repr([{name: read for name, (_, read) in cells.items()}])


def test_ragged_rows_odd_keys_and_no_rows(run):
    rows = [{"a": 1}, {2: "x", "2": "y"}, {}]
    put_table("ragged", rows)
    rows[0]["a"] = "changed afterwards"
    put_table("empty", [])
    blank = {"a": None, "2": None, "2 (2)": None}
    assert run.table("ragged") == [blank | {"a": 1}, blank | {"2": "x", "2 (2)": "y"}, blank]
    assert run.table("empty") == []


def test_a_data_frame_keeps_its_types_and_an_index_that_says_something(run):
    plain = pd.DataFrame({"n": [1, 2], 0: [0.5, math.nan], "opt": pd.array([None, 3], dtype="Int64")})
    plain["when"] = pd.to_datetime(["2026-01-02", None])
    put_table("plain", plain)
    assert repr(run.table("plain")) == repr(
        [
            {"n": 1, "0": 0.5, "opt": None, "when": "2026-01-02 00:00:00"},
            {"n": 2, "0": None, "opt": 3, "when": None},
        ]
    )
    boxes = pd.DataFrame({"class": ["a", "a", "b"], "area": [1, 3, 5]})
    put_table("grouped", boxes.groupby(["class", pd.cut(boxes.area, [0, 9])], observed=True).agg(["sum"]))
    assert run.table("grouped")[1] == {"class": "b", "area": "(0, 9]", "area/sum": 5}
    put_table("labelled", pd.DataFrame([[1, 2]], index=["cat"], columns=["index", "index"]))
    assert run.table("labelled") == [{"index": "cat", "index (2)": 1, "index (3)": 2}]


WRONG = [
    (put_table, "t", {"a": [1]}),
    (put_table, "t", [[1, 2]]),
    (put_table, "t", "rows"),
    (put_table, "t", [{"a": [object()]}]),
    (put_table, "t", [{"a": PIL.Image.new("L", (1, 1))}]),
    (put_table, None, []),
    (put_text, "t", b"bytes"),
    (put_text, "t", "text", 1.5),
    (put_text, "t", "text", True),
    (put_text, "t", "text", torch.tensor(1.5)),
    (put_figure, "t", np.zeros((2, 2))),
    (put_figure, "t", Figure().subplots()),
    (put_figure, "t", "plot.png"),
    (put_file, "t", 3),
]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_wrong_type_raises_on_every_rank(in_process, monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)
    for put, *arguments in WRONG:
        with pytest.raises(TypeError):
            put(*arguments)
    for arguments in [(" ", "text"), ("t", "text", -1)]:
        with pytest.raises(ValueError, match="must"):
            put_text(*arguments)


def test_an_iteration_may_be_of_numpy_or_torch(run):
    put_text("t", "", np.int64(3))
    put_text("t", "", torch.tensor(4))
    assert [each.iteration for each in events(records.Text)] == [3, 4]


def test_a_failing_job_reads_no_gpu_and_a_tensor_that_cannot_be_read_costs_its_table(run, monkeypatch):
    put_table("unreadable", [{"a": torch.ones(1, device="meta")}])
    monkeypatch.setattr(puts, "is_on_host", lambda tensor: False)
    put_table("sound", [{"a": torch.ones(1)}])
    try:
        raise RuntimeError("CUDA error")
    except RuntimeError:
        put_table("failing", [{"a": torch.ones(1)}])
        put_table("on the host", [{"a": 1}])
    assert [each.name for each in events(records.Table)] == ["sound", "on the host"]
    assert sorted(lost()) == [
        "tables that cannot be read",
        "tables that were still on the GPU when the job was ending",
    ]


def test_known_secrets_are_hidden_and_other_text_stays(run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "tok-5ecret-8f3a91c2d7")
    put_text("t", "token: cat, tok-5ecret-8f3a91c2d7")
    put_table("t", [{"a": "tok-5ecret-8f3a91c2d7"}])
    assert events(records.Text)[0].text == "token: cat, <redacted>"
    assert run.table("t") == [{"a": "<redacted>"}]


def test_a_figure_is_drawn_at_the_call_and_left_as_it_is(run):
    figure = Figure(figsize=(2, 1), dpi=50, facecolor="red")
    canvas = figure.canvas
    put_figure("red", figure)
    assert (figure.canvas, figure.dpi, list(figure.get_size_inches())) == (canvas, 50, [2, 1])
    figure.set_facecolor("blue")
    put_figure("blue", figure)
    figure.text(0, 0, r"$\nonsense$")
    put_figure("broken", figure)
    assert {name: (each.shape, list(each[0, 0])) for name, each in pixels().items()} == {
        "red": ((50, 100, 3), [255, 0, 0]),
        "blue": ((50, 100, 3), [0, 0, 255]),
    }
    assert lost() == {"figures that cannot be read": 1}


def test_an_image_of_any_mode_is_copied_at_the_call(in_process):
    modes = ("1", "L", "P", "RGB", "RGBA", "CMYK", "HSV")
    with track():
        for mode in modes:
            put_figure(mode, image := PIL.Image.new("RGB", (2, 1), "white").convert(mode))
            image.close()
        put_figure("clear", PIL.Image.new("RGBA", (2, 1), (1, 2, 3, 4)))
        put_figure("depth", PIL.Image.fromarray(np.array([[1000, 3000]], np.uint16)))
        put_figure("scores", PIL.Image.fromarray(np.array([[0.1, 0.2, math.nan]], np.float32)))
        plain_loop(stop=20, saves=False)
    found = pixels()
    assert all(found[mode].tolist() == [[[255] * 3] * 2] for mode in modes)
    assert found["clear"][0, 0].tolist() == [1, 2, 3, 4]
    assert (found["depth"][0, :, 0].tolist(), found["scores"][0, :, 0].tolist()) == ([0, 255], [0, 255, 0])


def test_a_file_is_taken_as_it_was_at_the_call(in_process):
    def put_and_spoil(name):
        Path("café.txt").write_text(name)
        put_file(name, Path("café.txt"))
        with open("café.txt", "r+") as file:
            file.write("spoilt")
        os.remove("café.txt")

    with track():
        put_and_spoil("early")
        plain_loop(each_step=lambda storage: put_and_spoil("../../during") if storage.iter == 30 else None)
        put_and_spoil("late")
    files = stored(records.Artifact)
    assert {name: (file.name, file.read_text()) for name, file in files.items()} == {
        name: ("café.txt", name) for name in ("early", "../../during", "late")
    }
    assert {file.parents[1] for file in files.values()} == {find_runs("out")[0].path / "files"}
    assert events(records.Artifact)[0].sha256 == hashlib.sha256(b"early").hexdigest()


def test_a_link_is_followed_and_an_undecodable_file_name_is_mended(run):
    Path("target").write_bytes(b"")
    os.symlink("target", odd := os.fsdecode(b"a\xff\n.txt"))
    put_file("odd", odd)
    file = stored(records.Artifact)["odd"]
    assert (file.name, file.is_symlink(), file.read_bytes()) == ("a__.txt", False, b"")


def test_what_cannot_be_taken_is_named_and_counted(run, caplog):
    with open("huge", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    os.mkfifo("pipe")
    for path in ("missing", "out", "huge", "pipe"):
        put_file("f", path)
    put_text("t", "x" * (limits.TEXT_LENGTH + 1))
    put_text("n" * (limits.NAME_LENGTH + 1), "")
    put_table("long", [{"a": 1}] * (limits.TABLE_ROWS + 1))
    put_table("wide", pd.DataFrame(np.zeros((1000, 201))))
    put_table("heavy", [{"a": "x" * limits.TABLE_BYTES}])
    put_figure("large", Figure(figsize=(100, 100), dpi=100))
    assert lost() == {
        "files that cannot be read": 2,
        "directories": 1,
        "files of more than 1 GiB": 1,
        "texts of more than 1000000 characters": 1,
        "names longer than 1000 characters": 1,
        "tables of more than 10000 rows or 200000 cells": 2,
        "tables of more than 2 MiB": 1,
        "images of more than 64000000 pixels": 1,
    }
    assert "No such file or directory: 'missing'" in caplog.text and "make_archive" in caplog.text
    assert not any(map(events, (records.Artifact, records.Text, records.Table, records.Image)))


def test_files_leave_the_disk_to_checkpoints(run, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("f").write_bytes(bytes(100))
    with monkeypatch.context() as full:
        full.setattr(os, "link", refuse)
        put_file("copied, with no link", "f")
        full.setattr(shutil, "copyfile", refuse)
        put_file("refused", "f")
    with monkeypatch.context() as small:
        usage = shutil.disk_usage(".")
        small.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1500))
        put_file("beyond the share", "f")
    monkeypatch.setattr(limits, "FILES_BYTES", 150)
    put_file("beyond the total", "f")
    assert list(stored(records.Artifact)) == ["copied, with no link"]
    assert len(os.listdir(find_runs("out")[0].path / "files")) == 1
    assert lost() == {
        "files that the disk refused: No space left on device": 1,
        "files beyond 10% of the disk's free room": 1,
        "files beyond 0 GiB on disk": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [np.zeros((800, 1000), bool), torch.zeros(800, 1000), [[0] * 1000] * 800, {"a": "x" * 800_000}],
    ids=["array", "tensor", "lists", "text"],
)
def test_a_table_of_many_large_cells_is_refused_before_any_is_converted(run, monkeypatch, caplog, cell):
    monkeypatch.setattr("d2_tracking.tracking.puts._plain", lambda value: 1 / 0)
    put_table("masks", [{"mask": cell}] * 50)
    assert "leaves out tables of more than 2 MiB" in caplog.text
