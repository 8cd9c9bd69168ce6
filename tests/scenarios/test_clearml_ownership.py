"""A task that the user opened with `Task.init`, and Abort."""

import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from detectron2.engine import default_setup
from detectron2.utils.events import TensorboardXWriter

import d2_tracking
from d2_tracking import Run
from tests.support import detector, scripts, toy
from tests.support.checks import assert_delivered, only_run, wait_for_point

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("clearml_train.py")


@pytest.fixture
def tracker(clearml_tracker):
    # With the defaults of these two, Task.init now and then deadlocks on its own locks.
    settings = "vcs_repo_detect_async: false, report_use_subprocess: false"
    clearml_tracker.config_file.write_text(f"sdk.development {{{settings}}}\n")
    return clearml_tracker


@pytest.fixture
def two_ranks(start, tracker, shapes, tmp_path):
    shutil.copy(SCRIPT, tmp_path / "train.py")  # Task.init would analyse every file of this repository.
    command = ["-m", "d2_tracking", "run", "--to", "clearml", "train.py", "--num-gpus", 2, "--data", shapes]

    def run(open_task, *opts):
        env = tracker.env | {"OPEN_TASK": open_task, "PROJECT": tracker.project}
        return start.warm(*command, *opts, env=env)

    return run


def own_task(*args, **options):
    """Calls `Task.init`, which without a list of requirements would analyse every file of this repository."""
    from clearml import Task

    Path("requirements.txt").write_text("torch\n")
    Task.force_requirements_env_freeze(requirements_file="requirements.txt")
    return Task.init(*args, **options)


def assert_adopted(tracker, job, output_dir):
    run = only_run(tracker)
    assert not tracker.runs("detectron2")
    # Each of these finds one series only, though the SDK also watches the stock TensorBoard writer.
    assert_delivered(tracker, run, Run.open(output_dir).metrics(), ["total_loss", "data_time"])
    (warning,) = [line for line in job.output.splitlines() if "tracking" in line and "WARNING" in line]
    assert "Task.init reseeds" in warning
    assert "init_clearml" in warning
    return run


@pytest.mark.parametrize(("place", "workers"), [("top", 1), ("main", 0)])
def test_a_task_opened_before_launch_is_adopted(tracker, two_ranks, tmp_path, place, workers):
    job = two_ranks(place, "SOLVER.MAX_ITER", 4, "DATALOADER.NUM_WORKERS", workers)
    run = assert_adopted(tracker, job.wait(), tmp_path / "output")
    assert {"mine/rank 0", "mine/rank 1"} <= tracker.scalars(run).keys()
    assert tracker.log(run).count("Starting training from iteration 0") == 1
    assert tracker.status(run)[0] == "completed"


def test_a_resume_refills_the_task_that_task_init_has_reset(tracker, start, tmp_path):
    def attempt(max_iter):
        def train(gate):
            task = own_task(project, "mine", auto_connect_frameworks=False, auto_resource_monitoring=False)
            toy.ToyTrainer("out", ["ClearMLWriter"], max_iter=max_iter, checkpoints="none").fit(resume=True)
            task.close()

        return start.function(train, tracker.env | {"HOME": tmp_path}).wait()

    project = tracker.project
    attempt(40)
    assert "overwriting (reusing) task" in attempt(60).output
    assert_delivered(tracker, only_run(tracker), Run.open(tmp_path / "out").metrics())


def test_a_task_opened_on_the_main_rank_is_adopted_and_left_open(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        from torch.utils.tensorboard import SummaryWriter

        task = own_task(project_name=project, task_name="my own")
        toy.ToyTrainer("out", [lambda trainer: TensorboardXWriter("out"), "ClearMLWriter"]).fit()
        assert task.get_status() == "in_progress"
        with SummaryWriter("mine") as writer:
            writer.add_scalar("mine/value", 3, 1)
        task.close()

    run = assert_adopted(tracker, start.function(job, tracker.env).wait(), tmp_path / "out")
    assert tracker.scalars(run)["mine/value"] == [(1, 3)]


def test_abort_saves_a_checkpoint_and_stops_every_rank(tracker, two_ranks, tmp_path):
    opts = ("SOLVER.MAX_ITER", 10**6, "SOLVER.CHECKPOINT_PERIOD", 10**6)
    job = two_ranks("init_clearml", *opts)
    tracker.abort(run := wait_for_point(tracker, 19))
    job.wait(128 + signal.SIGTERM).wait_until_gone()
    assert "Abort in ClearML: saving a checkpoint" in job.output
    assert "KeyboardInterrupt" not in job.output
    assert tracker.runs() == [run]
    assert tracker.status(run) == ("stopped", "Abort in ClearML")
    output, points = tmp_path / "output", Run.open(tmp_path / "output").metrics()
    checkpoint = torch.load(output / (output / "last_checkpoint").read_text(), weights_only=False)
    assert checkpoint["iteration"] >= points["total_loss"][-1][0]
    assert_delivered(tracker, run, points, ["total_loss"])
    assert [name for name in tracker.scalars(run) if name.startswith("mine/")] == ["mine/rank 0"]


def test_with_only_a_writer_abort_interrupts_training_and_the_task_stays_stopped(tracker, start, tmp_path):
    job = start.function(toy.job(tracker, max_iter=10**6, each_step=lambda _: time.sleep(0.02)), tracker.env)
    tracker.abort(run := wait_for_point(tracker, 19))
    job.wait(None).wait_until_gone()
    assert job.poll() != 0
    assert "KeyboardInterrupt: Abort in ClearML" in job.stderr
    assert tracker.status(run) == ("stopped", "Abort in ClearML")
    assert_delivered(tracker, run, Run.open(tmp_path / "out").metrics())


def test_beside_task_init_models_have_their_names_and_project_and_lines_appear_once(tracker, start):
    project = tracker.project

    def train(gate):
        task = own_task(project, "mine")
        with d2_tracking.track("clearml"):
            default_setup(cfg := scripts.config(), None)
            scripts.Trainer(cfg).fit()
            with suppress(FloatingPointError):
                detector.trainer(detector.batches({3: detector.nan_box}), directory="second")
        task.close()

    start.function(train, tracker.env).wait()
    models, log = tracker.output_models(run := only_run(tracker)), tracker.log(run)
    assert sorted(models) == ["model_0000019", "model_0000039", "model_final"]
    assert f"/{project}/{run}/models/model_final.pth" in models["model_final"]["uri"]
    for line in ("Task.init reseeds", "Saving checkpoint to out/model_final.pth", "Cause: bad data"):
        assert log.count(line) == 1, line
