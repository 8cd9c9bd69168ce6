"""A cloned task's edits, in jobs that get the task as clearml-agent gives it: by CLEARML_TASK_ID."""

import functools
import os
import re
import shlex
import shutil
import sys

import pytest
import torch
from detectron2.config import LazyCall, get_cfg
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.utils.events import EventStorage
from omegaconf import OmegaConf

import d2_tracking
from d2_tracking import Run
from d2_tracking.backends.clearml.script import script_section
from d2_tracking.journal.folder import find_runs
from d2_tracking.journal.records import Config, Origin
from d2_tracking.journal.redaction import Redactor
from tests.support import toy
from tests.support.checks import only_run, warnings
from tests.support.jobs import Starter

SECRET = "s3cr3t-t0ken-value"


def yacs():
    cfg = get_cfg()
    cfg.OUTPUT_DIR, cfg.SERVER = "out", f"https://me:{SECRET}@host/a"
    return cfg


def lazy():
    optimizer = LazyCall(torch.optim.SGD)(lr=0.1, weight_decay=0, momentum="${.lr}", foreach=True)
    train = {"output_dir": "out", "sizes": [1, 2], "clip": None, "max_iter": 9}
    return OmegaConf.create({"train": train, "optimizer": optimizer}, flags={"allow_objects": True})


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives the journal's record of the config that a function makes."""

    @functools.cache
    def record(make_config):
        def job(gate):
            with EventStorage() as storage:
                storage.put_scalar("total_loss", 1)
                d2_tracking.TensorBoardWriter(make_config(), drain_seconds=0).write()

        with Starter(directory := tmp_path_factory.mktemp("config")) as start:
            start.function(job).wait()
        (folder,) = find_runs(directory / "out")
        return next(record for record in folder.segments()[0].records() if isinstance(record, Config))

    return record


@pytest.fixture
def clone(clearml, recorded):
    """Gives the environment of an edited clone of a task that recorded this config."""

    def make(make_config, edits):
        backend = clearml.open()
        clearml.send(backend, recorded(make_config))
        return as_agent(clearml.tracker, clearml.tracker.clone(backend.target.id, edits))

    return make


def as_agent(tracker, task):
    tracker.call("tasks.started", task=task)
    return tracker.env | {"CLEARML_TASK_ID": task}


class Built(Exception):
    pass


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        raise Built(cfg)


def config_at_build(cfg):
    with d2_tracking.track("clearml"), pytest.raises(Built) as built:
        Trainer(cfg)
    return built.value.args[0]


@pytest.mark.slow
def test_edits_reach_a_trainer_with_no_default_setup_in_the_right_types(clone, start):
    edits = {
        "SOLVER.STEPS": "[5, 9]",
        "SOLVER.MAX_ITER": "1e3",
        "SOLVER.GAMMA": "1",
        "MODEL.WEIGHTS": "123",
        "SERVER": "https://me:<redacted>@other/b",
        "Args/opts": "['SEED', '7', 'SOLVER.GAMMA', '0.5']",
    }

    def job(gate):
        cfg = yacs()
        cfg.DATALOADER.NUM_WORKERS = 11  # As computed from this machine.
        cfg.freeze()
        cfg = config_at_build(cfg)
        found = [cfg.SOLVER.STEPS, cfg.SOLVER.MAX_ITER, cfg.SOLVER.GAMMA, cfg.MODEL.WEIGHTS, cfg.SEED]
        assert repr(found) == "[(5, 9), 1000, 1.0, '123', 7]"
        assert (cfg.SERVER, cfg.DATALOADER.NUM_WORKERS) == (yacs().SERVER, 11)

    assert "SOLVER.STEPS = [5, 9]" in start.function(job, clone(yacs, edits)).wait().output


@pytest.mark.slow
def test_edits_of_a_lazy_config_keep_its_interpolations(clone, start):
    edits = {
        "optimizer.lr": "0.5",
        "optimizer.weight_decay": "1e-4",
        "optimizer.foreach": "None",
        "train.sizes": "[3]",
        "train.clip": "2.5",
    }

    def job(gate):
        with d2_tracking.track("clearml"):
            default_setup(cfg := lazy(), None)
        optimizer = cfg.optimizer
        assert (optimizer.momentum, optimizer.weight_decay, optimizer.foreach) == (0.5, 1e-4, None)
        assert (cfg.train.sizes, cfg.train.clip, optimizer._target_) == ([3], 2.5, torch.optim.SGD)

    start.function(job, clone(lazy, edits)).wait()


@pytest.mark.slow
def test_a_bad_edit_is_an_error_that_names_it(clone, start):
    cases = {
        "SOLVER.MAX_ITER = many under Hyperparameters, Config, but it must be a whole number": "many",
        "SOLVER.BASELR = 1 .* no such key .the closest is SOLVER.BASE_LR": "1",
        "SOLVER.STEPS = 7 .* must be a list": "7",
        "Args/opts .* must be a list .*Non-existent key: NOPE": "['NOPE', 1]",
    }
    environments = {message: clone(yacs, {message.split()[0]: text}) for message, text in cases.items()}

    def job(gate):
        for message, environment in environments.items():
            os.environ.update(environment)
            with pytest.raises(ValueError, match=message):
                d2_tracking.init_clearml(yacs())

    start.function(job).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [{"SOLVER.GAMMA": "0.25"}, {"Args/opts": "['SEED', '7']"}, {"Environment/MY_SITE": "south"}],
    ids=str,
)
def test_a_writer_alone_refuses_edits_before_the_first_step(clone, clearml, start, tmp_path, edit):
    job = start.function(toy.job(clearml.tracker), clone(yacs, edit)).wait(1)
    assert re.search(r"would not use: \S*(GAMMA|opts|MY_SITE)\. .*d2-tracking run --to clearml", job.output)
    assert Run.open(tmp_path / "out").status == "failed" and not Run.open(tmp_path / "out").metrics()


@pytest.mark.slow
def test_a_clone_trains_with_edits_that_the_script_has_too_and_its_clone_keeps_them(clone, clearml, start):
    def train(gate):
        (cfg := yacs()).SOLVER.GAMMA = 0.25
        toy.ToyTrainer("out", ["ClearMLWriter"], cfg=cfg).fit()

    tracker, env = clearml.tracker, clone(yacs, {"SOLVER.GAMMA": "0.25"})
    task = env["CLEARML_TASK_ID"]
    file = tracker.task(task)["configuration"]["config.yaml"] | {"value": "SEED: 3"}
    tracker.call("tasks.edit_configuration", task=task, configuration=[file], force=True)
    (warning,) = warnings(start.function(train, env).wait())
    assert "edits to config.yaml were not applied" in warning
    assert tracker.parameters(task)["SOLVER.MAX_ITER"] == "40"

    def job(gate):
        cfg = config_at_build(yacs())
        assert (cfg.SOLVER.GAMMA, cfg.SOLVER.MAX_ITER) == (0.25, 40000)

    start.function(job, as_agent(tracker, tracker.clone(task))).wait()


@pytest.mark.slow
def test_an_edit_that_the_script_overwrites_fails_the_clone(clone, start):
    def job(gate):
        d2_tracking.init_clearml(cfg := yacs())
        toy.ToyTrainer("out", ["ClearMLWriter"], cfg=cfg).fit()

    job = start.function(job, clone(yacs, {"SOLVER.MAX_ITER": "60", "SEED": "4"})).wait(1)
    assert "would not use: SOLVER.MAX_ITER. The script sets them afterwards" in job.output


@pytest.mark.parametrize(
    ("given", "replayed"),
    [
        (f"--token {SECRET} --resume", "--resume"),
        (f"--resume --token={SECRET} SEED 1", "--resume SEED 1"),
        (f"SEED 1 MY.API_KEY {SECRET} VIS_PERIOD 2", "SEED 1 VIS_PERIOD 2"),
        (f"MY.URL https://me:{SECRET}@host MY.HEADER token={SECRET}", ""),
        (f"--resume train.token={SECRET} train.seed=1", "--resume train.seed=1"),
        (f"https://me:{SECRET}@host 3", "3"),
    ],
)
def test_a_redacted_argument_is_not_replayed(given, replayed):
    origin = Origin(
        command=Redactor().arguments(["train.py", *given.split()]), cwd="/a", script="/a/train.py"
    )
    assert shlex.split(script_section(origin)["entry_point"]) == ["train.py", *replayed.split()]


@pytest.mark.slow
def test_a_script_that_holds_a_secret_is_left_out_with_a_warning(clearml_tracker, start, tmp_path):
    (tmp_path / "train.py").write_text(f"cfg.SERVER = {yacs().SERVER!r}\n")
    train = toy.job(clearml_tracker)

    def job(gate):
        sys.argv = ["train.py"]
        train(gate)

    (warning,) = warnings(start.function(job, clearml_tracker.env).wait())
    assert "is not recorded: it holds a secret" in warning
    assert clearml_tracker.task(run := only_run(clearml_tracker))["script"]["entry_point"] == "train.py"
    assert SECRET.encode() not in clearml_tracker.everything(run)


@pytest.mark.slow
def test_a_clone_that_resumes_hears_only_that_the_agent_will_delete_its_output(
    clearml_tracker, start, tmp_path
):
    tracker, project = clearml_tracker, clearml_tracker.project
    (tmp_path / "code").mkdir()

    def attempt(max_iter, site):
        def job(gate):
            os.chdir("code")
            with d2_tracking.track("clearml", project=project):
                default_setup(cfg := yacs(), None)
                toy.ToyTrainer("out", cfg=cfg, max_iter=max_iter).fit(resume=True)
            assert os.environ.get("MY_SITE") == site

        return job

    start.function(attempt(40, None), tracker.env).wait()
    clone = tracker.clone(only_run(tracker), {"SOLVER.GAMMA": "0.25", "Environment/MY_SITE": "south"})
    job = start.function(attempt(60, "south"), as_agent(tracker, clone)).wait()
    assert "not applied" not in job.output
    assert f"the agent deletes {tmp_path}/code/out before its next task" in job.output
    assert [tracker.parameters(clone)[f"SOLVER.{key}"] for key in ("GAMMA", "MAX_ITER")] == ["0.25", "60"]
    assert [at for at, _ in tracker.scalars(clone)["losses/total_loss"]] == [19, 39, 59]


@pytest.mark.slow
def test_a_run_outlives_the_folder_that_the_agent_deletes(clone, clearml, start, tmp_path):
    (checkout := tmp_path / "venvs-builds/task_repository/cells").mkdir(parents=True)
    env = clone(yacs, {})

    def job(gate):
        os.chdir(checkout)
        toy.ToyTrainer("out", ["ClearMLWriter"], drain_seconds=0).fit()

    command = re.search(r"d2-tracking (sync .*)", start.function(job, env).wait().output)[1]
    shutil.rmtree(tmp_path / "venvs-builds")
    start.cli(*command.split(), env=clearml.tracker.env)
    assert [at for at, _ in clearml.tracker.scalars(env["CLEARML_TASK_ID"])["losses/total_loss"]] == [19, 39]


@pytest.mark.slow
def test_an_optimizers_trial_does_not_resume_the_base_tasks_checkpoint(clearml_tracker, start, tmp_path):
    tracker = clearml_tracker
    start.function(toy.job(tracker), tracker.env).wait()
    trial = tracker.clone(only_run(tracker))
    tracker.call("tasks.edit", task=trial, tags=["optimization"])
    job = start.function(toy.job(tracker, resume=True), as_agent(tracker, trial)).wait(1)
    assert "Give each trial its own output directory" in job.output
    assert Run.open(tmp_path / "out").status == "completed" and not tracker.scalars(trial)
