"""Whole jobs that report to MLflow."""

import pytest

from d2_tracking import Run
from tests.support.jobs import stock_metrics
from tests.support.toy import ToyTrainer, pausing
from tests.support.trackers.mlflow import MLflowUnderTest
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# Generous, so that a loaded machine still delivers everything before the job ends.
PATIENT = {"drain_seconds": 200}


def assert_has_the_points_of(output, tracker, run):
    found, expected = tracker.scalars(run), stock_metrics(output)
    for name in ("loss_fit", "total_loss", "bbox/AP"):
        assert [step for step, _ in found[name]] == [step for step, _ in expected[name]]
        assert dict(found[name]) == pytest.approx(dict(expected[name]))


def test_an_active_run_is_adopted_and_left_open(mlflow_tracker, start, tmp_path):
    output, uri, project = tmp_path / "output", mlflow_tracker.proxy.url, mlflow_tracker.project

    def train(gate):
        import mlflow

        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(project)
        with mlflow.start_run(run_name="mine"):
            mlflow.log_param("SEED", "mine")
            ToyTrainer(output, ["MLflowWriter"], name="theirs", **PATIENT).fit()
            gate("trained")
            mlflow.log_metric("afterwards", 1)

    job = start.function(train)
    job.reach("trained")
    (run,) = mlflow_tracker.runs()
    assert_has_the_points_of(output, mlflow_tracker, run)
    assert mlflow_tracker.status(run)[0] == "running"
    job.go()
    job.wait().wait_until_gone()

    found = mlflow_tracker.client.get_run(run)
    assert (found.info.run_name, found.info.status) == ("mine", "FINISHED")
    assert (found.data.params["SEED"], found.data.params["SOLVER.MAX_ITER"]) == ("mine", "40")
    assert found.data.metrics["afterwards"] == 1


def test_with_nothing_set_a_job_reports_to_the_default_local_store(start, tmp_path):
    output = tmp_path / "output"
    job = start.function(lambda gate: ToyTrainer(output, ["MLflowWriter"], **PATIENT).fit()).wait()

    local = MLflowUnderTest(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = local.runs("detectron2")
    assert_has_the_points_of(output, local, run)
    assert local.status(run) == ("completed", "")
    assert "MAX_ITER: 40" in local.config_text(run)
    assert "Starting training from iteration 0" in local.log(run)
    assert list(local.models(run)) == ["model_final"]
    assert run in Run.open(output).urls["mlflow"] and run in job.output


def test_training_outlasts_a_frozen_a_killed_and_a_restarted_server(
    mlflow_tracker, mlflow_server, start, tmp_path
):
    output, tracker, project = tmp_path / "output", mlflow_tracker, mlflow_tracker.project

    def train(gate):
        steps = pausing(gate, 25, 45, 65)
        ToyTrainer(output, ["MLflowWriter"], max_iter=80, each_step=steps, project=project, **PATIENT).fit()

    job = start.function(train, env={"MLFLOW_TRACKING_URI": mlflow_server.url})
    job.reach(25)
    (run,) = wait_for(tracker.runs, "the run")
    wait_for(lambda: "loss_fit" in tracker.scalars(run), "the first points")
    mlflow_server.freeze()
    job.go()
    job.reach(45)
    mlflow_server.kill()
    job.go()
    job.reach(65)
    job.wait_for_output("cannot reach")
    mlflow_server.start()
    job.wait_for_output("MLflow has recovered")
    job.go()
    job.wait()

    assert tracker.runs() == [run]
    assert_has_the_points_of(output, tracker, run)
    assert tracker.status(run) == ("completed", "")
    assert job.output.count("cannot reach") == 1
