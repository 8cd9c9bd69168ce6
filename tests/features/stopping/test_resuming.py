"""A job that is resumed decides as an uninterrupted one would."""

from contextlib import suppress
from pathlib import Path

import pytest

from d2_tracking import EarlyStoppingHook, Run, track
from d2_tracking.journal.records import Checkpoint
from tests.support import scored, scripts
from tests.support.in_process import new_process
from tests.support.scored import PEAKING, Trainer, saved

pytestmark = pytest.mark.usefixtures("in_process")


def attempt(scores, *opts, dies_at=None, resume=True, **options):
    new_process()
    with track(**options), suppress(KeyError):
        trainer = Trainer(scores, *opts, each_step=scripts.raising(dies_at, KeyError()))
        trainer.fit(resume)
    return trainer


@pytest.mark.parametrize(("dies_at", "checkpoint_period"), [(12, 10), (25, 10), (35, 10), (35, 15), (28, 15)])
def test_the_best_score_and_the_count_survive(dies_at, checkpoint_period):
    opts = ["SOLVER.CHECKPOINT_PERIOD", checkpoint_period]
    attempt(PEAKING, *opts, dies_at=dies_at, patience=2)
    assert attempt(PEAKING, *opts, patience=2).trained[-1] == 39

    (run,) = scripts.runs()
    assert "39: bbox/AP has not improved on 30 (iteration 19)" in run.reason
    offered = [each.iteration for each in scripts.events(Checkpoint) if each.name == "model_best"]
    assert saved("model_best")["iteration"] == offered[-1] == 19


def test_a_better_model_is_not_given_up_because_the_resume_goes_back_before_it():
    attempt(PEAKING, "SOLVER.CHECKPOINT_PERIOD", 15, dies_at=25, patience=2)
    attempt([10, 20, 15, 15, 15], patience=2)
    assert saved("model_best")["score"] == 30


@pytest.mark.parametrize(("broken_off", "trained"), [(1, range(20, 40)), (3, [])])
def test_an_evaluation_that_was_broken_off_is_made_up_for(broken_off, trained):
    attempt([KeyError() if at == broken_off else score for at, score in enumerate(PEAKING)], patience=2)
    assert attempt(PEAKING, patience=2).trained == list(trained)
    assert Run.open("out").metrics()["bbox/AP"] == [(9, 10), (19, 30), (29, 20), (39, 25)]
    assert (saved("model_best")["iteration"], saved("model_final")["trainer"]["iteration"]) == (19, 39)
    assert Run.open("out").status == "completed"


def test_a_run_that_has_stopped_early_trains_on_only_with_more_patience(caplog):
    attempt(PEAKING, patience=2)
    reason, final = Run.open("out").reason, Path("out/model_final.pth").read_bytes()
    for patience in (2, 1, 2):
        again = attempt(PEAKING, patience=patience)
        assert (again.trained, again.evaluated) == ([], [])
        assert [(run.status, run.reason) for run in scripts.runs()] == [("completed", reason)]
    assert caplog.text.count(f"This run {reason}. It does not train on") == 3
    assert Path("out/model_final.pth").read_bytes() == final

    assert attempt(PEAKING, patience=3).trained == list(range(40, 50))
    assert attempt(PEAKING, save_best=True).trained == list(range(50, 80))
    (run,) = scripts.runs()
    assert (run.status, run.reason, saved("model_best")["score"]) == ("completed", "", 60)
    assert [score for _, score in run.metrics()["bbox/AP"]] == PEAKING


def test_a_plain_loop_that_has_stopped_early_trains_on_only_with_more_patience():
    for patience, trained in [(2, range(40)), (2, []), (3, range(40, 50))]:
        new_process()
        with track(patience=patience):
            assert scored.plain_loop(PEAKING, resume=True) == list(trained)
        assert [(run.status, run.reason[:13]) for run in scripts.runs()] == [("completed", "stopped early")]


def test_a_trainer_that_resumes_only_for_its_last_evaluation_keeps_that_model_if_it_is_best():
    with pytest.raises(RuntimeError, match="broken off"), track(save_best=True):
        Trainer([10, RuntimeError("broken off")]).fit()
    assert saved("model_best")["score"] == 10
    with track(save_best=True):
        (trainer := Trainer([10, 20])).fit(resume=True)
    assert trainer.trained == [] and saved("model_best")["score"] == 20


def test_the_hook_needs_no_run_to_remember():
    with suppress(KeyError):
        Trainer(PEAKING, extra=[EarlyStoppingHook(2)], each_step=scripts.raising(35, KeyError())).fit()
    for trained in (range(30, 40), []):
        (trainer := Trainer(PEAKING, extra=[EarlyStoppingHook(2)])).fit(resume=True)
        assert trainer.trained == list(trained)
    assert not Path("out/tracking").exists()


def test_a_new_training_in_the_same_directory_forgets_the_last():
    attempt([90, 80, 70, 60], patience=2)
    attempt(PEAKING, "SOLVER.CHECKPOINT_PERIOD", 4, dies_at=6, resume=False, patience=2)
    assert attempt(PEAKING, patience=2).trained[-1] == 39 and saved("model_best")["score"] == 30


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_count_begins_anew_for_another_series_or_after_damage(is_damaged, caplog):
    attempt(PEAKING, dies_at=35, patience=2)
    if is_damaged:
        Path("out/early_stopping.json").write_text("{")
    assert attempt(PEAKING, patience=2, monitor=None if is_damaged else "bbox/AP50").trained[-1] == 79
    assert "anew" in caplog.text


def test_a_resume_with_a_misspelt_monitor_costs_neither_the_scores_nor_the_best_model():
    attempt(PEAKING, dies_at=25, patience=2)
    with pytest.raises(ValueError, match="It gave: bbox/AP"):
        attempt(PEAKING, patience=2, monitor="bbox/mAP")
    assert attempt(PEAKING, patience=2).trained[-1] == 39
    assert saved("model_best")["score"] == 30


def test_a_resume_whose_evaluations_no_longer_give_the_series_says_so(caplog):
    def train(datasets, steps):
        new_process()
        with track(patience=2):
            options = ["SOLVER.MAX_ITER", steps, "DATASETS.TEST", datasets]
            scripts.Trainer(scripts.config("out", *options)).fit(resume=True)
        return caplog.text.count("has gone by bbox/AP so far")

    assert [train(("val",), 20), train(("val",), 40), train(("val", "test"), 100)] == [0, 0, 1]
    assert "gave: val/bbox/AP, test/bbox/AP" in caplog.text


@pytest.mark.parametrize(("checkpoint_period", "trained"), [(10, []), (15, list(range(30, 40)))])
def test_a_stop_stands_although_the_job_died_while_saving_it(checkpoint_period, trained):
    def dying(name, **state):
        if name == "model_final":
            raise KeyError
        save(name, **state)

    opts = ["SOLVER.CHECKPOINT_PERIOD", checkpoint_period]
    with track(patience=2), suppress(KeyError):
        trainer = Trainer(PEAKING, *opts)
        save, trainer.checkpointer.save = trainer.checkpointer.save, dying
        trainer.fit()
    luckier = [10, 30, 20, 99, 28, 40, 50, 60]
    assert attempt(luckier, *opts, patience=2).trained == trained
    assert saved("model_final")["iteration"] == 39
    assert Run.open("out").reason.startswith("stopped early at iteration 39")
    assert attempt(luckier, *opts, patience=2).trained == []
