"""The wall clock steps, and nothing is lost or taken for dead."""

import os
import time

import pytest

from d2_tracking import Run
from d2_tracking.delivery import lease
from d2_tracking.delivery.delivery import Delivery
from d2_tracking.journal import clock
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.progress import progress_path
from d2_tracking.journal.segment import write_pulse
from tests.support.trackers.tensorboard import TensorBoardUnderTest

DAY = 86_400
ELSEWHERE = {"host": "another", "boot": "", "pid": 1, "started": ""}


@pytest.fixture
def step(monkeypatch):
    """Sets the wall clock this many seconds from the truth."""
    real = time.time
    monkeypatch.setattr(clock, "_last", clock._last)
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


def started(directory, **start):
    folder = RunFolder.new(directory / "tracking")
    return folder, Appender(folder, r.Start(**start))


def test_records_stay_in_order_within_a_process_and_across_a_resume(tmp_path, step, monkeypatch):
    folder, first = started(tmp_path)
    first.append(r.Summary(values={}))
    step(-DAY)
    first.close(r.End(status="stopped"))
    monkeypatch.setattr(clock, "_last", (0, time.monotonic()))  # As in a new process.
    Appender(folder, r.Start()).close(r.End(status="completed"))
    times = [record.time for segment in folder.segments() for record in segment.records()]
    assert len(times) == 5 and times == sorted(times)
    step(DAY)
    assert clock.now() == pytest.approx(time.time(), abs=60)


def test_a_later_run_is_the_latest_although_the_clock_says_otherwise(tmp_path, step):
    started(tmp_path)
    step(-DAY)
    later, _ = started(tmp_path)
    assert Run.open(tmp_path).id == later.id


def test_tensorboard_gets_each_log_line_once_whatever_its_time(tmp_path):
    folder, appender = started(tmp_path, trackers={"tensorboard": {}})
    appender.append(*(r.Log(iteration=5, time=at, text=f"at {at}") for at in (900, 100, 100.5)))
    delivery = Delivery(folder, "tensorboard")
    for _ in range(2):
        while delivery.step_points():
            pass
        delivery.progress.go_back_to({})
        delivery.points.rewind()
    entries = TensorBoardUnderTest(tmp_path).texts(folder.id)["run/log 1"]
    assert entries[-1] == "```\nat 900\nat 100\nat 100.5\n```" and len(entries) == 3


@pytest.mark.parametrize("seconds", [DAY, -DAY])
def test_a_lease_passes_on_only_if_its_holder_is_silent(tmp_path, step, monkeypatch, seconds):
    folder, _ = started(tmp_path)
    holder, other = lease.Lease(folder, "wandb"), lease.Lease(folder, "wandb")
    assert holder.acquire()
    step(seconds)
    monkeypatch.setattr(time, "sleep", lambda seconds: holder.renew())
    assert not other.acquire()

    (file,) = progress_path(folder, "wandb").parent.glob("*.lease")
    os.utime(file, (time.time() - seconds,) * 2)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert other.acquire()


def test_a_pulse_that_goes_on_means_life_on_a_machine_whose_clock_is_behind(tmp_path):
    folder, appender = started(tmp_path, process=ELSEWHERE)
    write_pulse(appender.path, time.time() - DAY)
    assert folder.run_status().status == "failed"
    write_pulse(appender.path, time.time() - DAY + 15)
    assert folder.run_status().status == "running"
