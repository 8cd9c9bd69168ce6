"""The ClearML backend when requests fail, and when someone else changes the task."""

import math
import sys
from collections import Counter

import pytest

from d2_tracking.backends.base import Gone, Unavailable
from d2_tracking.delivery.delivery import Delivery
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS
from tests.support.waiting import wait_for

pytestmark = [IGNORE_SDK_WARNINGS, pytest.mark.slow]
POINT = r.Scalars(iteration=1, values={"lr": 1.0})


def test_missing_and_wrong_credentials_name_the_cure_and_a_corrected_file_is_picked_up(clearml, monkeypatch):
    tracker, backend = clearml.tracker, clearml.backend()
    for name in ("CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(Unavailable, match="not configured.*clearml-init"):
        backend.open()
    assert tracker.proxy.requests == []

    conf = 'api.credentials {{ access_key: "{CLEARML_API_ACCESS_KEY}", secret_key: "{secret}" }}'
    tracker.config_file.write_text(conf.format(secret="wrong", **tracker.env))
    with pytest.raises(Unavailable, match="rejected the credentials.*CLEARML_API_SECRET_KEY"):
        backend.open()
    tracker.config_file.write_text(conf.format(secret=tracker.env["CLEARML_API_SECRET_KEY"], **tracker.env))
    backend.open()
    assert tracker.runs() == [backend.target.id]

    tracker.proxy.reject_credentials = True
    with pytest.raises(Unavailable, match="rejected the credentials"):
        clearml.send(backend, POINT)


def test_a_server_that_is_down_is_named_and_a_broken_file_server_holds_no_scalar_back(clearml):
    tracker, backend = clearml.tracker, clearml.backend()
    tracker.proxy.down()
    with pytest.raises(Unavailable, match=f"cannot reach {tracker.proxy.url} .*refused"):
        backend.open()
    tracker.proxy.up()
    backend.open()
    tracker.files_proxy.down()
    with pytest.raises(Unavailable, match="CLEARML_FILES_HOST"):
        clearml.upload_checkpoint(backend, "model_final", b"")
    clearml.send(backend, POINT)
    assert tracker.scalars(backend.target.id) == {"lr/lr": [(1, 1.0)]}
    assert tracker.models(backend.target.id) == {}


def test_a_tls_error_is_reported_although_the_sdk_would_retry_it_for_ever(clearml, monkeypatch):
    monkeypatch.setenv("CLEARML_API_HOST", clearml.tracker.proxy.url.replace("http:", "https:"))
    with pytest.raises(Unavailable, match="SSL"):
        clearml.open()


@pytest.mark.parametrize("endpoint", ["projects.create", "tasks.create", "tasks.started"])
def test_a_lost_reply_during_creation_leaves_one_running_task(clearml, endpoint):
    tracker = clearml.tracker
    tracker.proxy.lose_reply(lambda path, body: path.endswith(endpoint))
    with pytest.raises(Unavailable):
        clearml.open(key="same")
    assert Counter(tracker.proxy.requests).most_common(1)[0][1] == 1
    run = clearml.open(key="same").target.id
    assert tracker.runs() == [run]
    assert tracker.status(run)[0] == "running"
    assert clearml.open(key="another").target.id != run


def test_a_batch_sent_again_in_pieces_shows_and_counts_nothing_twice(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    point = r.Scalars(iteration=1, values={"lr": 1.0, "bad": math.nan})
    lines = [r.Log(time=1.7e9 + at, iteration=0, text=text) for at, text in [(0, "a"), (0, "a"), (1, "b")]]
    tracker.proxy.lose_reply(tracker.carries_scalars)
    with pytest.raises(Unavailable):
        clearml.send(backend, point, *lines)
    backend = clearml.open(id=backend.target.id)
    clearml.send(backend, point, *lines[:2])
    clearml.send(backend, lines[2], r.Log(time=1.7e9 + 2, iteration=0, text="a"))
    assert tracker.scalars(backend.target.id) == {"lr/lr": [(1, 1.0)]}
    assert tracker.log(backend.target.id).split() == ["a", "a", "b", "a"]
    assert list(clearml.refused.values()) == [1]


def test_a_lost_reply_leaves_one_model(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    tracker.proxy.lose_reply(lambda path, body: path.endswith("models.create"))
    with pytest.raises(Unavailable):
        clearml.upload_checkpoint(backend, "model_final", b"weights")
    clearml.upload_checkpoint(backend, "model_final", b"weights")
    assert len(tracker.call("models.get_all", task=[backend.target.id])["models"]) == 1
    assert tracker.models(backend.target.id) == {"model_final": b"weights"}


def test_any_status_follows_any_other_and_our_own_stop_is_no_abort(clearml):
    backend = clearml.open()
    order = "running failed failed completed completed failed stopped stopped completed stopped failed"
    for step, status in enumerate([*order.split(), "running", "stopped", "running", "completed", "running"]):
        reason = "" if status == "running" else f"reason {step}"
        backend.set_status(status, reason)
        backend.open()
        assert clearml.tracker.status(backend.target.id) == (status, reason)
        assert not backend.poll()


def test_progress_follows_training_and_polls_ping(clearml):
    tracker, backend = clearml.tracker, clearml.open()

    def progress():
        return tracker.task(backend.target.id)["runtime"]["progress"]

    clearml.send(backend, r.Start(max_iteration=80), point_at(19))
    backend.poll()
    assert progress() == "25"
    assert any(path.endswith("tasks.ping") for path in tracker.proxy.requests)
    clearml.send(backend, r.Start(iteration=20, max_iteration=200), segment=2)
    backend.poll()
    assert progress() == "10"
    clearml.send(backend, point_at(199), segment=2)
    backend.set_status("completed", "")
    assert progress() == "100"


def point_at(iteration):
    return r.Scalars(iteration=iteration, values=POINT.values)


@pytest.mark.parametrize("resumed", ["live", "offline"])
def test_an_aborted_task_stays_stopped_until_a_resume(clearml, resumed):
    tracker, backend = clearml.tracker, clearml.open()
    run = backend.target.id
    clearml.send(backend, r.Start())
    assert not backend.poll()
    tracker.abort(run)
    assert backend.poll()
    clearml.send(backend, r.Start(), POINT)
    for status in ("failed", "stopped", "completed"):
        backend.set_status(status, "interrupted")
        assert tracker.status(run) == ("stopped", "interrupted")
    assert tracker.task(run)["status_message"].startswith("Stopped by")

    if resumed == "live":
        backend.set_status("running", "")
        assert not backend.poll()
    clearml.send(backend, r.Start(iteration=2), segment=2)
    backend.set_status("completed", "")
    assert tracker.status(run) == ("completed", "")


@pytest.mark.parametrize("by_agent", [False, True])
def test_an_abort_of_someone_elses_task_is_noticed(clearml, by_agent):
    tracker, run = clearml.tracker, clearml.open().target.id
    backend = clearml.open(id=run, adopted=not by_agent, extra={"agent": "1"} if by_agent else {})
    if by_agent:
        tracker.claim_for_agent(run)
    assert not backend.poll()
    tracker.abort(run)
    assert tracker.status(run)[0] == ("running" if by_agent else "stopped")
    assert backend.poll()


def test_a_stop_for_being_non_responsive_is_no_abort(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    tracker.stop_as_non_responsive(backend.target.id)
    assert not backend.poll()
    assert tracker.status(backend.target.id) == ("running", "")
    tracker.stop_as_non_responsive(backend.target.id)
    backend.set_status("completed", "")
    assert tracker.status(backend.target.id) == ("completed", "")


@pytest.mark.parametrize(("action", "word"), [("publish", "published"), ("delete", "deleted")])
def test_a_published_or_deleted_task_is_gone_and_untouched(clearml, action, word):
    tracker, backend = clearml.tracker, clearml.open()
    getattr(tracker, action)(backend.target.id)
    before = [tracker.task(run) for run in tracker.runs()]
    for attempt in (
        backend.open,
        backend.poll,
        lambda: backend.set_status("running", ""),
        lambda: backend.set_status("failed", ""),
        lambda: clearml.send(backend, POINT),
        lambda: clearml.send(backend, r.Log(iteration=0, text="line")),
        lambda: clearml.send(backend, r.Config(text="", parameters={"A": 1})),
        lambda: clearml.send(backend, r.Origin(command=["train.py"])),
        lambda: clearml.upload_checkpoint(backend, "model_final", b""),
    ):
        with pytest.raises(Gone, match=word):
            attempt()
    assert [tracker.task(run) for run in tracker.runs()] == before


def test_a_failure_that_someone_else_has_declared_stays_until_a_resume(clearml):
    tracker, backend = clearml.tracker, clearml.open()
    clearml.send(backend, r.Start())
    tracker.call("tasks.failed", task=backend.target.id, status_reason="AP too low")
    assert not backend.poll()
    backend.set_status("completed", "")
    assert tracker.status(backend.target.id) == ("failed", "AP too low")
    clearml.send(backend, r.Start(iteration=2), segment=2)
    backend.set_status("completed", "")
    assert tracker.status(backend.target.id) == ("completed", "")


def test_a_daemon_is_asked_to_wait_and_the_job_ends_only_once_it_knows_of_an_abort(clearml):
    tracker, run = clearml.tracker, clearml.open().target.id
    backend = clearml.open(id=run, extra={"agent": "1"})
    tracker.claim_for_agent(run)
    tracker.call("tasks.edit", task=run, force=True, runtime={"_abort_poll_freq": "15"})
    backend.set_status("running", "")
    assert tracker.task(run)["runtime"] == {"_abort_callback_timeout": 300, "_abort_poll_freq": "15"}
    tracker.abort(run)

    def daemon_looks():
        line = r.Log(iteration=0, text="### Task abort callback timeout set, waiting for max 315 sec ###")
        clearml.send(clearml.open(id=run), line)
        looks.append(tracker.log(run))

    looks, backend.target.answered = [], daemon_looks
    backend.set_status("stopped", "Abort in ClearML")
    assert len(looks) == 1
    assert tracker.status(run)[0] == "running"


def test_a_local_trial_sends_its_console_and_tells_its_optimizer_of_an_early_stop(clearml):
    tracker, run = clearml.tracker, clearml.open().target.id
    backend = clearml.open(id=run, extra={"agent": "1", "local": "1"})
    clearml.send(backend, r.Log(iteration=0, text="line"))
    tracker.call("tasks.stopped", task=run)
    assert backend.poll()
    backend.set_status("stopped", "Abort in ClearML")
    assert (tracker.status(run), tracker.log(run)) == (("stopped", "USER ABORTED"), "line\n")


@pytest.mark.parametrize("gap", ["attribute", "module"])
def test_an_sdk_without_a_private_name_gets_a_message_that_says_so(clearml, monkeypatch, gap):
    from clearml import __version__, backend_api

    if gap == "attribute":
        monkeypatch.delattr(backend_api.Session, name := "_write_session_timeout")
    else:
        monkeypatch.delattr(backend_api.session, name := "defs")
        monkeypatch.setitem(sys.modules, "clearml.backend_api.session.defs", None)
    with pytest.raises(Unavailable, match=f"clearml {__version__} has no clearml.*{name}.*pip install"):
        clearml.open()


def test_an_abort_is_noticed_while_points_come_faster_than_they_go(clearml, tmp_path):
    folder = RunFolder.new(tmp_path / "tracking")
    appender = Appender(folder, r.Start(trackers={"clearml": {"project": clearml.tracker.project}}))
    delivery = Delivery(folder, "clearml")

    def step():
        appender.append(POINT)
        assert delivery.step_points()
        return delivery.progress.aborted

    step()
    clearml.tracker.abort(delivery.progress.id)
    wait_for(step, "the Abort to be noticed", 15)
    appender.close(None)
