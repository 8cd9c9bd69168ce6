"""The manual's recipes for queues, the optimizer, pipelines and getting a model back, as printed."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from d2_tracking import Run
from tests.support import toy
from tests.support.checks import assert_delivered, find, only_run
from tests.support.clearml_server import agent
from tests.support.jobs import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def tracker(clearml_tracker):
    # With the defaults of these two, Task.init now and then deadlocks on its own locks.
    settings = "vcs_repo_detect_async: false, report_use_subprocess: false"
    clearml_tracker.config_file.write_text(f"sdk.development {{{settings}}}\n")
    return clearml_tracker


def recipe(page, heading, replacements):
    """The first Python block under a heading, with the reader's own names and sizes put in."""
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    for printed, own in replacements.items():
        assert printed in code
        code = code.replace(printed, own)
    return code


@pytest.fixture
def repository(tmp_path):
    (package := tmp_path / "cells/pkg").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("clearml_toy.py"), package / "train.py")
    agent.commit_all(package.parent)
    return package.parent


def test_a_queued_clone_of_a_torchrun_job_runs_alike_and_abort_ends_in_a_checkpoint(
    tracker, start, repository, tmp_path
):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    start.script(
        *torchrun, "-m", "pkg.train", "--project", tracker.project, env=tracker.env, cwd=repository
    ).wait()
    tracker.call("queues.create", name=tracker.project)
    daemon = agent.daemon(start, tracker, tracker.project, tmp_path)
    own = {'"shapes"': repr(tracker.project), '"gpu"': repr(tracker.project), ", 300)": ", 90000)"}
    start.script("-c", recipe("clearml-agent.md", "Train on another machine", own), env=tracker.env).wait()
    directory = tmp_path / "output/longer"

    clone = tracker.runs()[-1]
    wait_for(lambda: find(tracker.scalars(clone), "total_loss") or daemon.poll(), "the clone to train", 240)
    tracker.abort(clone)
    wait_for(lambda: tracker.status(clone)[0] != "running", "the agent to end the task")
    log, points = tracker.log(clone), Run.open(directory).metrics()
    assert tracker.status(clone)[0] == "stopped", log[-3000:]
    assert "Task abort callback timeout set" in log
    assert all(f"rank {rank} of 2 runs in package 'pkg'" in log for rank in range(2))
    assert "the agent deletes" not in log
    saved = re.search(r"Saved (\S+)\. Resuming|(\S+) is saved already", log)
    checkpoint = torch.load(directory / (saved[1] or saved[2]), weights_only=False)
    assert checkpoint["iteration"] >= points["total_loss"][-1][0]
    assert Run.open(directory).status == "stopped"
    assert_delivered(tracker, clone, points, ["total_loss"])


def test_the_optimizer_runs_its_trials_locally(tracker, start, repository):
    start.warm("pkg/train.py", "--project", tracker.project, env=tracker.env, cwd=repository).wait()
    base = only_run(tracker)
    own = {
        '"shapes"': repr(tracker.project),
        "SOLVER.BASE_LR": "SOLVER.GAMMA",
        "[0.005, 0.01]": "[2, 1]",
        "[0].name": "[0].id",
    }
    quick = {"period_min=0.2": "period_min=0.01", "period(0.2)": "period(0.02)"}
    code = recipe("clearml-agent.md", "Search for hyperparameters", own | quick)
    (repository / "sweep.py").write_text(code)
    sweep = start.script("sweep.py", env=tracker.env | {"HOME": repository.parent}, cwd=repository).wait()

    trials = {tracker.parameters(run).get("SOLVER.GAMMA"): run for run in tracker.runs() if run != base}
    for gamma in (1, 2):
        trial = trials[str(gamma)]
        assert tracker.status(trial)[0] == "completed"
        assert tracker.scalars(trial)["bbox/AP"][-1][1] >= 9.75 + gamma
        assert tracker.log(trial).count("Starting training from iteration 0") == 1
        assert Run.open(repository / f"output/lr{gamma}").config["SOLVER.GAMMA"] == gamma
    assert f"Best: {trials['2']}" in sweep.stdout
    assert "not applied" not in sweep.output


TRAIN_NET = """
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser, default_setup
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from tests.support import toy

args, cfg = default_argument_parser().parse_args(), get_cfg()
cfg.SOLVER.MAX_ITER = 20
default_setup(cfg, args)
trainer = toy.ToyTrainer(cfg.OUTPUT_DIR, cfg=cfg, max_iter=cfg.SOLVER.MAX_ITER)

class Weight(DatasetEvaluator):
    def evaluate(self):
        return {"bbox": {"AP": trainer.model.weight.item()}}

if args.eval_only:
    DetectionCheckpointer(trainer.model, cfg.OUTPUT_DIR).resume_or_load(cfg.MODEL.WEIGHTS, resume=False)
    inference_on_dataset(trainer.model, [[{}]], Weight())
else:
    trainer.fit()
"""


def test_a_local_pipeline_trains_and_then_evaluates_that_model_by_its_url(tracker, start, tmp_path):
    (repository := tmp_path / "cells").mkdir()
    (repository / "train_net.py").write_text(TRAIN_NET)
    own = {
        '"shapes"': repr(tracker.project),
        ": 100,": ": 40,",
        'test", project': 'test", pool_frequency=0.005, project',
    }
    (repository / "steps.py").write_text(recipe("clearml-agent.md", "Train, then test, as a pipeline", own))
    agent.commit_all(repository)
    run = ["-m", "d2_tracking", "run", "--to", "clearml", "--project", tracker.project, "--name", "baseline"]
    start.warm(*run, "train_net.py", env=tracker.env, cwd=repository).wait()
    env = tracker.env | {"HOME": tmp_path, "FVCORE_CACHE": tmp_path / "cache"}
    job = start.script("steps.py", env=env, cwd=repository).wait()

    tasks = tracker.runs(f"{tracker.project}/.pipelines/train and test")
    assert [tracker.status(task)[0] for task in tasks] == ["completed"] * 3, job.output[-3000:]
    _, train, test = tasks
    assert tracker.parameters(test)["MODEL.WEIGHTS"] == tracker.output_models(train)["model_final"]["uri"]
    assert tracker.input_models(test) == [("model_final", tracker.output_models(train)["model_final"]["id"])]
    assert tracker.input_models(train) == []
    final = torch.load(repository / "output/train/model_final.pth", weights_only=False)
    weight = final["model"]["weight"].item()
    assert torch.load(repository / "output/model_final.pth", weights_only=False)["iteration"] == 19
    assert tracker.scalars(test)["bbox/AP"] == [(39, pytest.approx(weight))]
    assert tracker.scalars(train)["bbox/AP"] == [(19, 4.75), (40, 10)]
    assert "not applied" not in job.output


LOCAL_STEPS = """
import sys, d2_tracking
from clearml.automation.job import LocalClearmlJob

for task in sys.argv[1:]:
    (job := LocalClearmlJob(task)).launch()
    assert job.wait_for_process() == 0
"""
REPORT = "import json, os, sys; print('got', json.dumps([os.path.basename(os.getcwd()), *sys.argv[1:]])) # é"


def test_a_local_step_gets_its_arguments_with_a_checkout_or_the_scripts_text(clearml, start, tmp_path):
    (steps := tmp_path / "cells/steps").mkdir(parents=True)
    (steps / "train.py").write_text(REPORT)
    agent.commit_all(steps.parent)
    scripts = [
        {"repository": "cells.git", "working_dir": ".", "entry_point": "-m steps.train 'a b' 1"},
        {"diff": REPORT, "working_dir": ".", "entry_point": "lone.py 2"},
        {"diff": REPORT, "working_dir": ".:lone.py", "entry_point": "-m d2_tracking run lone.py 3"},
    ]
    tasks = [
        clearml.tracker.call("tasks.create", name="step", type="training", script=s)["id"] for s in scripts
    ]
    job = start.script("-c", LOCAL_STEPS, *tasks, env=clearml.tracker.env, cwd=steps).wait()
    got = [json.loads(line[4:]) for line in job.stdout.splitlines() if line.startswith("got ")]
    assert got == [["cells", "a b", "1"], ["steps", "2"], ["steps", "3"]]


def test_a_model_comes_back_through_the_sdk_and_a_job_from_its_url_has_it_as_input(tracker, start, tmp_path):
    start.function(toy.job(tracker, name="baseline"), tracker.env).wait()
    own = {'"shapes"': repr(tracker.project), "print(model.get_local": "file = (model.get_local"}
    code = recipe("clearml.md", "Get the model back", own)
    final = torch.load(tmp_path / "out/model_final.pth", weights_only=False)["model"]["weight"].item()
    project = tracker.project

    def job(gate):
        from clearml import Task
        from detectron2.config import get_cfg

        exec(code, names := {})
        cfg = get_cfg()
        cfg.MODEL.WEIGHTS = names["model"].url
        assert torch.load(names["file"], weights_only=False)["model"]["weight"] == final
        assert names["model"].name == "baseline - model_final"
        trainer = toy.ToyTrainer("tuned", ["ClearMLWriter"], cfg=cfg, project=project)
        trainer.checkpointer.resume_or_load(trainer.cfg.MODEL.WEIGHTS, resume=False)
        assert trainer.model.weight == final
        trainer.train(0, 20)
        inputs = Task.get_task(project_name=project, task_name="tuned").models["input"]
        assert (len(inputs), inputs["model_final"].id) == (1, names["model"].id)

    start.function(job, tracker.env | {"FVCORE_CACHE": tmp_path / "cache"}).wait()
