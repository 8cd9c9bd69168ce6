"""Each tracker's own rules for what a script adds."""

import hashlib
import json

import pytest

from d2_tracking.backends.base import Target
from d2_tracking.backends.display import SharedNames
from d2_tracking.backends.tensorboard import TensorBoardBackend
from d2_tracking.journal import records as r


def upload(backend, directory, name, iteration):
    (file := directory / "split.json").write_bytes(content := b"%d" % iteration)
    digest = hashlib.sha256(content).hexdigest()
    record = r.Artifact(iteration=iteration, name=name, path=file.name, size=len(content), sha256=digest)
    backend.upload(r.Entry(1, 1, record), file)


@pytest.mark.slow
@pytest.mark.parametrize("status", ["running", "completed"])
def test_clearml_gives_the_plain_name_to_the_latest_file_and_keeps_the_users_own(clearml, tmp_path, status):
    backend, tracker = clearml.open(), clearml.tracker
    task = backend.target.id
    own = {"key": "own", "type": "custom", "uri": "s3://bucket/own"}
    tracker.call("tasks.add_or_update_artifacts", task=task, force=True, artifacts=[own])
    backend.set_status(status, "")
    for name, iteration in [("split", 5), ("split", 9), ("split", 2), ("own", 1)] * 2:
        upload(backend, tmp_path, name, iteration)
    held = {each["key"]: each["uri"] for each in tracker.task(task)["execution"]["artifacts"]}
    assert held.pop("own") == own["uri"]
    assert {key: tracker.download(url) for key, url in held.items()} == {
        "split": b"9",
        "split (iteration 5)": b"5",
        "split (iteration 2)": b"2",
        "own (iteration 1)": b"1",
    }
    assert tracker.status(task)[0] == status


def test_clearmls_sdk_fetches_a_file(clearml, tmp_path, start):
    upload(backend := clearml.open(), tmp_path, "split", 7)
    fetch = f"clearml.Task.get_task({backend.target.id!r}).artifacts['split'].get_local_copy()"
    assert start.script("-c", f"import clearml; print(open({fetch}).read())").wait().stdout.endswith("7\n")


def test_kinds_that_share_a_name_stay_apart_also_after_a_restart():
    given = [
        r.Scalars(iteration=0, values={"lr": 1}),
        r.Image(iteration=0, name="lr", path="", width=1, height=1),
        r.Table(iteration=0, name="results", columns=[], rows=[]),
        r.Text(iteration=0, name="results", text=""),
        r.Text(iteration=0, name="ours", text=""),
    ]
    expected = ["lr (image)", "results", "results (text)", "ours (text)"]
    names = SharedNames(memory := {}, own=["ours"])
    assert [each.name for each in [*map(names.apart, given)][1:]] == expected
    names = SharedNames(json.loads(json.dumps(memory)))
    assert [names.apart(each).name for each in given[:0:-1]] == expected[::-1]


def test_tensorboard_shows_the_start_of_a_large_table_and_counts_the_rest(tensorboard_tracker, tmp_path):
    refused = []
    (folder := tmp_path / "run").mkdir()
    backend = TensorBoardBackend(
        Target("run", folder, None, "", [], "", refuse=lambda _, n: refused.append(n))
    )
    backend.open()
    table = r.Table(iteration=0, name="t", columns=list("abcdefghij"), rows=[[1] * 10] * 2500)
    backend.send([r.Entry(1, 1, table)])
    (text,) = tensorboard_tracker.texts("run")["t"]
    assert text.startswith("The first 2000 of 2500 rows") and text.count("\n| 1 |") == 2000
    assert refused == [500]
