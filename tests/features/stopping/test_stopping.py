"""When training stops, and what an early end looks like."""

import math
import sys
from pathlib import Path

import optuna
import pytest
from detectron2.engine import hooks
from hypothesis import given
from hypothesis import strategies as st

from d2_tracking import EarlyStoppingHook, Run, TensorBoardWriter, ValidationLossHook, track
from d2_tracking.features.stopping.best_model import Score, ScoreHistory
from tests.support import scored, scripts
from tests.support.jobs import stock_metrics
from tests.support.scored import PEAKING, Trainer, saved

pytestmark = pytest.mark.usefixtures("in_process")
NAN = math.nan
REASON = "stopped early at iteration 39: bbox/AP has not improved on 30 (iteration 19) in 2 evaluations"


def fit(scores, *opts, extra=(), **options):
    with track(**options):
        (trainer := Trainer(scores, *opts, extra=extra)).fit()
    return trainer


@pytest.mark.parametrize("by_hook", [False, True])
def test_an_early_end_looks_like_the_planned_one(by_hook):
    seen = []
    at_end = hooks.CallbackHook(after_train=lambda t: seen.append((t.iter, t.max_iter, sys.exc_info()[1])))
    if by_hook:
        trainer = Trainer(PEAKING, "SOLVER.CHECKPOINT_PERIOD", 1000, extra=[EarlyStoppingHook(2), at_end])
        trainer.register_hooks([hooks.PeriodicWriter([TensorBoardWriter(trainer)])])
        trainer.fit()
    else:
        trainer = fit(PEAKING, "SOLVER.CHECKPOINT_PERIOD", 1000, extra=[at_end], patience=2)

    run = Run.open("out")
    assert (run.status, run.reason) == ("completed", REASON)
    assert trainer.trained == list(range(40)) and [at for at, _ in trainer.evaluated] == [9, 19, 29, 39]
    assert seen == [(40, 40, None)] and trainer.max_iter == 80
    assert run.metrics()["bbox/AP"] == [(9, 10), (19, 30), (29, 20), (39, 25)]
    final = saved("model_final")
    assert (final["iteration"], final["trainer"]["iteration"]) == (39, 39)
    assert final["model"]["weight"].item() == trainer.model.weight.item()
    assert Path("out/last_checkpoint").read_text() == "model_final.pth"


def test_writers_get_the_last_step_though_their_period_has_not_come():
    fit([30, 20, 10, 5], patience=2)
    assert stock_metrics("out")["total_loss"] == Run.open("out").metrics()["total_loss"]
    assert scripts.iterations(Run.open("out")) == [19, 29]


def test_hooks_that_evaluate_only_at_the_end_do_so_and_the_others_do_not_again():
    at_end = hooks.EvalHook(0, lambda: {"bbox_TTA": {"AP": 33}})
    fit(PEAKING, extra=[at_end, ValidationLossHook(10, [[{}]])], patience=2)
    metrics = Run.open("out").metrics()
    assert metrics["bbox_TTA/AP"] == [(40, 33)]
    assert [at for at, _ in metrics["validation/total_loss"]] == [9, 19, 29, 39]


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("datasets", [("val",), ("val", "test")])
def test_a_plain_loop_is_left_and_the_script_goes_on(datasets, disabled):
    with track(patience=2, disabled=disabled):
        assert scored.plain_loop([30, 20, 10, 40, 50], datasets=datasets) == list(range(30))
    assert (saved("model_final")["iteration"], saved("model_best")["iteration"]) == (29, 9)
    assert [at for at, _ in stock_metrics("out")["total_loss"]] == [19, 29]
    if not disabled:
        run, series = Run.open("out"), "val/bbox/AP" if datasets[1:] else "bbox/AP"
        assert run.status == "completed" and f"29: {series} has not improved on 30" in run.reason
        assert run.metrics()[series] == [(9, 30), (19, 20), (29, 10)]


def test_a_plain_loop_may_evaluate_after_its_checkpoint():
    model, trained = scripts.Net(), []
    with track(patience=1):
        saver = scripts.PeriodicCheckpointer(scripts.DetectionCheckpointer(model, "."), 100, 100)
        with scripts.EventStorage() as storage:
            for storage.iter in range(100):
                trained.append(storage.iter)
                storage.put_scalar("total_loss", 1)
                saver.step(storage.iter)
                if storage.iter % 10 == 9:
                    scripts.evaluate(model, 50 - storage.iter)
    assert trained == list(range(20)) and saved("model_final", ".")["iteration"] == 19


@pytest.mark.parametrize(
    ("scores", "options", "last", "best"),
    [
        ([10, 10, 10, 50], {"patience": 2}, 29, 9),
        ([10, 11, 12, 13, 50], {"patience": 2, "min_delta": 2}, 29, 29),
        ([10, 11, 13, 14, 14, 50], {"patience": 2, "min_delta": 2}, 49, 39),
        ([10, 5, 6, 7, 1], {"patience": 2, "monitor_mode": "min"}, 39, 19),
        ([NAN, 5, NAN, math.inf, 50], {"patience": 2}, 39, 19),
        ([NAN, NAN, 50], {"patience": 2}, 19, None),
        ([10, 5, 4], {"patience": 2}, 29, 9),
        ([10, 5, 4, 3, 20], {"save_best": True}, 49, 49),
        (PEAKING, {"patience": 2, "save_best": False, "monitor": "bbox/AP50"}, 39, None),
    ],
)
def test_the_last_and_the_best_iteration(scores, options, last, best):
    assert fit(scores, **options).trained[-1] == saved("model_final")["iteration"] == last
    assert (saved("model_best")["iteration"] if Path("out/model_best.pth").exists() else None) == best
    assert bool(Run.open("out").reason) == (last + 1 < 10 * len(scores))


@given(st.lists(st.floats(-5, 5) | st.just(NAN)), st.floats(0, 2))
def test_going_by_the_lowest_mirrors_going_by_the_highest(values, min_delta):
    highest = ScoreHistory(mode="max", scores=[Score(at, value) for at, value in enumerate(values)])
    lowest = ScoreHistory(mode="min", scores=[Score(at, -value) for at, value in enumerate(values)])
    last_gain, since = highest.last_gain(min_delta)
    assert (
        lowest.last_gain(min_delta)[1] == since == len(values) - (last_gain.iteration + 1 if last_gain else 0)
    )
    assert not last_gain or all(not value - last_gain.value > min_delta for value in values)


def test_the_validation_loss_can_be_monitored_whatever_its_period():
    extra = [ValidationLossHook(20, [[{}]])]
    trainer = fit([1] * 8, extra=extra, patience=2, min_delta=1000, monitor="validation/total_loss")
    assert trainer.trained[-1] == 59
    losses = Run.open("out").metrics()["validation/total_loss"]
    assert (saved("model_best")["iteration"], saved("model_best")["score"]) == min(losses, key=lambda p: p[1])


def test_a_series_that_the_users_own_hook_puts_can_be_monitored():
    def validate(trainer):
        if trainer.iter % 7 == 6:
            trainer.storage.put_scalar("val_loss", abs(trainer.iter - 13))

    extra = [EarlyStoppingHook(2, monitor="val_loss"), hooks.CallbackHook(after_step=validate)]
    (trainer := Trainer(PEAKING, "TEST.EVAL_PERIOD", 0, extra=extra)).fit()
    assert (trainer.trained[-1], saved("model_best")["iteration"]) == (27, 13)


@pytest.mark.parametrize(
    ("monitor", "hint"), [("bbox/ap", ""), ("total_loss", ""), ("validation/total_loss", "--validation-loss")]
)
def test_a_series_that_the_first_evaluation_lacks_is_an_error_that_lists_those_it_gave(monitor, hint):
    with pytest.raises(ValueError, match=f"{monitor}.*{hint}.* It gave: bbox/AP, bbox/AP50.$"):
        fit(PEAKING, patience=2, monitor=monitor)
    assert Run.open("out").status == "failed" and Run.open("out").metrics()["bbox/AP"] == [(9, 10)]


def test_an_evaluation_that_has_detected_nothing_need_not_give_the_series():
    masks = hooks.EvalHook(10, lambda: {"segm": {"AP": 5}} if trainer.iter > 10 else {})
    with track(patience=2, monitor="segm/AP"):
        (trainer := Trainer([NAN, 1, 2, 3, 4], extra=[masks])).fit()
    assert (trainer.trained[-1], saved("model_best")["iteration"]) == (39, 19)


def test_with_no_periodic_evaluation_that_is_said_before_the_first_step(caplog):
    said = []
    with track(patience=2):
        each_step = lambda iteration: said.append("TEST.EVAL_PERIOD" in caplog.text)  # noqa: E731
        Trainer([1, 2], "TEST.EVAL_PERIOD", 0, each_step=each_step).fit()
    assert said == [True] * 20 and saved("model_best")["iteration"] == 19


def test_evaluations_that_give_nothing_are_named_at_the_first(caplog):
    class WithoutTestSets(Trainer):
        def test(self, cfg, model):
            return {}

    said = []
    with track(patience=2):
        WithoutTestSets([1, 2, 3], each_step=lambda _: said.append("DATASETS.TEST" in caplog.text)).fit()
    assert said == [False] * 10 + [True] * 20 and caplog.text.count("no score to go by") == 1


def test_a_hook_without_results_is_no_cause_for_a_warning_beside_one_that_has_them(caplog):
    assert fit(PEAKING, extra=[hooks.EvalHook(3, lambda: None)], patience=2).trained[-1] == 39
    assert "no score to go by" not in caplog.text


def test_a_plain_loop_that_has_never_evaluated_is_told_so(caplog):
    with track(patience=2):
        scripts.plain_loop()
    assert caplog.text.count("it had no score to go by") == 1


def test_should_stop_hears_every_score_and_adds_to_the_blocks_options():
    heard = []
    hook = EarlyStoppingHook(should_stop=lambda *score: heard.append(score) or score[1] == 20)
    assert fit(PEAKING, extra=[hook], save_best=True).trained[-1] == 29
    assert heard == [(9, 10), (19, 30), (29, 20)] and saved("model_best")["iteration"] == 19
    assert "29: should_stop said so, with bbox/AP 20" in Run.open("out").reason


def test_pruned_trials_are_stopped_runs_and_a_trial_that_has_ended_is_not_pruned(caplog):
    def objective(trial):
        def should_stop(iteration, value):
            if iteration == (19, 30, None)[trial.number]:
                raise optuna.TrialPruned("too low")

        extra = [EarlyStoppingHook(2, should_stop=should_stop)]
        Trainer([[1, 2, 3], [1, 2, 3], PEAKING][trial.number], extra=extra).fit()
        return 1

    with track():
        (study := optuna.create_study()).optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE", "COMPLETE"]
    endings = [(run.status, run.reason) for run in scripts.runs()]
    assert endings == [("stopped", "pruned: too low"), ("completed", ""), ("completed", REASON)]
    assert "Traceback" not in caplog.text and not list(Path("out").glob("failure*"))


def test_an_error_in_an_after_train_hook_fails_the_run_and_no_hook_runs_twice():
    calls = []
    failing = hooks.CallbackHook(after_train=lambda trainer: calls.append(1) or {}["key"])
    with pytest.raises(KeyError):
        fit(PEAKING, extra=[failing], patience=2)
    assert calls == [1] and Run.open("out").status == "failed"


@pytest.mark.parametrize(
    "wrong",
    [{"patience": -1}, {"patience": 1.5}, {"patience": True}, {"min_delta": -1}, {"min_delta": NAN}]
    + [{"monitor": ""}, {"monitor": 3}, {"monitor_mode": "highest"}],
    ids=str,
)
def test_a_wrong_argument_is_named_at_once(wrong):
    for function in (track, EarlyStoppingHook):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
            function(**wrong)


def test_the_options_are_variables_too(monkeypatch):
    for name, text in {"PATIENCE": "2", "MIN_DELTA": "25", "SAVE_BEST": "no", "MONITOR_MODE": "max"}.items():
        monkeypatch.setenv(f"D2_TRACKING_{name}", text)
    assert fit(PEAKING).trained[-1] == 29 and not Path("out/model_best.pth").exists()
