"""What a user has configured for ClearML holds, or one notice says that it does not."""

import base64
import contextlib
import json
import sys
from dataclasses import replace
from importlib import metadata

import PIL.Image
import pytest

from d2_tracking.backends.base import Unavailable
from d2_tracking.backends.clearml import script
from d2_tracking.core.adoption import Adoption
from d2_tracking.journal import records as r
from tests.support.proxy import FaultyProxy
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS

pytestmark = [IGNORE_SDK_WARNINGS, pytest.mark.slow]
SECRET = "s3cr3t-t0ken-value"
TEXT = "import psutil\n"


@pytest.fixture
def origin(tmp_path):
    (script := tmp_path / "tools/train.py").parent.mkdir()
    script.write_text(TEXT)
    place = {"cwd": str(tmp_path), "root": str(tmp_path), "script": str(script), "python": sys.executable}
    code = {"repository": "local.git", "branch": "main", "commit": "c" * 40, "diff": "diff --git a/x b/x\n"}
    return r.Origin(command=[str(script), "--fast"], **place, **code)


@pytest.fixture
def sdk_task(monkeypatch):
    """The SDK's `Task`, whose class-wide choices are undone after the test."""
    from clearml import Task

    monkeypatch.setattr(Task, "_force_requirements", {})
    monkeypatch.setattr(Task, "_ignore_requirements", set())
    for name in ("_force_use_pip_freeze", "_force_store_standalone_script"):
        monkeypatch.setattr(Task, name, getattr(Task, name), raising=False)
    return Task


def deliver(clearml, origin, **variables):
    """Record with these variables, deliver without them as a later `sync` would, and return the task."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"CLEARML_{name}", value)
        extra = Adoption().discover("clearml").get("extra", {})
    assert SECRET not in json.dumps(extra)
    clearml.send(backend := clearml.open(extra=extra), origin)
    return clearml.tracker.task(backend.target.id)


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def test_no_code_is_uploaded_when_the_diff_is_switched_off(clearml, origin):
    assert deliver(clearml, origin, VCS_DIFF="")["script"].get("diff", "") == ""
    clearml.tracker.config_file.write_text("sdk.development.store_uncommitted_code_diff: false")
    for code in (origin, replace(origin, root="", repository="", diff=TEXT)):
        script = deliver(clearml, code, VCS_DIFF=encoded("mine"))["script"]
        assert not script.get("diff")
        assert script["entry_point"].endswith("train.py --fast")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {"REPO_URL": f"https://me:{SECRET}@host/a.git", "COMMIT_ID": "d" * 40},
            {"repository": "https://host/a.git", "version_num": "d" * 40, "branch": "", "diff": ""},
        ),
        (
            {"REPO_URL": "a.git", "BRANCH": "dev", "ROOT": "tools", "DIFF": encoded("diff é")},
            {"branch": "dev", "working_dir": ".", "entry_point": "train.py --fast", "diff": "diff é"},
        ),
        ({"WORK_DIR": "tools"}, {"working_dir": "tools", "entry_point": "train.py --fast"}),
        ({"ENTRY_POINT": "other.py"}, {"entry_point": "other.py --fast", "repository": "local.git"}),
        ({"ENTRY_POINT": "-m other 1"}, {"entry_point": "-m other 1"}),
        ({"DIFF": encoded(f"password = '{SECRET}'")}, {"diff": ""}),
        ({"DIFF": "not base64"}, {"diff": ""}),
    ],
)
def test_the_vcs_variables_of_the_job_describe_its_code(clearml, origin, variables, expected):
    script = deliver(clearml, origin, **{f"VCS_{name}": text for name, text in variables.items()})["script"]
    assert {field: script.get(field, "") for field in expected} == expected


def test_the_container_is_recorded_unless_it_holds_a_secret(clearml, origin):
    task = deliver(clearml, origin, DOCKER_IMAGE="cuda:12 --ipc=host", DOCKER_BASH_SCRIPT="make")
    assert task["container"] == {"image": "cuda:12", "arguments": "--ipc=host", "setup_shell_script": "make"}
    assert not deliver(clearml, origin, DOCKER_IMAGE=f"cuda:12 -e HF_TOKEN={SECRET}").get("container")


def test_a_later_attempt_updates_the_execution_section_but_for_what_the_user_has_set(clearml, origin):
    tracker, backend = clearml.tracker, clearml.open()
    clearml.send(backend, r.Start(), origin)
    own = {"repository": "mine.git", "diff": "", "requirements": {"pip": "only==1"}}
    tracker.call("tasks.edit", task=backend.target.id, force=True, script=own)
    for segment, commit in ((2, "d" * 40), (3, "e" * 40)):
        backend = clearml.open(id=backend.target.id, memory=json.loads(json.dumps(backend.target.memory)))
        clearml.send(backend, r.Start(), replace(origin, commit=commit, diff="diff 2"), segment=segment)
        script = tracker.task(backend.target.id)["script"]
        assert {field: script.get(field, "") for field in own} == own
        assert script["version_num"] == commit


def test_the_sdks_calls_about_requirements_and_the_script_hold(clearml, origin, sdk_task, tmp_path):
    def listed():
        return deliver(clearml, origin)["script"]["requirements"]["pip"].splitlines()

    sdk_task.add_requirements("Torch", "1.13.1")
    sdk_task.add_requirements("rich")
    sdk_task.add_requirements("absent")
    sdk_task.ignore_requirements("PSUtil")
    lines = listed()
    assert {"Torch == 1.13.1", f"rich == {metadata.version('rich')}", "absent"} <= set(lines)
    assert not [line for line in lines if line.startswith(("psutil", "torch ", "pytest "))]
    sdk_task.force_requirements_env_freeze()
    assert f"pytest == {pytest.__version__}" in listed()
    (tmp_path / "mine.txt").write_text("only==1\n")
    sdk_task.force_requirements_env_freeze(requirements_file=str(tmp_path / "mine.txt"))
    sdk_task.force_store_standalone_script()
    script = deliver(clearml, origin)["script"]
    assert (script["requirements"]["pip"], script["diff"], script["repository"]) == ("only==1\n", TEXT, "")


def test_a_rank_has_the_choices_of_its_launcher_and_its_own(sdk_task, monkeypatch):
    sdk_task.add_requirements("early", "1")
    (rank := Adoption()).handed_over.update(Adoption().for_ranks())
    sdk_task._force_requirements.clear()
    sdk_task.add_requirements("late", "2")
    monkeypatch.setenv("CLEARML_TASK_ID", "queued")
    found = rank.discover("clearml")
    assert found["id"] == "queued"
    assert {"add:early": "1", "add:late": "2", "agent": "1"}.items() <= found["extra"].items()


GIT = {"url": f"https://me:{SECRET}@host/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("name", "source", "installer", "line"),
    [
        ("d2-tracking", GIT, "pip", "d2-tracking @ git+https://host/a.git@abc"),
        ("d2-tracking", {"url": "https://host/a.whl"}, "pip", "d2-tracking @ https://host/a.whl"),
        ("d2_tracking", None, "pip", "# Left out: d2_tracking 1.0 is not from a package index."),
        ("detectron2", {"url": "file:///build"}, "conda", "# Left out: detectron2 1.0 is not from"),
        ("cells", {"url": "file:///src"}, "pip", "# Left out: cells 1.0 was installed from file:///src."),
        ("numpy", {"url": "file:///build"}, "conda", "numpy == 1.0"),
        ("numpy", None, "pip", "numpy == 1.0"),
    ],
)
def test_only_a_package_from_an_index_is_listed_by_name_and_version(tmp_path, name, source, installer, line):
    (tmp_path / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (tmp_path / "INSTALLER").write_text(installer)
    if source:
        (tmp_path / "direct_url.json").write_text(json.dumps(source))
    assert script.requirements([metadata.PathDistribution(tmp_path)], {}, ()).split("\n")[1].startswith(line)


def test_the_list_that_task_init_made_loses_its_pin_of_this_package(clearml):
    tracker, run = clearml.tracker, clearml.open().target.id
    own = {"pip": "d2_tracking == 0.1.0\nnumpy == 1.0\n", "conda": "kept"}
    tracker.call("tasks.edit", task=run, force=True, script={"requirements": own})
    clearml.open(id=run, adopted=True).set_status("completed", "")
    held = tracker.task(run)["script"]["requirements"]
    assert "==" not in held["pip"].splitlines()[0]
    assert (held["pip"].splitlines()[1], held["conda"]) == ("numpy == 1.0", "kept")


def test_a_projects_destination_comes_after_the_tasks_and_before_the_default(clearml, tmp_path):
    tracker = clearml.tracker
    backend = clearml.open(extra={"CLEARML_DEFAULT_OUTPUT_URI": f"{tmp_path}/default"})
    run = backend.target.id

    def destination():
        clearml.upload_checkpoint(backend, "model_best", b"")
        return (
            tracker.output_models(run)["model_best"]["uri"].removeprefix(f"file://{tmp_path}/").split("/")[0]
        )

    assert destination() == "default"
    project = tracker.task(run)["project"]
    tracker.call("projects.update", project=project, default_output_destination=f"file://{tmp_path}/team")
    assert destination() == "team"
    tracker.call("tasks.edit", task=run, force=True, output_dest=f"file://{tmp_path}/own")
    assert destination() == "own"


def test_a_former_file_server_gets_the_token_once_it_is_listed(clearml, tmp_path):
    tracker, former = clearml.tracker, FaultyProxy(clearml.tracker.files_proxy.url)
    extra = {"CLEARML_DEFAULT_OUTPUT_URI": f"{former.url}/team", "image_destination": f"{former.url}/seen"}
    with contextlib.closing(former):
        with pytest.raises(Unavailable, match="HTTP 405.*legacy_fileservers"):
            clearml.upload_checkpoint(clearml.open(extra=extra), "model_best", b"best")
        tracker.config_file.write_text(f'sdk.storage.http.legacy_fileservers: ["{former.url}/"]')
        clearml.upload_checkpoint(backend := clearml.open(extra=extra), "model_best", b"best")
        assert tracker.models(backend.target.id) == {"model_best": b"best"}
        PIL.Image.new("L", (2, 2)).save(file := tmp_path / "image.png")
        backend.upload(r.Entry(1, 1, r.Image(iteration=0, name="a", path="", width=2, height=2)), file)
        (event,) = tracker.events(backend.target.id, "training_debug_image")
        assert event["url"].startswith(f"{former.url}/seen/")


def test_the_console_and_abort_can_be_switched_off_but_not_under_an_agent(clearml):
    tracker = clearml.tracker
    tracker.config_file.write_text("sdk.development {support_stopping: false, worker.log_stdout: false}")
    clearml.send(backend := clearml.open(), r.Log(iteration=0, text="private"))
    assert tracker.log(run := backend.target.id) == ""
    tracker.abort(run)
    assert not backend.poll()
    assert clearml.open(id=run, extra={"agent": "1"}).poll()


def test_a_longer_report_period_spaces_the_polls(clearml):
    clearml.tracker.config_file.write_text("sdk.development.worker.report_period_sec: 3600")
    (backend := clearml.open()).poll()
    before = len(clearml.tracker.proxy.requests)
    backend.poll()
    assert len(clearml.tracker.proxy.requests) == before


def test_publish_on_completion_gets_a_notice_and_the_defaults_get_none(clearml):
    backend = clearml.open()
    assert backend.target.memory["notices"] == []
    clearml.tracker.call(
        "tasks.edit", task=backend.target.id, force=True, runtime={"_publish_on_complete": 1}
    )
    backend.set_status("completed", "")
    assert [notice.split()[0] for notice in backend.target.memory["notices"]] == ["publish_on_completion"]
