"""`init_clearml`: the native `Task`, without the SDK's side effects."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from detectron2.config import get_cfg

import d2_tracking
from d2_tracking import Run
from d2_tracking.backends.clearml.description import Parameters
from tests.support import toy
from tests.support.checks import assert_delivered, assert_whole_run_arrived, only_run, warnings
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def tracker(clearml_tracker):
    return clearml_tracker


def init(project, **arguments):
    cfg = get_cfg()
    cfg.OUTPUT_DIR = "out"
    return d2_tracking.init_clearml(cfg, project=project, **arguments)


def report(value, iteration):
    from clearml import Logger

    Logger.current_logger().report_scalar("mine", "value", value, iteration)


def state_of_the_process():
    return {
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "streams": (sys.stdout, sys.stdout.write, sys.stderr, sys.stderr.write),
        "hooks": (sys.excepthook, torch.save, multiprocessing.Process.run),
    }


def test_the_task_is_native_harmless_and_open_until_the_process_ends(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        multiprocessing.set_start_method(None, force=True)
        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        before = state_of_the_process()
        task = init(project, name="native", tags=["mine"])
        from clearml import Task

        assert task is Task.current_task()
        assert not [what for what, now in state_of_the_process().items() if now != before[what]]
        task.connect({"flavour": "plain"})
        task.flush(wait_for_uploads=True)  # The reporter's first round.
        toy.ToyTrainer("out", ["ClearMLWriter"], checkpoints="none", each_step=toy.pausing(gate, 5)).fit()
        assert multiprocessing.get_start_method(allow_none=True) is None
        task.upload_artifact("notes", {"after": "training"})
        report(7, 39)
        assert not forks

    job = start.function(job, tracker.env)
    job.reach(5)
    tracker.stop_as_non_responsive(run := only_run(tracker))
    wait_for(lambda: tracker.status(run)[0] == "running", "the task to be started again")
    job.go()
    job.wait().wait_until_gone()
    assert_whole_run_arrived(tracker, tmp_path / "out")
    task = tracker.task(run)
    assert (task["name"], task["tags"]) == ("native", ["mine"])
    assert task["hyperparams"]["General"]["flavour"]["value"] == "plain"
    assert tracker.parameters(run)["SOLVER.MAX_ITER"] == "40"
    assert not Parameters(task["hyperparams"]).edits  # Though `connect` has written them all again.
    assert json.loads(tracker.download(task["execution"]["artifacts"][0]["uri"])) == {"after": "training"}
    assert tracker.scalars(run)["mine/value"] == [(39, 7)]
    assert not tracker.output_models(run)
    assert len(start.status("out")) == 1
    assert run in job.stderr
    assert not warnings(job)


def test_a_resume_continues_the_task_that_a_writer_made_with_no_offset(tracker, start, tmp_path):
    project = tracker.project
    start.function(toy.job(tracker, each_step=toy.raising_at(39)), tracker.env).wait(1)
    run = only_run(tracker)

    def resume(gate):
        task = init(project, resume=True)
        assert (task.id, task.get_status()) == (run, "in_progress")
        report(1, 3)
        with d2_tracking.track("clearml", evaluation_report=False):
            toy.ToyTrainer("out", offset=1).fit(resume=True)

    start.function(resume, tracker.env).wait()
    assert (tracker.runs(), tracker.status(run)[0]) == ([run], "completed")
    assert_delivered(tracker, run, Run.open(tmp_path / "out").metrics(), ["total_loss"])
    assert tracker.scalars(run)["mine/value"] == [(3, 1)]

    def twice(gate):
        """As when a notebook's cell runs again."""
        init(project).close()
        init(project)
        raise RuntimeError("no model")

    start.function(twice, tracker.env).wait(1)
    assert [tracker.status(run)[0] for run in tracker.runs()] == ["completed", "completed", "failed"]
    assert tracker.status(tracker.runs()[-1])[1].startswith("RuntimeError: no model")


@pytest.mark.parametrize(
    ("fate", "code", "status", "reason"),
    [
        ("killed", -signal.SIGKILL, "failed", "killed"),
        ("aborted", None, "stopped", "Abort in ClearML"),
    ],
)
def test_the_task_ends_as_the_job_did_with_no_writer(tracker, start, fate, code, status, reason):
    project = tracker.project

    def job(gate):
        init(project)
        gate("open")
        toy.ToyTrainer("out", max_iter=10**6, each_step=lambda _: time.sleep(0.02)).fit()

    job = start.function(job, tracker.env)
    job.reach("open")
    run = only_run(tracker)
    if fate == "killed":
        os.kill(job.pid, signal.SIGKILL)
    else:
        job.go()
        tracker.abort(run)
    job.wait(code).wait_until_gone()
    assert tracker.status(run)[0] == status
    assert tracker.status(run)[1].startswith(reason)


def test_an_exit_code_fails_the_task_and_the_logger_is_flushed(tracker, start, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, clearml, d2_tracking\n"
        f"d2_tracking.init_clearml({{'OUTPUT_DIR': 'out'}}, project={tracker.project!r})\n"
        "clearml.Logger.current_logger().report_scalar('mine', 'value', 2, 5)\n"
        "sys.exit(3)\n"
    )
    start.warm("train.py", env=tracker.env).wait(3)
    assert tracker.status(run := only_run(tracker)) == ("failed", "exited with 3")
    assert tracker.scalars(run) == {"mine/value": [(5, 2)]}


@pytest.mark.parametrize("then", ["toy.ToyTrainer('out', ['ClearMLWriter']).fit()", "task.close()"])
def test_an_exit_that_the_script_catches_and_works_on_after_fails_nothing(tracker, start, tmp_path, then):
    (tmp_path / "train.py").write_text(
        "import contextlib, sys, d2_tracking\n"
        "from tests.support import toy\n"
        f"task = d2_tracking.init_clearml({{'OUTPUT_DIR': 'out'}}, project={tracker.project!r})\n"
        "with contextlib.suppress(SystemExit): sys.exit(3)\n"
        f"{then}\n"
    )
    start.warm("train.py", env=tracker.env).wait()
    assert tracker.status(only_run(tracker))[0] == "completed"


def test_with_the_server_down_it_gives_up_and_the_points_reach_one_task_later(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        assert init(project) is None
        report(1, 1)
        gate("gave up")
        toy.ToyTrainer("out", ["ClearMLWriter"]).fit()

    tracker.proxy.down()
    job = start.function(job, tracker.env)
    job.reach("gave up")
    assert "init_clearml returns None" in job.output
    tracker.proxy.up()
    job.go()
    job.wait().wait_until_gone()
    assert_whole_run_arrived(tracker, tmp_path / "out")


def test_a_server_that_dies_later_does_not_hang_the_exit(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        init(project)
        gate("open")
        toy.ToyTrainer("out", ["ClearMLWriter"], drain_seconds=2).fit()
        report(1, 1)

    job = start.function(job, tracker.env)
    job.reach("open")
    tracker.proxy.down()
    job.go()
    job.wait().wait_until_gone()
    assert job.output.count("Logger has not sent everything") == 1
    tracker.proxy.up()
    start.cli("sync", "out", env=tracker.env)
    assert_whole_run_arrived(tracker, tmp_path / "out")


def test_offline_it_gives_the_sdks_offline_task_and_sync_delivers_the_points(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        assert init(project).is_offline()
        toy.ToyTrainer("out", ["ClearMLWriter"]).fit()
        report(4, 2)

    start.function(job, tracker.env | {"CLEARML_OFFLINE_MODE": "1"}).wait()
    assert not tracker.proxy.requests
    (session,) = Path(tracker.env["CLEARML_CACHE_DIR"]).glob("offline/*.zip")
    assert b'"metric": "mine"' in zipfile.ZipFile(session).read("metrics.jsonl")
    start.cli("sync", "out", env=tracker.env)
    assert_delivered(tracker, only_run(tracker), Run.open(tmp_path / "out").metrics())


def test_disabled_it_records_nothing_and_still_checks_its_arguments(tracker, start, tmp_path):
    def job(gate):
        assert init("cells") is None
        report(1, 1)
        with pytest.raises(TypeError, match="cfg must be a yacs config or a LazyConfig, not str"):
            d2_tracking.init_clearml("out")
        with pytest.raises(TypeError, match="tags must be a list"):
            init("cells", tags=3)

    start.function(job, tracker.env | {"D2_TRACKING_DISABLED": "1"}).wait()
    assert not tracker.proxy.requests
    assert not (tmp_path / "out").exists()
