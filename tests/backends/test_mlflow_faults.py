"""The MLflow backend when its server, store or credentials fail."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from mlflow.exceptions import RestException
from mlflow.utils import databricks_utils

from d2_tracking.backends.base import Gone, Refused, Unavailable
from d2_tracking.backends.mlflow.store import translated
from d2_tracking.delivery import supervisor
from d2_tracking.delivery.upload_queue import count_pending
from d2_tracking.delivery.uploader import Assignment, ExitCode
from d2_tracking.journal import process
from d2_tracking.journal import records as r
from d2_tracking.journal.appender import Appender
from d2_tracking.journal.folder import RunFolder
from d2_tracking.journal.progress import Progress
from tests.support.trackers.mlflow import MLflowUnderTest, deliver, entries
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


@pytest.mark.parametrize("is_replaced", [False, True], ids=["same uploader", "next uploader"])
def test_an_upload_that_is_stored_after_its_time_limit_takes_no_lines_away(rig, monkeypatch, is_replaced):
    backend, proxy = rig.open(), rig.tracker.proxy
    saved = []
    rig.target.save = lambda: saved.append(json.dumps(rig.target.memory))
    proxy.freeze(lambda path, body: "mlflow-artifacts" in path and not proxy.held)
    first = rig.written(r.Log(iteration=0, text="one é\n"))
    with monkeypatch.context() as impatient, pytest.raises(Unavailable):
        impatient.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        deliver(backend, first)
    if is_replaced:
        rig.target.memory = json.loads(saved[-1])
        backend = rig.open()
    deliver(backend, first + rig.written(r.Log(iteration=1, text="two\n")))
    deliver(backend, rig.written(r.Log(iteration=2, text="three\n")))
    proxy.up()
    wait_for(lambda: proxy.held[0].is_over, "the first upload to be stored")

    assert rig.tracker.files(rig.target.id) == {
        "attempt-001/log-001.txt": "one é\n".encode(),
        "attempt-001/log-002.txt": b"two\nthree\n",
    }


def test_an_outage_splits_the_log_once_however_often_it_is_tried(rig):
    backend, unconfirmed = rig.open(), []
    rig.tracker.proxy.down()
    for number in range(4):
        unconfirmed += rig.written(r.Log(iteration=number, text=f"{number}\n"))
        with pytest.raises(Unavailable):
            backend.upload_document(unconfirmed[0])
    rig.tracker.proxy.up()
    deliver(backend, unconfirmed)
    assert list(rig.tracker.files(rig.target.id).values()) == [b"0\n", b"1\n2\n3\n"]


def test_a_part_of_the_log_that_is_refused_is_counted_and_the_next_arrives(rig, monkeypatch):
    def too_large(*arguments):
        raise RestException({"error_code": "INVALID_PARAMETER_VALUE", "message": "too large"})

    backend, refused = rig.open(), []
    rig.target.refuse = lambda why, count: refused.append(count)
    with monkeypatch.context() as strict:
        strict.setattr(backend._client, "log_artifact", too_large)
        deliver(backend, rig.written(*[r.Log(iteration=0, text="." * 50_000)] * 6))
    deliver(backend, rig.written(r.Log(iteration=1, text="short")))
    assert refused == [1]
    assert rig.tracker.files(rig.target.id) == {"attempt-001/log-002.txt": b"short\n"}


@pytest.fixture
def journal(rig, tmp_path):
    """An open segment of a run that goes to the rig's server."""
    start = r.Start(trackers={"mlflow": {"project": rig.tracker.project}})
    journal = Appender(RunFolder.new(tmp_path / "tracking"), start)
    yield journal
    journal.close(None)


def follow(journal):
    """Start an uploader, on a thread of the test."""
    assignment = Assignment(str(journal.folder.path), "mlflow", process.identify(os.getpid()), 1, 100)
    return supervisor.UploaderThread(assignment)


def outcome_of(uploader):
    wait_for(lambda: uploader.outcome() is not None, "the uploader's end")
    return uploader.outcome()


def progress_of(journal):
    return Progress.load(journal.folder, "mlflow")


def test_scalars_and_the_status_flow_while_the_artifact_store_hangs(rig, journal, monkeypatch):
    monkeypatch.setattr("d2_tracking.delivery.transfer.Transfer.silence", lambda transfer: 20)
    monkeypatch.setattr("d2_tracking.delivery.delivery._FILES_HEAD_START", 0)
    rig.tracker.proxy.freeze(lambda path, body: "mlflow-artifacts" in path)
    journal.append(r.Log(iteration=0, text="one"))
    uploader = follow(journal)
    problem = wait_for(lambda: progress_of(journal).problems.get("documents"), "the problem")
    assert problem.startswith("the upload of the log record is stuck")

    journal.append(r.Log(iteration=1, text="two"), r.Scalars(iteration=1, values={"a": 2}))
    journal.close(r.End(status="completed"))
    run = progress_of(journal).id
    wait_for(lambda: rig.tracker.status(run) == ("completed", ""), "the status")
    assert rig.tracker.scalars(run) == {"a": [(1, 2)]}
    assert uploader.outcome() is None

    rig.tracker.proxy.up()
    assert outcome_of(uploader) == ExitCode.DELIVERED
    assert rig.tracker.log(run) == "one\ntwo\n"


def test_documents_outlast_a_broken_artifact_store_and_their_uploader(
    rig, journal, mlflow_server, monkeypatch
):
    monkeypatch.setattr("d2_tracking.delivery.delivery._FILES_HEAD_START", 0)
    obstacle = mlflow_server.artifacts / rig.tracker.client.create_experiment(rig.tracker.project)
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.touch()
    journal.append(r.Config(text="A: 1", parameters={"A": 1}), r.Scalars(iteration=1, values={"a": 2}))
    journal.close(r.End(status="completed"))
    assert count_pending(journal.folder, "mlflow", progress_of(journal)) == 5  # Four records and the status.

    assert outcome_of(follow(journal)) == ExitCode.GAVE_UP
    progress = progress_of(journal)
    assert progress.main_problem().startswith("the upload of the config record failed: the artifact store")
    assert rig.tracker.scalars(progress.id) == {"a": [(1, 2)]}
    assert rig.tracker.parameters(progress.id) == {"A": "1"}
    assert rig.tracker.status(progress.id) == ("completed", "")

    obstacle.unlink()
    assert outcome_of(follow(journal)) == ExitCode.DELIVERED
    assert rig.tracker.config_text(progress.id) == "A: 1"


@pytest.mark.parametrize("is_settled", [True, False], ids=["all had arrived", "a table still waited"])
def test_a_run_of_a_release_without_a_queue_of_documents_gets_only_what_it_may_lack(rig, journal, is_settled):
    journal.append(r.Log(iteration=0, text="one"), r.Table(iteration=0, name="t", columns=["a"], rows=[[1]]))
    journal.close(r.End(status="completed"))
    assert outcome_of(follow(journal)) == ExitCode.DELIVERED
    released = progress_of(journal)
    whole = rig.tracker.files(released.id)
    del released.cursors["documents"], released.memory["log part 1"]
    released.settled = is_settled
    released.save(journal.folder, "mlflow")
    rig.tracker.proxy.requests.clear()

    assert bool(count_pending(journal.folder, "mlflow", progress_of(journal))) != is_settled
    assert outcome_of(follow(journal)) == ExitCode.DELIVERED
    assert sum("mlflow-artifacts" in path for path in rig.tracker.proxy.requests) == (0 if is_settled else 2)
    assert rig.tracker.files(released.id) == whole


@pytest.mark.slow
def test_the_default_store_is_in_the_jobs_directory_wherever_sync_runs(rig, tmp_path, monkeypatch):
    job, elsewhere = tmp_path / "my job", tmp_path / "elsewhere"
    job.mkdir()
    elsewhere.mkdir()
    rig.target.project, rig.target.extra["cwd"] = None, str(job)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(elsewhere)
    backend = rig.open()
    deliver(backend, rig.written(r.Log(iteration=0, text="line\n"), r.Scalars(iteration=1, values={"a": 2})))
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
    monkeypatch.setattr("d2_tracking.backends.mlflow.backend.find_spec", lambda name: None)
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
    deliver(
        backend,
        entries(
            r.Confusion(iteration=1, name="matrix", labels=["cat", "none"], counts=[[1, 2], [0, 0]]),
            r.PrecisionRecall(iteration=1, name="curves", curves=[curve]),
            r.Histogram(iteration=1, name="weights", **spread),
            r.Table(iteration=1, name="behind", columns=["a"], rows=[[1]]),
        ),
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
    deliver(backend, entries(r.Config(text="A: 1", parameters={"A": 1, "B": 2})))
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
