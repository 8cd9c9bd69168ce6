"""The MLflow backend when its server, store or credentials fail."""

import json
import os
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest
from mlflow.exceptions import RestException
from mlflow.utils import databricks_utils

from d2_tracking.backends.base import Gone, Refused, Unavailable
from d2_tracking.backends.mlflow.store import translated
from d2_tracking.delivery import supervisor
from d2_tracking.delivery.uploader import Assignment
from d2_tracking.journal import process
from d2_tracking.journal import records as r
from tests.support.trackers.mlflow import MLflowUnderTest, entries
from tests.support.waiting import wait_for


@pytest.fixture
def rig(mlflow_rig):
    return mlflow_rig


def test_a_deleted_run_is_gone(rig):
    backend = rig.open()
    rig.tracker.delete(rig.target.id)
    with pytest.raises(Gone):
        backend.send(entries(r.Scalars(iteration=1, values={"a": 1})))
    with pytest.raises(Gone):
        backend.set_status("completed", "")
    with pytest.raises(Gone):
        rig.open()
    rig.target.id = "0" * 32
    with pytest.raises(Gone):
        rig.open()


def test_a_deleted_experiment_is_named_with_its_cure(rig):
    rig.tracker.client.delete_experiment(rig.tracker.client.create_experiment(rig.tracker.project))
    with pytest.raises(Unavailable, match="mlflow experiments restore"):
        rig.open()


def test_wrong_credentials_are_named_and_never_stored(rig, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", rig.tracker.proxy.url.replace("://", "://me:hunter22@"))
    rig.tracker.proxy.reject_credentials = True
    with pytest.raises(Unavailable, match="rejected the credentials.*MLFLOW_TRACKING_PASSWORD") as failure:
        rig.open()
    assert len(rig.tracker.proxy.requests) == 1
    rig.tracker.proxy.reject_credentials = False
    rig.open()
    assert "hunter22" not in f"{failure.value} {rig.target}"


def test_a_later_sync_finds_the_server_and_experiment_with_nothing_set(rig, monkeypatch):
    rig.target.project = None
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", rig.tracker.project)
    rig.tracker.proxy.down()
    with pytest.raises(Unavailable, match="cannot reach .*connection refused"):
        rig.open()
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    rig.tracker.proxy.up()
    rig.open()
    first = rig.target.id
    rig.target.key, rig.target.id, rig.target.memory = "as after sync --new-run", None, {}
    rig.open()
    assert rig.tracker.runs() == [first, rig.target.id]


def test_a_run_follows_its_server_to_a_new_address(rig, mlflow_server, monkeypatch):
    rig.open()
    rig.tracker.proxy.down()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    rig.open()
    assert rig.target.url.startswith(mlflow_server.url) and rig.tracker.runs() == [rig.target.id]


def test_a_wrong_address_in_the_script_can_be_corrected_for_sync(rig):
    rig.target.extra["uri"] = "http://127.0.0.1:9"
    rig.open()
    assert rig.tracker.runs() == [rig.target.id]


def test_scalars_flow_while_the_artifact_store_hangs(rig, monkeypatch):
    monkeypatch.setattr("d2_tracking.backends.mlflow.outbox._SILENT_SECONDS", 0)
    backend = rig.open()
    rig.tracker.proxy.freeze(lambda path, body: "mlflow-artifacts" in path)
    backend.send(entries(r.Log(iteration=0, text="one\n")))
    wait_for(lambda: any("mlflow-artifacts" in path for path in rig.tracker.proxy.requests), "an upload")
    backend.send(entries(r.Log(iteration=1, text="two\n"), r.Scalars(iteration=1, values={"a": 2})))
    assert rig.tracker.scalars(rig.target.id) == {"a": [(1, 2)]}
    assert backend.trouble().startswith("the upload of attempt-001/log-001.txt is stuck")
    rig.tracker.proxy.up()
    backend.set_status("completed", "")
    assert backend.trouble() is None
    assert rig.tracker.log(rig.target.id) == "one\ntwo\n"


@pytest.mark.parametrize("is_replaced", [False, True], ids=["same uploader", "next uploader"])
def test_an_upload_that_is_stored_after_its_time_limit_takes_no_lines_away(rig, monkeypatch, is_replaced):
    backend, proxy = rig.open(), rig.tracker.proxy
    proxy.freeze(lambda path, body: "mlflow-artifacts" in path and not proxy.held)
    with monkeypatch.context() as impatient:
        impatient.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        backend.send(entries(r.Log(iteration=0, text="one é\n")))
        wait_for(lambda: proxy.held and not proxy.held[0].is_awaited(), "the upload to be given up")
    if is_replaced:
        backend = rig.open()
    for text in ("two\n", "three\n"):
        backend.send(entries(r.Log(iteration=1, text=text)))
        backend.set_status("completed", "")
    proxy.up()
    wait_for(lambda: proxy.held[0].is_over, "the first upload to be stored")

    assert rig.tracker.files(rig.target.id) == {
        "attempt-001/log-001.txt": "one é\n".encode(),
        "attempt-001/log-001_002.txt": b"two\nthree\n",
    }


def test_an_outage_splits_the_log_once_however_often_it_is_tried(rig, clock):
    backend = rig.open()
    rig.tracker.proxy.down()
    for number in range(4):
        backend.send(entries(r.Log(iteration=number, text=f"{number}\n")))
        try_the_files_at(backend, clock, 6 * number)
    rig.tracker.proxy.up()
    backend.set_status("completed", "")
    assert list(rig.tracker.files(rig.target.id).values()) == [b"0\n", b"1\n2\n3\n"]


def test_closing_waits_for_the_upload_under_way(rig):
    backend, proxy = rig.open(), rig.tracker.proxy
    proxy.freeze(lambda path, body: "mlflow-artifacts" in path)
    backend.send(entries(r.Log(iteration=0, text="one\n")))
    wait_for(lambda: proxy.held, "the upload")
    upload = backend._outbox._round
    proxy.up()
    backend.close()
    assert upload.done()


@pytest.fixture
def clock(monkeypatch):
    """The outbox's, which the test sets."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("d2_tracking.backends.mlflow.outbox.time", clock)
    return clock


def try_the_files_at(backend, clock, *times):
    for clock.now in times:
        backend.poll()
        wait_for(backend._outbox._round.done, "the round to end")


def test_an_outage_that_is_over_is_not_reported_for_the_file_that_met_it(rig, clock):
    backend = rig.open()
    rig.tracker.proxy.down()
    backend.send(entries(r.Log(iteration=0, text="one\n")))
    try_the_files_at(backend, clock, 0, 6, 12)
    rig.tracker.proxy.up()
    clock.now = 16
    assert backend.trouble() is None

    rig.tracker.proxy.freeze()
    clock.now = 18
    backend.poll()
    wait_for(lambda: rig.tracker.proxy.held, "the next try")
    assert backend.trouble() is None
    rig.tracker.proxy.up()
    backend.set_status("completed", "")
    assert rig.tracker.log(rig.target.id) == "one\n"


def test_a_file_that_keeps_failing_is_reported_until_it_arrives(rig, clock):
    backend = rig.open()
    rig.tracker.proxy.down()
    backend.send(entries(r.Log(iteration=0, text="one\n")))
    try_the_files_at(backend, clock, 0, 6, 12, 18)
    assert backend.trouble().startswith("the upload of attempt-001/log-001.txt failed: cannot reach")
    rig.tracker.proxy.up()
    try_the_files_at(backend, clock, 24)
    assert backend.trouble() is None


def test_the_wait_for_a_backlog_of_files_reports_each_answer(rig):
    answers = []
    rig.target.answered = lambda: answers.append(None)
    backend = rig.open()
    backend.send(
        entries(*(r.Table(iteration=n, name="classes", columns=["n"], rows=[[n]]) for n in range(3)))
    )
    backend.set_status("completed", "")
    assert len(answers) == 3


def test_files_outlast_a_broken_artifact_store_and_their_uploader(rig, mlflow_server):
    backend = rig.open()
    obstacle = mlflow_server.artifacts / rig.tracker.client.get_run(rig.target.id).info.experiment_id
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.touch()
    backend.send(entries(r.Config(text="A: 1", parameters={}), r.Scalars(iteration=1, values={"a": 2})))
    with pytest.raises(Unavailable, match="artifact store"):
        backend.set_status("completed", "")
    assert rig.tracker.scalars(rig.target.id) == {"a": [(1, 2)]}
    assert rig.tracker.status(rig.target.id) == ("completed", "")
    obstacle.unlink()
    rig.open().set_status("completed", "")
    assert rig.tracker.config_text(rig.target.id) == "A: 1"


@pytest.mark.slow
def test_the_default_store_is_in_the_jobs_directory_wherever_sync_runs(rig, tmp_path, monkeypatch):
    job, elsewhere = tmp_path / "my job", tmp_path / "elsewhere"
    job.mkdir()
    elsewhere.mkdir()
    rig.target.project, rig.target.extra["cwd"] = None, str(job)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(elsewhere)
    backend = rig.open()
    backend.send(entries(r.Log(iteration=0, text="line\n"), r.Scalars(iteration=1, values={"a": 2})))
    backend.set_status("completed", "")

    local = MLflowUnderTest(f"sqlite:///{job}/mlflow.db")
    assert local.runs("detectron2") == [rig.target.id]
    assert (local.scalars(rig.target.id), local.log(rig.target.id)) == ({"a": [(1, 2)]}, "line\n")
    command = ["mlflow", "ui", "--backend-store-uri", f"sqlite:///{job}/mlflow.db"]
    assert shlex.split(rig.target.url, comments=True) == command
    assert list(job.glob("mlruns/**/log-001.txt")) and not list(elsewhere.iterdir())
    moved = shutil.move(job, tmp_path / "moved")
    monkeypatch.chdir(moved)
    rig.open()
    assert str(moved) in rig.target.url and not job.exists()
    monkeypatch.chdir(elsewhere)
    shutil.rmtree(moved)
    with pytest.raises(Gone, match="another machine"):
        rig.open()


def test_mlflow_skinny_without_a_server_is_named_with_its_cure(rig, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr("d2_tracking.backends.mlflow.runs.find_spec", lambda name: None)
    with pytest.raises(Unavailable, match="mlflow-skinny .*pip install mlflow.*MLFLOW_TRACKING_URI"):
        rig.open()


def test_databricks_needs_a_path_which_a_later_sync_can_give(rig, mlflow_server, monkeypatch):
    """Databricks speaks the same API, so the SDK is pointed at our own server as a workspace."""
    variables = {"MLFLOW_TRACKING_URI": "databricks", "MLFLOW_ENABLE_DB_SDK": "false"}
    for name, value in (variables | {"DATABRICKS_HOST": mlflow_server.url, "DATABRICKS_TOKEN": "t"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Unavailable, match="workspace path.*/Users/.*MLFLOW_EXPERIMENT_NAME"):
        rig.open()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", path := f"/Users/me/{rig.tracker.project}")
    rig.open()
    assert rig.tracker.runs(path) == [rig.target.id]
    assert rig.target.url.startswith(f"{mlflow_server.url}/ml/experiments/")


def test_without_matplotlib_charts_arrive_as_tables_and_hold_nothing_back(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "d2_tracking.backends.pictures", raising=False)
    curve = r.Curve(label="cat", positives=4, thresholds=[0.5], tp=[2], fp=[6])
    spread = {"minimum": 0, "maximum": 1, "sum": 1, "sum_squares": 1, "edges": [1], "counts": [3]}
    backend = rig.open()
    backend.send(
        entries(
            r.Confusion(iteration=1, name="matrix", labels=["cat", "none"], counts=[[1, 2], [0, 0]]),
            r.PrecisionRecall(iteration=1, name="curves", curves=[curve]),
            r.Histogram(iteration=1, name="weights", **spread),
            r.Table(iteration=1, name="behind", columns=["a"], rows=[[1]]),
        )
    )
    backend.set_status("completed", "")

    def rows(name):
        file = rig.tracker.client.download_artifacts(rig.target.id, f"tables/{name}/0000001.json")
        return json.loads(Path(file).read_bytes())["data"]

    assert rows("matrix") == [["cat", "none", 2], ["cat", "cat", 1]]
    assert (rows("curves"), rows("weights"), rows("behind")) == ([["cat", 0.5, 0.25, 0.5]], [[1, 3]], [[1]])


@pytest.mark.parametrize(
    ("message", "kind"),
    [("Quota exceeded: metric steps per run", Refused), ("deadlock detected", Unavailable)],
)
def test_a_full_quota_is_refused_for_good_and_a_databases_error_is_tried_again(message, kind):
    with pytest.raises(kind), translated("databricks", refusable=True):
        raise RestException({"error_code": "BAD_REQUEST", "message": message})


def test_parameters_beyond_a_quota_are_counted_and_the_configs_file_still_arrives(rig, monkeypatch):
    def full(*arguments, **options):
        raise RestException(
            {"error_code": "BAD_REQUEST", "message": "The limit of 1600 parameters is reached"}
        )

    backend, refused = rig.open(), []
    monkeypatch.setattr(backend._client, "log_batch", full)
    monkeypatch.setattr(rig.target, "refuse", lambda why, count: refused.append(count))
    backend.send(entries(r.Config(text="A: 1", parameters={"A": 1, "B": 2})))
    backend.set_status("completed", "")
    assert refused == [2] and rig.tracker.config_text(rig.target.id) == "A: 1"


def test_an_uploader_gets_the_credentials_that_only_a_databricks_notebook_has(monkeypatch, tmp_path):
    """The notebook's `dbutils` cannot be installed, so MLflow's reading of it is replaced."""
    started = []
    monkeypatch.setattr(databricks_utils, "get_databricks_env_vars", lambda uri: {"DATABRICKS_TOKEN": "dapi"})
    monkeypatch.setattr(supervisor, "spawn", lambda command, env, **options: started.append(env))
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    for tracker in ("mlflow", "clearml"):
        supervisor.UploaderProcess(Assignment(str(tmp_path), tracker, process.identify(os.getpid())))
    assert [env.get("DATABRICKS_TOKEN") for env in (*started, os.environ)] == ["dapi", None, None]
