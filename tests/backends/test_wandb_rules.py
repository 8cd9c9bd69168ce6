"""Decisions of the W&B backend that need no server: how it reads answers, a run's last state, privacy."""

import json
from types import SimpleNamespace

import pytest
import requests

from d2_tracking.backends.base import Busy, Gone, Target, Unavailable
from d2_tracking.backends.wandb import history as server_module
from d2_tracking.backends.wandb import names
from d2_tracking.backends.wandb.backend import state_for
from d2_tracking.backends.wandb.history import History
from d2_tracking.backends.wandb.settings import Privacy, PrivacyByAttempt, settings_from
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
    monkeypatch.setattr(server_module, "time", clock)
    return clock


@pytest.fixture
def target(tmp_path):
    return Target("run", RunFolder.new(tmp_path).path, None, "name", [], "key", hurried=False)


def reply(data=None, status=200, headers=()):
    response = requests.Response()
    response.status_code = status
    response.headers.update(headers)
    response._content = json.dumps({"data": data}).encode()
    return response


def run_with(marker):
    row = json.dumps({"_step": 4, names.marker_column("key"): marker})
    return reply({"project": {"run": {"state": "running", "historyTail": json.dumps([row])}}})


NO_PROJECT = reply({"project": None})
NO_RUN = reply({"project": {"run": None}})


@pytest.fixture
def answered_with(clock, target, monkeypatch):
    """Makes a `Server` that gets these answers, the last one for ever. `limits` has each request's."""

    def make(*answers):
        def post(url, timeout, **options):
            answer = answers[min(len(server.limits), len(answers) - 1)]
            server.limits.append(timeout)
            if isinstance(answer, Exception):
                raise answer
            return answer

        monkeypatch.setattr(requests, "post", post)
        target.memory.update(place={"entity": "team", "project": "cells"}, created=False)
        server = server_module.Server(target)
        server.settings = settings_from({"WANDB_API_KEY": "5" * 40})
        server.limits = []
        return server

    return make


def test_a_project_that_turns_null_is_asked_for_again_later(answered_with):
    server = answered_with(NO_PROJECT, run_with("p1.a:10"), NO_PROJECT, run_with("p1.a:30"))
    server.read()
    assert server.state is None
    server.read()
    with pytest.raises(Unavailable, match="cannot see the project cells"):
        server.read()
    assert server.marker == {"p1.a": 10}
    server.read()
    assert server.marker == {"p1.a": 30}


def test_a_run_is_deleted_only_if_its_project_goes_on_lacking_it(answered_with):
    server = answered_with(run_with("p1.a:10"), NO_RUN, NO_RUN, run_with("p1.a:30"), NO_RUN)
    server.read()
    server.read()
    assert server.marker == {"p1.a": 30}
    with pytest.raises(Gone):
        server.read()


def test_a_stale_answer_does_not_take_the_marker_back(answered_with):
    server = answered_with(run_with("p1.a:30 f1.a:7"), run_with("p1.a:10"))
    server.read()
    server.read()
    assert server.marker == {"p1.a": 30, "f1.a": 7}


def test_the_time_limit_grows_while_answers_are_too_slow(answered_with):
    server = answered_with(requests.Timeout())
    for _ in range(3):
        with pytest.raises(Unavailable, match="did not answer"):
            server.read()
    assert server.limits == [30, 60, 120]


def test_training_asks_rarely_and_its_end_does_not_wait(answered_with, clock, target):
    server = answered_with(run_with("p1.a:10"))
    for _ in range(6000):
        clock.sleep(0.1)
        server.look()
    assert 30 < len(server.limits) < 40
    server.read()
    target.hurried = True
    clock.sleep(1.1)
    server.look()
    assert server.read_at == clock.now


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": "40"}, 40), ({"RateLimit-Reset": "7"}, 7), ({"Retry-After": "soon"}, 15), ({}, 15)],
)
def test_a_pause_lasts_as_long_as_the_server_said(answered_with, clock, headers, seconds):
    began = clock.now
    answered_with(reply(status=429, headers=headers), run_with("p1.a:10")).read()
    assert clock.now - began == seconds


def test_a_limit_that_lasts_is_named_and_not_blamed_on_the_network(answered_with):
    with pytest.raises(Busy, match="HTTP 429") as raised:
        answered_with(reply(status=429, headers={"Retry-After": "50"})).read()
    assert "network" not in str(raised.value) and raised.value.seconds == 50


def test_a_row_that_the_marker_has_passed_is_not_logged_again():
    rows = []
    history = History(SimpleNamespace(log=rows.append))
    history.markers["marker"] = {"p1.a": 20}
    for key, offset in [("p1.a", 20), ("f1.a", 5), ("p1.a", 30), ("p1.a", 30)]:
        history.add("marker", {key: offset}, {})
    assert rows == [{"marker": "p1.a:20 f1.a:5"}, {"marker": "p1.a:30 f1.a:5"}]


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
    assert vars(Privacy.of(settings_from(variables)).applied_to(ORIGIN)) == vars(ORIGIN) | left


def test_what_an_attempt_withheld_stays_withheld_from_a_sync_with_other_settings(target):
    folder = RunFolder(target.directory)
    Appender(folder, r.Start(trackers={"wandb": {"extra": {"WANDB_CONSOLE": "off"}}})).close(None)
    (target.directory / "delivery/wandb").mkdir(parents=True)
    PrivacyByAttempt(target, settings_from({"WANDB_IGNORE_GLOBS": "*.patch"}))  # As from a file.
    Appender(folder, r.Start(trackers={"wandb": {}})).close(None)
    later = PrivacyByAttempt(target, settings_from({}))
    assert (later.of(1), later.of(2)) == (Privacy(["log"], ["*.patch"]), Privacy())
    assert later.globs() == ("*.patch",)


def shared_history_with_two_early_rows():
    """Returns the history of a script's own run, and the `(row, step, commit)` of each call of the SDK."""
    calls = []
    run = SimpleNamespace(
        log=None, _log=lambda row, step=None, commit=None: calls.append((row, step, commit))
    )
    history = History.shared_with_script(run)
    history.markers["marker"] = {}
    for offset in (1, 2):
        history.add("marker", {"points": offset}, {"table": offset})
    return history, calls


def test_rows_from_before_the_first_step_take_none_of_the_scripts_steps():
    history, calls = shared_history_with_two_early_rows()
    assert calls == []
    for step in (0, 1):
        history({"mine": step}, step)
    assert [(step, commit) for _, step, commit in calls] == [(0, False), (0, None), (1, False), (1, None)]
    assert not history.waiting


def test_early_rows_do_not_wait_for_a_script_that_logs_nothing():
    history, calls = shared_history_with_two_early_rows()
    history.stop_awaiting_script()
    assert [row["table"] for row, _, _ in calls] == [1, 2]
