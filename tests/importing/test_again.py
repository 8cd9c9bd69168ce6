"""Importing a directory more than once."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from d2_tracking import Run
from d2_tracking.importing import metrics as metrics_module
from d2_tracking.importing.importer import Importer, ImportRequest
from d2_tracking.journal import segment
from d2_tracking.journal.folder import find_runs
from tests.importing.output import Output, live, losses


def contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lease")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_the_jobs_files_stay_as_they_are_and_a_second_import_adds_nothing(capsys):
    out = Output().start().write(19, 39).crash().start(20).write(39).finish()
    out.append("metrics.json", "garbage\n")
    before = contents(out.path)
    out.imported()
    after = contents(out.path)
    out.imported()

    assert {path: held for path, held in after.items() if "tracking" not in path.parts} == before
    assert contents(out.path) == after and "completed; nothing new" in capsys.readouterr().out


def test_a_running_job_is_imported_piece_by_piece():
    out = live().start().write(19)
    assert [run.status for run in out.imported("--name", "first")] == ["running"]
    assert [run.status for run in out.write(39).imported()] == ["running"]
    (run,) = out.finish().imported()

    assert (run.status, run.name) == ("completed", "first")
    assert [each.iteration for each in out.records("scalars")] == [19, 39, 59, 60]
    assert out.imported_log() == out.plain_log()
    assert len(out.records("config")) == len(out.records("checkpoint")) == 1


def test_an_import_that_is_killed_at_any_line_is_completed_by_the_next():
    out = Output().start().write(19, 39).finish()
    metrics = out.imported()[0].metrics()
    shutil.copytree("out/tracking", "whole")
    (path,) = find_runs("out")[0].segment_paths()
    lines = path.read_bytes().splitlines(keepends=True)
    for count in range(1, len(lines)):
        shutil.rmtree("out/tracking")
        shutil.copytree("whole", "out/tracking")
        path.write_bytes(b"".join(lines[:count]) + lines[count][:9])
        (run,) = out.imported()
        assert (run.status, repr(run.metrics())) == ("completed", repr(metrics))
        assert out.imported_log() == out.plain_log() and len(out.records("scalars", "checkpoint")) == 5


def test_a_job_that_outlives_its_import_is_never_taken_for_failed(monkeypatch):
    out = live().start().write(19)
    (run,) = out.imported()
    segment.write_pulse(find_runs("out")[0].segment_paths()[0], out.now - 10**6)
    assert Run.open("out").status == "running"

    monkeypatch.setattr(segment, "SILENCE_SECONDS", -1000)
    assert run.status == "stopped" and "Import it again" in run.reason
    assert out.finish().imported()[0].status == "completed"


def test_a_job_that_was_only_slow_runs_again():
    out = Output().start().write(19)
    assert out.imported()[0].status == "failed"
    (run,) = out.write(39).finish().imported()
    assert (run.status, list(losses(run))) == ("completed", [19, 39, 59])


@pytest.mark.parametrize(
    ("then", "status"),
    [
        (lambda out: None, "running"),
        (lambda out: out.write(19), "failed"),
        (lambda out: out.write(19).log("Start inference on 5 batches"), "running"),
        (lambda out: out.wait(400).write(19), "running"),
    ],
    ids=["before the first write", "training", "evaluating", "slow"],
)
def test_a_quarter_of_an_hour_of_silence_ends_only_a_job_that_should_have_written(then, status):
    out = Output(now=int(time.time()) - 1400)
    then(out.start())
    importer = Importer(out.path, ImportRequest(), print)
    assert importer.update() == (status == "failed")
    importer.close()


def test_a_job_without_an_evaluator_is_over_when_it_says_so():
    out = live().start().save("model_final").write(59)
    assert out.imported()[0].status == "running"
    out.log("No evaluator found. Use `DefaultTrainer.test(evaluators=)`")
    assert out.imported()[0].status == "completed"


def test_a_completed_training_without_a_log_is_stopped_once_its_extension_is_cut_off():
    out = Output(files=["metrics.json"]).start().write(19, 39, 59)
    assert out.imported()[0].status == "completed"
    (run,) = out.start(60, max_iter=300).write(79).imported()
    assert (run.status, list(losses(run))) == ("stopped", [19, 39, 59, 79])


def test_a_job_that_has_only_begun_takes_no_rows_of_an_earlier_one():
    out = live(files=["metrics.json"]).start().write(19, 39)
    out.files = ("log.txt", "metrics.json")
    assert [losses(run) for run in out.start().imported()] == [{19: 1, 39: 1}]
    assert [losses(run) for run in out.write(19).imported()] == [{19: 1, 39: 1}, {19: 2}]


def test_a_metrics_file_that_is_copied_after_the_log_adds_its_series():
    out = Output().start().write(19, 39).finish()
    os.rename("out/metrics.json", "metrics.json")
    out.imported()
    os.rename("metrics.json", "out/metrics.json")
    assert out.imported()[0].metrics()["time"] == [(19, 1), (39, 1), (59, 1)]


def test_a_result_that_is_half_logged_waits_for_its_values():
    out = live()
    out.setup(load="zoo/model.pkl", eval_only=True).evaluate(7)
    *lines, values = Path("out/log.txt").read_text().splitlines(keepends=True)
    Path("out/log.txt").write_text("".join(lines))
    out.imported(code=2)
    out.append("log.txt", values)
    assert out.imported()[0].metrics()["bbox/AP"] == [(0, 7)]


def test_a_lost_metrics_file_adds_no_rounded_points():
    out = Output().start().write(19, 39).finish()
    out.imported()
    os.remove("out/metrics.json")
    out.imported()
    assert [each.iteration for each in out.records("scalars")] == [19, 39, 59, 60]


def test_a_follower_parses_nothing_twice_and_rests_while_the_files_do(monkeypatch):
    out = live().start().write(19, 39)
    importer = Importer(out.path, ImportRequest(), print)
    importer.update()
    parsed = Mock(wraps=json.loads)
    monkeypatch.setattr(metrics_module, "json", Mock(loads=parsed))
    out.write(49)
    importer.update()
    assert {json.loads(call.args[0])["iteration"] for call in parsed.call_args_list if call.args[0]} == {49}
    monkeypatch.setattr(Importer, "_import", Mock(side_effect=AssertionError))
    importer.update()
    importer.close()


def test_what_a_script_logs_after_training_leaves_the_status_alone():
    out = Output().start().finish()
    out.imported()
    (run,) = out.evaluate(8, "test").imported()
    assert [start.role for start in out.records("start")] == ["training", "evaluation"]
    assert (run.status, run.metrics()["test/bbox/AP"]) == ("completed", [(60, 8)])


def test_a_moved_directory_and_one_that_has_lost_its_log_are_recognised():
    out = Output().start().write(19, 39).finish()
    (first,) = out.imported()
    out.path = Path(shutil.copytree("out", "moved", copy_function=shutil.copyfile))
    assert [run.id for run in out.imported()] == [first.id]
    os.remove("moved/log.txt")
    assert [run.id for run in out.imported()] == [first.id]
    assert len(out.records("scalars")) == 4


def test_a_further_tracker_joins_with_its_own_project():
    out = Output().start().write(19).crash()
    out.imported("--name", "mine")
    (run,) = out.imported("--to", "mlflow", "--project", "cells")
    expected = {"tensorboard": {"name": "mine"}, "mlflow": {"name": "mine", "project": "cells"}}
    assert (find_runs("out")[0].trackers(), run.status) == (expected, "failed")


def test_a_second_import_stands_back_while_one_is_at_work(capsys):
    out = live().start().write(19)
    first = Importer(out.path, ImportRequest(), print)
    first.update()
    out.write(39).imported(code=2)
    assert "Another process is importing" in capsys.readouterr().err
    first.update()
    first.close()
    out.imported()
    assert [each.iteration for each in out.records("scalars")] == [19, 39]


@pytest.mark.parametrize("step", [1, 37])
def test_following_files_that_grow_by_any_bytes_gives_what_one_import_gives(step):
    pieces = []
    whole = live(name="whole")
    append = whole.append
    whole.append = lambda name, text: (pieces.append((name, text.encode())), append(name, text))
    whole.start().save("model_0000019").evaluate(3).write(19, **{"bbox/AP": 3, "bbox/APs": float("nan")})
    whole.write(39).crash().start(20).write(39).finish()
    out = live()
    out.append("metrics.json", "")
    importer = Importer(out.path, ImportRequest(), print)
    for name, data in pieces:
        for at in range(0, len(data), step):
            out.append(name, data[at : at + step])
            importer.update(settle_seconds=1000)
    is_over = importer.update()
    importer.close()

    (expected,), run = whole.imported(), Run.open("out")
    assert is_over and (run.status, run.config) == (expected.status, expected.config)
    assert repr(run.metrics()) == repr(expected.metrics()) and out.imported_log() == whole.imported_log()


def test_a_follower_starts_over_when_the_files_are_replaced():
    out = live().start().write(19, 39)
    importer = Importer(out.path, ImportRequest(), print)
    importer.update()
    for name in ("log.txt", "metrics.json"):
        (out.path / name).unlink()
    out.start().write(19, 39).finish()
    importer.update()
    importer.close()
    assert [set(losses(run).values()) for run in out.imported()] == [{1}, {2}]
