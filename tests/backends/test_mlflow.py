"""The MLflow backend against a real server."""

import itertools
import json
import math
import os
import shutil
import time

import PIL.Image
import pytest

from d2_tracking import backends
from d2_tracking.backends.base import Gone, Target, Unavailable
from d2_tracking.journal import records as r
from tests.support.trackers.mlflow import MLflowUnderTest
from tests.support.waiting import wait_for

STOCK_TITLE = "Left: GT bounding boxes;  Right: Predicted proposals"
_offsets = itertools.count(1)


def entries(*records, segment=1):
    return [r.Entry(segment, next(_offsets), record) for record in records]


@pytest.fixture
def tracker(mlflow_tracker, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_TRACKING", "MLFLOW_EXPERIMENT"))]:
        monkeypatch.delenv(name)
    for name, value in mlflow_tracker.env.items():
        monkeypatch.setenv(name, value)
    return mlflow_tracker


@pytest.fixture
def target(tracker, tmp_path):
    return Target(
        "run", tmp_path / "run", tracker.project, "cells", ["a (b)"], "run", extra={"cwd": str(tmp_path)}
    )


@pytest.fixture
def opened(target):
    """Each call stands for a new uploader, which replaces the last."""
    made = []

    def open_backend():
        for earlier in made:
            earlier.close()
        target.memory = json.loads(json.dumps(target.memory))
        made.append(backends.load("mlflow")(target))
        made[-1].open()
        return made[-1]

    yield open_backend
    for backend in made:
        backend.close()


def test_scalars_arrive_once_under_distinct_names_and_never_as_huge_numbers(tracker, target, opened):
    names = [
        "AR@100",
        "AR_at_100",
        "[metric]x",
        "AP-café (x)",
        "AP-a/b",
        "AP-a_b",
        "x" * 300,
        "x" * 301,
        "/a//",
    ]
    batch = entries(
        r.Scalars(iteration=3, values={name: float(index) for index, name in enumerate(names)}),
        r.Scalars(iteration=4, values={"APs": math.nan, "up": math.inf, "down": -math.inf}),
        *(r.Scalars(iteration=step, values={"loss": step / 2}) for step in range(1100)),
    )
    tracker.proxy.lose_reply(tracker.carries_scalars)
    with pytest.raises(Unavailable):
        opened().send(batch)
    opened().send(batch[900:])
    opened().send(batch[:900])

    found = tracker.scalars(target.id)
    assert found.pop("loss") == [(step, step / 2) for step in range(1100)]
    for name in ("APs", "up", "down"):
        ((step, value),) = found.pop(name)
        assert step == 4 and math.isnan(value)
    assert sorted(found.values()) == [[(3, index)] for index in range(len(names))]


def test_a_later_summary_replaces_an_earlier_one(tracker, target, opened):
    opened().send(entries(r.Summary(time=1, values={"AP_last": 9}), r.Summary(time=2, values={"AP_last": 5})))
    assert tracker.client.get_run(target.id).data.metrics == {"AP_last": 5}


def test_a_creation_whose_reply_is_lost_leaves_one_run(tracker, target, opened):
    tracker.proxy.lose_reply(lambda path, body: path.endswith("/runs/create"))
    with pytest.raises(Unavailable):
        opened()
    opened()
    assert tracker.runs() == [target.id]
    run = tracker.client.get_run(target.id)
    assert run.info.run_name == "cells"
    assert any(tag.startswith("a b-") for tag in run.data.tags)
    assert target.url.startswith(
        f"{tracker.proxy.url}/#/experiments/{run.info.experiment_id}/runs/{target.id}"
    )


def test_a_large_config_arrives_and_a_resume_may_change_it(tracker, target, opened):
    values = {f"KEY.{n}": n for n in range(700)} | {"LONG": "é" * 10_000, "EMPTY": "", "a[0]": [1, None]}
    backend = opened()
    for segment, limit in enumerate([60, 80, 80, 60], 1):
        config = r.Config(text=f"MAX_ITER: {limit}\n" + "é" * 10_000, parameters=values | {"MAX_ITER": limit})
        backend.send(entries(config, config, segment=segment))
    backend.set_status("completed", "")

    found = tracker.parameters(target.id)
    limits = {key: found.pop(key) for key in list(found) if key.startswith("MAX_ITER")}
    assert limits == {"MAX_ITER": "60", "MAX_ITER - attempt 2": "80", "MAX_ITER - attempt 4": "60"}
    assert len(found) == len(values) and found["KEY.699"] == "699"
    assert found["LONG"].startswith("éé") and " ... " in found["LONG"]
    assert tracker.config_text(target.id) == config.text


def test_images_keep_their_steps_and_a_retry_adds_none(tracker, target, opened, tmp_path):
    backend = opened()
    for step, name in enumerate([STOCK_TITLE, STOCK_TITLE, "val/a+b %20#?", "猫" * 200, "val/plain"]):
        PIL.Image.new("RGB", (8, 6), (step, 0, 0)).save(tmp_path / "image.png")
        (entry,) = entries(r.Image(iteration=step, name=name, path=f"{step}.png", width=8, height=6))
        for _ in range(2):
            backend.upload(entry, tmp_path / "image.png")

    found = tracker.images(target.id)
    assert sorted([step for step, _ in series] for series in found.values()) == [[0, 1], [2], [3], [4]]
    assert all(image.getpixel((0, 0)) == (step, 0, 0) for series in found.values() for step, image in series)
    assert "val/plain" in found and any(key.startswith("Left GT bounding boxes Right") for key in found)
    assert len(tracker.files(target.id, r".*\+compressed\.webp")) == 5
    assert tracker.client.get_run(target.id).data.tags["mlflow.loggedImages"] == "True"


def test_reports_become_tables_pictures_and_files(tracker, target, opened):
    labels = ["<b>a|b</b>", "=1+1", r"$\frac$", "background"]
    curve = {"positives": 4, "thresholds": [0.1, 0.5, 0.9], "tp": [4, 2, 0], "fp": [4, 0, 0]}
    spread = {"minimum": 0, "maximum": 2, "sum": 3, "sum_squares": 5, "edges": [1, 2], "counts": [1, 2]}
    batch = entries(
        r.Origin(command=["train.py", "a b"], python="python", script="/x/train.py", commit="abc", diff="+1"),
        r.Table(
            iteration=9,
            name="val/per class",
            columns=["class", "AP"],
            rows=[[labels[0], math.nan], ["=1+1", 2.5]],
        ),
        r.PrecisionRecall(iteration=9, name="val/PR", curves=[{"label": label, **curve} for label in labels]),
        r.Confusion(iteration=9, name="val/confusion", labels=labels, counts=[[5, 0, 0, 1], *[[0] * 4] * 3]),
        r.Histogram(iteration=9, name="weights", **spread),
        r.Histogram(iteration=9, name="diverged", **spread | {"minimum": -math.inf}),
        r.Text(iteration=9, name="hang report", text="rank 1 <waits>"),
    )
    refused = []
    target.refuse = lambda why, count: refused.append(why)
    backend = opened()
    for _ in range(2):
        backend.send(batch)
        backend.set_status("completed", "")

    pictures = {name: [step for step, _ in series] for name, series in tracker.images(target.id).items()}
    assert pictures == {"val/PR": [9], "val/confusion": [9], "weights": [9]}
    assert set(refused) == {"a histogram cannot be drawn: its range is not finite"}
    tags = tracker.client.get_run(target.id).data.tags
    files = tracker.files(target.id)
    tables = {
        item["path"]: json.loads(files[item["path"]]) for item in json.loads(tags["mlflow.loggedArtifacts"])
    }
    assert tables["tables/val/per class/0000009.json"]["data"] == [[labels[0], None], ["=1+1", 2.5]]
    assert tables["tables/val/confusion/0000009.json"]["data"][1] == [labels[0], "background", 1]
    assert [text for path, text in files.items() if path.startswith("reports/")] == [b"rank 1 <waits>"]
    assert (tags["mlflow.source.name"], tags["mlflow.source.git.commit"]) == ("/x/train.py", "abc")
    assert tags["d2_tracking.command"] == "python train.py 'a b'"
    assert files["attempt-001/diff.txt"] == b"+1"


def test_the_newest_tables_stay_listed_when_their_tag_is_full(tracker, target, opened):
    backend = opened()
    own = {"path": "mine.json", "type": "table"}
    tracker.client.set_tag(target.id, "mlflow.loggedArtifacts", json.dumps([own]))
    for step in range(12):
        backend.send(entries(r.Table(iteration=step, name="é" * 74, columns=["a"], rows=[[1]])))
    backend.send(entries(*(r.Table(iteration=n, name="è" * 74, columns=["a"], rows=[[1]]) for n in range(6))))
    backend.set_status("completed", "")
    listed = json.loads(tracker.client.get_run(target.id).data.tags["mlflow.loggedArtifacts"])
    assert listed[0] == own and len(listed) < 19
    assert sum("è" in item["path"] for item in listed) == 6


def test_the_log_is_whole_after_resends_and_a_crash(tracker, target, opened):
    lines = [f"{number} é {'.' * 40_000}\n" for number in range(16)]
    batch = entries(*(r.Log(iteration=0, text=line) for line in lines))
    opened().send(batch[:2])
    confirmed = dict(target.memory)
    opened().send(batch[2:5])
    target.memory = confirmed
    backend = opened()
    for some in (batch[2:4], batch[2:9], batch[9:]):
        backend.send(some)
    backend.set_status("completed", "")
    assert tracker.log(target.id) == "".join(lines)
    assert len(tracker.files(target.id)) == 3


def test_a_checkpoint_comes_with_its_facts_and_a_later_save_replaces_it(tracker, target, opened, tmp_path):
    backend = opened()
    file = tmp_path / "model_best.pth"
    facts = {"fingerprint": "", "config": "A: 1", "classes": ["é"], "metrics": {"AP": 3.0, "APs": math.nan}}
    for step in (9, 19):
        file.write_bytes(b"weights %d" % step)
        backend.upload(
            *entries(r.Checkpoint(iteration=step, name="model_best", path=file.name, **facts)), file
        )
    assert tracker.models(target.id) == {"model_best": b"weights 19"}
    files = tracker.files(target.id)
    assert files["checkpoints/model_best/config.yaml"] == b"A: 1"
    assert json.loads(files["checkpoints/model_best/metadata.json"]) == {
        "file": "model_best.pth",
        "iteration": 19,
        "classes": ["é"],
        "metrics": {"AP": 3.0, "APs": None},
    }


def test_a_run_ends_reopens_and_ends_afresh(tracker, target, opened):
    opened().set_status("failed", "Traceback\n" + "frame\n" * 3000 + "ValueError: x")
    status, reason = tracker.status(target.id)
    assert status == "failed" and reason.startswith("Traceback") and reason.endswith("ValueError: x")
    backend = opened()
    backend.send(entries(r.Scalars(iteration=1, values={"AP": 1})))
    assert tracker.status(target.id)[0] == "failed"
    backend.set_status("running", "")
    assert tracker.status(target.id) == ("running", "")
    reopened = int(time.time() * 1000)
    backend.set_status("stopped", "SIGTERM")
    assert tracker.status(target.id) == ("stopped", "SIGTERM")
    assert tracker.client.get_run(target.id).info.end_time >= reopened


def test_an_adopted_run_keeps_what_its_user_set(tracker, target, opened):
    experiment = tracker.client.create_experiment(tracker.project)
    target.id = tracker.client.create_run(
        experiment, tags={"mlflow.source.name": "own.py"}, run_name="own"
    ).info.run_id
    target.adopted = True
    tracker.client.log_param(target.id, "SEED", "mine")
    backend = opened()
    backend.send(entries(r.Config(text="", parameters={"SEED": 1}), r.Origin(command=[], script="other.py")))
    backend.set_status("failed", "why")
    run = tracker.client.get_run(target.id)
    assert (run.info.status, run.info.run_name, run.data.tags["mlflow.source.name"]) == (
        "RUNNING",
        "own",
        "own.py",
    )
    assert run.data.params == {"SEED": "mine", "SEED - attempt 1": "1"}


def test_a_deleted_run_is_gone(tracker, target, opened):
    backend = opened()
    tracker.delete(target.id)
    with pytest.raises(Gone):
        backend.send(entries(r.Scalars(iteration=1, values={"a": 1})))
    with pytest.raises(Gone):
        backend.set_status("completed", "")
    with pytest.raises(Gone):
        opened()
    target.id = "0" * 32
    with pytest.raises(Gone):
        opened()


def test_a_deleted_experiment_is_named_with_its_cure(tracker, opened):
    tracker.client.delete_experiment(tracker.client.create_experiment(tracker.project))
    with pytest.raises(Unavailable, match="mlflow experiments restore"):
        opened()


def test_wrong_credentials_are_named_and_never_stored(tracker, target, opened, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracker.proxy.url.replace("://", "://me:hunter22@"))
    tracker.proxy.reject_credentials = True
    with pytest.raises(Unavailable, match="rejected the credentials.*MLFLOW_TRACKING_PASSWORD") as failure:
        opened()
    assert len(tracker.proxy.requests) == 1
    tracker.proxy.reject_credentials = False
    opened()
    assert "hunter22" not in f"{failure.value} {target}"


def test_a_later_sync_finds_the_server_and_experiment_with_nothing_set(tracker, target, opened, monkeypatch):
    target.project = None
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tracker.project)
    tracker.proxy.down()
    with pytest.raises(Unavailable, match="cannot reach .*connection refused"):
        opened()
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    tracker.proxy.up()
    opened()
    first = target.id
    target.key, target.id, target.memory = "as after sync --new-run", None, {}
    opened()
    assert tracker.runs() == [first, target.id]


def test_a_run_follows_its_server_to_a_new_address(tracker, target, opened, mlflow_server, monkeypatch):
    opened()
    tracker.proxy.down()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    opened()
    assert target.url.startswith(mlflow_server.url) and tracker.runs() == [target.id]


def test_scalars_flow_while_the_artifact_store_hangs(tracker, target, opened):
    backend = opened()
    tracker.proxy.freeze(lambda path, body: "mlflow-artifacts" in path)
    backend.send(entries(r.Log(iteration=0, text="one\n")))
    wait_for(lambda: any("mlflow-artifacts" in path for path in tracker.proxy.requests), "an upload")
    backend.send(entries(r.Log(iteration=1, text="two\n"), r.Scalars(iteration=1, values={"a": 2})))
    assert tracker.scalars(target.id) == {"a": [(1, 2)]}
    tracker.proxy.up()
    backend.set_status("completed", "")
    assert tracker.log(target.id) == "one\ntwo\n"


def test_files_outlast_a_broken_artifact_store_and_their_uploader(tracker, target, opened, mlflow_server):
    backend = opened()
    obstacle = mlflow_server.artifacts / tracker.client.get_run(target.id).info.experiment_id
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.touch()
    backend.send(entries(r.Config(text="A: 1", parameters={}), r.Scalars(iteration=1, values={"a": 2})))
    with pytest.raises(Unavailable, match="artifact store"):
        backend.set_status("completed", "")
    assert tracker.scalars(target.id) == {"a": [(1, 2)]}
    assert tracker.status(target.id) == ("completed", "")
    obstacle.unlink()
    opened().set_status("completed", "")
    assert tracker.config_text(target.id) == "A: 1"


def test_the_default_store_is_in_the_jobs_directory_wherever_sync_runs(target, opened, tmp_path, monkeypatch):
    job, elsewhere = tmp_path / "my job", tmp_path / "elsewhere"
    job.mkdir()
    elsewhere.mkdir()
    target.project, target.extra["cwd"] = None, str(job)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(elsewhere)
    backend = opened()
    backend.send(entries(r.Log(iteration=0, text="line\n"), r.Scalars(iteration=1, values={"a": 2})))
    backend.set_status("completed", "")

    local = MLflowUnderTest(f"sqlite:///{job}/mlflow.db")
    assert local.runs("detectron2") == [target.id]
    assert (local.scalars(target.id), local.log(target.id)) == ({"a": [(1, 2)]}, "line\n")
    assert list(job.glob("mlruns/**/log-001.txt")) and not list(elsewhere.iterdir())
    shutil.rmtree(job)
    with pytest.raises(Gone, match="another machine"):
        opened()
