"""What a script asks of the `Task` from `init_clearml` holds."""

import re
import sys
import time
from pathlib import Path

import pytest
from detectron2.config import get_cfg

import d2_tracking
from d2_tracking import Run
from tests.support import toy
from tests.support.checks import assert_whole_run_arrived, only_run, wait_for_point
from tests.support.ports import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def tracker(clearml_tracker):
    return clearml_tracker


def config():
    cfg = get_cfg()
    cfg.OUTPUT_DIR = "out"
    return cfg


def test_the_scripts_choices_outlast_training_and_a_failure_that_it_declares_stands(tracker, start, tmp_path):
    project, script = tracker.project, tmp_path / "train.py"
    script.write_text("import psutil\n")

    def job(gate):
        from clearml import Task

        sys.argv = [str(script), "--fast"]
        Task.add_requirements("extra", ">=2")
        Task.ignore_requirements("psutil")
        task = d2_tracking.init_clearml(config(), project=project)
        gate("open")
        task.set_packages(["only==1"])
        task.set_repo("https://example.invalid/mine.git", branch="fast")
        task.set_base_docker(docker_image="mine")
        toy.ToyTrainer("out", ["ClearMLWriter"]).fit()
        task.mark_failed(status_reason="AP too low")

    variables = {"CLEARML_DOCKER_IMAGE": "theirs", "CLEARML_LOG_ENVIRONMENT": "MY_*", "MY_SITE": "north"}
    job = start.function(job, tracker.env | variables | {"MY_TOKEN": "s3cr3t-t0ken-value"})
    job.reach("open")
    task = tracker.task(run := only_run(tracker))
    assert "\nextra >=2\n" in (listed := task["script"]["requirements"]["pip"])
    assert "psutil" not in listed
    assert task["container"]["image"] == "theirs"
    job.go()
    job.wait().wait_until_gone()

    task = tracker.task(run)
    assert (task["script"]["requirements"]["pip"], task["container"]["image"]) == ("only==1", "mine")
    assert (task["script"]["repository"], task["script"]["branch"]) == (
        "https://example.invalid/mine.git",
        "fast",
    )
    assert task["script"]["entry_point"] == "train.py --fast"
    logged = {name: item["value"] for name, item in task["hyperparams"]["Environment"].items()}
    assert logged == {"MY_SITE": "north", "MY_TOKEN": "<redacted>"}
    assert_whole_run_arrived(tracker, tmp_path / "out", "failed")
    assert tracker.status(run)[1] == "AP too low"


def test_an_abort_callback_runs_to_its_end_and_the_checkpoint_is_saved_too(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        def callback():
            while Run.open("out").status == "running":
                time.sleep(0.02)
            Path("called").touch()

        with d2_tracking.track("clearml", drain_seconds=6):
            task = d2_tracking.init_clearml(config(), project=project)
            with pytest.raises(ValueError, match="callback_execution_timeout must be a positive"):
                task.register_abort_callback(callback, 0)
            task.register_abort_callback(callback, callback_execution_timeout=900)
            toy.ToyTrainer("out", max_iter=10**6, each_step=lambda _: time.sleep(0.02)).fit()

    job = start.function(job, tracker.env)
    tracker.abort(run := wait_for_point(tracker, 19))
    job.wait(143).wait_until_gone()
    assert (tmp_path / "called").exists()
    assert "Resuming goes on from iteration" in job.output
    assert tracker.status(run) == ("stopped", "Abort in ClearML")
    assert tracker.task(run)["runtime"]["_abort_callback_timeout"] == 900


TWO_RANKS = """
import sys, torch, d2_tracking
from detectron2.utils import comm

def main():
    if task := d2_tracking.init_clearml({"OUTPUT_DIR": "out"}, project=sys.argv[1]):
        task.execute_remotely(sys.argv[1])
    comm.synchronize()
    print("went on")

def spawned(rank):
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:" + sys.argv[3], rank=rank, world_size=2)
    main()

if __name__ == "__main__":
    d2_tracking.launch(main, 2) if sys.argv[2] == "ours" else torch.multiprocessing.spawn(spawned, nprocs=2)
"""


@pytest.mark.parametrize("launcher", ["ours", "torch's"])
def test_execute_remotely_on_two_ranks_queues_the_task_and_exits_with_0(tracker, start, tmp_path, launcher):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    tracker.call("queues.create", name=tracker.project)
    job = start.warm("train.py", tracker.project, launcher, free_port(), env=tracker.env).wait()
    job.wait_until_gone()
    assert not re.search(r"went on|Traceback|rank \d|Error", job.output), job.output
    task = tracker.task(only_run(tracker))
    assert (task["status"], task["script"]["diff"]) == ("queued", TWO_RANKS)
    assert Run.open(tmp_path / "out").status == "stopped"


def test_an_sdk_without_a_private_name_is_named_and_training_goes_on(tracker, start, tmp_path):
    project = tracker.project

    def job(gate):
        import clearml

        clearml.__version__ = "9.0"
        del clearml.Task._Task__exit_hook
        assert d2_tracking.init_clearml(config(), project=project) is None
        toy.ToyTrainer("out", ["ClearMLWriter"]).fit()

    job = start.function(job, tracker.env).wait()
    assert re.search(r"clearml 9.0 has no clearml.Task._Task__exit_hook.*pip install 'clearml<=", job.output)
    assert_whole_run_arrived(tracker, tmp_path / "out")
