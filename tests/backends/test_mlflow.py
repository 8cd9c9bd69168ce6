"""The MLflow backend against a real server."""

import json
import math
import time

import PIL.Image
import pytest

from d2_tracking.backends.base import Refused, Unavailable
from d2_tracking.journal import records as r
from tests.support.trackers.mlflow import deliver, entries

STOCK_TITLE = "Left: GT bounding boxes;  Right: Predicted proposals"


@pytest.fixture
def rig(mlflow_rig):
    return mlflow_rig


def test_scalars_arrive_once_under_distinct_names_and_never_as_huge_numbers(rig):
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
    rig.tracker.proxy.lose_reply(rig.tracker.carries_scalars)
    with pytest.raises(Unavailable):
        rig.open().send(batch)
    rig.open().send(batch[900:])
    rig.open().send(batch[:900])

    found = rig.tracker.scalars(rig.target.id)
    assert found.pop("loss") == [(step, step / 2) for step in range(1100)]
    for name in ("APs", "up", "down"):
        ((step, value),) = found.pop(name)
        assert step == 4 and math.isnan(value)
    assert sorted(found.values()) == [[(3, index)] for index in range(len(names))]


def test_a_later_summary_replaces_an_earlier_one(rig):
    rig.open().send(
        entries(r.Summary(time=1, values={"AP_last": 9}), r.Summary(time=2, values={"AP_last": 5.00004}))
    )
    assert rig.tracker.client.get_run(rig.target.id).data.metrics == {"AP_last": 5}


def test_a_creation_whose_reply_is_lost_leaves_one_run(rig):
    rig.tracker.proxy.lose_reply(lambda path, body: path.endswith("/runs/create"))
    with pytest.raises(Unavailable):
        rig.open()
    rig.open()
    assert rig.tracker.runs() == [rig.target.id]
    run = rig.tracker.client.get_run(rig.target.id)
    assert run.info.run_name == "cells"
    assert any(tag.startswith("a b-") for tag in run.data.tags)
    assert rig.target.url.startswith(
        f"{rig.tracker.proxy.url}/#/experiments/{run.info.experiment_id}/runs/{rig.target.id}"
    )


def test_a_large_config_arrives_and_a_resume_may_change_it(rig):
    values = {f"KEY.{n}": n for n in range(700)} | {"LONG": "é" * 10_000, "EMPTY": "", "a[0]": [1, None]}
    backend = rig.open()
    for segment, limit in enumerate([60, 80, 80, 60], 1):
        config = r.Config(text=f"MAX_ITER: {limit}\n" + "é" * 10_000, parameters=values | {"MAX_ITER": limit})
        deliver(backend, entries(config, config, segment=segment))

    found = rig.tracker.parameters(rig.target.id)
    limits = {key: found.pop(key) for key in list(found) if key.startswith("MAX_ITER")}
    assert limits == {"MAX_ITER": "60", "MAX_ITER - attempt 2": "80", "MAX_ITER - attempt 4": "60"}
    assert len(found) == len(values) and found["KEY.699"] == "699"
    assert found["LONG"].startswith("éé") and " ... " in found["LONG"]
    assert rig.tracker.config_text(rig.target.id) == config.text


def test_images_keep_their_steps_and_a_retry_adds_none(rig, tmp_path):
    backend = rig.open()
    for step, name in enumerate([STOCK_TITLE, STOCK_TITLE, "val/a+b %20#?", "猫" * 200, "val/plain"]):
        PIL.Image.new("RGB", (8, 6), (step, 0, 0)).save(tmp_path / "image.png")
        (entry,) = entries(r.Image(iteration=step, name=name, path=f"{step}.png", width=8, height=6))
        for _ in range(2):
            backend.upload(entry, tmp_path / "image.png")

    found = rig.tracker.images(rig.target.id)
    assert sorted([step for step, _ in series] for series in found.values()) == [[0, 1], [2], [3], [4]]
    assert all(image.getpixel((0, 0)) == (step, 0, 0) for series in found.values() for step, image in series)
    assert "val/plain" in found and any(key.startswith("Left GT bounding boxes Right") for key in found)
    assert len(rig.tracker.files(rig.target.id, r".*\+compressed\.webp")) == 5
    assert rig.tracker.client.get_run(rig.target.id).data.tags["mlflow.loggedImages"] == "True"


def test_reports_become_tables_pictures_and_files(rig):
    labels = ["<b>a|b</b>", "=1+1", r"$\frac$", "background"]
    curve = {"positives": 4, "thresholds": [0.1, 0.5, 0.9], "tp": [4, 2, 0], "fp": [4, 0, 0]}
    spread = {"minimum": 0, "maximum": 2, "sum": 3, "sum_squares": 5, "edges": [1, 2], "counts": [1, 2]}
    batch = entries(
        r.Origin(command=["train.py", "a b"], python="python", script="/x/train.py", commit="abc", diff="+1"),
        r.Table(
            iteration=9,
            name="val/bbox/per class",
            columns=["class", "AP"],
            rows=[[labels[0], math.nan], ["=1+1", 2.50004]],
        ),
        r.PrecisionRecall(iteration=9, name="val/PR", curves=[{"label": label, **curve} for label in labels]),
        r.Confusion(iteration=9, name="val/confusion", labels=labels, counts=[[5, 0, 0, 1], *[[0] * 4] * 3]),
        r.Histogram(iteration=9, name="weights", **spread),
        r.Text(iteration=9, name="hang report", text="rank 1 <waits>"),
    )
    backend = rig.open()
    for _ in range(2):
        deliver(backend, batch)
    diverged = r.Histogram(iteration=9, name="diverged", **spread | {"minimum": -math.inf})
    with pytest.raises(Refused, match="a histogram cannot be drawn: its range is not finite"):
        deliver(backend, entries(diverged))

    pictures = {
        name: [step for step, _ in series] for name, series in rig.tracker.images(rig.target.id).items()
    }
    assert pictures == {"val/PR": [9], "val/confusion": [9], "weights": [9]}
    tags = rig.tracker.client.get_run(rig.target.id).data.tags
    files = rig.tracker.files(rig.target.id)
    tables = {
        item["path"]: json.loads(files[item["path"]]) for item in json.loads(tags["mlflow.loggedArtifacts"])
    }
    assert tables["tables/val/bbox/per class/0000009.json"]["data"] == [[labels[0], None], ["=1+1", 2.5]]
    assert tables["tables/val/bbox/per class/0000009.json"]["columns"] == ["class", "AP (%)"]
    assert tables["tables/val/confusion/0000009.json"]["data"][1] == [labels[0], "background", 1]
    assert [text for path, text in files.items() if path.startswith("reports/")] == [b"rank 1 <waits>"]
    assert (tags["mlflow.source.name"], tags["mlflow.source.git.commit"]) == ("/x/train.py", "abc")
    assert tags["d2_tracking.command"] == "python train.py 'a b'"
    assert files["attempt-001/diff.txt"] == b"+1"


def test_the_newest_tables_stay_listed_when_their_tag_is_full(rig):
    backend = rig.open()
    own = {"path": "mine.json", "type": "table"}
    rig.tracker.client.set_tag(rig.target.id, "mlflow.loggedArtifacts", json.dumps([own]))
    for step in range(12):
        deliver(backend, entries(r.Table(iteration=step, name="é" * 74, columns=["a"], rows=[[1]])))
    later = (r.Table(iteration=n, name="è" * 74, columns=["a"], rows=[[1]]) for n in range(6))
    deliver(backend, entries(*later))
    listed = json.loads(rig.tracker.client.get_run(rig.target.id).data.tags["mlflow.loggedArtifacts"])
    assert listed[0] == own and len(listed) < 19
    assert sum("è" in item["path"] for item in listed) == 6


def test_the_log_is_whole_after_resends_and_a_crash(rig):
    lines = [f"{number} é {'.' * 40_000}\n" for number in range(16)]
    logs = [r.Log(iteration=0, text=line) for line in lines]
    deliver(rig.open(), rig.written(*logs[:2]))
    unconfirmed = rig.written(*logs[2:5])
    deliver(rig.open(), unconfirmed)
    backend = rig.open()
    deliver(backend, unconfirmed[:2])
    deliver(backend, unconfirmed + rig.written(*logs[5:]))
    assert rig.tracker.log(rig.target.id) == "".join(lines)
    assert list(rig.tracker.files(rig.target.id)) == [f"attempt-001/log-00{part}.txt" for part in (1, 2, 3)]


def test_a_backlog_of_the_log_costs_one_upload_for_each_part(rig):
    backend = rig.open()
    deliver(backend, rig.written(*(r.Log(iteration=n, text="." * 999) for n in range(600))))
    assert sum("mlflow-artifacts" in path for path in rig.tracker.proxy.requests) == 3
    assert rig.tracker.log(rig.target.id) == ("." * 999 + "\n") * 600


def test_a_checkpoint_comes_with_its_facts_and_a_later_save_replaces_it(rig, tmp_path):
    backend = rig.open()
    file = tmp_path / "model_best.pth"
    facts = {"fingerprint": "", "config": "A: 1", "classes": ["é"], "metrics": {"AP": 3.0, "APs": math.nan}}
    for step in (9, 19):
        file.write_bytes(b"weights %d" % step)
        backend.upload(
            *entries(r.Checkpoint(iteration=step, name="model_best", path=file.name, **facts)), file
        )
    assert rig.tracker.models(rig.target.id) == {"model_best": b"weights 19"}
    files = rig.tracker.files(rig.target.id)
    assert files["checkpoints/model_best/config.yaml"] == b"A: 1"
    assert json.loads(files["checkpoints/model_best/metadata.json"]) == {
        "file": "model_best.pth",
        "iteration": 19,
        "classes": ["é"],
        "metrics": {"AP": 3.0, "APs": None},
    }


def test_a_run_ends_reopens_and_ends_afresh(rig):
    rig.open().set_status("failed", "Traceback\n" + "frame\n" * 3000 + "ValueError: x")
    status, reason = rig.tracker.status(rig.target.id)
    assert status == "failed" and reason.startswith("Traceback") and reason.endswith("ValueError: x")
    backend = rig.open()
    backend.send(entries(r.Scalars(iteration=1, values={"AP": 1})))
    assert rig.tracker.status(rig.target.id)[0] == "failed"
    backend.set_status("running", "")
    assert rig.tracker.status(rig.target.id) == ("running", "")
    reopened = int(time.time() * 1000)
    backend.set_status("stopped", "SIGTERM")
    assert rig.tracker.status(rig.target.id) == ("stopped", "SIGTERM")
    assert rig.tracker.client.get_run(rig.target.id).info.end_time >= reopened


def test_an_adopted_run_keeps_what_its_user_set(rig):
    experiment = rig.tracker.client.create_experiment(rig.tracker.project)
    rig.target.id = rig.tracker.client.create_run(
        experiment, tags={"mlflow.source.name": "own.py"}, run_name="own"
    ).info.run_id
    rig.target.adopted = True
    rig.tracker.client.log_param(rig.target.id, "SEED", "mine")
    backend = rig.open()
    backend.send(
        entries(r.Config(text="", parameters={"SEED": 1}), r.Origin(command=["other.py"], script="other.py"))
    )
    backend.set_status("failed", "why")
    run = rig.tracker.client.get_run(rig.target.id)
    assert (run.info.status, run.info.run_name, run.data.tags["mlflow.source.name"]) == (
        "RUNNING",
        "own",
        "own.py",
    )
    assert run.data.params == {"SEED": "mine", "SEED - attempt 1": "1"}


def test_runs_can_be_found_by_where_their_latest_attempt_ran(rig):
    backend = rig.open()
    attempts = [{"hosts": "node1", "scheduler_job": "77"}, {"hosts": "node2", "torch": "2.4"}]
    for segment, environment in enumerate(attempts, 1):
        backend.send(entries(r.Origin(command=[], environment=environment), segment=segment))
    client = rig.tracker.client
    experiment = client.get_run(rig.target.id).info.experiment_id
    (run,) = client.search_runs([experiment], "tags.`run_environment.hosts` = 'node2'")
    assert {k.partition(".")[2]: v for k, v in run.data.tags.items() if "environment" in k} == attempts[1]


def test_a_failure_leads_with_its_useful_line_and_its_traceback_ends_the_log(rig):
    first = "KeyError: Caught KeyError in DataLoader worker process 1."
    reason = f'{first}\n\nTraceback (most recent call last):\n  File "m.py", line 3, in f\nKeyError: 7\n'
    backend = rig.open()
    deliver(backend, rig.written(r.Log(iteration=0, text="line"), r.End(status="failed", reason=reason)))
    backend.set_status("failed", reason)
    useful = "KeyError: 7 (in DataLoader worker process 1)\n"
    assert rig.tracker.status(rig.target.id)[1].startswith(useful)
    assert rig.tracker.log(rig.target.id).startswith(f"line\nRun failed: {useful}Traceback")


def test_the_users_settings_hold(rig, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", json.dumps({"team": "vision", "mlflow.source.name": "given"}))
    rig.target.extra["MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"] = "false"  # As training had it.
    classes = {f"AP-{number}": number for number in range(1203)}
    scalars = r.Scalars(iteration=1, values={"machine/cpu_percent": 3, **classes})
    rig.open().send(entries(r.Origin(command=["train.py"], script="train.py", commit="abc"), scalars))
    data = rig.tracker.client.get_run(rig.target.id).data
    assert (data.tags["team"], data.tags["mlflow.source.name"]) == ("vision", "given")
    assert (data.tags["mlflow.source.git.commit"], data.metrics) == ("abc", classes)
