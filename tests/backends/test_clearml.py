"""What the ClearML backend delivers, read back from the server."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import PIL.Image
import pytest

from d2_tracking.backends.base import Refused
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS

pytestmark = IGNORE_SDK_WARNINGS
MARKUP = "<b>a|b</b>"
ESCAPED = "&lt;b&gt;a|b&lt;/b&gt;"


def test_a_task_is_created_running_under_legal_names_and_found_at_its_url(clearml):
    tracker = clearml.tracker
    backend = clearml.open(project=f"{tracker.project}/d2/a+b", name="x", tags=["fast"])
    assert tracker.runs(f"{tracker.project}/d2_/a+b") == [backend.target.id]
    task = tracker.task(backend.target.id)
    assert (task["name"], task["tags"], task["status"]) == ("x__", ["fast"], "in_progress")
    assert backend.target.url.endswith(f"/projects/{task['project']}/tasks/{task['id']}/output/log")


def test_awkward_names_arrive_distinct_and_unstorable_values_are_counted(clearml):
    names = ["AR@100", "[metric]x", "bbox/AP-café (x)", "bbox/AP-a/b", "bbox/AP-a_b", "L" * 300]
    names += ["a-b/c", "a/b-c", "a-b/AP", "a_b/AP", "$x", "a.b$c/$d", "loss", "losses/loss"]
    values = {name: float(index) for index, name in enumerate(names)}
    bad = {"bbox/APs": math.nan, "loss_mask": math.inf, "huge": -1e39}
    backend = clearml.open()
    clearml.send(backend, r.Scalars(iteration=7, values=bad | values))
    stored = {
        points[0][1]: (key, points) for key, points in clearml.tracker.scalars(backend.target.id).items()
    }
    assert len(stored) == len(values)
    for name, value in values.items():
        assert stored[value][0].endswith(name)
        assert stored[value][1] == [(7, value)]
    assert list(clearml.refused.values()) == [3]


def test_headline_values_stay_among_the_last_values_beside_thousands_of_classes(clearml):
    values = {}
    for task in ("bbox", "segm"):
        values |= {f"{task}/AP": 30.0} | {f"{task}/AP-class {index}": 1.0 for index in range(1203)}
    backend = clearml.open()
    clearml.send(backend, r.Scalars(iteration=9, values=values), r.Summary(values={"segm/AP_best": 30.0}))
    assert len(clearml.tracker.scalars(backend.target.id)) == len(values)
    charts = clearml.tracker.task(backend.target.id)["last_metrics"].values()
    listed = {f"{last['metric']}/{last['variant']}" for chart in charts for last in chart.values()}
    assert len(listed) == 2000
    assert {"bbox/AP", "segm/AP", "Summary/segm/AP_best"} <= listed


def test_a_later_summary_replaces_an_earlier_one_and_texts_reach_the_console(clearml):
    backend = clearml.open()
    clearml.send(
        backend,
        r.Summary(values={"best": 1.0, "parameters": 5.0}),
        r.Log(time=1.7e9, iteration=0, text="one\ntwo \udc80\n"),
        r.Text(time=1.7e9 + 1, iteration=4, name="hang", text=MARKUP),
        r.End(time=1.7e9 + 2, status="failed", reason="ValueError"),
    )
    clearml.send(backend, r.Summary(values={"best": 2.0}))
    assert clearml.tracker.summary(backend.target.id) == {"best": 2.0, "parameters": 5.0}
    expected = f"one\ntwo ?\nhang, at iteration 4:\n{MARKUP}\nRun failed: ValueError\n"
    assert clearml.tracker.log(backend.target.id) == expected


def test_plots_are_interactive_figures_with_the_users_text_escaped(clearml):
    curve = r.Curve(label=MARKUP, positives=4, thresholds=[0.1, 0.5, 0.9], tp=[3, 1, 0], fp=[3, 0, 0])
    absent = r.Curve(label="absent", positives=0, thresholds=[0.1], tp=[0], fp=[2])
    sums = {"minimum": 0.0, "maximum": 3.0, "sum": 6.0, "sum_squares": 14.0}
    backend = clearml.open()
    clearml.send(
        backend,
        r.Histogram(iteration=1, name="w", edges=[1.0, 2.0, 1e20], counts=[1, 0, 2], **sums),
        r.Table(iteration=2, name="t", columns=["class", "AP"], rows=[[MARKUP, 0.5], ["$a$", None]]),
        r.PrecisionRecall(iteration=3, name="pr", curves=[curve, absent]),
        r.Confusion(iteration=4, name="c", labels=[MARKUP, "bg", "bg"], counts=[[1, 2, 3]] * 3),
    )
    plots = clearml.tracker.plots(backend.target.id)
    assert {name: points[0][0] for name, points in plots.items()} == {"w": 1, "t": 2, "pr": 3, "c": 4}
    bars, table, line, heat = (plots[name][0][1]["data"][0] for name in ("w", "t", "pr", "c"))
    assert (bars["x"], bars["y"], bars["width"]) == ([0.5, 2.5], [1, 2], [1, 1])
    assert table["cells"]["values"][:2] == [[ESCAPED, "&#36;a&#36;"], [0.5, ""]]
    assert (line["name"], line["x"], line["y"]) == (ESCAPED, [0.25, 0.75], [1.0, 0.5])
    assert (heat["y"], heat["text"][0]) == ([ESCAPED, "bg", "bg (2)"], [1, 2, 3])


def test_a_plots_name_shows_once_and_similar_names_stay_apart(clearml):
    names = ["my-val/bbox/errors", "my_val/bbox/errors", "my-val bbox errors", "a", "a-table", MARKUP]
    backend = clearml.open()
    clearml.send(backend, *(r.Table(iteration=1, name=name, columns=["a"], rows=[]) for name in names))
    plots = clearml.tracker.call("events.get_task_plots", task=backend.target.id)["plots"]
    shown = [(p["metric"], p["variant"], json.loads(p["plot_str"])["layout"]["title"]) for p in plots]
    assert sorted(shown) == sorted((name, "table", "table") for name in names)


@pytest.mark.parametrize("file", ["1.jpg", "images/plate-07/" * 12 + "well_B12.png"])
def test_each_column_has_room_for_its_longest_word_in_a_narrow_window(clearml, file):
    rows = [[file, "a sentence that wraps " * 50, 0.123456789012], ["b.jpg", "", None]]
    columns = ["file", "note", "a_heading_longer_than_its_cells"]
    backend = clearml.open()
    clearml.send(backend, r.Table(iteration=1, name="t", columns=columns, rows=rows))
    ((_, figure),) = clearml.tracker.plots(backend.target.id)["t"]
    (table,) = figure["data"]
    narrowest = 100 * len(table["cells"]["values"]) - 48  # As the UI lays it out, between its margins.
    pixels = [narrowest * share / sum(table["columnwidth"]) for share in table["columnwidth"]]
    assert pixels[0] > 8 * len(file) and pixels[2] > 8 * len(columns[2])
    assert pixels[1] < 500 and not any(pixels[3:])
    ((_, shown),) = clearml.tracker.tables(backend.target.id)["t"]
    assert shown == [columns, [file, rows[0][1], "0.123456789012"], ["b.jpg", "", ""]]


@pytest.mark.slow
@pytest.mark.parametrize("owner", [{}, {"extra": {"console_captured": "1"}}])
def test_the_table_of_findings_has_them_all_through_resumes_restarts_and_resends(clearml, owner):
    tracker, run = clearml.tracker, clearml.open().target.id

    def attempt(start, *records):
        appender = Appender(clearml.folder, start)
        appender.append(*records)
        appender.close(r.End(status="stopped"))
        for _ in range(2):
            clearml.send(clearml.open(id=run, **owner), start, *records)
        tables = tracker.tables(run).get("findings")
        return tables and tables[-1][1][1:]  # The UI shows the highest iteration.

    assert attempt(r.Start(), r.Text(iteration=0, name="notes", text="no finding")) is None

    stack = f"Training hangs.\n\n  File {'/long/path' * 9}, line 3, in <module>\n    {MARKUP} $a$ &amp;"
    mistake = r.Text(iteration=0, name="set-up report/a", text="word " * 19 + "word", finding="setup")
    older_hang = r.Text(iteration=90, name=r.HANG_REPORT, text=stack)
    setup = ["0", "setup", "", "word " * 15 + "word\nword word word word"]
    assert attempt(r.Start(rewind=0), mistake, older_hang) == [["90", "hang", "", stack], setup]

    abandoned = ["90", "hang\n(abandoned\nby a resume)", "", stack]
    assert attempt(r.Start(iteration=80, rewind=80)) == [abandoned, setup]

    slow = r.Text(iteration=85, name="slowness report", text="Slow.", finding="slow_rank", rank=0)
    rows = attempt(r.Start(iteration=80), mistake, slow)
    assert rows == [["85", "slow_rank", "0", "Slow."], setup, abandoned]


def register(tracker, url, **fields):
    return tracker.call("models.create", name="model", uri=url, labels={}, **fields)["id"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_input_model_is_the_newest_at_its_url_that_is_not_archived_and_stays(clearml, has_ended):
    tracker, backend = clearml.tracker, clearml.open()
    url = f"s3://{tracker.project}/model_final.pth"
    _, newest = register(tracker, url), register(tracker, url)
    register(tracker, url, system_tags=["archived"])
    register(tracker, f"{url}.old")
    clearml.upload_checkpoint(backend, "model_final", b"tuned")
    if has_ended:
        backend.set_status("completed", "")
    clearml.send(backend, r.Loaded(url=url))
    register(tracker, url)
    clearml.send(backend, r.Loaded(url=url))
    assert tracker.input_models(backend.target.id) == [("model_final", newest)]
    assert tracker.models(backend.target.id) == {"model_final": b"tuned"}
    assert tracker.status(backend.target.id)[0] == ("completed" if has_ended else "running")


def test_neither_an_unregistered_url_nor_the_tasks_own_model_becomes_an_input(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    clearml.upload_checkpoint(backend, "model_final", b"own")
    own = tracker.output_models(backend.target.id)["model_final"]["uri"]
    unknown = f"s3://{tracker.project}/R-50.pkl"
    clearml.send(backend, r.Loaded(url=own), r.Loaded(url=unknown))
    assert tracker.input_models(backend.target.id) == []
    assert tracker.call("models.get_all", uri=[unknown])["models"] == []


def test_a_record_beyond_the_request_limit_is_refused_rather_than_silently_dropped(clearml):
    clearml.tracker.config_file.write_text("api.http.max_req_size: 5000")
    backend = clearml.open()
    with pytest.raises(Refused, match="request limit"):
        clearml.send(backend, r.Log(iteration=0, text="x" * 5000))


@pytest.mark.parametrize("status", ["running", "failed"])
def test_the_config_replaces_its_own_section_and_leaves_the_rest_of_the_task(clearml, status):
    tracker, backend = clearml.tracker, clearml.open()
    run = backend.target.id
    own = {"section": "General", "name": "mine", "value": "1"}
    tracker.call("tasks.edit_hyper_params", task=run, hyperparams=[own], force=True)
    tracker.call(
        "tasks.edit_configuration", task=run, configuration=[{"name": "own", "value": "x"}], force=True
    )
    backend.set_status(status, "")
    parameters = {"SOLVER.BASE_LR": 0.02, "SOLVER.STEPS": [1, 2], "MODEL.WEIGHTS": "", "MASK_ON": False}
    parameters |= {"model._target_": "a.B", "a/b.$c": None, "type": "v" * 10_000}
    parameters |= {f"MANY.K{index}": index for index in range(700)}
    clearml.send(backend, r.Config(text="old", parameters={"GONE": 1}))
    clearml.send(backend, r.Config(text="A: 1\n", parameters=parameters))
    assert tracker.parameters(run) == {key: str(value) for key, value in parameters.items()}
    assert tracker.config_text(run) == "A: 1\n"
    task = tracker.task(run)
    types = [task["hyperparams"]["Config"][key]["type"] for key in list(parameters)[:4]]
    assert types == ["float", "list", "str", "bool"]
    assert (task["hyperparams"]["General"]["mine"]["value"], task["configuration"]["own"]["value"]) == (
        "1",
        "x",
    )
    assert tracker.status(run)[0] == status


@pytest.fixture
def origin(tmp_path):
    (tmp_path / "tools/helpers").mkdir(parents=True)
    (tmp_path / "tools/train.py").write_text("import os, psutil\nfrom helpers import data\n")
    (tmp_path / "tools/helpers/data.py").write_text("from . import more\n")
    (tmp_path / "tools/helpers/more.py").write_text("import PIL.Image\n")
    (tmp_path / "tools/unrelated.py").write_text("import rich\n")
    script = str(tmp_path / "tools/train.py")
    return r.Origin(
        command=[script, "--config-file", "my cells.yaml"],
        wrapper=["-m", "d2_tracking", "run"],
        cwd=str(tmp_path),
        python=sys.executable,
        script=script,
        root=str(tmp_path),
        repository="https://example.invalid/cells.git",
        branch="main",
        commit="c" * 40,
        diff="diff --git a/x b/x\n",
    )


def test_the_script_section_describes_the_training_script_and_survives_an_evaluation(clearml, origin):
    backend = clearml.open()
    clearml.send(backend, r.Start(), origin, r.Config(text="training", parameters={}))
    evaluation = replace(origin, command=["eval.py"], script="")
    clearml.send(backend, r.Start(role="evaluation"), evaluation, r.Config(text="", parameters={}), segment=2)
    script = clearml.tracker.task(backend.target.id)["script"]
    assert script["entry_point"] == "-m d2_tracking run tools/train.py --config-file 'my cells.yaml'"
    assert (script["working_dir"], script["version_num"], script["diff"]) == (".", origin.commit, origin.diff)
    assert (script["repository"], script["branch"]) == (origin.repository, "main")
    packages = {line.split()[0].lower() for line in script["requirements"]["pip"].splitlines()}
    assert {"psutil", "pillow", "torch"} <= packages
    assert not {"rich", "helpers", "os", "d2-tracking", "d2_tracking"} & packages
    assert clearml.tracker.config_text(backend.target.id) == "training"


def test_a_lone_script_delivered_from_another_environment_claims_no_packages(clearml, origin):
    backend = clearml.open()
    clearml.send(backend, replace(origin, wrapper=[], root="", repository="", python="/opt/python3.10"))
    script = clearml.tracker.task(backend.target.id)["script"]
    assert (script["entry_point"].split()[0], script["binary"]) == ("train.py", "python3.10")
    assert not script["requirements"]


@pytest.mark.parametrize("owner", [{"adopted": True}, {"extra": {"agent": "1"}}])
def test_the_script_and_status_of_someone_elses_task_are_left_alone(clearml, origin, owner):
    run = clearml.open().target.id
    backend = clearml.open(id=run, **owner)
    clearml.send(backend, origin, r.Scalars(iteration=0, values={"lr": 1.0}))
    backend.set_status("completed", "")
    assert not clearml.tracker.task(run)["script"]["entry_point"]
    assert clearml.tracker.status(run)[0] == "running"
    assert clearml.tracker.scalars(run) == {"lr/lr": [(0, 1.0)]}


def test_each_iteration_keeps_its_own_image_across_restarts_and_a_resend_replaces_it(clearml, tmp_path):
    backends = [clearml.open(key="same"), clearml.open(key="same")]
    target = backends[0].target
    sent = [("val/é 猫?", 0, 9), ("val/é 猫?", 100, 2), ("val/é 猫#", 0, 3), ("val/é 猫?", 0, 1)]
    for backend, (name, iteration, shade) in zip(backends * 2, sent, strict=True):
        PIL.Image.new("L", (2, 2), shade).save(tmp_path / "image.png")
        image = r.Image(iteration=iteration, name=name, path="image.png", width=2, height=2)
        backend.upload(r.Entry(1, 1, image), tmp_path / "image.png")
    shades = {
        name: [(iteration, image.getpixel((0, 0))) for iteration, image in images]
        for name, images in clearml.tracker.images(target.id).items()
    }
    assert shades == {"val/é 猫?": [(0, 1), (100, 2)], "val/é 猫#": [(0, 3)]}


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_an_image_keeps_its_suffix(clearml, tmp_path, suffix):
    backend = clearml.open()
    file = tmp_path / f"image{suffix}"
    PIL.Image.new("L", (2, 2)).save(file)
    backend.upload(r.Entry(1, 1, r.Image(iteration=3, name="a", path=file.name, width=2, height=2)), file)
    (event,) = clearml.tracker.events(backend.target.id, "training_debug_image")
    assert event["url"].endswith(suffix) and clearml.tracker.download(event["url"]) == file.read_bytes()


def test_a_better_checkpoint_replaces_the_model_unless_that_was_published(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    run = backend.target.id
    clearml.upload_checkpoint(backend, "model_best", b"first")
    backend.set_status("completed", "")
    classes = ["cat", "St. Bernard", "$x"]
    facts = {"iteration": 39, "config": "A: 1", "classes": classes, "metrics": {"bbox/AP@.5": 41.5}}
    clearml.upload_checkpoint(backend, "model_best", b"second", **facts)
    clearml.upload_checkpoint(backend, "model_final", b"final")
    assert tracker.models(run) == {"model_best": b"second", "model_final": b"final"}
    assert len(tracker.call("models.get_all", task=[run])["models"]) == 2
    best = tracker.output_models(run)["model_best"]
    assert (best["design"], best["labels"]) == ({"design": "A: 1"}, {"cat": 0, "St. Bernard": 1, " $x": 2})
    assert {item["key"]: item["value"] for item in best["metadata"].values()} == {
        "iteration": "39",
        "bbox/AP@.5": "41.5",
    }

    tracker.call("models.set_ready", model=best["id"], publish_task=False)
    clearml.upload_checkpoint(backend, "model_best", b"third")
    assert (tracker.download(best["uri"]), tracker.models(run)["model_best"]) == (b"second", b"third")
    assert tracker.status(run)[0] == "completed"


def test_models_go_to_the_tasks_output_uri_or_else_the_configured_default(clearml, tmp_path):
    tracker = clearml.tracker
    tracker.config_file.write_text(f'sdk.development.default_output_uri: "{tmp_path}/my default"')
    backend = clearml.open()
    run = backend.target.id
    clearml.upload_checkpoint(backend, "model_best", b"best")
    (stored,) = (tmp_path / "my default").rglob("*.pth")
    assert stored.read_bytes() == b"best"
    assert tracker.output_models(run)["model_best"]["uri"] == f"file://{stored}"

    tracker.call("tasks.edit", task=run, force=True, output_dest=f"{tracker.files_proxy.url}/team")
    clearml.upload_checkpoint(backend, "model_final", b"final")
    uri = tracker.output_models(run)["model_final"]["uri"]
    assert uri.startswith(f"{tracker.files_proxy.url}/team/")
    assert tracker.download(uri) == b"final"


@pytest.mark.slow
def test_an_uploader_ignores_an_inherited_task_and_loads_neither_torch_nor_a_task(clearml, origin, tmp_path):
    other = clearml.open().target.id
    code = f"""
import sys
from pathlib import Path
from d2_tracking.backends.base import Target
from d2_tracking.backends.clearml import ClearMLBackend
from d2_tracking.journal.records import *

backend = ClearMLBackend(Target("run", Path.cwd(), "{clearml.tracker.project}", "name", [], "another key"))
backend.open()
backend.send([Entry(1, 1, {origin!r}), Entry(1, 2, Scalars(iteration=3, values=dict(lr=1.0)))])
backend.set_status("completed", "")
assert "torch" not in sys.modules and sys.modules["clearml"].Task._Task__main_task is None
print(backend.target.id)
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLEARML_PROC_MASTER_ID", f"1:{other}")
        patch.setenv("CLEARML_TASK_ID", other)
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert clearml.tracker.scalars(done.stdout.strip()) == {"lr/lr": [(3, 1.0)]}
    assert (clearml.tracker.scalars(other), clearml.tracker.status(other)[0]) == ({}, "running")


def test_the_server_returns_every_series_of_a_chart_with_a_thousand_classes(clearml):
    def results(iteration, classes):
        values = {f"bbox/AP-{'abc'[n % 3]} {n}": 1.0 for n in classes} | {f"other{n}": 0.0 for n in range(18)}
        return r.Scalars(iteration=iteration, values=values)

    backend = clearml.open()
    clearml.send(backend, results(9, range(1203)))
    (notice,) = backend.target.memory["notices"]
    assert "the 1203 series of 'bbox AP per class' are in 41 charts" in notice
    clearml.send(
        clearml.open(id=backend.target.id, memory=backend.target.memory), results(19, range(7, 1210, 9))
    )
    charts = clearml.tracker.call("events.scalar_metrics_iter_histogram", task=backend.target.id)
    shown = [name for chart in charts.values() for name in chart if name.startswith("bbox")]
    assert len(shown) == len(set(shown)) == 1204


def test_a_chart_that_the_server_will_cut_short_is_announced(clearml):
    backend = clearml.open()
    clearml.send(backend, r.Scalars(iteration=0, values={f"bbox/AP-{n}": 1.0 for n in range(80)}))
    clearml.send(backend, r.Scalars(iteration=0, values={f"other{n}": 1.0 for n in range(49)}))
    for more, returned in (({}, 80), ({"last": 1.0}, 78)):
        clearml.send(backend, r.Scalars(iteration=0, values=more))
        charts = clearml.tracker.call("events.scalar_metrics_iter_histogram", task=backend.target.id)
        assert len(charts["bbox AP per class"]) == returned
        assert ["leaves series out" in notice for notice in backend.target.memory["notices"]] == [True] * len(
            more
        )


def test_people_see_rounded_numbers_units_row_shares_and_a_reason_of_one_line(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    reason = "AssertionError: \n\nTraceback (most recent call last):\n"
    reason += '  File "/a/net.py", line 7, in f\n    assert x\n'
    clearml.send(
        backend,
        r.Summary(values={"bbox/AP_best": 41.23456}),
        r.Table(iteration=1, name=r.per_class_table("val", "bbox"), columns=["AP"], rows=[[100 / 3]]),
        r.Confusion(iteration=1, name="mix", labels=["a", "b"], counts=[[900, 100], [0, 0]], threshold=0.5),
        r.End(status="failed", reason=reason),
    )
    backend.set_status("failed", reason)
    assert tracker.summary(run := backend.target.id) == {"bbox/AP_best": pytest.approx(41.23)}
    matrix, table = (points[0][1] for _, points in sorted(tracker.plots(run).items()))
    (table,) = table["data"]
    assert (table["header"]["values"], table["cells"]["values"][0]) == (["AP (%)"], [33.33])
    (heat,) = matrix["data"]
    assert (heat["z"], heat["text"]) == ([[0.9, 0.1], [None, None]], [[900, 100], [0, 0]])
    assert (heat["texttemplate"], matrix["layout"]["xaxis"]["title"]) == (
        "%{text}",
        "predicted, at score > 0.5",
    )
    assert tracker.status(run) == ("failed", "AssertionError at net.py:7: assert x")
    assert tracker.log(run).startswith("Run failed: AssertionError at net.py:7: assert x\nTraceback")


def test_a_model_is_named_after_its_task_and_is_replaced_under_any_name(clearml):
    tracker, backend = clearml.tracker, clearml.open(name="cells")
    clearml.upload_checkpoint(backend, "model_best", b"first")
    (model,) = tracker.output_models(backend.target.id).values()
    assert model["name"] == "cells - model_best"
    tracker.call("models.edit", model=model["id"], name="renamed")
    clearml.upload_checkpoint(backend, "model_best", b"second")
    (model,) = tracker.call("models.get_all", task=[backend.target.id])["models"]
    assert (model["name"], tracker.download(model["uri"])) == ("renamed", b"second")


@pytest.mark.parametrize("owner", [{}, {"adopted": True}, {"extra": {"agent": "1"}}])
def test_the_latest_attempts_environment_can_be_filtered_by_and_reaches_no_clone(clearml, owner):
    tracker, run = clearml.tracker, clearml.open().target.id
    backend = clearml.open(id=run, **owner)
    attempts = [{"hosts": "gpu1", "scheduler_job": "7"}, {"hosts": tracker.project, "torch": "2.1"}]
    for segment, environment in enumerate(attempts, 1):
        clearml.send(backend, r.Start(), r.Origin(command=["a.py"], environment=environment), segment=segment)
    runtime = tracker.task(run)["runtime"]
    assert [runtime.get(key) for key in ("hosts", "torch", "scheduler_job")] == [tracker.project, "2.1", None]
    clone = tracker.task(tracker.clone(run))
    assert (clone.get("runtime", {}), clone.get("hyperparams", {})) == ({}, {})
    assert [
        task["id"] for task in tracker.call("tasks.get_all", **{"runtime.hosts": tracker.project})["tasks"]
    ] == [run]
