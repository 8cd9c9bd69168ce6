"""What a job's clearml.conf keeps private stays so, whichever clearml.conf the run is delivered with."""

import os
import sys

import pytest

from d2_tracking.backends.clearml import script, settings
from d2_tracking.backends.clearml.api import Api
from d2_tracking.backends.clearml.settings import CONSOLE, DIFF
from d2_tracking.backends.clearml.task import TaskClient
from d2_tracking.journal import process
from d2_tracking.journal import records as r
from tests.support import toy
from tests.support.checks import only_run
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS

pytestmark = IGNORE_SDK_WARNINGS
KEY = "store_uncommitted_code_diff"
ORIGIN = r.Origin(command=["train.py"], cwd="/cells", root="/cells", script="/cells/train.py", diff="diff 1")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("CLEARML_CONFIG_FILE", "TRAINS_CONFIG_FILE", "CLEARML_CONFIG_PATH", "TRAINS_CONFIG_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("sdk {}", "on"),
        (f"sdk.{DIFF}: false", "off"),
        (f"sdk {{\r\n development {{\r\n  {KEY} = False # Ours.\r\n }}\r\n}}", "off"),
        (f'{{"tag": "#1", "sdk": {{"development": {{"{KEY}": false}}}}}}', "off"),
        (f"api {{web_server: http://host}}, sdk.development {{{KEY}:false}}", "off"),
        (f"sdk.development {{{KEY}: true}}", "on"),
        (f"sdk.development {{\n# {KEY}: false\n  // {KEY}: false\n{KEY}: true, other: false\n}}", "on"),
        ('include "team/private.conf"', "off"),
        ('include required("team/all.conf")', "off"),
        ('include "absent.conf"', "on"),
        ("share: false\nsdk.development." + KEY + ": ${share}", "off"),
    ],
)
def test_the_text_of_clearml_conf_is_read_as_the_sdk_reads_it(home, text, choice):
    from clearml.utilities.pyhocon import ConfigFactory

    (home / "team").mkdir()
    (home / "team/all.conf").write_text('include "private.conf"')
    (home / "team/private.conf").write_text(f"sdk.{DIFF}: false")
    (file := home / "clearml.conf").write_text(text)
    assert settings.privacy_choices() == {DIFF: choice, CONSOLE: "on"}
    assert ConfigFactory.parse_file(str(file)).get(f"sdk.{DIFF}", True) is (choice == "on")


def test_the_variables_choose_the_files_and_a_url_leaves_the_choice_unknown(home, monkeypatch):
    assert settings.privacy_choices() == {DIFF: "on", CONSOLE: "on"}
    (home / "trains.conf").write_text(f'include "trains.conf"\nsdk.{DIFF}: false')
    assert settings.privacy_choices() == {DIFF: "off", CONSOLE: "on"}
    monkeypatch.setenv("CLEARML_CONFIG_FILE", "~/job.conf")
    (home / "job.conf").write_text(f'include url("http://127.0.0.1:9/team.conf")\nsdk.{CONSOLE}: false')
    assert settings.privacy_choices() == {CONSOLE: "off"}
    (home / "default").mkdir()
    (home / "default/sdk.conf").write_text(f"{DIFF}: false")
    monkeypatch.setenv("CLEARML_CONFIG_PATH", str(home))
    assert settings.privacy_choices() == {DIFF: "off", CONSOLE: "off"}


def test_what_the_job_had_switched_off_is_not_sent_and_a_notice_says_why(clearml):
    tracker, backend = clearml.tracker, clearml.open(extra={DIFF: "off", CONSOLE: "off"})
    clearml.send(backend, ORIGIN, r.Log(iteration=0, text="private"))
    held = tracker.task(backend.target.id)["script"]
    assert (held.get("diff", ""), held["entry_point"], tracker.log(backend.target.id)) == ("", "train.py", "")
    notices = [notice.partition(":")[0] for notice in backend.target.memory["notices"]]
    assert notices == ["the diff is not sent", "the training log is not sent"]
    tracker.config_file.write_text(f"sdk.{DIFF}: false")
    assert clearml.open(extra={DIFF: "off"}).target.memory["notices"] == []


@pytest.mark.parametrize(
    ("extra", "is_own", "diff", "has_notice"),
    [
        ({DIFF: "off"}, False, "", False),
        ({DIFF: "on"}, False, "diff 1", False),
        ({}, False, "diff 1", True),
        ({}, True, "diff 1", False),
    ],
)
def test_each_attempt_keeps_its_choice_and_without_one_sync_says_what_it_sent(
    clearml, extra, is_own, diff, has_notice
):
    (task := TaskClient(Api(), clearml.backend(extra={DIFF: "on"}).target)).open()
    job = process.identify(os.getpid()) if is_own else None
    script.set_execution(task, ORIGIN, r.Start(trackers={"clearml": {"extra": extra}}, process=job))
    assert clearml.tracker.task(task.target.id)["script"].get("diff", "") == diff
    assert any("code was sent" in notice for notice in task.target.memory["notices"]) == has_notice


@pytest.mark.slow
def test_sync_with_another_clearml_conf_keeps_the_jobs_code_back(clearml_tracker, start, tmp_path):
    tracker, train = clearml_tracker, toy.job(clearml_tracker)
    (tmp_path / "job.conf").write_text(f"sdk.{DIFF}: false")
    (tmp_path / "train.py").write_text("unpublished = 1")

    def job(gate):
        sys.argv = ["train.py"]
        train(gate)
        assert "clearml" not in sys.modules

    offline = {"CLEARML_CONFIG_FILE": "job.conf", "CLEARML_OFFLINE_MODE": "1"}
    start.function(job, tracker.env | offline).wait()
    assert any(b"unpublished" in file.read_bytes() for file in tmp_path.rglob("*.jsonl"))
    assert "the diff is not sent" in start.cli("sync", "out", env=tracker.env).output
    assert b"unpublished" not in tracker.everything(only_run(tracker))
