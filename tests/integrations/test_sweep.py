"""The values that `wandb agent` leaves in a file reach the config."""

import signal
import sys
import types
from contextlib import nullcontext
from dataclasses import replace

import pytest
import yaml
from detectron2.engine import PeriodicWriter, default_setup
from detectron2.utils import comm
from omegaconf import OmegaConf

from d2_tracking import WandbWriter, track
from d2_tracking.core.options import make_request
from d2_tracking.ranks.outcome import Outcome
from d2_tracking.tracking.track import tracking
from tests.support import ranks, scripts
from tests.support.in_process import new_process


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """Give it the values, and this process is a trial, whose script has not imported wandb."""

    def write(values):
        content = {"wandb_version": 1} | {key: {"value": value} for key, value in values.items()}
        (tmp_path / "trial.yaml").write_text(yaml.safe_dump(content))

    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "trial.yaml"))
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    return write


def unchanged_script():
    return tracking(replace(make_request("tensorboard", None, None, None, {}), wrapper=("-m", "d2_tracking")))


def test_values_take_the_types_of_a_frozen_config_and_are_applied_once(in_process, trial):
    trial({"SOLVER.BASE_LR": "1e-3", "SOLVER": {"MAX_ITER": 20.0, "STEPS": [5, 9], "GAMMA": 1}, "SEED": 3})
    with unchanged_script():
        (cfg := scripts.config()).freeze()
        default_setup(cfg, None)
        solver = cfg.SOLVER
        values = solver.BASE_LR, solver.MAX_ITER, solver.STEPS, solver.GAMMA, cfg.SEED
        assert repr(values) == "(0.001, 20, (5, 9), 1.0, 3)"
        (scaled := cfg.clone()).merge_from_list(["SOLVER.BASE_LR", 0.004])
        assert scripts.Trainer(scaled).cfg.SOLVER.BASE_LR == 0.004


def test_a_lazy_config_and_a_trainer_that_is_not_set_up_get_them_too(in_process, trial, monkeypatch):
    trial({"optimizer.lr": 0.5})
    monkeypatch.setattr("detectron2.config.LazyConfig.save", lambda *arguments: None)
    with track():
        default_setup(cfg := OmegaConf.create({"optimizer": {"lr": 1}, "train": {"output_dir": "out"}}), None)
    trial({"SOLVER.BASE_LR": 0.25})
    with track(disabled=True):
        assert (cfg.optimizer.lr, scripts.Trainer(scripts.config()).cfg.SOLVER.BASE_LR) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"SOLVER.BASE_RL": 1},
            "sweep has SOLVER.BASE_RL = 1, but .* no such key .*closest is SOLVER.BASE_LR",
        ),
        ({"SOLVER.MAX_ITER": 1.5}, "must be a whole number"),
        (None, "trial.yaml, but a sweep's values cannot be read"),
    ],
)
def test_what_does_not_fit_is_an_error_before_training(in_process, trial, values, message):
    if values:
        trial(values)
    with unchanged_script(), pytest.raises(ValueError, match=message):
        default_setup(scripts.config(), None)


@pytest.mark.parametrize(
    ("reads", "block", "rate"),
    [("flags", unchanged_script, 0.5), ("wandb", unchanged_script, 0.5), ("wandb", track, 0.001)],
)
def test_a_script_that_reads_the_sweep_itself_keeps_working(
    in_process, trial, monkeypatch, reads, block, rate
):
    trial({"depth": 3, "SOLVER.BASE_LR": 0.5})
    if reads == "flags":
        sys.argv.append("--depth=3")
    else:
        monkeypatch.setitem(sys.modules, "wandb", types.ModuleType("wandb"))
    with block():
        default_setup(cfg := scripts.config(), None)
    assert rate == cfg.SOLVER.BASE_LR


def test_values_that_reach_no_config_fail_the_trial_before_its_first_step(in_process, trial):
    trial({"SOLVER.BASE_LR": 0.5})
    with pytest.raises(ValueError, match="would not use: SOLVER.BASE_LR"), unchanged_script():
        scripts.plain_loop(each_step=scripts.raising(0, KeyError("it has trained")))


@pytest.mark.parametrize(("rate", "is_refused"), [(0.5, True), (0.001, False)])
def test_a_writer_alone_trains_only_with_the_sweeps_values(in_process, trial, rate, is_refused):
    trial({"SOLVER.BASE_LR": rate})
    trainer = scripts.Trainer(scripts.config())
    trainer.register_hooks([PeriodicWriter([WandbWriter(trainer)])])
    with pytest.raises(ValueError, match="d2-tracking run --to wandb") if is_refused else nullcontext():
        trainer.fit()
    assert trainer.iter == (0 if is_refused else 40)


def test_every_rank_gets_them(start, trial, tmp_path):
    def set_up(gate):
        with track():
            default_setup(cfg := scripts.config(), None)
        print(f"rank {comm.get_rank()} has {cfg.SOLVER.BASE_LR}")

    trial({"SOLVER.BASE_LR": 0.5})
    for rank, job in enumerate(ranks.start_ranks(start, set_up)):
        assert f"rank {rank} has 0.5" in job.wait().stdout


def test_only_the_agents_signal_gives_exit_code_0(trial, monkeypatch):
    outcomes = [
        Outcome.by_signal(signal.SIGTERM),
        Outcome.by_signal(signal.SIGUSR1),
        Outcome("failed", "", 143),
    ]
    assert [each.exception().code for each in outcomes] == [0, 138, 143]
    monkeypatch.delenv("WANDB_SWEEP_PARAM_PATH")
    assert outcomes[0].exception().code == 143


def test_a_trial_resumes_its_own_checkpoint_and_no_other(in_process, trial, monkeypatch):
    def attempt(run_id, steps):
        new_process()
        trial({"SOLVER.MAX_ITER": steps})
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        with tracking(replace(make_request("wandb", None, None, None, {}), wrapper=("-m", "d2_tracking"))):
            scripts.Trainer(scripts.config()).fit(resume=True)

    attempt("first", 20)
    attempt("first", 40)
    with pytest.raises(ValueError, match="its own output directory, or leave out --resume"):
        attempt("second", 60)
    (run,) = scripts.runs()
    assert (run.status, scripts.iterations(run)) == ("completed", [19, 39])
