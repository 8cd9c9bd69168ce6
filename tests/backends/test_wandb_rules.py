"""Decisions of the W&B backend that need no server: its pace, a run's last state, the user's settings."""

from types import SimpleNamespace

import pytest

from d2_tracking.backends.base import Busy, Target
from d2_tracking.backends.wandb import internals, pace
from d2_tracking.backends.wandb.endings import state_for
from d2_tracking.backends.wandb.preferences import Preferences, Privacy, not_applied
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder

ORIGIN = r.Origin(
    command=["train.py"], commit="abc", repository="url", diff="+1", environment={"hosts": "node7"}
)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    clock.monotonic = clock.time = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pace, "time", clock)
    return clock


@pytest.fixture
def target(tmp_path):
    return Target("run", RunFolder.new(tmp_path).path, None, "name", [], "key", hurried=False)


def test_no_minute_of_training_has_more_than_six_requests_and_the_end_does_not_wait(clock, target):
    paced, asked = pace.Pace(target), [clock.now] * 2  # Opening a new run takes two.
    paced.restart()
    paced.note_request(is_look=False)
    for _ in range(6000):
        clock.sleep(0.1)
        if paced.is_due():
            paced.note_request(is_look=True)
            asked.append(clock.now)
    assert max(sum(first <= at <= first + 60 for at in asked) for first in asked) == 6
    assert len(asked) > 30
    paced.note_request(is_look=True)
    target.hurried = True
    assert paced.is_due()


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "40"}, 40),
        ({"RateLimit-Reset": "7"}, 7),
        ({"Retry-After": "Mon, 01 Jan 2024 00:00:30 GMT", "Date": "Mon, 01 Jan 2024 00:00:05 GMT"}, 25),
        ({"Retry-After": "soon"}, 15),
        ({}, 15),
    ],
)
def test_a_pause_lasts_as_long_as_the_server_said(clock, target, headers, seconds):
    target.hurried = True
    paced, began = pace.Pace(target), clock.now
    paced.hold(headers)
    paced.restart()
    assert not paced.is_due()
    paced.wait()
    assert clock.now - began == seconds and paced.is_due()


def test_a_limit_that_lasts_is_named_and_not_blamed_on_the_network(clock, target):
    paced = pace.Pace(target)
    paced.hold({"Retry-After": "50"})
    paced.wait()
    paced.hold({"Retry-After": "50"})
    with pytest.raises(Busy, match="HTTP 429.*50 s") as raised:
        paced.wait()
    assert "network" not in str(raised.value) and raised.value.seconds == 50


@pytest.mark.parametrize(
    ("reason", "in_sweep", "stop_requested", "state"),
    [
        ("SIGTERM", False, False, "preempted"),
        ("SIGUSR1", True, False, "preempted"),
        ("SIGUSR2", True, False, "preempted"),
        ("SIGTERM", True, False, "killed"),
        ("SIGTERM", False, True, "killed"),
        ("SIGINT (KeyboardInterrupt)", False, False, "killed"),
        ("SIGHUP", False, False, "killed"),
        ("Abort in W&B", True, True, "killed"),
        ("Abort in ClearML", False, False, "killed"),
        ("the launcher was killed", False, False, "killed"),
    ],
)
def test_only_a_schedulers_signal_is_a_preemption(reason, in_sweep, stop_requested, state):
    assert state_for("stopped", reason, in_sweep, stop_requested) == state
    assert state_for("failed", reason, in_sweep, stop_requested) == "failed"


@pytest.mark.parametrize(
    ("variables", "left"),
    [
        ({}, {}),
        ({"WANDB_DISABLE_CODE": "true"}, {"diff": ""}),
        ({"WANDB_SAVE_CODE": "false"}, {"diff": ""}),
        ({"WANDB_DISABLE_GIT": "1"}, {"diff": "", "commit": "", "repository": ""}),
        ({"WANDB__DISABLE_META": "true"}, {"command": [], "environment": {}}),
        ({"WANDB_HOST": "cluster"}, {"environment": {"hosts": "cluster"}}),
    ],
)
def test_a_setting_withholds_its_part_of_the_origin_and_no_other(variables, left):
    assert vars(Privacy.of(internals.settings_from(variables)).applied_to(ORIGIN)) == vars(ORIGIN) | left


def test_what_an_attempt_withheld_stays_withheld_from_a_sync_with_other_settings(target):
    folder = RunFolder(target.directory)
    Appender(folder, r.Start(trackers={"wandb": {"extra": {"WANDB_CONSOLE": "off"}}})).close(None)
    (target.directory / "delivery/wandb").mkdir(parents=True)
    Preferences(target, internals.settings_from({"WANDB_IGNORE_GLOBS": "*.patch"}))  # As from a file.
    Appender(folder, r.Start(trackers={"wandb": {}})).close(None)
    later = Preferences(target, internals.settings_from({}))
    assert (later.of(1), later.of(2)) == (Privacy(["log"], ["*.patch"]), Privacy())
    assert later.globs() == ("*.patch",)


def test_settings_that_cannot_hold_are_named():
    assert not not_applied(internals.settings_from({"WANDB_RESUME": "allow", "WANDB_MODE": "disabled"}))
    variables = {"WANDB_RESUME": "never", "WANDB_SAVE_CODE": "true", "WANDB_X_STATS_SAMPLING_INTERVAL": "3"}
    assert not_applied(internals.settings_from(variables)) == [
        "resume",
        "save_code",
        "x_stats_sampling_interval",
    ]
