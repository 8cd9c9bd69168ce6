"""Every kind of record, from a journal through `sync` to the stand-in, read back with `wandb.Api`."""

import json
import math
import re

import pytest
from PIL import Image as Picture

from d2_tracking.journal import records as r
from d2_tracking.journal.checkpoints import fingerprint
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.segment import encode_line
from d2_tracking.util import replace_file
from tests.support import checks, toy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ODD = "<b>a|b</b>"
NAMES = ["loss", "iteration", "_step", "_timestamp", "series/iteration", "AP*", "a.b"]


def journal(start, tracker, tmp_path, make_records):
    """A real job's journal that no tracker has seen, with its records replaced."""
    start.function(toy.job(tracker, writer="TensorBoardWriter", max_iter=1), tracker.env).wait()
    (path,) = (tmp_path / "out/tracking").glob("2*")
    (segment,) = RunFolder(path).segment_paths()
    first = segment.read_bytes().splitlines(keepends=True)[0]
    segment.write_bytes(first + b"".join(map(encode_line, make_records(path))))
    return path


def everything(folder):
    Picture.new("RGB", (8, 6), "red").save(folder / "drawn.png")
    Picture.new("RGB", (8, 6), "blue").save(folder / "plain.jpg")
    (weights := folder / "model_final.pth").write_bytes(b"weights")
    box = {"xyxy": [1.0, 2.0, 5.0, 4.0], "class_id": 2, "label": ODD, "score": 0.5}
    curve = {"label": ODD, "positives": 4, "thresholds": [0, 0.5, 1], "tp": [3, 1, 0], "fp": [3, 0, 0]}
    histogram = {"minimum": 0, "maximum": 600, "sum": 0, "sum_squares": 0}
    size = {"width": 8, "height": 6}
    return [
        r.Origin(
            command=["train.py", "--num-gpus", "2"],
            script="/code/train.py",
            commit="c" * 40,
            diff="+x",
            environment={"hosts": "node7"},
        ),
        r.Config(text="A: {B: 1}", parameters={"A.B": 1, "A.C": None}),
        r.Log(iteration=0, text="one\n\n[red]three\n"),
        r.Scalars(iteration=9, time=1000.5, values={name: n for n, name in enumerate(NAMES)}),
        r.Scalars(iteration=3, values={"loss": math.nan, "a.b": math.inf}),
        r.Summary(values={"parameters": 7, "share": 1 / 3}),
        r.Histogram(iteration=9, name="w", edges=list(range(1, 601)), counts=[1] * 600, **histogram),
        r.Table(
            iteration=9,
            name="val/bbox/per class",
            columns=["class", "AP"],
            rows=[[ODD, 1.50004], ["=1+1", None]],
        ),
        r.PrecisionRecall(iteration=9, name="pr", curves=[curve]),
        r.Confusion(
            iteration=9, name="mix", labels=[ODD, "background"], counts=[[3, 1], [2, 0]], threshold=0.25
        ),
        r.Text(iteration=9, name="hang", text=ODD),
        r.Image(
            iteration=9,
            name="[val]*",
            path="drawn.png",
            overlay={"path": "plain.jpg", "layers": {"predictions": [box]}},
            **size,
        ),
        r.Image(iteration=9, name="long" * 80, path="drawn.png", **size),
        r.Checkpoint(
            iteration=9,
            name="model_final",
            path=weights.name,
            fingerprint=fingerprint(weights),
            config="A: 1",
            classes=[ODD],
            metrics={"bbox/AP": 5.0, "bbox/APs": math.nan},
        ),
        r.End(status="stopped", reason="SIGTERM"),
    ]


def test_each_record_arrives_in_its_native_form_and_only_once(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    folder = journal(start, tracker, tmp_path, everything)
    env = tracker.env | {"WANDB_NAME": "named", "WANDB_TAGS": "a,b"}
    start.cli("sync", "out", "--to", "wandb", env=env)
    run = checks.only_run(tracker)
    rows = tracker.read("history", run)
    (progress,) = [path for path in folder.rglob("progress.json") if "wandb" in str(path.relative_to(folder))]
    progress.unlink()  # Nothing local says what the server has.
    start.cli("sync", "out", "--to", "wandb", env=env)

    assert json.dumps(tracker.read("history", run), sort_keys=True) == json.dumps(rows, sort_keys=True)
    assert tracker.log(run) == "one\n\n[red]three\n"
    assert tracker.status(run) == ("stopped", "SIGTERM")

    series, files, overview = tracker.series(run), tracker.read("files", run), tracker.read("overview", run)
    scalars = tracker.scalars(run)
    assert sorted(dict(points)[9] for points in scalars.values()) == list(range(len(NAMES)))
    assert math.isnan(dict(scalars["loss"])[3]) and dict(scalars["a.b"])[3] == math.inf
    assert next(row for row in rows if "loss" in row)["_timestamp"] == 1000.5
    assert tracker.axes(run) == dict.fromkeys(series, "iteration")
    assert (overview["name"], overview["tags"]) == ("named", ["a", "b"])
    assert overview["config"] == {"A": {"B": 1, "C": None}, "run_environment": {"hosts": "node7"}}
    assert [overview["summary_metrics"][name] for name in ("parameters", "share")] == [7, 0.3333]
    assert overview["state"] == "preempted"
    assert (tracker.config_text(run), files["detectron2/diff-001.patch"]) == ("A: {B: 1}", b"+x")
    origin = json.loads(files["wandb-metadata.json"])
    assert (origin["program"], origin["args"]) == ("/code/train.py", ["--num-gpus", "2"])
    assert origin["git"]["commit"] == "c" * 40
    assert b"d2_tracking/delivery" not in tracker.everything(run)
    assert b"wandb-events.jsonl" not in tracker.everything(run)

    def value(key):
        ((iteration, content),) = series[key]
        assert iteration == 9
        return content

    def rows_of(key):
        return json.loads(files[value(key)["path"]])["data"]

    assert (sum(value("w")["values"]), value("w")["bins"][0], value("w")["bins"][-1]) == (600, 0, 600)
    assert rows_of("val/bbox/per class") == [[ODD, 1.5], ["=1+1", None]]
    assert value("val/bbox/per class")["artifact_path"] and value("pr_table")["artifact_path"]
    assert rows_of("pr_table") == [[ODD, 1, 0.25, 0.5], [ODD, 0.5, 0.75, 0]]
    assert ["background", ODD, 2] in rows_of("mix_table")
    assert json.loads(files[value("val/bbox/per class")["path"]])["columns"] == ["class", "AP (%)"]
    shaded = files[value("mix (shares)")["path"]].decode()
    assert "mix (score &gt; 0.25)" in shaded and ODD not in shaded
    assert re.findall(r"156,([\d.]+)\)[^>]*>(\d+)", shaded) == [("0.75", "3"), ("0.25", "1"), ("1.0", "2")]
    assert set(overview["rawconfig"]["_wandb"]["visualize"]) == {"pr", "mix"}
    assert b"&lt;b&gt;a|b" in files[value("hang")["path"]]
    assert [points[0][1].getpixel((0, 0)) for points in tracker.images(run).values()] == [(255, 0, 0)] * 2
    undrawn = value("series/[val]%2A (boxes)")
    assert undrawn["path"].endswith(".jpg") and files[undrawn["path"]] == (folder / "plain.jpg").read_bytes()
    boxes = json.loads(files[undrawn["boxes"]["predictions"]["path"]])
    assert boxes["class_labels"] == {"2": ODD}
    assert boxes["box_data"][0]["position"] == {"minX": 1, "minY": 2, "maxX": 5, "maxY": 4}
    (model,) = [artifact for artifact in tracker.read("artifacts", run) if artifact["type"] == "model"]
    assert model["files"] == {"model_final.pth": b"weights", "config.yaml": b"A: 1"}
    assert model["metadata"] == {"iteration": 9, "classes": [ODD], "metrics": {"bbox/AP": 5}}


def test_a_checkpoint_that_is_replaced_after_it_was_hashed_arrives_as_it_was(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    weights = tmp_path / "model_best.pth"
    weights.write_bytes(b"first weights")
    saved = r.Checkpoint(iteration=9, name="model_best", path=str(weights), fingerprint=fingerprint(weights))
    journal(start, tracker, tmp_path, lambda folder: [saved, r.End(status="completed")])

    tracker.proxy.freeze(lambda path, body: b"CreateArtifactFiles" in body)
    sync = start.script("-m", "d2_tracking", "sync", "out", "--to", "wandb", env=tracker.env)
    wait_for(lambda: tracker.proxy.held, "wandb-core to ask where the file goes")
    replace_file(weights, "later weights")
    tracker.proxy.up()
    sync.wait()

    assert tracker.models(checks.only_run(tracker)) == {"model_best": b"first weights"}


def test_rows_that_the_server_refused_stay_pending(start, wandb_tracker, tmp_path):
    """The SDK's `finish` returns normally after such a refusal."""
    wandb_tracker.server.refuse_stream = True
    start.function(toy.job(wandb_tracker, drain_seconds=4), wandb_tracker.env).wait()
    assert start.status("out")[0]["trackers"]["wandb"]["pending"] > 0

    wandb_tracker.server.refuse_stream = False
    start.cli("sync", "out", env=wandb_tracker.env)

    checks.assert_whole_run_arrived(wandb_tracker, tmp_path / "out")


def a_failure(folder):
    Picture.new("RGB", (8, 6), "blue").save(folder / "ours.jpg")
    Picture.new("RGB", (8, 6), "red").save(folder / "drawn.png")
    trace = 'Traceback (most recent call last):\n  File "x.py", line 1, in f\nOSError: no disk'
    return [
        r.Origin(command=["train.py"], commit="c" * 40, diff="+private code", environment={"hosts": "node7"}),
        r.Config(text="A: 1", parameters={"A": 1}),
        r.Log(iteration=0, text="private line"),
        r.Scalars(iteration=1, values={"machine/cpu_percent": 5, **{f"AP-{n}": n for n in range(1203)}}),
        r.Image(iteration=1, name="private", path="drawn.png", width=8, height=6),
        r.Image(iteration=1, name="ours", path="ours.jpg", width=8, height=6),
        r.End(status="failed", reason=f"OSError: no disk\n\n{trace}"),
    ]


def test_the_users_settings_hold(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    journal(start, tracker, tmp_path, a_failure)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text(
        "[default]\nconsole = off\nignore_globs = *.yaml,media/*/*.png\n"
    )
    env = {"WANDB_DISABLE_GIT": "true", "WANDB_X_DISABLE_STATS": "true", "WANDB_HOST": "cluster"}
    env |= {"WANDB_RESUME": "never", "WANDB_RUN_GROUP": "folds"}
    start.cli("sync", "out", "--to", "wandb", env=tracker.env | env)

    run = checks.only_run(tracker)
    sent, overview = tracker.everything(run), tracker.read("overview", run)
    assert not [text for text in (b"private code", b"private line", b"c" * 40, b"node7") if text in sent]
    assert not [name for name in tracker.read("files", run) if name.startswith(("detectron2/", "media/"))]
    assert (overview["group"], overview["config"]["run_environment"]) == ("folds", {"hosts": "cluster"})
    assert set(tracker.scalars(run)) == {f"AP-{n}" for n in range(1203)}


def test_a_failure_shows_as_one_line_and_the_account_can_forbid_code(start, wandb_tracker, tmp_path):
    tracker = wandb_tracker
    tracker.server.account_flags = {"code_saving_enabled": False}
    journal(start, tracker, tmp_path, a_failure)
    start.cli("sync", "out", "--to", "wandb", env=tracker.env)

    run = checks.only_run(tracker)
    assert tracker.status(run) == ("failed", "OSError: no disk")
    assert tracker.log(run).startswith("private line\nRun failed: OSError: no disk\nTraceback")
    assert b"private code" not in tracker.everything(run)
