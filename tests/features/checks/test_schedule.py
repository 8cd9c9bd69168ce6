"""A rate that is never reached, and starts and resumes that do not do what was meant."""

import shutil
from pathlib import Path

import pytest
import torch
from detectron2.engine import default_setup, hooks
from detectron2.projects.deeplab.lr_scheduler import WarmupPolyLR
from detectron2.utils.events import EventStorage

from d2_tracking import Run, track
from tests.features.checks.setups import facts, mistakes
from tests.support import scripts

pytestmark = pytest.mark.usefixtures("in_process")


def train(*opts, resume=False, stop_at=None, trainer=scripts.Trainer, prepare=lambda trainer: None):
    """Trains 40 iterations of a tiny model, with a checkpoint every 20, and returns the run."""

    def interrupt(trainer):
        if trainer.iter == stop_at:
            raise KeyboardInterrupt

    try:
        with track():
            training = trainer(scripts.config("out", "SOLVER.BASE_LR", 0.01, *opts))
            training.register_hooks([hooks.CallbackHook(before_step=interrupt)])
            training.resume_or_load(resume=resume)
            prepare(training)
            training.train()
    except KeyboardInterrupt:
        assert stop_at is not None
    return Run.open("out")


class Polynomial(scripts.Trainer):
    @classmethod
    def build_lr_scheduler(cls, cfg, optimizer):
        return WarmupPolyLR(optimizer, cfg.SOLVER.MAX_ITER, warmup_iters=cfg.SOLVER.WARMUP_ITERS)


@pytest.mark.parametrize("trainer", [scripts.Trainer, Polynomial])
def test_a_warm_up_that_outlasts_training(trainer):
    (text,) = mistakes(train("SOLVER.WARMUP_ITERS", 1000, trainer=trainer))
    assert text.startswith("The learning rate never reaches SOLVER.BASE_LR")
    assert text.endswith(
        "all 40 iterations are warm-up, since that is set to 1,000. Set SOLVER.WARMUP_ITERS to 4."
    )


def test_a_decay_inside_the_warm_up():
    run = train("SOLVER.WARMUP_ITERS", 30, "SOLVER.STEPS", (20, 35))
    assert mistakes(run) == [
        "The learning rate never reaches SOLVER.BASE_LR: it is stepped down at "
        "iteration 20, within the warm-up of 30. Set SOLVER.WARMUP_ITERS to 2, or SOLVER.STEPS to "
        "iterations after 30."
    ]


@pytest.mark.parametrize(
    "opts",
    [
        ("SOLVER.WARMUP_ITERS", 19, "SOLVER.STEPS", (20,)),
        ("SOLVER.WARMUP_ITERS", 20, "SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR"),
        ("SOLVER.WARMUP_ITERS", 30, "SOLVER.STEPS", (20,), "SOLVER.GAMMA", 1.0),
        ("SOLVER.WARMUP_ITERS", 1000, "SOLVER.STEPS", (60000, 80000)),  # A short trial.
        ("SOLVER.WARMUP_ITERS", 50),  # Likewise.
    ],
)
def test_sound_schedules_and_their_true_peak(opts):
    rates = []
    note = hooks.CallbackHook(
        before_step=lambda trainer: rates.append(trainer.optimizer.param_groups[0]["lr"])
    )
    run = train(*opts, prepare=lambda trainer: trainer.register_hooks([note]))
    assert mistakes(run) == []
    assert facts(run)["learning rate"] == f"a peak of {max(rates):.3g} at iteration {rates.index(max(rates))}"


def test_a_training_of_some_length_is_no_trial():
    opts = ("SOLVER.WARMUP_ITERS", 1000, "SOLVER.STEPS", (60000,), "SOLVER.MAX_ITER", 300)
    assert "all 300 iterations" in mistakes(train(*opts, stop_at=1))[0]


def test_a_changed_rate_is_named_once_however_often_it_is_resumed():
    train(stop_at=25)
    train("SOLVER.BASE_LR", 0.001, resume=True, stop_at=25)
    run = train("SOLVER.BASE_LR", 0.001, resume=True)
    (text,) = mistakes(run)
    assert text.startswith(
        "The learning rate is set to 0.001, but a resume keeps the 0.01 of model_0000019.pth"
    )
    assert run.metrics()["lr"][-1][1] == 0.01


def test_a_rate_that_the_script_applies_after_the_load():
    def apply(trainer):
        trainer.scheduler.base_lrs = [0.001] * len(trainer.scheduler.base_lrs)

    train(stop_at=25)
    assert mistakes(train("SOLVER.BASE_LR", 0.001, resume=True, prepare=apply)) == []


def test_a_resume_after_a_decay_or_for_longer_is_sound():
    train("SOLVER.STEPS", (10,))
    run = train("SOLVER.STEPS", (10,), "SOLVER.MAX_ITER", 60, resume=True)
    assert mistakes(run) == [] and facts(run)["length"].endswith("resumed at iteration 40")


def test_no_step_is_left():
    train()
    run = train(resume=True)
    assert run.status == "completed" and mistakes(run) == [
        "No step is left: training resumes at iteration 40, and SOLVER.MAX_ITER is 40. "
        "Set SOLVER.MAX_ITER above 40 to train on, or start in a new directory."
    ]


def test_a_plain_loop_with_no_step_left(caplog):
    with track():
        scripts.Trainer(scripts.config())  # It names the config.
        scripts.plain_loop(start=40, stop=40)
    assert "No step is left: training resumes at iteration 40" in caplog.text


def test_a_resume_may_finish_the_final_evaluation():
    def interrupt(trainer):
        raise KeyboardInterrupt

    cut_off = hooks.CallbackHook(after_train=interrupt)
    assert train(stop_at=99, prepare=lambda trainer: trainer.register_hooks([cut_off])).status == "stopped"
    run = train(resume=True)
    assert run.status == "completed" and mistakes(run) == []


@pytest.mark.parametrize("is_tracked", [True, False])
def test_starting_over_an_unfinished_training(is_tracked):
    train(stop_at=25)
    if not is_tracked:
        shutil.rmtree("out/tracking")
    before = Path("out/model_0000019.pth").read_bytes()
    with (
        pytest.raises(ValueError, match=r"overwrite .*out/model_0000019.pth. Give --resume"),
        track(checks="error"),
    ):
        scripts.Trainer(scripts.config()).train()
    assert Path("out/model_0000019.pth").read_bytes() == before
    assert "will overwrite" in mistakes(train())[0], "the refused attempt has hidden nothing"


@pytest.mark.parametrize("is_tracked", [True, False])
def test_starting_over_a_finished_training_is_sound(is_tracked):
    train()
    if not is_tracked:
        shutil.rmtree("out/tracking")
    assert mistakes(train()) == []


def test_a_plain_loop_that_jumps_to_its_resume_overwrites_nothing_and_is_not_bound_by_the_config(caplog):
    train(stop_at=25)
    with track(), EventStorage() as storage:
        scripts.Trainer(scripts.config())
        optimizer = torch.optim.SGD(scripts.Net().parameters(), lr=0.1)
        for storage.iter in range(50, 52):
            optimizer.step()
    assert "resumed at iteration 50" in caplog.text and "Mistake" not in caplog.text


def test_a_plain_loop_that_was_refused_is_refused_again():
    train(stop_at=25)
    optimizer = torch.optim.SGD(scripts.Net().parameters(), lr=0.1)
    for _ in range(2):
        with pytest.raises(ValueError, match="will overwrite"), track(checks="error"):
            default_setup(scripts.config(), None)
            with EventStorage() as storage:
                storage.iter = 0
                optimizer.step()
