import json
import math
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from d2_tracking.journal.folder import Save
from d2_tracking.journal.progress import Progress
from d2_tracking.journal.records import Scalars, Table, Text
from tests.support.waiting import wait_for
from tests.support.written import Written

URL = "https://tracker.example/" + "0123456789" * 9


@pytest.fixture
def run(tmp_path):
    """It has trained 400 of 1,000 iterations, at half a second each."""
    run, now = Written(tmp_path / "cells", max_iteration=1000), time.time()
    for at in range(19, 400, 20):
        run.add(Scalars(time=now - (399 - at) / 2, iteration=at, values={"total_loss": 399 / at}))
    run.put("validation/total_loss", {199: 1.5, 399: 1.75}).put("bbox/AP", {199: 31.0, 399: 29.5})
    classes = [["WBC", 50.0], ["absent", None], ["RBC", 9.0]]
    errors = [["class", 3, 0.5], ["both", 0, 0.0], ["missed", 1200, 7.25]]
    thresholds = [[0.3, 80.0, 60.0, 0.686], [0.4, 80.0, 60.0, 0.686], [0.5, None, 0.0, 0.0]]
    columns = ["threshold", "precision", "recall", "F1"]
    return run.add(
        Table(iteration=399, name="val/bbox/thresholds", columns=columns, rows=thresholds),
        Table(iteration=399, name="val/bbox/per class", columns=["class", "AP"], rows=classes),
        Table(iteration=399, name="val/bbox/errors", columns=["error", "count", "dAP"], rows=errors),
        Text(iteration=200, name="slow", text="rank 1 is slow\nDetails.", finding="slow_rank", rank=1),
    )


def test_one_screen_has_everything_at_80_columns(run, cli):
    (run.directory / "model_0000199.pth").touch()
    run.folder.note_saved(Save("model_0000199.pth", iteration=199))
    Progress(key="", url=URL).save(run.folder, "tensorboard")
    out = cli("show", run.directory).out
    *lines, checkpoint, link = (" ".join(line.split()) for line in out.splitlines())
    assert checkpoint == f"Checkpoint to use: {run.directory}/model_0000199.pth (iteration 199, bbox/AP 31)"
    assert link == f"tensorboard: {URL}"
    assert len(lines) < 23 and max(map(len, out.splitlines()[:-2])) <= 80 and "\x1b" not in out
    assert lines[0] == f"cells running {run.folder.id}"
    assert lines[1].endswith("40 %, 400 of 1,000 iterations, 0:05:00 left")
    assert lines[3] == "total_loss bbox/AP" and lines[4].startswith("21│") and "31│" in lines[4]
    assert lines[-8:] == [
        "total_loss 1 399",
        "validation/total_loss 1.75 399 1.5 199",
        "bbox/AP 29.5 399 31 199",
        "",
        "Weakest classes at 399: RBC 9.0, WBC 50.0",
        "AP50 lost to errors at 399: missed 7.2 (1,200), class 0.5 (3)",
        "Best threshold at 399: 0.4, with precision 80.0 % and recall 60.0 %",
        "Slow rank at 200: rank 1 is slow",
    ]


def test_json_has_the_same_facts_and_no_nan(run, cli):
    run.put("total_loss", {419: math.nan}).end("failed", "FloatingPointError: Loss became NaN")
    facts = json.loads(cli("show", run.directory, "--json").out, parse_constant=pytest.fail)
    assert (facts["status"], facts["iteration"], facts["seconds_left"]) == ("failed", 419, None)
    assert facts["metrics"]["total_loss"]["last"] is None
    assert facts["metrics"]["bbox/AP"] == {
        "last": 29.5,
        "last_iteration": 399,
        "best": 31,
        "best_iteration": 199,
    }
    assert facts["evaluations"][0]["weakest_classes"][0] == {"class": "RBC", "AP": 9}
    out = cli("show", run.directory).out
    assert "FloatingPointError: Loss became NaN" in out and " nan " in out


def test_a_resume_hides_what_it_abandoned_and_the_wait_in_between(run, cli):
    run.end("stopped").begin(iteration=200, max_iteration=1000, rewind=200, time=1000)
    run.add(*(Scalars(time=1000 + at, iteration=at, values={"total_loss": 1.0}) for at in (219, 239)))
    facts = json.loads(cli("show", run.directory, "--json").out)
    assert (facts["iteration"], facts["seconds_left"], facts["findings"]) == (239, 760, [])
    assert facts["metrics"]["bbox/AP"]["last"] == 31 and facts["evaluations"][0]["errors"] == []
    assert "The last point came" in cli("show", run.directory).out


@pytest.mark.parametrize("columns", [20, 80, 200])
@pytest.mark.parametrize("values", [[], [0.0], [-2.0, -2.0], [math.inf, math.nan], [1e-30, 3e38, -3e38]])
def test_any_values_can_be_drawn_at_any_width(tmp_path, cli, monkeypatch, columns, values):
    monkeypatch.setenv("COLUMNS", str(columns))
    Written(tmp_path).put("loss", dict(enumerate(values))).put("sem_seg/mIoU", dict(enumerate(values)))
    out = cli("show", tmp_path).out
    assert max(map(len, out.splitlines())) <= columns
    assert any("\u2800" < letter <= "\u28ff" for letter in out) == any(map(math.isfinite, values))


def test_a_long_curve_reaches_its_peak_and_its_dip_and_marks_a_nan(tmp_path, cli):
    losses = dict.fromkeys(range(30_000), 50.0) | {7507: 99.0, 15_011: 1.0, 22_513: math.nan}
    Written(tmp_path).put("total_loss", losses)
    rows = [line.split("│") for line in cli("show", tmp_path).out.splitlines() if "│" in line]
    marks = {label.strip(): (len(row) - len(row.lstrip())) / 56 for label, row in rows if label.strip()}
    assert marks == pytest.approx({"99": 0.25, "1": 0.5, "nan": 0.75}, abs=0.03)


def test_an_unknown_cost_is_not_zero(run, cli):
    rows = [["missed", 12, None], ["class", 3, 0.0]]
    run.add(Table(iteration=399, name="val/bbox/errors", columns=["error", "count", "dAP"], rows=rows))
    assert "missed unknown (12), class 0.0 (3)" in cli("show", run.directory).out


def test_users_text_stays_text(tmp_path, cli):
    odd = "[red]:smile:\x1b[2J"
    Written(tmp_path, odd).put("bbox/AP", {9: 1.0}).put(f"bbox/AP-{odd}", {9: 1.0}).end("failed", odd)
    out = cli("show", tmp_path).out
    assert out.count("[red]:smile:\\x1b[2J") == 3 and "\x1b" not in out


def test_the_latest_run_is_shown_unless_one_is_named(run, tmp_path, cli):
    later = Written(tmp_path / "later")
    assert later.folder.id in cli("show", tmp_path).out
    assert run.folder.id in cli("show", tmp_path, "--run", run.folder.id).out
    assert run.folder.id in cli("show", tmp_path, "--run", "x", code=2).err


def test_an_ascii_terminal_gets_ascii(run, start):
    run.put("bbox/AP-café", {419: 1.0}).put("bbox/AP", {419: 1.0})
    out = start.cli("show", run.directory, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert out.isascii() and "****" in out and "caf\\xe9" in out


def test_watch_prints_each_change_to_a_pipe_and_ends_with_the_run(run, start):
    job = start.script("-m", "d2_tracking", "show", run.directory, "--watch", "--json")
    job.wait_for_output('"iteration": 399')
    run.put("total_loss", {419: 0.5})
    job.wait_for_output('"iteration": 419')
    run.end()
    states = [json.loads(line) for line in job.wait().stdout.splitlines()]
    assert [(each["iteration"], each["status"]) for each in states] == [
        (399, "running"),
        (419, "running"),
        (419, "completed"),
    ]


def test_watch_redraws_a_terminal_and_ctrl_c_leaves_the_last_screen(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "d2_tracking", "show", run.directory, "--watch"]
    seen = bytearray()

    def shows(text):
        with suppress(OSError):
            seen.extend(os.read(ours, 1 << 16))
        return text in seen

    os.set_blocking(ours, False)
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as job:
        try:
            wait_for(lambda: shows(b"400 of 1,000"))
            run.put("total_loss", {419: 0.5})
            wait_for(lambda: shows(b"420 of 1,000"))
            job.send_signal(signal.SIGINT)
            wait_for(lambda: shows(b"") and job.poll() is not None and shows(b"\x1b[?1049l"))
        finally:
            job.kill()
            os.close(theirs)
    wait_for(lambda: shows(b"") and b"420 of 1,000" in seen.partition(b"\x1b[?1049l")[2])
    os.close(ours)
    assert job.returncode == 130 and b"Traceback" not in seen


def test_watch_waits_for_a_job_that_has_not_begun(tmp_path, start):
    job = start.script("-m", "d2_tracking", "show", tmp_path / "queued", "--watch")
    job.wait_for_output("Waiting for a run in")
    Written(tmp_path / "queued").put("total_loss", {19: 1.0}).end()
    assert "queued  completed" in job.wait().stdout
